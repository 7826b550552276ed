"""The sending and receiving threads of one rank.

One thread, the model's, starts jobs and takes reports; it owns the tables of runs and holds. The lanes'
threads do everything that touches the store, and hand reports back through a deque. While one thread of a
lane waits for the store, another copies: that is all the pipelining there is.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from kvpool.config import Settings
from kvpool.device import Copy, Device
from kvpool.errors import KVPoolError
from kvpool.store import DirectStore, Lease, Store
from kvpool.transfer.finite import PageScanner
from kvpool.transfer.jobs import JobResult, LoadJob, PrefetchJob, SaveJob
from kvpool.transfer.layerwise import LayerwiseLoad
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.receive import PrefetchedData, acquire_all
from kvpool.transfer.send import SaveOperation
from kvpool.transfer.split import KeyBatch, Rank, SectionShare, chunk_keys_of
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool, Task

MAX_JOBS = 4096
"""Jobs under way on one rank. One more fails at once."""
CLOSE_SECONDS = 4.0


class TransferWorker:
    def __init__(
        self,
        store: Store,
        device: Device,
        shares: Sequence[SectionShare],
        settings: Settings,
        stats: StatsRecorder | None = None,
    ) -> None:
        checks = [share.check for share in shares if share.check]
        scanner = PageScanner(device, checks) if checks and isinstance(store, DirectStore) else None
        self._rank = Rank(store, device, shares, stats or StatsRecorder(), scanner)
        self._timeout = settings.job_timeout
        self._receiving = PriorityThreadPool("receive", settings.threads)
        self._sending = PriorityThreadPool("send", settings.threads, behind=self._receiving)
        self._fences = PriorityThreadPool("fence", 1)
        self._runs: dict[int, JobProgress] = {}
        self._holds: dict[int, tuple[list[KeyBatch], PrefetchedData]] = {}
        self._reports: deque[JobResult] = deque()
        self._bytes_received = 0
        if arena := store.arena():
            device.attach(arena)

    @property
    def idle(self) -> bool:
        """Every job's report has been taken, and nothing is held."""
        return not (self._runs or self._holds)

    def save(self, job: SaveJob) -> SaveOperation:
        """Nothing is copied until the caller tells the result what has been computed."""
        run = self._start(job.id, self._timeout, is_save=True)
        return SaveOperation(self._rank, self._sending, self._fences, job, run)

    def hold(self, job: PrefetchJob) -> None:
        run = self._start(job.id, self._timeout)
        holding = PrefetchedData(self._rank.store, run)
        batches = self._rank.to_load(job.chunk_keys)
        self._holds[job.id] = batches, holding

        def fetch(number: int) -> None:
            holding.keep(number, self._acquire(batches[number]))

        self._receive(
            run,
            self._rank.load_bytes(job.chunk_keys),
            lambda: [partial(fetch, n) for n in range(len(batches))],
        )

    def release(self, hold: int) -> None:
        if hold in self._holds:
            self._receiving.submit(self._holds.pop(hold)[1].release)

    def load(self, job: LoadJob) -> None:
        """The blocks are written after all the work that this thread has queued on the device so far."""
        run, device = self._start_load(job), self._rank.device
        fence, held = None, []
        with run.guard():
            held = [] if job.hold is None else self._take_held(job, run)
            fence = device.fence()

        def plan() -> list[Task]:
            if job.hold is not None:
                return [partial(device.scatter, copy, fence) for copy in held]
            return [
                partial(self._stream, job, batch, fence)
                for batch in self._rank.to_load(chunk_keys_of(job.chunks))
            ]

        self._receive(run, self._rank.load_bytes(chunk_keys_of(job.chunks)), plan)

    def load_layerwise(self, job: LoadJob, order: Sequence[str]) -> LayerwiseLoad:
        """Loads held bytes layer by layer, in this order. Raises if they are not held."""
        run = self._start_load(job)
        load = LayerwiseLoad(self._rank.device, self._take_held(job, run), order, run)
        self._receiving.submit(load.copy_all)
        return load

    def take_reports(self) -> list[JobResult]:
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        for report in reports:
            del self._runs[report.job]
        return reports

    def wait_idle(self, timeout: float) -> bool:
        """Waits until the threads have nothing left to do."""
        deadline = time.monotonic() + timeout
        lanes = self._receiving, self._fences, self._sending
        return all(lane.wait_idle(deadline - time.monotonic()) for lane in lanes)

    def close(self) -> None:
        """Gives the jobs under way a short while to end, and cancels the rest."""
        for hold in list(self._holds):
            self.release(hold)
        if not self.wait_idle(CLOSE_SECONDS):
            for run in self._runs.values():
                run.cancel()
            self.wait_idle(1.0)
        for lane in self._receiving, self._fences, self._sending:
            lane.close()

    def _start(self, job: int, timeout: float, bounded: bool = True, is_save: bool = False) -> JobProgress:
        run = self._runs[job] = JobProgress(job, timeout, self._reports.append, is_save)
        if bounded and len(self._runs) > MAX_JOBS:
            run.cancel()
        return run

    def _start_load(self, job: LoadJob) -> JobProgress:
        # Held bytes have been promised, so neither the clock nor the queue's bound may fail their load.
        streamed = job.hold is None
        run = self._start(job.id, self._timeout if streamed else float("inf"), bounded=streamed)
        size = self._rank.load_bytes(chunk_keys_of(job.chunks))
        run.before_report(lambda report: self._rank.stats.count("bytes", size if report.ok else 0, "load"))
        if not job.chunks:
            run.cancel()
        return run

    def _receive(self, run: JobProgress, size: int, plan: Callable[[], Sequence[Task]]) -> None:
        # Jobs go in the order in which they would end if each had the link to itself from its arrival.
        # A small one overtakes a huge one, and the huge one's turn still comes.
        order = self._bytes_received + size
        run.before_report(lambda _: self._count_received(size))
        self._receiving.submit(partial(run.step, lambda: run.spread(self._receiving, plan(), order)), order)

    def _count_received(self, size: int) -> None:
        self._bytes_received += size  # An update lost to a race only nudges the order of later jobs.

    def _take_held(self, job: LoadJob, run: JobProgress) -> list[Copy]:
        if job.hold is None or job.hold not in self._holds:
            raise KVPoolError("A load names bytes that are not held.")
        batches, holding = self._holds.pop(job.hold)
        run.before_report(lambda _: self._receiving.submit(holding.release))
        return [batch.copy(job.chunks, holding.leases[number]) for number, batch in enumerate(batches)]

    def _acquire(self, batch: KeyBatch) -> Lease:
        """Borrows a batch's objects, or raises unless all are there and sound."""
        lease = acquire_all(self._rank.store, batch.keys())
        try:
            self._rank.reject_non_finite(batch, lease)
        except BaseException:
            self._rank.store.release(lease)
            raise
        return lease

    def _stream(self, job: LoadJob, batch: KeyBatch, fence: object) -> None:
        store, device = self._rank.store, self._rank.device
        if isinstance(store, DirectStore):
            device.wait(fence)
            blocks = batch.blocks(job.chunks)
            store.get_pages(batch.keys(), *batch.share.section.pieces(blocks))
            self._rank.reject_non_finite(batch, blocks)
            return
        lease = self._acquire(batch)
        try:
            device.scatter(batch.copy(job.chunks, lease), fence)
        finally:
            store.release(lease)
