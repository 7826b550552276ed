"""Starts one rank's jobs on its sending and receiving threads, and collects their results.

One thread, the model's, makes every call here and owns the table of open jobs.
"""

import math
import time
from collections.abc import Sequence
from typing import Self

from kvpool.config import Settings
from kvpool.device import Device, open_device
from kvpool.store import DirectStore, Store
from kvpool.transfer.direct import DirectPath, scanned_sections
from kvpool.transfer.jobs import JobResult, LoadJob, PrefetchJob, SaveJob
from kvpool.transfer.layerwise import LayerwiseLoad
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.receive import ReceivingThreads
from kvpool.transfer.send import SaveOperation, SendingThreads
from kvpool.transfer.split import SectionShare
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import CompletionQueue, PriorityThreadPool

MAX_JOBS = 4096
"""Jobs under way on one rank. One more fails at once."""
CLOSE_SECONDS = 4.0


class TransferWorker:
    """Runs one rank's save, load and prefetch jobs. It owns the device, and closes it."""

    def __init__(
        self,
        store: Store,
        device: Device,
        shares: Sequence[SectionShare],
        settings: Settings,
        stats: StatsRecorder | None = None,
        direct: DirectPath | None = None,
    ) -> None:
        self.device, self.direct = device, direct
        self._timeout, stats = settings.job_timeout, stats or StatsRecorder()
        receiving_pool = PriorityThreadPool("receive", settings.threads)
        sending_pool = PriorityThreadPool("send", settings.threads, behind=receiving_pool)
        fence_pool = PriorityThreadPool("fence", 1)
        self._pools = receiving_pool, fence_pool, sending_pool
        self._receiving = ReceivingThreads(store, device, direct, shares, stats, receiving_pool)
        self._sending = SendingThreads(store, device, direct, shares, stats, sending_pool, fence_pool)
        self._open_jobs: dict[int, JobProgress] = {}
        self._results: CompletionQueue[JobResult] = CompletionQueue()
        if arena := store.arena():
            device.attach(arena)

    @classmethod
    def open(
        cls,
        store: Store,
        shares: Sequence[SectionShare],
        settings: Settings,
        stats: StatsRecorder | None = None,
        *,
        direct: bool = False,
    ) -> Self:
        """Opens the device on which the shares lie, and starts the threads.

        `direct` is what the store's capabilities declare. The sections must then be opaque.
        """
        sections = [share.section for share in shares]
        if not (direct and isinstance(store, DirectStore)):
            return cls(store, open_device(sections, settings.device, store), shares, settings, stats)
        device = open_device(sections + scanned_sections(shares), settings.device, store)
        path = DirectPath(store, device, shares)
        try:
            path.register()
        except BaseException:
            device.close()
            raise
        return cls(store, device, shares, settings, stats, path)

    @property
    def idle(self) -> bool:
        """Whether every job's result has been taken, and no prefetched bytes are left."""
        return not (self._open_jobs or self._receiving.prefetched)

    def save(self, job: SaveJob) -> SaveOperation:
        """Registers a save. Copying starts when the caller tells the operation what has been computed."""
        return self._sending.save(job, self._open(job.id))

    def prefetch(self, job: PrefetchJob) -> None:
        progress = self._open(job.id)
        progress.start_clock()
        self._receiving.prefetch(job, progress)

    def release_prefetch(self, job: int) -> None:
        self._receiving.release_prefetch(job)

    def load(self, job: LoadJob) -> None:
        """Writes the job's blocks, after all the work that this thread has queued on the device so far."""
        self._receiving.load(job, self._open_load(job))

    def load_layerwise(self, job: LoadJob, order: Sequence[str]) -> LayerwiseLoad:
        """Loads prefetched bytes layer by layer, in this order. Raises if they have not been prefetched."""
        return self._receiving.load_layerwise(job, order, self._open_load(job))

    def take_results(self) -> list[JobResult]:
        """Returns the results of the jobs that have ended since the last call."""
        results = self._results.take()
        for result in results:
            del self._open_jobs[result.job]
        return results

    def wait_idle(self, timeout: float) -> bool:
        """Waits until the threads have nothing left to do. Returns False if the time ran out first."""
        deadline = time.monotonic() + timeout
        return all(pool.wait_idle(deadline - time.monotonic()) for pool in self._pools)

    def close(self) -> None:
        """Gives the jobs under way a short while to end, cancels the rest, and closes the device."""
        for job in list(self._receiving.prefetched):
            self.release_prefetch(job)
        if not self.wait_idle(CLOSE_SECONDS):
            for progress in self._open_jobs.values():
                progress.cancel()
            self.wait_idle(1.0)
        for pool in self._pools:
            pool.close()
        self.device.close()

    def _open_load(self, job: LoadJob) -> JobProgress:
        # Prefetched bytes have been promised, so neither the clock nor the bound on jobs may fail their load.
        progress = self._open(job.id, may_fail=job.prefetch is None)
        progress.start_clock()
        return progress

    def _open(self, job: int, may_fail: bool = True) -> JobProgress:
        progress = self._open_jobs[job] = JobProgress(job, self._timeout if may_fail else math.inf)
        self._results.watch(progress.result)
        if may_fail and len(self._open_jobs) > MAX_JOBS:
            progress.cancel()
        return progress
