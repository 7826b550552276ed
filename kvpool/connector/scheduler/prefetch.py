"""Prefetches: a hit is promised only once every rank has its verified bytes in host memory.

They serve engines on which a failed load would fail its request, and layer-wise loads, which have no way to
fail. The settings call them holds: `hold_memory` is their budget, and `hold_timeout` their deadline.
"""

from bisect import bisect_right
from enum import Enum, auto
from functools import partial

from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import KVPoolConnectorMetadata
from kvpool.connector.scheduler.state import AdmissionState, HitOffer, PendingPrefetch
from kvpool.transfer import JobResult, PrefetchJob


class PrefetchStatus(Enum):
    """How the prefetch of a hit stands."""

    READY = auto()
    PENDING = auto()
    UNAVAILABLE = auto()
    """It does not fit the budget, or has missed its deadline."""
    FAILED = auto()
    """An object is gone or damaged."""


class PrefetchManager:
    """Starts and releases prefetch jobs, within the budget of host memory that each rank has for them."""

    def __init__(self, pool_config: ConnectorConfig, jobs: JobTracker) -> None:
        self._settings, self._is_required = pool_config.settings, pool_config.requires_prefetch
        self._jobs = jobs
        self.used_bytes = 0
        self._to_start: list[PrefetchJob] = []
        self._to_release: list[int] = []

    @property
    def has_releases(self) -> bool:
        return bool(self._to_release)

    def longest_hit(self, layout: ChunkLayout, start: int, end: int) -> int:
        """Returns the last boundary up to `end` whose hit fits in the whole budget."""
        cost = partial(layout.load_bytes, start)
        return start + bisect_right(range(start + 1, end + 1), self._settings.hold_memory, key=cost)

    def ensure(self, admission: AdmissionState, offer: HitOffer, now: float) -> PrefetchStatus:
        """Starts or follows the prefetch for a hit. It may begin earlier, if the local hit has grown."""
        if admission.prefetch and (
            admission.prefetch.start > offer.start or admission.prefetch.end != offer.end
        ):
            self.release(admission)
        if (prefetch := admission.prefetch) is None:
            return (
                PrefetchStatus.UNAVAILABLE
                if admission.gave_up_prefetch
                else self._start(admission, offer, now)
            )
        if prefetch.result and prefetch.result.ok:
            return PrefetchStatus.READY
        if prefetch.result is None and now < prefetch.deadline:
            return PrefetchStatus.PENDING
        self.release(admission)
        admission.gave_up_prefetch = True
        return PrefetchStatus.FAILED if prefetch.result else PrefetchStatus.UNAVAILABLE

    def release(self, admission: AdmissionState) -> None:
        """Has the ranks drop a prefetch that no load will use."""
        if prefetch := admission.prefetch:
            self._to_release.append(prefetch.job)
            self.used_bytes -= prefetch.size
            admission.prefetch = None

    def on_loaded(self, prefetch: PendingPrefetch) -> None:
        """Returns a prefetch's bytes to the budget. Its load has released them on the ranks."""
        self.used_bytes -= prefetch.size

    def add_jobs(self, metadata: KVPoolConnectorMetadata) -> None:
        metadata.prefetches, self._to_start = self._to_start, []
        metadata.releases, self._to_release = self._to_release, []

    def _start(self, admission: AdmissionState, offer: HitOffer, now: float) -> PrefetchStatus:
        assert admission.lookup is not None
        timeout = self._settings.hold_timeout
        if self.used_bytes + offer.size > self._settings.hold_memory:
            if admission.prefetch_wanted_since is None:
                admission.prefetch_wanted_since = now
            # Where an ordinary load is safe, it is better than waiting for others to use their prefetches.
            waits = self._is_required and now < admission.prefetch_wanted_since + timeout
            return PrefetchStatus.PENDING if waits else PrefetchStatus.UNAVAILABLE
        prefetch = admission.prefetch = PendingPrefetch(offer.start, offer.end, offer.size, now + timeout)
        prefetch.job = self._jobs.open(partial(_note_result, prefetch))
        self.used_bytes += offer.size
        self._to_start.append(
            PrefetchJob(prefetch.job, admission.lookup.chunk_keys_to_load(offer.start, offer.end))
        )
        return PrefetchStatus.PENDING


def _note_result(prefetch: PendingPrefetch, result: JobResult) -> None:
    prefetch.result = result
