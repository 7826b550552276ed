"""Shares a backend's `concurrency` between reads and writes, so that neither starves the other."""

from collections import Counter, deque
from dataclasses import dataclass
from enum import Enum


class CallKind(Enum):
    """Decides which other calls a call waits for."""

    CONTROL = "control"
    """Moves no objects, and never waits for a transfer."""
    READ = "read"
    WRITE = "write"


@dataclass(frozen=True, eq=False)
class Turn:
    """One call's claim to enter the backend."""

    kind: CallKind


class TurnQueue:
    """Decides which waiting transfer enters the backend next.

    It has no thread and no lock. `BackendSupervisor` uses it while it holds its own lock.
    """

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self.waiting: list[Turn] = []
        self._running = Counter[CallKind]()
        self._recent = deque[CallKind](maxlen=2 * concurrency)
        """The directions of the latest transfers to start."""

    def join(self, kind: CallKind) -> Turn:
        turn = Turn(kind)
        if kind is not CallKind.CONTROL:
            self.waiting.append(turn)
        return turn

    def is_due(self, turn: Turn, may_keep_place: bool) -> bool:
        """Returns whether this call may start now."""
        if turn.kind is CallKind.CONTROL:
            return True
        places = self._concurrency - (may_keep_place and self._is_place_kept_from(turn.kind))
        return turn is min(self.waiting, key=self._rank) and self._running.total() < places

    def leave(self, turn: Turn) -> None:
        """Ends the wait, whether or not the call starts."""
        if turn.kind is not CallKind.CONTROL:
            self.waiting.remove(turn)

    def start(self, kind: CallKind) -> None:
        if kind is not CallKind.CONTROL:
            self._running[kind] += 1
            self._recent.append(kind)

    def end(self, kind: CallKind) -> None:
        if kind is not CallKind.CONTROL:
            self._running[kind] -= 1

    def _rank(self, turn: Turn) -> tuple[int, bool]:
        """The direction with fewer calls running goes first. With as many, the two take turns."""
        return self._running[turn.kind], bool(self._recent) and self._recent[-1] is turn.kind

    def _is_place_kept_from(self, kind: CallKind) -> bool:
        """The last place is kept for the other direction while that is between two calls."""
        other = CallKind.WRITE if kind is CallKind.READ else CallKind.READ
        return self._running[kind] > 0 and not self._running[other] and other in self._recent
