"""Holds, on the scheduler's side: a hit is promised only once every rank has its bytes in host memory."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import partial

from kvpool.connector.scheduler.context import Context
from kvpool.connector.scheduler.state import Attempt, Holdback
from kvpool.keys import Stem
from kvpool.transfer import Hold, Report


class Held(Enum):
    YES = auto()
    NOT_YET = auto()
    NO = auto()
    """Not within the budget or the deadline."""
    FAILED = auto()
    """An object is gone or damaged."""


class Holds:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._settings = context.plan.settings
        self.used = 0

    def longest(self, start: int, end: int) -> int:
        """The last boundary up to `end` whose hit fits in the whole budget."""
        cost = partial(self._context.load_bytes, start)
        return start + bisect_right(range(start + 1, end + 1), self._settings.hold_memory, key=cost)

    def secure(self, attempt: Attempt, start: int, end: int, now: float) -> Held:
        """Starts or follows the hold for a hit. The hold may begin before `start`, if the local hit grew."""
        hold = attempt.hold
        if hold and (hold.start > start or hold.end != end):
            self.release(attempt)
            hold = None
        if hold is None:
            return Held.NO if attempt.gave_up_holding else self._start(attempt, start, end, now)
        if hold.ok:
            return Held.YES
        if hold.ok is None and now < hold.deadline:
            return Held.NOT_YET
        self.release(attempt)
        attempt.gave_up_holding = True
        return Held.NO if hold.ok is None else Held.FAILED

    def release(self, attempt: Attempt) -> None:
        if attempt.hold:
            self._context.jobs.releases.append(attempt.hold.job)
            self.used -= attempt.hold.size
            attempt.hold = None

    def _start(self, attempt: Attempt, start: int, end: int, now: float) -> Held:
        context, size = self._context, self._context.load_bytes(start, end)
        if self.used + size > self._settings.hold_memory:
            if attempt.wants_hold_since is None:
                attempt.wants_hold_since = now
            # Where an ordinary load is safe, it is better than waiting for others to use their holds.
            waits = context.plan.must_hold and now < attempt.wants_hold_since + self._settings.hold_timeout
            return Held.NOT_YET if waits else Held.NO
        hold = attempt.hold = Holdback(start, end, size, now + self._settings.hold_timeout)

        def ended(report: Report) -> None:
            hold.ok, hold.seconds = report.ok, report.seconds

        hold.job = context.ledger.open(ended)
        self.used += size
        context.jobs.holds.append(Hold(hold.job, stems_to_load(context, attempt, start, end)))
        return Held.NOT_YET


def stems_to_load(context: Context, attempt: Attempt, start: int, end: int) -> Mapping[int, Sequence[Stem]]:
    assert attempt.lookup is not None
    stems, first = attempt.lookup.stems, attempt.lookup.first
    return {
        group: stems[need.chunks(start, end).start - first : end - first]
        for group, need in context.needs.items()
    }
