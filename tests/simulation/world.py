"""All that could differ between two runs, decided by one seed: time, threads, the device and the store.

A lane's tasks wait in one list, and run to their end on the caller's thread: between steps, and between the
layers of one. A device runs its queue as late as its fences allow, or whenever the seed says.
"""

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
from kvpool.utils import plugins
from kvpool.utils.log import RateLimitedLogger
from kvpool_backends.cpu import CpuDevice
from tests.rig import Engine, pool
from tests.simulation.audit import Audit
from tests.simulation.store import Pool, SimulatedBackend, SimulatedLink

TICK = 0.002
"""The seconds that a step takes."""


def simulated(role="kv_both", **settings):
    """A `--kv-transfer-config` for the world's store."""
    return pool(role, **{"backend": "simulated", "staging_memory": 2**22, "hold_memory": 2**21} | settings)


@dataclass(eq=False)
class Task:
    lane: str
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
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now, time_ns=time.time_ns)
        for module in _clock_readers():
            self._patch(module, "time", clock)
        self._patch(kvpool.connector.scheduler.scheduler, "Lane", self._lane)
        self._patch(kvpool.transfer.worker, "Lane", self._lane)
        self._patch(
            kvpool.connector.worker.worker, "open_device", lambda s, *_: Device(s, self, self._streams[-1])
        )
        self._patch(kvpool.remote.store, "Link", SimulatedLink)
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
    def paused(self, lane, rank=None):
        """No task of the `lookup`, `send` or `receive` lanes starts, on that rank or on any."""
        self._paused.append((lane, rank))
        yield
        self._paused.remove((lane, rank))

    def submit(self, lane, rank, work, delay=None):
        delay = self.random.choice(self.delays) * self.random.random() if delay is None else delay
        self.tasks.append(Task(lane, rank, work, self.now + delay))

    def run_task(self):
        """Runs any one task that is due. False if there is none."""
        paused = self._paused
        due = [
            task
            for task in self.tasks
            if task.due <= self.now
            and (task.lane, None) not in paused
            and (task.lane, task.rank) not in paused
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

    def _lane(self, name, *_, **__):
        rank = None if name == "lookup" else self._streams[-1].rank
        return SimpleNamespace(
            submit=lambda task, order=0: self.submit(name, rank, task),
            wait_idle=lambda timeout: True,
            close=lambda: None,
        )

    def _fault(self, message, *args, exc_info=False):
        self.faults_logged.append(message % args)
        if exc_info and not isinstance(error := sys.exception(), Injected):
            self.audit.violations.append(error)


class Injected(Exception):
    """An error that a test raises on purpose, and that the connector has to survive."""


def _clock_readers(found=[]):  # noqa: B006  (a cache: there are thousands of modules)
    if not found:
        ours = (
            "kvpool.connector",
            "kvpool.transfer",
            "kvpool.namespace.registry",
            "vllm.v1.worker.gpu.kv_connector",
        )
        found += [m for n, m in sys.modules.items() if n.startswith(ours) and vars(m).get("time") is time]
    return found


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
