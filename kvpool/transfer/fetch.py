"""Follows a load or a prefetch on one rank, and stops it when computing the rest would be quicker."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvpool.keys import ChunkKey
from kvpool.sharing.translation import ChunkOrigin
from kvpool.transfer.batches import BatchedJob
from kvpool.transfer.jobs import TOO_SLOW, FetchPlan
from kvpool.transfer.split import KeyBatch, SectionShare
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.pace import LinkPace

log = RateLimitedLogger(__name__)

LAG_SHARE = 0.02
"""A long fetch may fall behind computing by this share of the time that computing takes."""


class FetchLimits(NamedTuple):
    """The bounds within which one fetch runs."""

    timeout: float
    """How long it may make no progress."""
    lag_seconds: float
    """How far it may always fall behind computing, since a link needs time to get going."""
    smallest_batch: int
    largest_batch: int
    largest_shared_batch: Mapping[SectionShare, int]
    """In its place, for each section whose batches the replicas divide among them."""


class FetchJob(BatchedJob):
    """A job that takes chunks from the store. Those that lie in its plan's tier are timed on `pace`."""

    def __init__(
        self,
        job: int,
        parts: Sequence[KeyBatch],
        plan: FetchPlan,
        limits: FetchLimits,
        pace: LinkPace,
        nearest_pace: LinkPace,
    ) -> None:
        super().__init__(job, limits.timeout, parts, pace, limits.largest_batch)
        self.plan, self._nearest_pace = plan, nearest_pace
        self._limits = limits
        self._link_bytes -= sum(self._nearer_chunks(part) * part.share.chunk_bytes for part in parts)
        self._allowed_lag = max(limits.lag_seconds, LAG_SHARE * plan.compute_seconds)

    def pace_of(self, batch: KeyBatch) -> LinkPace:
        return self._nearest_pace if self._nearer_chunks(batch) else self._pace

    def origins_of(self, batch: KeyBatch) -> Mapping[ChunkKey, ChunkOrigin]:
        return self.plan.origins.get(batch.share.group, {})

    def note_lost(self, batch: KeyBatch, chunk: int) -> None:
        """Ends the job before this chunk of the batch, which the store lacks."""
        log.fault("A kvpool object was evicted or found damaged after its lookup, which costs a recompute.")
        row = batch.rows[chunk]
        with self._lock:
            self._lost.append(batch.chunk_keys[row])
            useful = (part.before(row if self.plan.keeps_part else 0) for part in self._left.values())
            self._left = {part.share: part for part in useful if part.rows}

    def enforce_deadlines(self) -> None:
        """Stops the job if it has stalled, or has fallen behind computing."""
        super().enforce_deadlines()
        if self.ok and self.plan.compute_seconds < math.inf and self._is_too_slow():
            self.stop(TOO_SLOW)

    def _is_too_slow(self) -> bool:
        # All jobs' bytes count: in a queue, this one would wait as long for the others to be computed.
        now, start = self._pace.read(), self._pace_at_start
        busy = now.busy_seconds - start.busy_seconds
        at_most_moved = now.bytes_moved - start.bytes_moved + now.bytes_under_way
        if busy - self.plan.compute_seconds * at_most_moved / self._link_bytes <= self._allowed_lag:
            return False
        if self.plan.keeps_part:
            return True
        bytes_left = self.size - sum(batch.size for batch in self._finished)
        return bytes_left * busy > self.plan.compute_seconds * at_most_moved

    def _nearer_chunks(self, part: KeyBatch) -> int:
        return max(self.plan.nearer_chunks.get(part.share.group, 0) - part.rows.start, 0)

    def _batch_bytes(self, part: KeyBatch) -> int:
        largest = self._limits.largest_shared_batch.get(part.share, self._largest_batch)
        size = self.pace_of(part).batch_bytes(largest)
        if self.plan.compute_seconds < math.inf and not self._nearer_chunks(part):
            # Bytes under way count as moved, so a large batch would hide a slow link for too long.
            size = min(size, int(self._link_bytes * self._allowed_lag / (2 * self.plan.compute_seconds)))
        size = min(max(size, self._limits.smallest_batch), largest)
        return min(size, self._nearer_chunks(part) * part.share.chunk_bytes or size)
