"""Follows one job on one rank, from its start to its one result.

A job's tasks run on any threads. The lock guards the counts of tasks and of copies, and whoever ends the last
one that matters sets the result.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from kvpool.errors import StoreError
from kvpool.transfer.jobs import STALLED, JobResult
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool, Task

log = RateLimitedLogger(__name__)


class JobStoppedError(Exception):
    """Ends a task that was about to touch the blocks of a job which has been stopped."""


class JobProgress:
    """Tracks one job's tasks on one rank, and sets its `result` when the last one ends.

    The count starts at 1, so the job cannot finish while tasks are still being submitted. Whoever submits
    them ends that first task.
    """

    def __init__(self, job: int, timeout: float) -> None:
        """The job fails if it makes no progress for `timeout` seconds after `start_clock`."""
        self.job = job
        self.result: Future[JobResult] = Future()
        self.ok = True
        self._reason = ""
        self._started: float | None = None
        self._last_progress = 0.0
        self._timeout = timeout
        self._before_result: list[Callable[[JobResult], object]] = []
        self._open_tasks = 1
        self._open_copies = 0
        self._is_stopped = self._has_ended = False
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        """How long the job's clock has run."""
        return 0.0 if self._started is None else time.monotonic() - self._started

    def start_clock(self) -> None:
        self._started = self._last_progress = time.monotonic()

    def note_progress(self, moment: float) -> None:
        self._last_progress = max(self._last_progress, moment)

    def before_result(self, callback: Callable[[JobResult], object]) -> None:
        """Asks for a call at the job's end, before `result` is set. The last to ask is called first."""
        self._before_result.append(callback)

    def cancel(self, reason: str = "") -> None:
        """Fails the job, and skips the tasks that have not begun. The result waits for those that have."""
        self.ok, self._reason = False, self._reason or reason

    def stop(self, reason: str = "") -> None:
        """Cancels the job, and sets the result as soon as no task is `using_blocks`.

        A task that is waiting for the store then goes on alone, so a stuck store keeps no block from vLLM.
        """
        self.cancel(reason)
        with self._lock:
            self._is_stopped = True
        self._end_if_due()

    def enforce_deadlines(self) -> None:
        """Stops the job if it has stalled."""
        if self.ok and self._started is not None and time.monotonic() - self._last_progress > self._timeout:
            log.fault("A kvpool transfer has made no progress for %g s, and is given up.", self._timeout)
            self.stop(STALLED)

    @contextmanager
    def using_blocks(self) -> Iterator[None]:
        """Surrounds each use of the job's blocks. Raises `JobStoppedError` once they may be another's."""
        with self._lock:
            if self._is_stopped:
                raise JobStoppedError
            self._open_copies += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_copies -= 1
            self._end_if_due()

    def open_tasks(self, count: int) -> None:
        with self._lock:
            self._open_tasks += count

    def end_task(self) -> None:
        with self._lock:
            self._open_tasks -= 1
        self._end_if_due()

    @contextmanager
    def failing_on_error(self) -> Iterator[None]:
        """Turns any exception inside into a failure of the job, and logs it."""
        try:
            yield
        except JobStoppedError:
            pass
        except StoreError as error:
            self.ok = False
            log.fault("A kvpool transfer failed, which costs a recompute: %s", error)
        except BaseException:
            self.ok = False
            log.fault("A kvpool transfer failed unexpectedly.", exc_info=True)

    def run_if_active(self, task: Task) -> None:
        """Runs `task` unless the job has failed or is out of time."""
        with self.failing_on_error():
            self.enforce_deadlines()
            if self.ok:
                task()
                self.note_progress(time.monotonic())

    def run_and_end(self, task: Task) -> None:
        """Runs a task that has been opened, if the job is still active, and ends it either way."""
        self.run_if_active(task)
        self.end_task()

    def submit_all(self, threads: PriorityThreadPool, tasks: Sequence[Task], order: int) -> None:
        """Opens these tasks, and runs them on the pool's threads."""
        self.open_tasks(len(tasks))
        for task in tasks:
            threads.submit(partial(self.run_and_end, task), order)

    def _make_result(self) -> JobResult:
        return JobResult(self.job, self.ok, self.seconds, self._reason)

    def _end_if_due(self) -> None:
        with self._lock:
            if self._has_ended or (self._open_copies if self._is_stopped else self._open_tasks):
                return
            self._has_ended = True
            result = self._make_result()
        callbacks, self._before_result = self._before_result, []
        for callback in reversed(callbacks):
            with self.failing_on_error():
                callback(result)
        self.result.set_result(result)
