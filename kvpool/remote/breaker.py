"""The circuit breaker's states, and the events that change them."""

from enum import Enum

from kvpool.store import Role, StoreContext
from kvpool.utils.log import RateLimitedLogger

ERRORS_TO_OPEN = 3
"""This many errors in a row open the breaker. One timeout opens it too, and so does a failure to connect."""

log = RateLimitedLogger(__name__)


class BreakerState(Enum):
    """Whether calls may reach the backend."""

    UP = "up"
    CONNECTING = "connecting"
    """The state at the start and after a single error. Calls wait for the outcome."""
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
        self.state = BreakerState.CONNECTING
        self.problem = ""
        """Why the store is not up, as the end of a sentence."""

    def connected(self) -> None:
        if self.state is BreakerState.DOWN:
            log.info("The %s store answers again.", self._name)
        self._enter(BreakerState.UP, self.problem)

    def call_succeeded(self) -> None:
        self._errors_in_a_row = 0

    def call_failed(self, problem: str, timed_out: bool) -> None:
        """Asks for a new connection, and opens the breaker after a timeout or too many errors."""
        self._errors_in_a_row += ERRORS_TO_OPEN if timed_out else 1
        if self._errors_in_a_row >= ERRORS_TO_OPEN:
            self.trip(problem)
        else:
            self._enter(BreakerState.CONNECTING, problem)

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
            self._context.stats.set("breaker_open", int(state is BreakerState.DOWN))
