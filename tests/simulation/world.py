"""All that could differ between two runs, decided by one seed: time, threads, the device and the store.

A thread pool's tasks wait in one list, and run to their end on the caller's thread: between steps, and
between the layers of one. A device runs its queue as late as its fences allow, or whenever the seed says.
"""

import functools
import logging
import random
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import kvpool.connector.connector  # Each module that reads the clock must be loaded before it can be patched.
import kvpool.remote
from kvpool.connector.scheduler.state import UNEXPECTED_MOVE
from kvpool.utils import plugins
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool
from kvpool_backends.cpu import CpuDevice
from tests.rig import Engine, pool
from tests.simulation.audit import Audit
from tests.simulation.store import Pool, SimulatedBackend, SimulatedSupervisor

CLOCKS = ("monotonic", "perf_counter", "time")
TICK = 0.002
"""The seconds that a step takes."""


def simulated(role="kv_both", **settings):
    """A `--kv-transfer-config` for the world's store."""
    return pool(role, **{"backend": "simulated", "staging_memory": 2**22, "hold_memory": 2**21} | settings)


@dataclass(eq=False)
class Task:
    threads: str
    rank: int | None
    work: object
    due: float


class World(ExitStack):
    """While it is entered, every connector lives in it. Left as it is, it is prompt and has no faults."""

    def __init__(self, seed=0):
        super().__init__()
        self.random = random.Random(seed)
        self.now = 1000.0
        self.pool, self.audit = Pool(self), Audit(self)
        self.engines, self.tasks = [], []
        self.delays = [0.0]
        """Each task waits for up to one of these, in seconds."""
        self.eagerness = 0.0
        """The chance that a task, or the device, gets ahead at each point within a step."""
        self.batch_bytes = 2**16
        self.in_task = False
        self.faults_logged = []
        self._paused = []
        self._streams = []

    def __enter__(self):
        super().__enter__()
        clock = SimpleNamespace(**dict.fromkeys(CLOCKS, lambda: self.now), time_ns=time.time_ns)
        for module in _clock_readers():
            self._patch(module, "time", clock)
        for name in CLOCKS:
            self._patch(time, name, self._tripwire(getattr(time, name)))
        for module in _users_of(PriorityThreadPool):
            self._patch(module, "PriorityThreadPool", lambda name, *_, **__: SimulatedThreadPool(self, name))
        self._patch(kvpool.transfer.worker, "open_device", lambda s, *_: Device(s, self, self._streams[-1]))
        self._patch(kvpool.remote.store, "BackendSupervisor", SimulatedSupervisor)
        self._patch(kvpool.remote.staging.StagingAllocator, "prefault", lambda staging: None)
        self._patch(SimulatedBackend, "world", self)
        self._patch(RateLimitedLogger, "fault", self._fault)
        entry = SimpleNamespace(load=lambda: SimulatedBackend)
        self.enter_context(mock.patch.dict(plugins.installed("stores"), simulated=entry))
        return self

    def engine(self, setup, connector=None, **options):
        engine = SimulatedEngine(self, setup, connector or simulated(), **options)
        self.engines.append(engine)
        return self.enter_context(engine)

    def stream(self):
        self._streams.append(LazyStream(self, len(self._streams)))
        return self._streams[-1]

    @contextmanager
    def paused(self, threads, rank=None):
        """No task of the `lookup`, `send` or `receive` pools starts, on that rank or on any."""
        self._paused.append((threads, rank))
        yield
        self._paused.remove((threads, rank))

    def submit(self, threads, rank, work, delay=None):
        delay = self.random.choice(self.delays) * self.random.random() if delay is None else delay
        self.tasks.append(Task(threads, rank, work, self.now + delay))

    def run_task(self):
        """Runs any one task that is due. False if there is none."""
        paused = self._paused
        due = [
            task
            for task in self.tasks
            if task.due <= self.now
            and (task.threads, None) not in paused
            and (task.threads, task.rank) not in paused
        ]
        if due:
            self.tasks.remove(task := self.random.choice(due))
            self.in_task = True
            try:
                task.work()
            finally:
                self.in_task = False
        return bool(due)

    def interleave(self):
        while self.tasks and self.random.random() < self.eagerness and self.run_task():
            pass

    def advance(self, seconds=TICK):
        while self.tasks and self.run_task():
            pass
        self.now += seconds
        self.audit.raise_first()

    def _patch(self, owner, name, value):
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

    def __init__(self, world, name):
        self._world, self._name = world, name
        self._rank = None if name == "lookup" else world._streams[-1].rank

    def _enqueue(self, task, order):
        self._world.submit(self._name, self._rank, task)

    def wait_idle(self, timeout):
        return True

    def close(self):
        pass


class LazyStream:
    def __init__(self, world, rank):
        self._world, self.rank = world, rank
        self._queue, self._done = deque(), 0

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


class SimulatedEngine(Engine):
    def __init__(self, world, setup, connector, **options):
        self.world = world
        world._streams.clear()
        super().__init__(setup, connector, stream=world.stream, **options)
        world.audit.adopt(self)

    def step(self):
        tokens = super().step()
        self.world.audit.stepped(self)
        return tokens

    def run(self, until=None, steps=2000):
        for _ in range(steps):
            if until() if until else not self.busy:
                return
            self.run_for(1)
        raise AssertionError(f"The engine was not done after {steps} steps.")

    def run_for(self, steps):
        for _ in range(steps):
            self.world.advance()
            if self.busy:
                self.step()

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
