"""The life of each encoding that an engine takes from the pool.

One `EncodingTransfer` per item serves every request that has an `EncodingClaim` on it. Each claim has its own
deadlines, and a transfer that is not yet prefetched ends as its last claim does. All of this belongs to the
scheduler's thread. It reads no clock and calls no store: its owner feeds it events, and carries out what it
asks for.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

from kvpool.config import Settings, format_size
from kvpool.connector.encoder.storage import EncodingManifest
from kvpool.connector.job_tracker import JobTracker
from kvpool.keys import ChunkKey
from kvpool.transfer import JobResult
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.released_paths import keep_released_names
from kvpool.utils.stats import StatsRecorder

log = RateLimitedLogger(__name__)

RECORD_SECONDS = 60.0
MAX_RECORDS = 4096
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.005, 0.1


class TransferState(Enum):
    """Where an encoding stands on its way from the pool to the model."""

    WAITING = "waiting"
    """For a lookup, or for the producer."""
    AVAILABLE = "available"
    """The pool had it when it was looked up."""
    LOADING = "loading"
    READY = "ready"
    """Every rank has prefetched it, verified, and a request needs it."""
    RESIDENT = "resident"
    """Every rank has prefetched it, and no request needs it."""
    UNAVAILABLE = "unavailable"
    """Not in the pool and not worth waiting for, or no room to prefetch it."""
    EXPIRED = "expired"
    """A deadline passed, or a resident item gave way to another."""
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDS = frozenset(
    {TransferState.UNAVAILABLE, TransferState.EXPIRED, TransferState.FAILED, TransferState.CANCELLED}
)
MOVES = {
    TransferState.WAITING: {TransferState.AVAILABLE, *ENDS},
    TransferState.AVAILABLE: {TransferState.LOADING, TransferState.UNAVAILABLE, TransferState.CANCELLED},
    TransferState.LOADING: {
        TransferState.READY,
        TransferState.EXPIRED,
        TransferState.FAILED,
        TransferState.CANCELLED,
    },
    TransferState.READY: {TransferState.RESIDENT},
    TransferState.RESIDENT: {TransferState.READY, TransferState.EXPIRED, TransferState.CANCELLED},
}


@dataclass(eq=False)
class EncodingTransfer:
    """One encoding's way from the pool into each rank's host memory."""

    chunk_key: ChunkKey
    rows: int
    began: float
    state: TransferState = TransferState.WAITING
    claims: set["EncodingClaim"] = field(default_factory=set)
    asked: float | None = None
    """When the lookup under way began."""
    next_lookup: float = 0.0
    manifest: EncodingManifest | None = None
    prefetch_job: int | None = None
    """The job that prefetches it on the workers, for as long as it counts against the budget."""

    @property
    def size(self) -> int:
        return self.manifest.size if self.manifest else 0


@dataclass(eq=False)
class EncodingClaim:
    """One request's need for one item."""

    transfer: EncodingTransfer
    producer_deadline: float | None
    """None if no producer is expected."""
    can_encode: bool
    prefetch_deadline: float | None = None
    end: TransferState | None = None

    @property
    def state(self) -> TransferState:
        return self.end or self.transfer.state


@dataclass(frozen=True)
class PrefetchEncodingJob:
    """Asks every rank to keep this encoding, verified, in host memory until it is released."""

    id: int
    chunk_key: ChunkKey
    manifest: EncodingManifest


