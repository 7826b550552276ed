"""Calls a backend with deadlines, reconnects it, and quarantines the buffers of calls that fail.

A caller never enters the backend: it waits while a call thread does, so it can give up. One reconnect thread
makes every call to `connect`, `disconnect` and `close`. One condition guards the circuit breaker, the
turns and the list of calls under way.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from kvpool.backend import Backend
from kvpool.errors import BuffersInUseError, KVPoolError, StoreBusyError, StoreError, UnsupportedError
from kvpool.keys import Key
from kvpool.remote.breaker import BreakerState, CircuitBreaker
from kvpool.remote.call_threads import CallThreads
from kvpool.remote.deadline import CallEnd, ProgressDeadline
from kvpool.remote.turns import CallKind, Turn, TurnQueue
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import Backoff, has_succeeded, run_in_thread

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0
START_SECONDS = 5.0
"""How much longer than `timeout` opening waits for the first connection."""
CLOSE_SECONDS = 4.0

log = RateLimitedLogger(__name__)


class BackendCallError(StoreError):
    """The backend raised an error of its own within `timeout`, so the call's keys may be the cause."""


@dataclass(eq=False)
class _Call(Generic[T]):
    """A call that has entered the backend."""

    kind: CallKind
    deadline: ProgressDeadline
    result: Future[T]
    disconnected: Future[None]
    """Done once the call's connection has ended."""


