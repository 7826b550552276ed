"""Follows one job on one rank, from its start to its one result.

A job's tasks run on any threads. The lock guards the count of tasks, and whoever ends the last one sets the
result.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from kvpool.errors import StoreError
from kvpool.keys import ChunkKey
from kvpool.transfer.jobs import JobResult
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool, Task

log = RateLimitedLogger(__name__)


class JobProgress:
    """Tracks one job's tasks on one rank, and sets its `result` when the last one ends.

    The count starts at 1, so the job cannot finish while tasks are still being submitted. Whoever submits
    them ends that first task.
    """

    def __init__(self, job: int, timeout: float) -> None:
        """The timeout runs from `start_clock`."""
        self.job = job
        self.result: Future[JobResult] = Future()
        self.ok = True
        self.not_finite: set[ChunkKey] = set()
        self._reason = ""
        self._started: float | None = None
        self._timeout = timeout
        self._before_result: list[Callable[[JobResult], object]] = []
        self._open_tasks = 1
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        """How long the job's clock has run."""
        return 0.0 if self._started is None else time.monotonic() - self._started

    def start_clock(self) -> None:
        self._started = time.monotonic()

    def before_result(self, callback: Callable[[JobResult], object]) -> None:
        """Asks for a call once the last task has ended, before any other thread can see the result."""
        self._before_result.append(callback)

    def cancel(self, reason: str = "") -> None:
        """Fails the job, and skips the tasks that have not begun. The result waits for those that have."""
        self.ok, self._reason = False, self._reason or reason

    def open_tasks(self, count: int) -> None:
        with self._lock:
            self._open_tasks += count

    def end_task(self) -> None:
        with self._lock:
            self._open_tasks -= 1
            if self._open_tasks:
                return
        result = JobResult(self.job, self.ok, self.seconds, self._reason, frozenset(self.not_finite))
        callbacks, self._before_result = self._before_result, []
        for callback in callbacks:
            with self.failing_on_error():
                callback(result)
        self.result.set_result(result)

    @contextmanager
    def failing_on_error(self) -> Iterator[None]:
        """Turns any exception inside into a failure of the job, and logs it."""
        try:
            yield
        except StoreError as error:
            self.ok = False
            log.fault("A kvpool transfer failed, which costs a recompute: %s", error)
        except BaseException:
            self.ok = False
            log.fault("A kvpool transfer failed unexpectedly.", exc_info=True)

    def run_if_active(self, task: Task) -> None:
        """Runs `task` unless the job has failed or is out of time."""
        with self.failing_on_error():
            if self.ok and self.seconds > self._timeout:
                raise StoreError(f"it was not done after {self._timeout:g} s (job_timeout)")
            if self.ok:
                task()

    def run_and_end(self, task: Task) -> None:
        """Runs a task that has been opened, if the job is still active, and ends it either way."""
        self.run_if_active(task)
        self.end_task()

    def submit_all(self, threads: PriorityThreadPool, tasks: Sequence[Task], order: int) -> None:
        """Opens these tasks, and runs them on the pool's threads."""
        self.open_tasks(len(tasks))
        for task in tasks:
            threads.submit(partial(self.run_and_end, task), order)
