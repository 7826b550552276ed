"""Runs work on other threads. A result always comes back in a `Future`."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Generic, TypeVar

from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")
Task = Callable[[], object]


class PriorityThreadPool:
    """A few daemon threads that run tasks, lowest order first.

    Any thread may submit. The condition guards the heap and the count, and a task runs without it. The
    standard executor would not do: it has no order, and a task that hangs keeps the process from exiting.
    """

    def __init__(self, name: str, threads: int, on_demand: bool = False) -> None:
        """With `on_demand`, a thread starts only when a task finds all the others busy."""
        self._name, self._most_threads, self._threads = name, threads, 0
        self._heap: list[tuple[int, int, Task]] = []
        self._sequence = itertools.count()
        self._unfinished = 0
        self._closed = False
        lock = threading.Lock()
        self._work = threading.Condition(lock)
        self._idle = threading.Condition(lock)
        for _ in range(0 if on_demand else threads):
            self._add_thread()

    def submit(self, task: Callable[[], T], order: int = 0) -> Future[T]:
        """Queues a task. If it raises, the error is logged as well as set on the future."""
        future: Future[T] = Future()
        self._enqueue(partial(_run, future, task), order)
        return future

    def submit_after(self, first: Future[U], task: Callable[[U], T]) -> Future[T]:
        """Queues a task once `first` is done, and passes it that result. No thread waits meanwhile."""
        future: Future[T] = Future()
        run = partial(_run, future, lambda: task(first.result()))
        first.add_done_callback(lambda _: self._enqueue(run, 0))
        return future

    def wait_for(self, future: Future[Any], timeout: float) -> bool:
        """Waits for one of this pool's tasks to end. Returns False if the time ran out first."""
        return bool(wait([future], timeout).done)

    def wait_idle(self, timeout: float) -> bool:
        """Waits until no task is queued or running. Returns False if the time ran out first."""
        with self._idle:
            return self._idle.wait_for(lambda: not self._unfinished, timeout)

    def close(self) -> None:
        """Lets the threads end once no task is left."""
        with self._work:
            self._closed = True
            self._work.notify_all()

    def _enqueue(self, task: Task, order: int) -> None:
        with self._work:
            heapq.heappush(self._heap, (order, next(self._sequence), task))
            self._unfinished += 1
            if self._threads < min(self._unfinished, self._most_threads):
                self._add_thread()
            self._work.notify()

    def _add_thread(self) -> None:
        threading.Thread(target=self._serve, name=f"kvpool-{self._name}-{self._threads}", daemon=True).start()
        self._threads += 1

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._work:
            self._work.wait_for(lambda: self._heap or self._closed)
            if not self._heap:
                return False
            task = heapq.heappop(self._heap)[2]
        task()
        with self._idle:
            self._unfinished -= 1
            if not self._unfinished:
                self._idle.notify_all()
        return True


class CompletionQueue(Generic[T]):
    """Collects futures as they end, so that the thread that owns them need not poll each one."""

    def __init__(self) -> None:
        self._done: deque[Future[T]] = deque()

    def watch(self, future: Future[T]) -> None:
        future.add_done_callback(self._done.append)

    def take(self) -> list[T]:
        """Returns the results since the last call, in the order in which they came. Failures are left out."""
        done = [self._done.popleft() for _ in range(len(self._done))]
        return [future.result() for future in done if has_succeeded(future)]


class Backoff:
    """The pauses between retries. Each is twice as long as the last, up to a limit."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._next = first
        self._longest = longest

    def next_pause(self) -> float:
        pause, self._next = self._next, min(2 * self._next, self._longest)
        return pause

    def reset(self) -> None:
        self._next = self._first


def run_in_thread(task: Callable[[], T], name: str) -> Future[T]:
    """Runs a task on a daemon thread of its own."""
    future: Future[T] = Future()
    threading.Thread(target=_run, args=(future, task), name=f"kvpool-{name}", daemon=True).start()
    return future


def completed(value: T) -> Future[T]:
    """Returns a future that already has this result."""
    future: Future[T] = Future()
    future.set_result(value)
    return future


def has_succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def result_so_far(future: Future[T]) -> T | None:
    """Returns a future's result, or None if it is still under way, was cancelled or has failed."""
    return future.result() if has_succeeded(future) else None


def _run(future: Future[T], task: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        result = task()
    except BaseException as error:
        log.fault("A kvpool task failed.", exc_info=True)
        future.set_exception(error)
    else:
        future.set_result(result)