class BackendSupervisor:
    """Keeps one backend connected, and fails each call to it that stops making progress."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stats = backend.client.stats
        self._timeout = backend.client.settings.timeout
        self._changed = threading.Condition()
        self._breaker = CircuitBreaker(backend.name, backend.client)
        self._backoff = Backoff(FIRST_PAUSE, LONGEST_PAUSE)
        self._disconnected: Future[None] = Future()
        """Belongs to the present connection, and is done once that has ended."""
        self._is_disconnecting = False
        self._turns = TurnQueue(backend.concurrency)
        self._awaited: list[_Call[Any]] = []
        """The calls that a caller still waits for, oldest first."""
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
        A call that was broken off for another call's fault is made once more.
        """
        timeout, may_repeat = timeout or self._timeout, True
        while True:
            try:
                call = self._start(work, kind, timeout)
            except StoreError:
                self._stats.count("store_errors", label=name)
                on_failure()
                raise
            started = time.monotonic()
            end = call.deadline.wait(call.result, partial(self._renew_from, call), self._probe)
            answered, was_prompt = end is CallEnd.ANSWERED, time.monotonic() - started < timeout
            error = call.result.exception() if answered else TimeoutError(f"no answer within {timeout:g} s")
            was_connected = self._finish(name, call, end, error)
            if error is None:
                return call.result.result()
            if isinstance(error, UnsupportedError):
                on_failure()
                raise error
            if isinstance(error, StoreBusyError):
                self._stats.count("store_errors", label=name)
                on_failure()
                raise StoreBusyError(f"The {self._backend.name} store failed in {name}: {error}") from error
            if was_connected or not may_repeat or not self._wait_to_repeat(call):
                break
            if has_succeeded(call.result):  # It ended while the connection was being shut.
                return call.result.result()
            may_repeat = False
        self._stats.count("store_errors", label=name)
        call.disconnected.add_done_callback(lambda _: call.result.add_done_callback(lambda _: on_failure()))
        failure = BackendCallError if answered and was_connected and was_prompt else StoreError
        raise failure(f"The {self._backend.name} store failed in {name}: {_describe(error)}") from error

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

    def _start(self, work: Callable[[], T], kind: CallKind, timeout: float) -> _Call[T]:
        """Starts a call when its turn comes."""
        store = f"The {self._backend.name} store"
        with self._changed:
            if self._breaker.is_suspended(kind):
                raise StoreError(f"{store} is unavailable: its {kind.value}s keep stalling")
            if not self._wait_for_turn(kind):
                if self.up:
                    self._breaker.call_stalled(kind, "it is busy with calls that were given up on")
                elif self._is_disconnecting:
                    self._breaker.trip(self.problem)
            if not self.up:
                raise StoreError(f"{store} is unavailable: {self.problem}")
            if self._call_threads.full:
                raise StoreError(f"{store} is busy with earlier calls.")
            deadline = ProgressDeadline(work, timeout)
            result = self._call_threads.submit(partial(self._run, work, kind, self._disconnected))
            self._turns.start(kind)
            self._awaited.append(_Call(kind, deadline, result, self._disconnected))
            return self._awaited[-1]

    def _wait_for_turn(self, kind: CallKind) -> bool:
        """Waits until the call can start or must fail. Returns False if `timeout` passed before that.

        The time behind transfers that are still awaited does not count, since each has its own deadline.
        """
        turn = self._turns.join(kind)
        try:
            while self._must_wait(turn):
                if self._is_transferring():
                    self._changed.wait()
                elif not self._changed.wait_for(
                    lambda: not self._must_wait(turn) or self._is_transferring(), self._timeout
                ):
                    return False
            return True
        finally:
            self._turns.leave(turn)
            self._changed.notify_all()

    def _must_wait(self, turn: Turn) -> bool:
        if not self.up:
            return self._is(BreakerState.CONNECTING)
        # Behind calls that were all given up on, a place that is kept free might be the last for ever.
        return not self._turns.is_due(turn, may_keep_places=self._is_transferring())

    def _is_transferring(self) -> bool:
        return self.up and any(call.kind is not CallKind.CONTROL for call in self._awaited)

    def _run(self, work: Callable[[], T], kind: CallKind, disconnected: Future[None]) -> T:
        """Runs on a call thread. A call keeps its turn until it returns, even if it was given up on."""
        try:
            if disconnected.done():
                raise StoreError("the connection was shut")
            return work()
        finally:
            with self._changed:
                self._turns.end(kind)
                self._changed.notify_all()

    def _probe(self, keys: Sequence[Key]) -> Future[Any] | None:
        """Starts a lookup that only shows whether the store answers."""
        with self._changed:
            if not self.up or self._call_threads.full:
                return None
            lookup = partial(self._backend.exists, keys)
            return self._call_threads.submit(partial(self._run, lookup, CallKind.CONTROL, self._disconnected))

    def _renew_from(self, call: _Call[Any]) -> None:
        """Counts a call's progress for the later calls too, which may be queued behind it on the link."""
        with self._changed:
            for behind in self._awaited[self._awaited.index(call) :]:
                behind.deadline.renew()

    def _finish(self, name: str, call: _Call[Any], end: CallEnd, error: BaseException | None) -> bool:
        """Tells the breaker how a call ended. Returns whether its connection was sound until then."""
        with self._changed:
            was_connected = self.up and call.disconnected is self._disconnected
            if error is None or isinstance(error, UnsupportedError | StoreBusyError):
                self._renew_from(call)
                self._breaker.call_succeeded(call.kind)
            elif was_connected:
                problem = f"{name}: {_describe(error)}"
                if end is CallEnd.STALLED:
                    self._breaker.call_stalled(call.kind, problem)
                elif end is CallEnd.TOO_LARGE:
                    self._breaker.call_was_too_large(problem)
                else:
                    self._breaker.call_failed(problem)
            self._awaited.remove(call)
            self._changed.notify_all()
            return was_connected

    def _wait_to_repeat(self, call: _Call[Any]) -> bool:
        """Waits for the next connection, and returns whether a call that was broken off can use it."""
        if call.kind is not CallKind.WRITE and call.deadline.silent_seconds > self._timeout / 2:
            return False  # It may have stalled too, and a request would wait out a second timeout.
        with self._changed:
            self._changed.wait_for(lambda: not self._is(BreakerState.CONNECTING), self._timeout)
            return self.up and call.disconnected.done() and call.result.done()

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
        self._is_disconnecting = True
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
            self._is_disconnecting = False
            disconnected.set_result(None)
            return

    def _pause_if_down(self) -> None:
        with self._changed:
            if self._is(BreakerState.DOWN):
                self._changed.wait_for(lambda: self._is(BreakerState.STOPPED), self._backoff.next_pause())

    def _log_failure(self, step: str, error: Exception) -> None:
        name = self._backend.name
        log.fault("The %s store failed to %s: %s", name, step, _describe(error), subject=(name, step))


def _describe(error: BaseException) -> str:
    plain = isinstance(error, KVPoolError | OSError) and str(error)
    return str(error) if plain else f"{type(error).__name__}: {error}"
