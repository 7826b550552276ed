"""Calls a backend with deadlines, reconnects it, and quarantines the buffers of calls that fail.

A caller never enters the backend: it waits while a call thread does, so it can give up. One reconnect thread
makes every call to `connect`, `disconnect` and `close`. One condition guards the circuit breaker and the
admission of transfers.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from enum import Enum
from typing import TypeVar

from kvpool.backend import Backend
from kvpool.errors import BuffersInUseError, KVPoolError, StoreError, UnsupportedError
from kvpool.remote.breaker import BreakerState, CircuitBreaker
from kvpool.remote.call_threads import CallThreads
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import Backoff, run_in_thread

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0
START_SECONDS = 5.0
"""How much longer than `timeout` opening waits for the first connection."""
CLOSE_SECONDS = 4.0

log = RateLimitedLogger(__name__)


class CallKind(Enum):
    """Decides which other calls a call waits for."""

    CONTROL = "control"
    """Never waits for a transfer."""
    READ = "read"
    WRITE = "write"
    """Starts only while no read is waiting."""


class BackendSupervisor:
    """Keeps one backend connected, and makes each call to it return or fail within a deadline."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stats = backend.client.stats
        self._timeout = backend.client.settings.timeout
        self._changed = threading.Condition()
        self._breaker = CircuitBreaker(backend.name, backend.client)
        self._backoff = Backoff(FIRST_PAUSE, LONGEST_PAUSE)
        self._disconnected: Future[None] = Future()
        """Belongs to the present connection, and is done once that has ended."""
        self._transfers = self._waiting_reads = 0
        self._call_threads = CallThreads(f"kvpool-{backend.name}-call")
        self._reconnect_loop = run_in_thread(self._reconnect_until_stopped, backend.name)
        start_timeout = self._timeout + START_SECONDS
        with self._changed:
            if not self._changed.wait_for(lambda: not self._is(BreakerState.CONNECTING), start_timeout):
                self._trip(f"it has not answered within {start_timeout:g} s")

    @property
    def up(self) -> bool:
        return self._breaker.state is BreakerState.UP

    @property
    def problem(self) -> str:
        """Why the store is not up, as the end of a sentence."""
        return self._breaker.problem

    def call(
        self,
        name: str,
        work: Callable[[], T],
        kind: CallKind = CallKind.CONTROL,
        on_failure: Callable[[], None] = lambda: None,
        timeout: float | None = None,
    ) -> T:
        """Returns what `work` returns, or raises `StoreError`.

        After a failure, `on_failure` is called as soon as the backend can no longer touch the buffers of
        `work`: when both `work` and its connection have ended. That can be long after this has raised.
        """
        timeout = timeout or self._timeout
        try:
            result, disconnected = self._submit(work, kind)
        except StoreError:
            self._stats.count("store_errors", label=name)
            on_failure()
            raise
        timed_out = not wait([result], timeout).done
        error = TimeoutError(f"no answer within {timeout:g} s") if timed_out else result.exception()
        with self._changed:
            self._transfers -= kind is not CallKind.CONTROL
            if error is None or isinstance(error, UnsupportedError):
                self._breaker.call_succeeded()
            elif self.up and disconnected is self._disconnected:
                self._breaker.call_failed(f"{name}: {_describe(error)}", timed_out)
            self._changed.notify_all()
        if error is None:
            return result.result()
        if isinstance(error, UnsupportedError):
            on_failure()
            raise error
        self._stats.count("store_errors", label=name)
        disconnected.add_done_callback(lambda _: result.add_done_callback(lambda _: on_failure()))
        raise StoreError(f"The {self._backend.name} store failed in {name}: {_describe(error)}") from error

    def close(self) -> None:
        """Fails all later calls, and waits up to `CLOSE_SECONDS` for the backend to close."""
        with self._changed:
            if self._is(BreakerState.STOPPED):
                return
            self._breaker.stop()
            self._call_threads.close()
            self._changed.notify_all()
        wait([self._reconnect_loop], CLOSE_SECONDS)

    def _is(self, state: BreakerState) -> bool:
        return self._breaker.state is state

    def _trip(self, problem: str) -> None:
        with self._changed:
            self._breaker.trip(problem)
            self._changed.notify_all()

    def _submit(self, work: Callable[[], T], kind: CallKind) -> tuple[Future[T], Future[None]]:
        """Starts a call when its turn comes. Returns the futures of its result and its connection's end."""
        with self._changed:
            self._waiting_reads += kind is CallKind.READ
            admitted = self._changed.wait_for(lambda: not self._must_wait(kind), self._timeout)
            self._waiting_reads -= kind is CallKind.READ
            if not self.up:
                raise StoreError(f"The {self._backend.name} store is unavailable: {self.problem}")
            if not admitted or self._call_threads.full:
                self._changed.notify_all()
                raise StoreError(f"The {self._backend.name} store is busy with earlier calls.")
            disconnected = self._disconnected
            result = self._call_threads.submit(lambda: _run_if_connected(work, disconnected))
            self._transfers += kind is not CallKind.CONTROL
            return result, disconnected

    def _must_wait(self, kind: CallKind) -> bool:
        if not self.up or kind is CallKind.CONTROL:
            return self._is(BreakerState.CONNECTING)
        reads_ahead = self._waiting_reads if kind is CallKind.WRITE else 0
        return self._transfers + reads_ahead >= self._backend.concurrency

    def _reconnect_until_stopped(self) -> None:
        while not self._is(BreakerState.STOPPED):
            self._connect_and_wait_for_fault()
            self._end_connection()
            self._pause_if_down()
        try:
            self._backend.close()
        except Exception as error:
            self._log_failure("close", error)

    def _connect_and_wait_for_fault(self) -> None:
        try:
            self._backend.connect()
        except Exception as error:
            self._trip(_describe(error))
            return
        connected_at = time.monotonic()
        with self._changed:
            self._breaker.connected()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self.up)
        if time.monotonic() - connected_at > 2 * self._timeout:
            self._backoff.reset()

    def _end_connection(self) -> None:
        """Disconnects the backend, which lets the buffers of the connection's failed calls be reused.

        While the backend raises `BuffersInUseError`, the breaker stays open and `disconnect` is retried. A
        new connection would only add its own failed calls' buffers to the quarantine.
        """
        disconnected, self._disconnected = self._disconnected, Future()
        while True:
            try:
                self._backend.disconnect()
            except BuffersInUseError as error:
                if self._is(BreakerState.STOPPED):
                    self._log_failure("disconnect", error)
                    return
                self._trip(_describe(error))
                self._pause_if_down()
                continue
            except Exception as error:
                self._log_failure("disconnect", error)
            disconnected.set_result(None)
            return

    def _pause_if_down(self) -> None:
        with self._changed:
            if self._is(BreakerState.DOWN):
                self._changed.wait_for(lambda: self._is(BreakerState.STOPPED), self._backoff.next_pause())

    def _log_failure(self, step: str, error: Exception) -> None:
        name = self._backend.name
        log.fault("The %s store failed to %s: %s", name, step, _describe(error), subject=(name, step))


def _run_if_connected(work: Callable[[], T], disconnected: Future[None]) -> T:
    if disconnected.done():
        raise StoreError("the connection was shut")
    return work()


def _describe(error: BaseException) -> str:
    plain = isinstance(error, KVPoolError | OSError) and str(error)
    return str(error) if plain else f"{type(error).__name__}: {error}"
