"""Runs kvpool's jobs for SGLang, whose storage threads expect each call to end before it returns."""

import itertools
import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.keys import ChunkKey
from kvpool.sharing.translation import ChunkOrigins
from kvpool.store import Store
from kvpool.transfer import (
    ChunkBlocks,
    CompareJob,
    FetchPlan,
    JobResult,
    LoadJob,
    SaveJob,
    SectionShare,
    TransferWorker,
)
from kvpool.transfer.jobs import chunks_before
from kvpool.utils.stats import StatsRecorder

GROUP = 0
"""The one cache group."""
WATCH_SECONDS = 0.1


class _JobRunner:
    """A worker whose callers take turns, each until its job has ended."""

    def __init__(self, worker: TransferWorker) -> None:
        self.worker, self._jobs, self._lock = worker, itertools.count(), threading.Lock()

    def run(self, start: Callable[[TransferWorker, int], object]) -> JobResult:
        with self._lock:
            start(self.worker, job := next(self._jobs))
            while not (results := self.worker.take_results()):
                self.worker.wait_for(job, WATCH_SECONDS)
            return results[0]


class PageTransfers:
    """Moves pages between one rank's host pool and the store. Loads and saves do not wait for each other."""

    def __init__(self, store: Store, share: SectionShare, settings: Settings, stats: StatsRecorder) -> None:
        self.share = share
        self._sending = _JobRunner(TransferWorker.open(store, [share], settings, stats))
        self._receiving = _JobRunner(TransferWorker.open(store, [share], settings, stats))

    def save(self, keys: Sequence[ChunkKey], pages: NDArray[np.int64]) -> bool:
        chunks = _chunks(keys, pages)
        return self._sending.run(lambda worker, job: worker.save(SaveJob(job, chunks)).step_computed()).ok

    def load(self, keys: Sequence[ChunkKey], pages: NDArray[np.int64], origins: ChunkOrigins) -> int:
        """Returns how many of the first pages it has filled. Nothing touches any of them afterwards."""
        chunks, plan = _chunks(keys, pages), FetchPlan(keeps_part=True, origins=origins)
        result = self._receiving.run(lambda worker, job: worker.load(LoadJob(job, chunks, plan=plan)))
        return len(keys) if result.ok else chunks_before(result.unfinished, keys)

    def compare(
        self, keys: Sequence[ChunkKey], pages: NDArray[np.int64], origins: ChunkOrigins, removes_beyond: float
    ) -> JobResult:
        def start(worker: TransferWorker, job: int) -> None:
            worker.compare(CompareJob(job, _chunks(keys, pages), origins, removes_beyond)).step_computed()

        return self._sending.run(start)

    def close(self) -> None:
        self._sending.worker.close()
        self._receiving.worker.close()


def _chunks(keys: Sequence[ChunkKey], pages: NDArray[np.int64]) -> dict[int, ChunkBlocks]:
    return {GROUP: ChunkBlocks(keys, pages[: len(keys), None])}