class TransferLifecycle:
    """Moves each transfer through `MOVES`, within the deadlines and the budget of host memory."""

    def __init__(self, settings: Settings, jobs: JobTracker, stats: StatsRecorder) -> None:
        self._settings, self._jobs, self._stats = settings, jobs, stats
        self.transfers: dict[ChunkKey, EncodingTransfer] = {}
        self.records: OrderedDict[ChunkKey, tuple[TransferState, float]] = OrderedDict()
        """How and when transfers ended, oldest first."""
        self.used_bytes = 0
        self._waiting: dict[EncodingTransfer, None] = {}
        self._resident: OrderedDict[EncodingTransfer, None] = OrderedDict()
        self._resident_bytes = 0
        self._prefetches: list[PrefetchEncodingJob] = []
        self._releases: list[int] = []
        self._now = 0.0

    def state_of(self, chunk_key: ChunkKey) -> TransferState | None:
        if transfer := self.transfers.get(chunk_key):
            return transfer.state
        return self.records[chunk_key][0] if chunk_key in self.records else None

    # Events from requests.

    def claim(
        self, chunk_key: ChunkKey, rows: int, now: float, *, waits: bool, can_encode: bool
    ) -> EncodingClaim:
        self._now = now
        if (transfer := self.transfers.get(chunk_key)) is None:
            transfer = self.transfers[chunk_key] = EncodingTransfer(chunk_key, rows, now)
            self._waiting[transfer] = None
        claim = EncodingClaim(
            transfer, now + self._settings.encoder.wait_timeout if waits else None, can_encode
        )
        transfer.claims.add(claim)
        if transfer.state is TransferState.RESIDENT:
            self._move(transfer, TransferState.READY)
        return claim

    def advance(self, claim: EncodingClaim, now: float, *, urgent: bool = True) -> None:
        """Loads the item if it can. The deadlines for room and for the load run only while it is `urgent`."""
        self._now = now
        if claim.state is TransferState.AVAILABLE:
            self._load(claim.transfer)
        if not urgent or claim.state not in (TransferState.AVAILABLE, TransferState.LOADING):
            claim.prefetch_deadline = None
        elif claim.prefetch_deadline is None:
            # A request that would fail has nothing to gain from giving up early.
            patience = max(self._settings.hold_timeout, 0 if claim.can_encode else self._settings.job_timeout)
            claim.prefetch_deadline = now + patience
        elif now >= claim.prefetch_deadline:
            self.drop(
                claim,
                TransferState.EXPIRED if claim.state is TransferState.LOADING else TransferState.UNAVAILABLE,
            )

    def drop(self, claim: EncodingClaim, end: TransferState = TransferState.CANCELLED) -> None:
        if claim.end:
            return
        claim.end, transfer = end, claim.transfer
        transfer.claims.remove(claim)
        if not transfer.claims:
            self._move(transfer, TransferState.RESIDENT if transfer.state is TransferState.READY else end)

    def clear(self) -> None:
        """Cancels everything, for the weights may have changed."""
        for transfer in list(self.transfers.values()):
            self._drop_all(transfer, TransferState.CANCELLED)
            if transfer.state is TransferState.RESIDENT:
                self._move(transfer, TransferState.CANCELLED)

    # Events from the store and the workers. Any of them may be late or repeated.

    def looked_up(
        self, transfer: EncodingTransfer, manifest: EncodingManifest | None, now: float, failed: bool
    ) -> None:
        self._now, asked = now, transfer.asked
        if transfer.state is not TransferState.WAITING or asked is None:
            return
        transfer.asked = None
        if manifest:
            transfer.manifest = manifest
            self._move(transfer, TransferState.AVAILABLE)
            return
        transfer.next_lookup = now + min(max((now - transfer.began) / 8, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        for claim in list(transfer.claims):
            deadline = claim.producer_deadline
            # Only a lookup that began after the deadline shows that the producer has missed it.
            overdue = deadline is None or asked >= deadline
            if failed and (overdue or claim.can_encode):
                self.drop(claim, TransferState.FAILED)
            elif overdue:
                self.drop(claim, TransferState.UNAVAILABLE if deadline is None else TransferState.EXPIRED)

    def _on_prefetched(self, transfer: EncodingTransfer, result: JobResult) -> None:
        if transfer.state is not TransferState.LOADING:
            return
        if result.ok:
            self._stats.observe("load_seconds", result.seconds)
            self._move(transfer, TransferState.READY)
        else:
            self._stats.count("failures", label="load")
            self._drop_all(transfer, TransferState.FAILED)

    # What it asks for.

    def take_lookups(self, now: float) -> list[EncodingTransfer]:
        """Lets time pass. The caller owes one `looked_up` for each transfer returned."""
        self._now = now
        self._forget_records()
        due = []
        for transfer in list(self._waiting):
            if transfer.asked is None:
                if now >= transfer.next_lookup:
                    transfer.asked = now
                    due.append(transfer)
            elif now >= transfer.asked + self._settings.lookup_timeout:
                for claim in list(transfer.claims):
                    if claim.can_encode or now >= (claim.producer_deadline or 0):
                        self.drop(claim, TransferState.EXPIRED)
        return due

    def take_jobs(self) -> tuple[list[int], list[PrefetchEncodingJob]]:
        """Returns the prefetches to release and those to start. One that was cancelled at once is in both."""
        jobs = self._releases, self._prefetches
        self._releases, self._prefetches = [], []
        return jobs

    def _load(self, transfer: EncodingTransfer) -> None:
        assert transfer.manifest is not None
        budget, size = self._settings.encoder.resident_memory, transfer.size
        if size > budget:
            log.fault(
                "kvpool cannot load an encoding of %s. Raise encoder.resident_memory.", format_size(size)
            )
            self._drop_all(transfer, TransferState.UNAVAILABLE)
        elif self.used_bytes - self._resident_bytes + size <= budget:
            while self.used_bytes + size > budget:
                self._move(next(iter(self._resident)), TransferState.EXPIRED)
            transfer.prefetch_job = self._jobs.open(partial(self._on_prefetched, transfer))
            self._prefetches.append(
                PrefetchEncodingJob(transfer.prefetch_job, transfer.chunk_key, transfer.manifest)
            )
            self._reserve(size)
            self._move(transfer, TransferState.LOADING)
            for claim in transfer.claims:
                claim.prefetch_deadline = None

    def _drop_all(self, transfer: EncodingTransfer, end: TransferState) -> None:
        for claim in list(transfer.claims):
            self.drop(claim, end)

    def _move(self, transfer: EncodingTransfer, state: TransferState) -> None:
        assert state in MOVES[transfer.state], f"A transfer cannot go from {transfer.state} to {state}."
        self._waiting.pop(transfer, None)
        if transfer.state is TransferState.RESIDENT:
            del self._resident[transfer]
            self._resident_bytes -= transfer.size
        transfer.state = state
        if state is TransferState.RESIDENT:
            self._resident[transfer] = None
            self._resident_bytes += transfer.size
        elif state in ENDS:
            if transfer.prefetch_job is not None:
                self._releases.append(transfer.prefetch_job)
                self._reserve(-transfer.size)
                transfer.prefetch_job = None
            del self.transfers[transfer.chunk_key]
            self.records.pop(transfer.chunk_key, None)
            self.records[transfer.chunk_key] = state, self._now
            self._forget_records()

    def _reserve(self, size: int) -> None:
        self.used_bytes += size
        self._stats.set("resident_bytes", self.used_bytes)

    def _forget_records(self) -> None:
        records = self.records
        while records and (
            len(records) > MAX_RECORDS or next(iter(records.values()))[1] + RECORD_SECONDS <= self._now
        ):
            records.popitem(last=False)


keep_released_names(__name__)
