"""All that could differ between two runs, decided by one seed: time, threads, the device and the store.

A thread pool's tasks wait in one list, and run on the caller's thread: between steps, and between the layers
of one. A task runs to its end, unless it waits for a slow link. A device runs its queue as late as its fences
allow, or whenever the seed says.
"""

import functools
import logging
import math
import random
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import greenlet

import kvpool.connector.connector  # Each module that reads the clock must be loaded before it can be patched.
import kvpool.remote
from kvpool.connector.model.monitor import ModelMonitor
from kvpool.connector.scheduler.state import UNEXPECTED_MOVE
from kvpool.utils import plugins
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool
from kvpool_backends.cpu import CpuDevice
from tests.rig import Engine, pool
from tests.simulation.audit import TICK, Audit
from tests.simulation.store import Pool, SimulatedBackend, SimulatedSupervisor

CLOCKS = ("monotonic", "perf_counter", "time")
NO_POOL = {}


def simulated(role="kv_both", **settings):
    """A `--kv-transfer-config` for the world's store."""
    return pool(role, **{"backend": "simulated", "staging_memory": 2**22, "hold_memory": 2**21} | settings)


@dataclass(eq=False)
class Task:
    pool: "SimulatedThreadPool | None"
    work: object
    due: float
    order: int

    @functools.cached_property
    def coroutine(self):
        return greenlet.greenlet(self.work)


