"""Calls to a backend, with deadlines, a circuit breaker and reconnection.

A caller never enters the backend: it waits while a runner thread does, so it can give up. Runners are
daemons, started on demand. One keeper thread makes every call to `connect`, `disconnect` and `close`. One
condition guards the state and the admission of transfers.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from enum import Enum
from queue import SimpleQueue
from typing import Any, TypeVar

from kvpool.backend import Backend
from kvpool.errors import KVPoolError, StoreError, UnsupportedError
from kvpool.store import Role
from kvpool.utils.log import RateLimitedLogger

T = TypeVar("T")

ERRORS_TO_OPEN = 3
"""So many errors in a row open the breaker. One timeout does, and so does a failure to connect."""
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0
MAX_RUNNERS = 256
"""Bounds the threads lost to a backend whose calls never return."""
START_SECONDS = 5.0
"""How much longer than `timeout` opening waits for the first connection."""
CLOSE_SECONDS = 4.0

log = RateLimitedLogger(__name__)


class BreakerState(Enum):
    UP = "up"
    CONNECTING = "connecting"
    """After a lone error. Calls wait for the outcome."""
    DOWN = "down"
    """The breaker is open: calls fail at once."""
    CLOSED = "closed"


class CallKind(Enum):
    CONTROL = "control"
    """Never waits for a transfer."""
    READ = "read"
    WRITE = "write"
    """Starts only while no read is waiting."""


class BackendSupervisor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stats = backend.client.stats
        self._timeout = backend.client.settings.timeout
        self._changed = threading.Condition()
        self._state = BreakerState.CONNECTING
        self._disconnected: Future[None] = Future()
        """Stands for the present connection, and is done once that has been shut."""
        self.problem = f"it has not answered within {self._timeout + START_SECONDS:g} s"
        self._errors = 0
        self._transfers = self._waiting_reads = 0
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._runners = self._busy = 0
        self._keeper = threading.Thread(target=self._keep, name=f"kvpool-{backend.name}", daemon=True)
        self._keeper.start()
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._state is not BreakerState.CONNECTING, self._timeout + START_SECONDS
            ):
                self._enter(BreakerState.DOWN)

    @property
    def up(self) -> bool:
        return self._state is BreakerState.UP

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
        `work`. That can be long after this has raised.
        """
        timeout = timeout or self._timeout
        result: Future[T] = Future()
        try:
            disconnected = self._start(work, kind, result)
        except StoreError:
            self._stats.count("store_errors", label=name)
            on_failure()
            raise
        late = not wait([result], timeout).done
        error = TimeoutError(f"no answer within {timeout:g} s") if late else result.exception()
        with self._changed:
            self._transfers -= kind is not CallKind.CONTROL
            self._changed.notify_all()
            if error is None or isinstance(error, UnsupportedError):
                self._errors = 0
            elif self.up and disconnected is self._disconnected:
                self._errors += ERRORS_TO_OPEN if late else 1
                self.problem = f"{name}: {_describe(error)}"
                self._enter(BreakerState.DOWN if self._errors >= ERRORS_TO_OPEN else BreakerState.CONNECTING)
        if error is None:
            return result.result()
        if isinstance(error, UnsupportedError):
            on_failure()
            raise error
        self._stats.count("store_errors", label=name)
        disconnected.add_done_callback(lambda _: result.add_done_callback(lambda _: on_failure()))
        raise StoreError(f"The {self._backend.name} store failed in {name}: {_describe(error)}") from error

    def close(self) -> None:
        with self._changed:
            if self._state is BreakerState.CLOSED:
                return
            self.problem = "it is closed"
            self._enter(BreakerState.CLOSED)
            for _ in range(self._runners):
                self._tasks.put(None)
        self._keeper.join(CLOSE_SECONDS)

    def _start(self, work: Callable[[], T], kind: CallKind, result: Future[T]) -> Future[None]:
        def may_go() -> bool:
            if not self.up or kind is CallKind.CONTROL:
                return self._state is not BreakerState.CONNECTING
            ahead = self._waiting_reads if kind is CallKind.WRITE else 0
            return self._transfers + ahead < self._backend.concurrency

        def run() -> None:
            settle: Callable[[Any], None]
            try:
                if disconnected.done():
                    raise StoreError("the connection was shut")
                outcome: Any = work()
            except BaseException as error:
                settle, outcome = result.set_exception, error
            else:
                settle = result.set_result
            with self._changed:
                self._busy -= 1
            settle(outcome)

        with self._changed:
            self._waiting_reads += kind is CallKind.READ
            admitted = self._changed.wait_for(may_go, self._timeout)
            self._waiting_reads -= kind is CallKind.READ
            if not self.up:
                raise StoreError(f"The {self._backend.name} store is unavailable: {self.problem}")
            if not admitted or self._busy == MAX_RUNNERS:
                self._changed.notify_all()
                raise StoreError(f"The {self._backend.name} store is busy with earlier calls.")
            if self._busy == self._runners:
                threading.Thread(target=self._run, name=f"{self._keeper.name}-call", daemon=True).start()
                self._runners += 1
            self._busy += 1
            self._transfers += kind is not CallKind.CONTROL
            disconnected = self._disconnected
            self._tasks.put(run)
            return disconnected

    def _run(self) -> None:
        while task := self._tasks.get():
            task()
            del task

    def _enter(self, state: BreakerState) -> None:
        if self._state is BreakerState.CLOSED:
            return
        name = self._backend.name
        if (
            state is BreakerState.DOWN and self._backend.client.role is not Role.TOOL
        ):  # A command shows its error.
            log.fault("The %s store is unavailable, so requests are recomputed: %s", name, self.problem)
        elif state is BreakerState.UP and self._state is BreakerState.DOWN:
            log.info("The %s store answers again.", name)
        if state in (BreakerState.UP, BreakerState.DOWN):
            self._stats.set("breaker_open", int(state is BreakerState.DOWN))
        self._state = state
        self._changed.notify_all()

    def _keep(self) -> None:
        pause = FIRST_PAUSE
        while self._state is not BreakerState.CLOSED:
            try:
                self._backend.connect()
            except Exception as error:
                with self._changed:
                    self.problem = _describe(error)
                    self._enter(BreakerState.DOWN)
            else:
                since = time.monotonic()
                with self._changed:
                    self._enter(BreakerState.UP)
                    self._changed.wait_for(lambda: not self.up)
                if time.monotonic() - since > 2 * self._timeout:
                    pause = FIRST_PAUSE
            disconnected, self._disconnected = self._disconnected, Future()
            if self._attempt(self._backend.disconnect):
                disconnected.set_result(None)
            with self._changed:
                if self._state is BreakerState.DOWN:
                    self._changed.wait_for(lambda: self._state is BreakerState.CLOSED, pause)
                    pause = min(2 * pause, LONGEST_PAUSE)
        self._attempt(self._backend.close)

    def _attempt(self, step: Callable[[], None]) -> bool:
        try:
            step()
        except Exception as error:
            log.fault("The %s store failed to %s: %s", self._backend.name, step.__name__, _describe(error))
            return False
        return True


def _describe(error: BaseException) -> str:
    plain = isinstance(error, KVPoolError | OSError) and str(error)
    return str(error) if plain else f"{type(error).__name__}: {error}"
