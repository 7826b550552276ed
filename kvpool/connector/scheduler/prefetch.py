"""Holds, on the scheduler's side: a hit is promised only once every rank has its bytes in host memory."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import partial

from kvpool.connector.scheduler.context import Context
from kvpool.connector.scheduler.state import AdmissionState, PendingPrefetch
from kvpool.keys import ChunkKey
from kvpool.transfer import JobResult, PrefetchJob


class PrefetchStatus(Enum):
    YES = auto()
    NOT_YET = auto()
    NO = auto()
    """Not within the budget or the deadline."""
    FAILED = auto()
    """An object is gone or damaged."""


class PrefetchManager:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._settings = context.plan.settings
        self.used = 0

    def longest(self, start: int, end: int) -> int:
        """The last boundary up to `end` whose hit fits in the whole budget."""
        cost = partial(self._context.load_bytes, start)
        return start + bisect_right(range(start + 1, end + 1), self._settings.hold_memory, key=cost)

    def secure(self, attempt: AdmissionState, start: int, end: int, now: float) -> PrefetchStatus:
        """Starts or follows the hold for a hit. The hold may begin before `start`, if the local hit grew."""
        hold = attempt.hold
        if hold and (hold.start > start or hold.end != end):
            self.release(attempt)
            hold = None
        if hold is None:
            return PrefetchStatus.NO if attempt.gave_up_holding else self._start(attempt, start, end, now)
        if hold.ok:
            return PrefetchStatus.YES
        if hold.ok is None and now < hold.deadline:
            return PrefetchStatus.NOT_YET
        self.release(attempt)
        attempt.gave_up_holding = True
        return PrefetchStatus.NO if hold.ok is None else PrefetchStatus.FAILED

    def release(self, attempt: AdmissionState) -> None:
        if attempt.hold:
            self._context.jobs.releases.append(attempt.hold.job)
            self.used -= attempt.hold.size
            attempt.hold = None

    def _start(self, attempt: AdmissionState, start: int, end: int, now: float) -> PrefetchStatus:
        context, size = self._context, self._context.load_bytes(start, end)
        if self.used + size > self._settings.hold_memory:
            if attempt.wants_hold_since is None:
                attempt.wants_hold_since = now
            # Where an ordinary load is safe, it is better than waiting for others to use their holds.
            waits = context.plan.must_hold and now < attempt.wants_hold_since + self._settings.hold_timeout
            return PrefetchStatus.NOT_YET if waits else PrefetchStatus.NO
        hold = attempt.hold = PendingPrefetch(start, end, size, now + self._settings.hold_timeout)

        def ended(report: JobResult) -> None:
            hold.ok, hold.seconds = report.ok, report.seconds

        hold.job = context.ledger.open(ended)
        self.used += size
        context.jobs.holds.append(PrefetchJob(hold.job, chunk_keys_to_load(context, attempt, start, end)))
        return PrefetchStatus.NOT_YET


def chunk_keys_to_load(
    context: Context, attempt: AdmissionState, start: int, end: int
) -> Mapping[int, Sequence[ChunkKey]]:
    assert attempt.lookup is not None
    chunk_keys, first = attempt.lookup.chunk_keys, attempt.lookup.first
    return {
        group: chunk_keys[need.chunks(start, end).start - first : end - first]
        for group, need in context.needs.items()
    }