class World(ExitStack):
    """While it is entered, every connector lives in it. Left as it is, it is prompt and has no faults."""

    def __init__(self, seed=0):
        super().__init__()
        self.random = random.Random(seed)
        self.now = 1000.0
        self.pool, self.audit = Pool(self), Audit(self)
        self.engines, self.tasks = [], []
        self._sleepers = []
        """The tasks that have begun, and wait for a link."""
        self.delays = [0.0]
        """Each task waits for up to one of these, in seconds."""
        self.eagerness = 0.0
        """The chance that a task, or the device, gets ahead at each point within a step."""
        self.batch_bytes = 2**16
        self.in_task = False
        self.faults_logged = []
        self._paused = []
        self._streams = []
        self.acting = None
        """The stream of the rank that was last at work."""

    def __enter__(self):
        super().__enter__()
        clock = SimpleNamespace(
            **dict.fromkeys(CLOCKS, lambda: self.now),
            time_ns=time.time_ns,
            sleep=lambda seconds: self.sleep_until(self.now + seconds),
        )
        for module in _clock_readers():
            self.patch(module, "time", clock)
        for name in CLOCKS:
            self.patch(time, name, self._tripwire(getattr(time, name)))
        for module in _users_of(PriorityThreadPool):
            self.patch(module, "PriorityThreadPool", functools.partial(SimulatedThreadPool, self))
        self.patch(kvpool.transfer.worker, "open_device", lambda s, *_: Device(s, self, self._streams[-1]))
        self.patch(kvpool.remote.store, "BackendSupervisor", SimulatedSupervisor)
        self.patch(kvpool.remote.staging.StagingAllocator, "prefault", lambda staging: None)
        self.patch(SimulatedBackend, "world", self)
        self.patch(RateLimitedLogger, "fault", self._fault)
        entry = SimpleNamespace(load=lambda: SimulatedBackend)
        self.enter_context(mock.patch.dict(plugins.installed("stores"), simulated=entry))
        return self

    def engine(self, setup, connector=None, code="", **options):
        """Returns a new engine, on the world's store by default. With `NO_POOL` it has no connector.

        `code` stands for the source of its model's attention.
        """
        with mock.patch.object(ModelMonitor, "attention_code", frozenset({code})):
            engine = SimulatedEngine(self, setup, simulated() if connector is None else connector, **options)
        self.engines.append(engine)
        return self.enter_context(engine)

    def stream(self):
        self._streams.append(LazyStream(self, len(self._streams)))
        self.acting = self._streams[-1]
        return self.acting

    @contextmanager
    def paused(self, threads, rank=None):
        """No task of the `lookup`, `send` or `receive` pools starts, on that rank or on any."""
        self._paused.append((threads, rank))
        yield
        self._paused.remove((threads, rank))

    def submit(self, pool, work, order=0, delay=None):
        delay = self.random.choice(self.delays) * self.random.random() if delay is None else delay
        self.tasks.append(Task(pool, work, self.now + delay, order))

    def sleep_until(self, moment):
        """Called in a task, lets all else go on until then."""
        if moment > self.now:
            greenlet.getcurrent().parent.switch(moment)

    def run_task(self):
        """Runs any one task that is due, until it ends or sleeps. False if there is none."""
        due = [task for task in self.tasks if task.due <= self.now and self._may_run(task)]
        if not due:
            return False
        task = self.random.choice(due)
        if self.pool.is_slow and task not in self._sleepers:  # Only then do queues form, and order matters.
            task = min((each for each in due if each.pool is task.pool), key=lambda each: each.order)
        self.in_task = True
        try:
            moment = task.coroutine.switch()
        finally:
            self.in_task = False
        self._sleepers = [each for each in self._sleepers if each is not task]
        if task.coroutine.dead:
            self.tasks.remove(task)
        else:
            task.due = moment
            self._sleepers.append(task)
        return True

    def _may_run(self, task):
        if (pool := task.pool) is None or task in self._sleepers:
            return True
        is_paused = (pool.name, None) in self._paused or (pool.name, pool.rank) in self._paused
        return not is_paused and sum(each.pool is pool for each in self._sleepers) < pool.threads

    def interleave(self):
        while self.tasks and self.random.random() < self.eagerness and self.run_task():
            pass

    def advance(self, seconds=TICK):
        self.run_until(self.now + seconds)
        self.audit.raise_first()

    def run_until(self, moment, is_done=lambda: False):
        """Lets time pass, and stops early if `is_done`. Returns whether it is."""
        while True:
            while self.tasks and not is_done() and self.run_task():
                pass
            if is_done():
                return True
            if (wake := min((task.due for task in self._sleepers), default=math.inf)) > moment:
                self.now = max(self.now, moment)
                return False
            self.now = max(self.now, wake)

    def settle(self):
        """Lets the tasks end that a cancelled job has left waiting for a link."""
        self.run_until(self.now)
        self.run_until(math.inf, lambda: not self._sleepers)

    def patch(self, owner, name, value):
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _tripwire(self, real_clock):
        """Returns the real clock, except that kvpool's own reading of it is a violation."""

        def read():
            reader = sys._getframe(1).f_globals.get("__name__", "")
            self.audit.expect(not reader.startswith("kvpool"), f"{reader} has read the real clock.")
            return real_clock()

        return read

    def _fault(self, message, *args, exc_info=False, **_):
        self.faults_logged.append(message % args)
        self.audit.expect(message is not UNEXPECTED_MOVE, message % args)
        if exc_info and not isinstance(error := sys.exception(), Injected):
            self.audit.violations.append(error)


class Injected(Exception):
    """An error that a test raises on purpose, and that the connector has to survive."""


@functools.cache
def _our_modules():
    """Every loaded module of kvpool's, wherever it lies, and the one of vLLM's that polls a connector."""
    ours = ("kvpool", "vllm.v1.worker.gpu.kv_connector")
    return [module for name, module in sys.modules.items() if name.startswith(ours)]


def _users_of(value):
    return [module for module in _our_modules() if any(each is value for each in vars(module).values())]


def _clock_readers():
    """Returns the modules that import `time`. One that has bound a clock by name cannot be given ours."""
    if bound := [module.__name__ for name in CLOCKS for module in _users_of(getattr(time, name))]:
        raise AssertionError(f"{bound[0]} keeps the real clock.")
    return _users_of(time)


class SimulatedThreadPool(PriorityThreadPool):
    """A pool with no threads, whose tasks the world runs."""

    def __init__(self, world, name, threads, on_demand=False):
        self._world, self.name, self.threads = world, name, threads
        self._stream = None if name in ("lookup", "content", "report") else world.acting
        self.rank = self._stream and self._stream.rank

    def _enqueue(self, task, order):
        # The fence thread waits for the device, which takes time only in an engine that has a speed.
        busy = self._stream.busy_until - self._world.now if self.name == "fence" else 0
        self._world.submit(self, task, order, busy if busy > 0 else None)

    def wait_for(self, future, timeout):
        return self._world.run_until(self._world.now + timeout, future.done)

    def wait_idle(self, timeout):
        return True

    def close(self):
        pass


