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
        self._recent = deque[tuple[CallKind, int]](maxlen=2 * concurrency)
        """For each of the latest transfers to start: its direction, and how many of that then ran."""

    def join(self, kind: CallKind) -> Turn:
        turn = Turn(kind)
        if kind is not CallKind.CONTROL:
            self.waiting.append(turn)
        return turn

    def is_due(self, turn: Turn, may_keep_places: bool) -> bool:
        """Returns whether this call may start now."""
        if turn.kind is CallKind.CONTROL:
            return True
        kept = self._places_kept_from(turn.kind) if may_keep_places else 0
        return (
            turn is min(self.waiting, key=self._rank)
            and self._running.total() < self._concurrency
            and self._running[turn.kind] < self._concurrency - kept
        )

    def leave(self, turn: Turn) -> None:
        """Ends the wait, whether or not the call starts."""
        if turn.kind is not CallKind.CONTROL:
            self.waiting.remove(turn)

    def start(self, kind: CallKind) -> None:
        if kind is not CallKind.CONTROL:
            self._running[kind] += 1
            self._recent.append((kind, self._running[kind]))

    def end(self, kind: CallKind) -> None:
        if kind is not CallKind.CONTROL:
            self._running[kind] -= 1

    def _rank(self, turn: Turn) -> tuple[int, bool]:
        """The direction with fewer calls running goes first. With as many, the two take turns."""
        return self._running[turn.kind], bool(self._recent) and self._recent[-1][0] is turn.kind

    def _places_kept_from(self, kind: CallKind) -> int:
        """The other direction keeps the places that it used lately, up to half, while it is between calls."""
        used = max((running for direction, running in self._recent if direction is not kind), default=0)
        return min(used, self._concurrency // 2)
