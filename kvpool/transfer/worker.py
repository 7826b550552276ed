"""Starts one rank's jobs on its sending and receiving threads, and collects their results.

One thread, the model's, makes every call here and owns the table of open jobs.
"""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Self

from kvpool.config import Settings
from kvpool.device import Device, open_device
from kvpool.store import DirectStore, Store
from kvpool.transfer.batches import BatchedJob
from kvpool.transfer.compare import CompareOperation
from kvpool.transfer.direct import DirectPath, scanned_sections
from kvpool.transfer.jobs import CompareJob, JobResult, LoadJob, PrefetchJob, SaveJob
from kvpool.transfer.layerwise import LayerwiseLoad
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.receive import ReceivingThreads
from kvpool.transfer.send import SaveOperation, SendingThreads
from kvpool.transfer.shared_fetch import SharedFetch
from kvpool.transfer.split import ReplicaTurn, SectionShare
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool

MAX_JOBS = 4096
"""Jobs under way on one rank. One more fails at once."""
CLOSE_SECONDS = 4.0
WATCH_SECONDS = 0.01
"""The jobs' deadlines are checked at most this often."""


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
        stats = stats or StatsRecorder()
        self._next_watch = 0.0
        self._open_jobs: dict[int, JobProgress] = {}
        self._results: deque[JobResult] = deque()
        """Any thread adds to it."""
        # This is no method, so that no cycle of references keeps the cache alive once the worker has gone.
        self._follow = partial(_follow, self._open_jobs, self._results)
        self._receiving = ReceivingThreads(store, device, direct, shares, stats, settings, self._follow)
        self._sending = SendingThreads(store, device, direct, shares, stats, settings)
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
        sections = list(dict.fromkeys(share.section for share in shares))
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

    def share_fetches(self, shared: Mapping[SectionShare, SharedFetch]) -> None:
        """Has these sections fetched together with their replicas, from the first job on."""
        self._receiving.shared = shared
        for each in shared.values():
            self.device.attach(each.arena)

    def divide_saves(self, turns: Mapping[SectionShare, ReplicaTurn]) -> None:
        """Divides these sections' saves and comparisons among only some of their replicas."""
        self._sending.turns = turns

    def save(self, job: SaveJob) -> SaveOperation:
        """Registers a save. Copying starts when the caller tells the operation what has been computed."""
        operation = self._sending.save(job)
        self._follow(operation.progress)
        return operation

    def compare(self, job: CompareJob) -> CompareOperation:
        """Registers a comparison, which starts when the caller tells it that its step has ended."""
        operation = CompareOperation(self._sending, job)
        self._follow(operation.progress)
        return operation

    def prefetch(self, job: PrefetchJob) -> None:
        self._receiving.prefetch(job)

    def release_prefetch(self, job: int) -> None:
        self.cancel(job)
        self._receiving.release_prefetch(job)

    def load(self, job: LoadJob) -> None:
        """Writes the job's blocks, after all the work that this thread has queued on the device so far."""
        self._receiving.load(job)

    def load_layerwise(self, job: LoadJob, order: Sequence[str]) -> LayerwiseLoad:
        """Loads prefetched bytes layer by layer, in this order. Raises if they have not been prefetched."""
        return self._receiving.load_layerwise(job, order)

    def cancel(self, job: int) -> None:
        """Stops a job. Its result waits only for the copies that are under way, and not for the store."""
        if progress := self._open_jobs.get(job):
            progress.stop()

    def wait_for(self, job: int, timeout: float) -> None:
        """Waits until a job has ended, or the time has run out."""
        if progress := self._open_jobs.get(job):
            self._sending.pool.wait_for(progress.result, timeout)

    def finish(self, job: int) -> bool:
        """Waits for the one job under way, and returns whether it succeeded. An interrupt cancels it."""
        progress = self._open_jobs[job]
        try:
            return progress.result.result().ok
        finally:
            progress.stop()
            progress.result.result()
            self.take_results()

    def take_results(self) -> list[JobResult]:
        """Stops the jobs that are past a deadline, and returns the results since the last call."""
        if self._open_jobs and (now := time.monotonic()) >= self._next_watch:
            self._next_watch = now + WATCH_SECONDS
            for progress in self._open_jobs.values():
                progress.enforce_deadlines()
        results = [self._results.popleft() for _ in range(len(self._results))]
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
                progress.stop()
            self.wait_idle(1.0)
        for pool in self._pools:
            pool.close()
        self.device.close()
        shared, self._receiving.shared = self._receiving.shared, {}
        if self.wait_idle(0):  # Otherwise a copy may be under way, and the memory waits for the collector.
            for each in shared.values():
                each.arena.close()

    @property
    def _pools(self) -> list[PriorityThreadPool]:
        return [*self._receiving.pools, self._sending.fence_pool, self._sending.pool]


def _follow(open_jobs: dict[int, JobProgress], results: deque[JobResult], progress: JobProgress) -> None:
    open_jobs[progress.job] = progress
    progress.before_result(results.append)
    # Only a job that needs the store may be refused. Prefetched bytes have been promised.
    if isinstance(progress, BatchedJob) and len(open_jobs) > MAX_JOBS:
        progress.cancel()
