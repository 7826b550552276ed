"""The threads that enter a backend, so that its callers can give up on a call that hangs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

MAX_CALL_THREADS = 256
"""Bounds the threads that are lost to a backend whose calls never return."""


class CallThreads:
    """Runs each call at once on a daemon thread, and starts another thread when all are busy.

    `PriorityThreadPool` would not do: its size is fixed, so a lookup could queue behind calls that hang. One
    thread at a time may use this class. The lock guards the count, which the call threads change too.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._busy = 0

    @property
    def full(self) -> bool:
        return self._busy >= MAX_CALL_THREADS

    def submit(self, call: Callable[[], T]) -> Future[T]:
        with self._lock:
            if self._busy == self._threads:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
            self._busy += 1
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def close(self) -> None:
        """Lets each thread end once its call has returned."""
        for _ in range(self._threads):
            self._calls.put(None)

    def _serve(self) -> None:
        while queued := self._calls.get():
            self._run(*queued)
            del queued  # An idle thread must not keep the call's buffers mapped.

    def _run(self, call: Callable[[], T], future: Future[T]) -> None:
        try:
            try:
                result = call()
            finally:
                # The thread counts as free before its caller wakes, so that the next call reuses it.
                with self._lock:
                    self._busy -= 1
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
