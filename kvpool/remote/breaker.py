"""The circuit breaker's states, and the events that change them."""

import time
from collections import Counter
from enum import Enum

from kvpool.remote.turns import CallKind
from kvpool.store import Role, StoreContext
from kvpool.utils.log import RateLimitedLogger

ERRORS_TO_OPEN = 3
"""This many errors in a row open the breaker. One stall opens it too, and so does a failure to connect."""
LONGEST_SUSPENSION_TIMEOUTS = 20
"""In units of `timeout`: the longest that a direction is not tried while its transfers keep stalling."""

log = RateLimitedLogger(__name__)


class BreakerState(Enum):
    """Whether calls may reach the backend."""

    UP = "up"
    CONNECTING = "connecting"
    """At the start, after a single error, and after too large a batch. Calls wait for the outcome."""
    DOWN = "down"
    """The breaker is open: calls fail at once."""
    STOPPED = "stopped"
    """The store has been closed. No event leaves this state."""


class CircuitBreaker:
    """Tracks whether one store answers, and reports each outage in the log and the `breaker_open` gauge.

    It has no thread and no lock. `BackendSupervisor` reports the events while it holds its own lock.
    """

    def __init__(self, name: str, context: StoreContext) -> None:
        self._name = name
        self._context = context
        self._errors_in_a_row = 0
        self._stalls_in_a_row = Counter[CallKind]()
        self._suspended_until: dict[CallKind, float] = {}
        self.state = BreakerState.CONNECTING
        self.problem = ""
        """Why the store is not up, as the end of a sentence."""

    def connected(self) -> None:
        if self.state is BreakerState.DOWN:
            log.info("The %s store answers again.", self._name)
        self._enter(BreakerState.UP, self.problem)

    def is_suspended(self, kind: CallKind) -> bool:
        """Returns whether transfers in this direction fail at once, although the store may be up."""
        return kind in self._suspended_until and time.monotonic() < self._suspended_until[kind]

    def call_succeeded(self, kind: CallKind) -> None:
        self._errors_in_a_row = self._stalls_in_a_row[kind] = 0
        if self._suspended_until.pop(kind, None) is not None:
            self._set_gauge()

    def call_failed(self, problem: str) -> None:
        """Asks for a new connection, and opens the breaker after too many errors."""
        self._errors_in_a_row += 1
        if self._errors_in_a_row >= ERRORS_TO_OPEN:
            self.trip(problem)
        else:
            self._enter(BreakerState.CONNECTING, problem)

    def call_was_too_large(self, problem: str) -> None:
        """Asks for a new connection, which takes the call off the link. The store is slow, and not down."""
        self._enter(BreakerState.CONNECTING, problem)

    def call_stalled(self, kind: CallKind, problem: str) -> None:
        """Opens the breaker, and suspends a direction that stalls again, for twice as long each time.

        Connecting proves only that the store answers lookups. Without the suspension, one that completes no
        transfer would cost every request a timeout.
        """
        self._errors_in_a_row += ERRORS_TO_OPEN
        if kind is not CallKind.CONTROL:
            if earlier := self._stalls_in_a_row[kind]:
                timeouts = min(2**earlier, LONGEST_SUSPENSION_TIMEOUTS)
                self._suspended_until[kind] = time.monotonic() + timeouts * self._context.settings.timeout
            self._stalls_in_a_row[kind] += 1
        self.trip(problem)

    def trip(self, problem: str) -> None:
        """Opens the breaker."""
        self._enter(BreakerState.DOWN, problem)
        # A command shows the error itself.
        if self.state is BreakerState.DOWN and self._context.role is not Role.TOOL:
            name = self._name
            log.fault(
                "The %s store is unavailable, so requests are recomputed: %s", name, problem, subject=name
            )

    def stop(self) -> None:
        self._enter(BreakerState.STOPPED, "it is closed")

    def _enter(self, state: BreakerState, problem: str) -> None:
        if self.state is BreakerState.STOPPED:
            return
        self.state, self.problem = state, problem
        if state in (BreakerState.UP, BreakerState.DOWN):
            self._set_gauge()

    def _set_gauge(self) -> None:
        is_open = self.state is BreakerState.DOWN or bool(self._suspended_until)
        self._context.stats.set("breaker_open", int(is_open))
