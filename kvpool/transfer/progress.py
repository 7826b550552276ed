"""One job on one rank, from its start to its one report.

A job's steps run on any threads. The lock guards the count of steps, and whoever ends the last one reports.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kvpool.errors import StoreError
from kvpool.keys import ChunkKey
from kvpool.transfer.jobs import JobResult
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool, Task

log = RateLimitedLogger(__name__)


class JobProgress:
    """It starts with one step open, for whoever plans the others."""

    def __init__(
        self, job: int, timeout: float, on_end: Callable[[JobResult], None], is_save: bool = False
    ) -> None:
        """A save has no deadline until `start_clock`: the model may take any time to compute its bytes."""
        self.job = job
        self.ok = True
        self.reason = ""
        self.not_finite: set[ChunkKey] = set()
        self._started = None if is_save else time.monotonic()
        self._timeout = timeout
        self._on_end = [on_end]
        self._open = 1
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        """How long the job's clock has run."""
        return 0.0 if self._started is None else time.monotonic() - self._started

    def start_clock(self) -> None:
        self._started = time.monotonic()

    def before_report(self, callback: Callable[[JobResult], None]) -> None:
        self._on_end.insert(0, callback)

    def cancel(self, reason: str = "") -> None:
        """Steps that have not begun are skipped. The report still waits for those that have."""
        self.ok, self.reason = False, self.reason or reason

    def open_steps(self, count: int) -> None:
        with self._lock:
            self._open += count

    def end_step(self) -> None:
        with self._lock:
            self._open -= 1
            if self._open:
                return
        report = JobResult(self.job, self.ok, self.seconds, self.reason, frozenset(self.not_finite))
        callbacks, self._on_end = self._on_end, []
        for callback in callbacks:
            with self.guard():
                callback(report)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Whatever goes wrong inside fails the job, and goes no further."""
        try:
            yield
        except StoreError as error:
            self.ok = False
            log.fault("A kvpool transfer failed, which costs a recompute: %s", error)
        except BaseException:
            self.ok = False
            log.fault("A kvpool transfer failed unexpectedly.", exc_info=True)

    def attempt(self, task: Task) -> None:
        """Runs `task` unless the job has failed or is out of time."""
        with self.guard():
            if self.ok and self.seconds > self._timeout:
                raise StoreError(f"it was not done after {self._timeout:g} s (job_timeout)")
            if self.ok:
                task()

    def step(self, task: Task) -> None:
        self.attempt(task)
        self.end_step()

    def spread(self, lane: PriorityThreadPool, tasks: Sequence[Task], order: int) -> None:
        """Runs each task as a step of its own, on the lane's threads."""
        self.open_steps(len(tasks))
        for task in tasks:
            lane.submit(partial(self.step, task), order)
