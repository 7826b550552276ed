"""Prefetches: a hit is promised only once every rank has its verified bytes in host memory.

They serve engines on which a failed load would fail its request, and layer-wise loads, which have no way to
fail. The settings call them holds: `hold_memory` is their budget, and `hold_timeout` their deadline.
"""

from bisect import bisect_right
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import KVPoolConnectorMetadata
from kvpool.connector.scheduler.state import AdmissionState, HitOffer, PendingPrefetch
from kvpool.store import Store, capabilities_of
from kvpool.transfer import FetchPlan, JobResult, PrefetchJob


class PrefetchStatus(Enum):
    """How the prefetch of a hit stands."""

    READY = auto()
    PENDING = auto()
    UNAVAILABLE = auto()
    """It has found no room in the budget."""


class PrefetchManager:
    """Starts and releases prefetch jobs, within the budget of host memory that each rank has for them."""

    def __init__(self, pool_config: ConnectorConfig, store: Store, jobs: JobTracker) -> None:
        self._settings, self._is_required = pool_config.settings, pool_config.requires_prefetch
        self._leases_in_place = self._is_required and capabilities_of(self._settings).leases_in_place
        self._store, self._jobs = store, jobs
        self.used_bytes = 0
        self._to_start: list[PrefetchJob] = []
        self._to_release: list[int] = []

    @property
    def has_releases(self) -> bool:
        return bool(self._to_release)

    def longest_hit(self, layout: ChunkLayout, start: int, end: int, nearest_end: int | None) -> int:
        """Returns the last boundary up to `end` whose hit can be prefetched.

        The nearest tier has the chunks before `nearest_end`. That is None if the hit cannot be used where it
        lies, because its objects have to be put together.
        """
        cost = partial(layout.load_bytes, start)
        if cost(end) <= self._settings.hold_memory:
            return end
        budget = self._settings.hold_memory if nearest_end is None else self._budget(layout)
        fits = start + bisect_right(range(start + 1, end + 1), budget, key=cost)
        return max(fits, nearest_end or 0) if self._leases_in_place else fits

    def status(self, admission: AdmissionState, offer: HitOffer) -> PrefetchStatus | None:
        """Returns how the prefetch for a hit stands, or None if it has none. One for another hit is released.

        A prefetch may begin earlier than the hit, if the local hit has grown.
        """
        if admission.prefetch and (
            admission.prefetch.start > offer.start or admission.prefetch.end != offer.end
        ):
            self.release(admission)
        if admission.prefetch is None:
            return None
        return PrefetchStatus.READY if admission.prefetch.is_ready else PrefetchStatus.PENDING

    def start(
        self,
        admission: AdmissionState,
        offer: HitOffer,
        plan: FetchPlan,
        on_end: Callable[[PendingPrefetch, JobResult], None],
        now: float,
    ) -> PrefetchStatus:
        """Starts the prefetch for a hit, if the budget has room for it."""
        assert admission.lookup is not None
        if not self._has_room(admission.lookup.layout, offer.size):
            if admission.prefetch_wanted_since is None:
                admission.prefetch_wanted_since = now
            # Where an ordinary load is safe, it is better than waiting for others to use their prefetches.
            waits = self._is_required and now < admission.prefetch_wanted_since + self._settings.hold_timeout
            return PrefetchStatus.PENDING if waits else PrefetchStatus.UNAVAILABLE
        prefetch = admission.prefetch = PendingPrefetch(offer.start, offer.end, offer.size)
        prefetch.job = self._jobs.open(partial(on_end, prefetch))
        self.used_bytes += offer.size
        chunk_keys = admission.lookup.chunk_keys_to_load(offer.start, offer.end)
        self._to_start.append(PrefetchJob(prefetch.job, chunk_keys, plan))
        return PrefetchStatus.PENDING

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

    def _has_room(self, layout: ChunkLayout, size: int) -> bool:
        if self.used_bytes + size <= self._settings.hold_memory:
            return True
        return self._leases_in_place and (
            not self.used_bytes or self.used_bytes + size <= self._budget(layout)
        )

    def _budget(self, layout: ChunkLayout) -> int:
        """Returns a rank's bytes for all prefetches. Leases in place may pin half of the store's memory."""
        capacity = (self._store.info().capacity or 0) if self._leases_in_place else 0
        return max(self._settings.hold_memory, capacity * layout.load_bytes(0, 1) // (2 * layout.chunk_bytes))