class LazyStream:
    def __init__(self, world, rank):
        self._world, self.rank = world, rank
        self._queue, self._done = deque(), 0
        self.busy_until = 0.0

    def submit(self, work):
        self._queue.append(work)
        if self._world.random.random() < self._world.eagerness / 2:
            self.catch_up(self._done + 1)
        self._world.interleave()

    def fence(self):
        return self._done + len(self._queue)

    def wait(self, fence):
        self._world.interleave()
        self.catch_up(fence)
        self._world.interleave()

    def catch_up(self, fence):
        while fence is not None and self._done < fence:
            self._done += 1
            try:
                self._queue.popleft()()
            except AssertionError as error:  # A transfer that waits here would take it for its own.
                self._world.audit.violations.append(error)


class Device(CpuDevice):
    """The real copies, ordered against the model's work by nothing but their fences."""

    def __init__(self, sections, world, stream):
        super().__init__(sections)
        self.threads, self._audit, self._stream = 1, world.audit, stream

    def fence(self):
        return self._stream.fence()

    def gather(self, copy, after=None):
        self._stream.catch_up(after)
        self._audit.copying(self._stream, copy, writes=False)
        super().gather(copy)

    def scatter(self, copy, after=None):
        self._stream.catch_up(after)
        self._audit.copying(self._stream, copy, writes=True)
        super().scatter(copy)


@dataclass(frozen=True)
class Speed:
    """How long an engine's steps take."""

    tokens_per_second: float
    step_seconds: float = 0.02
    idle_seconds: float = 0.01
    """The pause after a step that computed nothing."""


class SimulatedEngine(Engine):
    def __init__(self, world, setup, connector, speed=None, **options):
        self.world, self.speed = world, speed
        self.idle_steps = 0
        """The steps that computed nothing, although a request had not finished."""
        self._step_ends, self._pause = deque(), TICK
        world._streams.clear()
        super().__init__(setup, connector, stream=world.stream, **options)
        world.audit.adopt(self)
        for rank in self.ranks:
            rank.execute = functools.partial(self._execute, rank, rank.execute)

    def _execute(self, rank, execute, *step):
        self.world.acting = rank.stream
        return execute(*step)

    def _on_scheduled(self, output):
        super()._on_scheduled(output)
        tokens, end = output.total_num_scheduled_tokens, max([self.world.now, *self._step_ends])
        self.idle_steps += not (tokens or self.in_flight) and self.scheduler.has_unfinished_requests()
        if tokens and self.speed:
            end += self.speed.step_seconds + tokens / self.speed.tokens_per_second
        self._step_ends.append(end)
        for rank in self.ranks:
            rank.stream.busy_until = end

    def _collect(self, *batch):
        if (end := self._step_ends.popleft()) > self.world.now:
            self.world.run_until(end)
        super()._collect(*batch)

    def _record(self, result, output):
        if output.new_token_ids and not result.tokens:
            result.first_token_at = self.world.now
        super()._record(result, output)

    def step(self):
        steps, aborted = self.steps, self.world.audit.aborted_blocks(self)
        tokens = super().step()
        self.world.audit.stepped(self, tokens, aborted if self.steps > steps else set())
        return tokens

    def run(self, until=None, steps=2000):
        for _ in range(steps):
            if until() if until else not self.busy:
                return
            self.run_for(1)
        raise AssertionError(f"The engine was not done after {steps} steps.")

    def run_for(self, steps):
        for _ in range(steps):
            self.world.advance(self._pause)
            tokens = self.step() if self.busy else None
            self._pause = self.speed.idle_seconds if self.speed and tokens == 0 and self.busy else TICK

    def warm(self, tokens, max_tokens=1, **options):
        """Computes and saves a prompt, and empties the engine's own cache."""
        result = self.generate(tokens, max_tokens, **options)
        self.forget()
        return result


@contextmanager
def silence():
    """vLLM logs several lines for each engine."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
