"""The receiving threads, which load KV: lease objects, copy them into blocks, and release them.

A prefetch does only the first of these, ahead of a load that must not fail. The model's thread calls the
public methods and owns the tables of prefetches and of tiers. While one receiving thread waits for the store,
another copies: that is all the pipelining there is.
"""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvpool.config import Settings
from kvpool.device import Copy, Device
from kvpool.errors import KVPoolError, StoreError
from kvpool.sharing.translation import stored_keys
from kvpool.store import MEMORY_TIER, MISSING, Lease, Store
from kvpool.transfer.batches import BATCH_SECONDS
from kvpool.transfer.direct import DirectPath
from kvpool.transfer.fetch import FetchJob, FetchLimits
from kvpool.transfer.jobs import FetchPlan, JobResult, LoadJob, PrefetchJob, chunk_keys_of
from kvpool.transfer.layerwise import LayerwiseLoad
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.reader import ObjectReader
from kvpool.transfer.shared_fetch import SharedFetch
from kvpool.transfer.split import KeyBatch, KeysByGroup, SectionShare, split_for_load
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.pace import LinkPace
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)

LAG_PER_TIMEOUT = 1 / 15
"""A fetch may fall behind computing by this share of `timeout`, which makes 0.2 s by default."""
PREFETCH_LEASES = 64
"""A prefetch keeps its leases, so a slow link makes it take no more of them than about this."""


class PrefetchedData:
    """The leases of one prefetch job, which stay until `release`.

    Receiving threads add leases, and any thread may release. The lock guards the leases and the flag.
    """

    def __init__(self, release: Callable[[KeyBatch, Lease], None]) -> None:
        self._release = release
        self._leases: dict[KeyBatch, Lease] = {}
        self._is_released = False
        self._lock = threading.Lock()

    def keep(self, batch: KeyBatch, lease: Lease) -> None:
        with self._lock:
            if not self._is_released:
                self._leases[batch] = lease
                return
        self._release(batch, lease)

    def copies_for(self, job: LoadJob) -> list[Copy]:
        """Returns the copies that fill the job's blocks. It may have fewer chunks than were prefetched."""
        with self._lock:
            leases = list(self._leases.items())
        used = [(each.before(len(job.chunks[each.share.group].chunk_keys)), lease) for each, lease in leases]
        return [batch.copy(job.chunks, lease) for batch, lease in used if batch.rows]

    def release(self) -> None:
        with self._lock:
            self._is_released = True
            leases, self._leases = self._leases, {}
        for batch, lease in leases.items():
            self._release(batch, lease)


@dataclass(frozen=True)
class _TierLink:
    """The threads that fetch from one tier, and its speed. A slow tier thus holds up no other's loads."""

    pool: PriorityThreadPool
    pace: LinkPace


