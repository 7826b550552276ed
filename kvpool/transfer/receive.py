"""The receiving threads, which load KV: lease objects, copy them into blocks, and release them.

A prefetch does only the first of these, ahead of a load that must not fail. The model's thread calls the
public methods and owns the table of prefetches. While one receiving thread waits for the store, another
copies: that is all the pipelining there is.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial

from kvpool.device import Copy, Device
from kvpool.errors import KVPoolError, StoreError
from kvpool.keys import Key
from kvpool.store import Lease, Store
from kvpool.transfer.direct import DirectPath
from kvpool.transfer.jobs import JobResult, LoadJob, PrefetchJob, chunk_keys_of
from kvpool.transfer.layerwise import LayerwiseLoad
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.split import KeyBatch, SectionShare, bytes_to_load, rotate_for_load
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool, Task


def acquire_all(store: Store, keys: Sequence[Key]) -> Lease:
    """Leases these objects, or raises unless the store has every one."""
    lease = store.acquire(keys)
    if not lease.complete:
        store.release(lease)
        raise StoreError("an object was evicted or found damaged after its lookup")
    return lease


class PrefetchedData:
    """The leases of one prefetch job, which stay until `release`. If the job fails, they are released.

    Receiving threads add leases, and any thread may release. The lock guards the leases and the flag.
    """

    def __init__(self, store: Store, batches: Sequence[KeyBatch], progress: JobProgress) -> None:
        self.batches = batches
        self._store, self._progress = store, progress
        self._leases: dict[KeyBatch, Lease] = {}
        self._is_released = False
        self._lock = threading.Lock()
        progress.before_result(self._release_if_failed)

    def keep(self, batch: KeyBatch, lease: Lease) -> None:
        with self._lock:
            if not self._is_released:
                self._leases[batch] = lease
                return
        self._store.release(lease)

    def copies_for(self, job: LoadJob) -> list[Copy]:
        return [batch.copy(job.chunks, self._leases[batch]) for batch in self.batches]

    def release(self) -> None:
        self._progress.cancel()
        with self._lock:
            self._is_released = True
            leases, self._leases = self._leases, {}
        for lease in leases.values():
            self._store.release(lease)

    def _release_if_failed(self, result: JobResult) -> None:
        if not result.ok:
            self.release()


class ReceivingThreads:
    """One rank's threads for loads and prefetches."""

    def __init__(
        self,
        store: Store,
        device: Device,
        direct: DirectPath | None,
        shares: Sequence[SectionShare],
        stats: StatsRecorder,
        pool: PriorityThreadPool,
    ) -> None:
        self.pool = pool
        self.prefetched: dict[int, PrefetchedData] = {}
        """By the id of the prefetch job."""
        self._store, self._device, self._direct = store, device, direct
        self._shares, self._stats = shares, stats
        self._bytes_received = 0
        self._count_lock = threading.Lock()

    def prefetch(self, job: PrefetchJob, progress: JobProgress) -> None:
        batches = rotate_for_load(self._shares, job.chunk_keys, self._store.batch_bytes)
        data = self.prefetched[job.id] = PrefetchedData(self._store, batches, progress)
        self._submit(
            progress, bytes_to_load(self._shares, job.chunk_keys), partial(self._plan_prefetch, data)
        )

    def release_prefetch(self, job: int) -> None:
        if data := self.prefetched.pop(job, None):
            self.pool.submit(data.release)

    def load(self, job: LoadJob, progress: JobProgress) -> None:
        """Writes the job's blocks, after all the work that this thread has queued on the device so far."""
        size, fence, copies = self._begin_load(job, progress), None, None
        with progress.failing_on_error():
            copies = None if job.prefetch is None else self._take_prefetched(job, progress)
            fence = self._device.fence()
        self._submit(progress, size, partial(self._plan_load, job, copies, fence))

    def load_layerwise(self, job: LoadJob, order: Sequence[str], progress: JobProgress) -> LayerwiseLoad:
        """Loads prefetched bytes layer by layer, in this order. Raises if they have not been prefetched."""
        self._begin_load(job, progress)
        load = LayerwiseLoad(self._device, self._take_prefetched(job, progress), order, progress)
        self.pool.submit(load.copy_all)
        return load

    def _begin_load(self, job: LoadJob, progress: JobProgress) -> int:
        """Returns the load's bytes, which are counted if it succeeds."""
        size = bytes_to_load(self._shares, chunk_keys_of(job.chunks))
        progress.before_result(lambda result: self._stats.count("bytes", size if result.ok else 0, "load"))
        if not job.chunks:
            progress.cancel()
        return size

    def _take_prefetched(self, job: LoadJob, progress: JobProgress) -> list[Copy]:
        if job.prefetch is None or (data := self.prefetched.pop(job.prefetch, None)) is None:
            raise KVPoolError("A load names bytes that have not been prefetched.")
        progress.before_result(lambda _: self.pool.submit(data.release))
        return data.copies_for(job)

    def _submit(self, progress: JobProgress, size: int, plan: Callable[[], Sequence[Task]]) -> None:
        """Has a receiving thread call `plan`, and then queue the tasks that it returns."""
        # Jobs go in the order in which they would end if each had the link to itself from its arrival.
        # So a small one overtakes a huge one, and the huge one's turn still comes.
        order = self._bytes_received + size
        progress.before_result(lambda _: self._count_received(size))
        self.pool.submit(
            partial(progress.run_and_end, partial(self._submit_planned, progress, plan, order)), order
        )

    # The rest runs on the receiving threads.

    def _submit_planned(self, progress: JobProgress, plan: Callable[[], Sequence[Task]], order: int) -> None:
        progress.submit_all(self.pool, plan(), order)

    def _plan_prefetch(self, data: PrefetchedData) -> list[Task]:
        return [partial(self._prefetch_batch, data, batch) for batch in data.batches]

    def _plan_load(self, job: LoadJob, prefetched: Sequence[Copy] | None, fence: object) -> list[Task]:
        if prefetched is not None:
            return [partial(self._device.scatter, copy, fence) for copy in prefetched]
        batches = rotate_for_load(self._shares, chunk_keys_of(job.chunks), self._store.batch_bytes)
        return [partial(self._load_batch, job, batch, fence) for batch in batches]

    def _prefetch_batch(self, data: PrefetchedData, batch: KeyBatch) -> None:
        data.keep(batch, self._acquire(batch))

    def _load_batch(self, job: LoadJob, batch: KeyBatch, fence: object) -> None:
        if self._direct:
            self._device.wait(fence)
            self._direct.get(batch, blocks := batch.blocks(job.chunks))
            return self._reject(batch, self._direct.bad_chunks(batch.share.check, blocks))
        lease = self._acquire(batch)
        try:
            self._device.scatter(batch.copy(job.chunks, lease), fence)
        finally:
            self._store.release(lease)

    def _acquire(self, batch: KeyBatch) -> Lease:
        """Leases a batch's objects, or raises unless all are there and finite."""
        lease = acquire_all(self._store, batch.keys())
        try:
            if check := batch.share.check:
                self._reject(batch, check.bad_chunks(lease.arena, lease.offsets))
        except BaseException:
            self._store.release(lease)
            raise
        return lease

    def _reject(self, batch: KeyBatch, not_finite: Sequence[int]) -> None:
        """Raises if any chunk of the batch holds a NaN or an infinity, and removes those from the store."""
        if not_finite:
            keys = batch.share.keys(batch.chunk_keys_at(not_finite))
            self._stats.count("checksum_rejections", len(keys))
            self._store.remove(keys)
            raise StoreError("the pool had KV with NaN or infinity, which has now been removed")

    def _count_received(self, size: int) -> None:
        with self._count_lock:
            self._bytes_received += size