class ReceivingThreads:
    """One rank's threads for loads and prefetches."""

    def __init__(
        self,
        store: Store,
        device: Device,
        direct: DirectPath | None,
        shares: Sequence[SectionShare],
        stats: StatsRecorder,
        settings: Settings,
        on_opened: Callable[[JobProgress], None],
    ) -> None:
        """`on_opened` hears of each job before it starts."""
        self._on_opened = on_opened
        self.prefetched: dict[int, PrefetchedData] = {}
        """By the id of the prefetch job."""
        self._store, self._device, self._direct = store, device, direct
        self._shares, self._stats, self._settings = shares, stats, settings
        self._reader = ObjectReader(store)
        self._links: dict[str, _TierLink] = {}
        self.shared: Mapping[SectionShare, SharedFetch] = {}
        """The sections that this rank fetches together with its replicas. It is set before the first job."""

    @property
    def pools(self) -> list[PriorityThreadPool]:
        return [link.pool for link in self._links.values()]

    @property
    def _copy_pool(self) -> PriorityThreadPool:
        """The threads for prefetched bytes, which lie in memory whichever tier they came from."""
        return self._link(MEMORY_TIER).pool

    def prefetch(self, job: PrefetchJob) -> None:
        timeout, leases = self._settings.hold_timeout, math.inf if job.is_probe else PREFETCH_LEASES
        fetch = self._new_fetch(job.id, job.chunk_keys, job.plan, timeout, leases)
        data = None if job.is_probe else PrefetchedData(self._release)
        if data:
            self.prefetched[job.id] = data
        self._submit(fetch, partial(self._prefetch_batch, fetch, data))

    def release_prefetch(self, job: int) -> None:
        if data := self.prefetched.pop(job, None):
            self._copy_pool.submit(data.release)

    def load(self, job: LoadJob) -> None:
        """Writes the job's blocks, after all the work that this thread has queued on the device so far."""
        if job.prefetch is not None:
            return self._load_prefetched(job)
        fetch = self._new_fetch(job.id, chunk_keys_of(job.chunks), job.plan, self._settings.job_timeout)
        fence = None
        with fetch.failing_on_error():
            fence = self._device.fence()
        if not job.chunks:
            fetch.cancel()
        self._submit(fetch, partial(self._load_batch, fetch, job, fence))

    def load_layerwise(self, job: LoadJob, order: Sequence[str]) -> LayerwiseLoad:
        """Loads prefetched bytes layer by layer, in this order. Raises if they have not been prefetched."""
        progress = self._new_copy(job)
        load = LayerwiseLoad(self._device, self._take_prefetched(job, progress), order, progress)
        self._copy_pool.submit(load.copy_all)
        return load

    def _link(self, tier: str | None) -> _TierLink:
        if (name := tier or self._store.tiers[0]) not in self._links:
            pool = PriorityThreadPool("receive", self._settings.threads)
            self._links[name] = _TierLink(pool, LinkPace(BATCH_SECONDS))
        return self._links[name]

    def _new_fetch(
        self, job: int, chunk_keys: KeysByGroup, plan: FetchPlan, timeout: float, leases: float = math.inf
    ) -> FetchJob:
        parts = split_for_load(self._shares, chunk_keys)
        smallest = int(sum(part.size for part in parts) / leases)
        lag = LAG_PER_TIMEOUT * self._settings.timeout
        largest_shared = {share: shared.largest_batch for share, shared in self.shared.items()}
        limits = FetchLimits(timeout, lag, smallest, self._store.batch_bytes, largest_shared)
        fetch = FetchJob(job, parts, plan, limits, self._link(plan.tier).pace, self._link(None).pace)
        fetch.start_clock()
        self._on_opened(fetch)
        return fetch

    def _submit(self, fetch: FetchJob, move: Callable[[KeyBatch], None]) -> None:
        # Jobs go in the order in which they would end if each had the link to itself from its arrival.
        # So a small one overtakes a huge one, and the huge one's turn still comes. The id breaks ties.
        # The order is the same on all replicas, which therefore want the same chunks at the same time.
        order = fetch.plan.bytes_before + fetch.size + fetch.job
        for shared in self.shared.values():
            fetch.before_result(partial(_end_shared_job, self._copy_pool, shared))
        fetch.submit_batches(self._link(fetch.plan.tier).pool, move, order)
        fetch.end_task()

    def _new_copy(self, job: LoadJob) -> JobProgress:
        """Returns the progress of a load of prefetched bytes. They were promised, so it has no deadline."""
        size = sum(part.size for part in split_for_load(self._shares, chunk_keys_of(job.chunks)))
        progress = JobProgress(job.id, math.inf)
        progress.start_clock()
        self._on_opened(progress)
        progress.before_result(lambda result: self._stats.count("bytes", size if result.ok else 0, "load"))
        return progress

    def _load_prefetched(self, job: LoadJob) -> None:
        progress = self._new_copy(job)
        with progress.failing_on_error():
            copies, fence = self._take_prefetched(job, progress), self._device.fence()
            tasks = [partial(self._scatter, progress, copy, fence) for copy in copies]
            progress.submit_all(self._copy_pool, tasks, 0)
        progress.end_task()

    def _take_prefetched(self, job: LoadJob, progress: JobProgress) -> list[Copy]:
        if job.prefetch is None or (data := self.prefetched.pop(job.prefetch, None)) is None:
            raise KVPoolError("A load names bytes that have not been prefetched.")
        pool = self._copy_pool
        progress.before_result(lambda _: pool.submit(data.release))
        copies = data.copies_for(job)
        parts = split_for_load(self._shares, chunk_keys_of(job.chunks))
        if sum(len(copy.blocks) for copy in copies) != sum(len(part.rows) for part in parts):
            raise KVPoolError("A load names more chunks than have been prefetched.")
        return copies

    # The rest runs on the receiving threads.

    def _prefetch_batch(self, fetch: FetchJob, data: PrefetchedData | None, batch: KeyBatch) -> None:
        batch, lease = self._acquire(fetch, batch)
        if data:
            data.keep(batch, lease)
        else:
            self._release(batch, lease)
        fetch.note_finished(batch)

    def _load_batch(self, fetch: FetchJob, job: LoadJob, fence: object, batch: KeyBatch) -> None:
        if self._direct:
            batch = self._get_direct(self._direct, fetch, job, fence, batch)
        else:
            batch, lease = self._acquire(fetch, batch)
            try:
                if batch.rows:
                    self._scatter(fetch, batch.copy(job.chunks, lease), fence)
            finally:
                self._release(batch, lease)
        self._stats.count("bytes", batch.size, "load")
        fetch.note_finished(batch)

    def _scatter(self, progress: JobProgress, copy: Copy, fence: object) -> None:
        with progress.using_blocks():
            self._device.scatter(copy, fence)

    def _acquire(self, fetch: FetchJob, batch: KeyBatch) -> tuple[KeyBatch, Lease]:
        """Leases a batch's objects. Returns the batch as far as its chunks are there and finite."""
        if shared := self.shared.get(batch.share):
            lease = shared.acquire(fetch, batch)
        else:
            with fetch.pace_of(batch).moving(batch.size):
                lease = self._reader.acquire(batch, fetch.origins_of(batch))
        try:
            missing = np.flatnonzero(lease.offsets == MISSING) // len(batch.share.suffixes)
            check = batch.share.check
            not_finite = check.bad_chunks(lease.arena, lease.offsets) if check else []
            return self._usable_part(fetch, batch, missing[:1].tolist(), not_finite), lease
        except BaseException:
            self._release(batch, lease)
            raise

    def _release(self, batch: KeyBatch, lease: Lease) -> None:
        self.shared.get(batch.share, self._reader).release(lease)

    def _get_direct(
        self, direct: DirectPath, fetch: FetchJob, job: LoadJob, fence: object, batch: KeyBatch
    ) -> KeyBatch:
        """Has the store fill a batch's blocks. Returns the batch as far as that has succeeded."""
        self._device.wait(fence)
        keys = stored_keys(batch.own_chunk_keys(), batch.share.suffixes, fetch.origins_of(batch))
        try:
            with fetch.using_blocks():
                with fetch.pace_of(batch).moving(batch.size):
                    direct.get(keys, batch.share.section, blocks := batch.blocks(job.chunks))
                not_finite = direct.bad_chunks(batch.share.check, blocks)
        except StoreError:
            # A direct store does not say which object it lacks.
            if (absent := self._store.exists(keys).find(0)) < 0:
                raise
            batch = self._usable_part(fetch, batch, [absent // len(batch.share.suffixes)], [])
            return self._get_direct(direct, fetch, job, fence, batch) if batch.rows else batch
        return self._usable_part(fetch, batch, [], not_finite)

    def _usable_part(
        self, fetch: FetchJob, batch: KeyBatch, missing: Sequence[int], not_finite: Sequence[int]
    ) -> KeyBatch:
        """Returns the batch up to its first bad chunk. Those that are not finite leave the store."""
        if not_finite:
            keys = stored_keys(batch.chunk_keys_at(not_finite), batch.share.suffixes, fetch.origins_of(batch))
            self._stats.count("checksum_rejections", len(keys))
            log.fault("The pool had KV with NaN or infinity, which is now removed.")
            self._store.remove(keys)
        if not (missing or not_finite):
            return batch
        fetch.note_lost(batch, first_bad := min([*missing, *not_finite]))
        return batch.cut(first_bad)[0]


def _end_shared_job(pool: PriorityThreadPool, shared: SharedFetch, result: JobResult) -> None:
    """A job may end on the model's thread, which must not wait for the replicas' lock."""
    pool.submit(partial(shared.end_job, result.job))
