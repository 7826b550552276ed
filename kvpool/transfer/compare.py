"""Compares chunks that this engine has just computed with those that the pool has for the same tokens.

A comparison reads the cache as a save does, and so runs on the sending threads once its step has ended.
"""

from collections.abc import Sequence
from dataclasses import replace

from kvpool.keys import ChunkKey
from kvpool.sharing.translation import stored_keys
from kvpool.store import MISSING, Lease
from kvpool.transfer.batches import BatchedJob
from kvpool.transfer.distance import distance
from kvpool.transfer.jobs import CompareJob, JobResult, chunk_keys_of
from kvpool.transfer.reader import ObjectReader, private_lease
from kvpool.transfer.send import SendingThreads, StepOperation
from kvpool.transfer.split import KeyBatch, split_for_save


class _ComparisonProgress(BatchedJob):
    """A job whose result has the distance of each chunk that could be compared."""

    def __init__(self, sender: SendingThreads, job: CompareJob) -> None:
        parts = split_for_save(sender.shares, chunk_keys_of(job.chunks), job.id, sender.turns)
        super().__init__(job.id, sender.timeout, parts, sender.comparison_pace, sender.store.batch_bytes)
        self._distances: dict[ChunkKey, float] = {}

    def note_distance(self, chunk_key: ChunkKey, found: float | None) -> None:
        """Takes the distance of one of a chunk's objects, or None if the store no longer has that."""
        with self._lock:
            if found is None:
                self._lost.append(chunk_key)
            else:
                self._distances[chunk_key] = max(self._distances.get(chunk_key, 0.0), found)

    def _make_result(self) -> JobResult:
        result = super()._make_result()
        return replace(result, unfinished=result.unfinished | result.lost, distances=dict(self._distances))


class CompareOperation(StepOperation):
    """One comparison on one rank. The model's thread calls its public methods."""

    progress: _ComparisonProgress

    def __init__(self, sender: SendingThreads, job: CompareJob) -> None:
        super().__init__(sender, _ComparisonProgress(sender, job))
        self._job, self._reader = job, ObjectReader(sender.store)

    def _move_batch(self, fence: object, batch: KeyBatch) -> None:
        origins = self._job.origins.get(batch.share.group, {})
        ours = private_lease(batch.keys())
        try:
            with self.progress.using_blocks():
                self._sender.device.gather(batch.copy(self._job.chunks, ours), fence)
            with self._sender.comparison_pace.moving(batch.size):
                theirs = self._reader.acquire(batch, origins)
            try:
                wrong = self._measure(batch, ours, theirs)
            finally:
                self._reader.release(theirs)
        finally:
            self._reader.release(ours)
        if wrong:
            self._sender.store.remove(stored_keys(wrong, batch.share.suffixes, origins))
        self.progress.note_finished(batch)

    def _measure(self, batch: KeyBatch, ours: Lease, theirs: Lease) -> Sequence[ChunkKey]:
        """Notes the distances of a batch's objects, and returns the chunks to remove."""
        share, chunk_keys, wrong = batch.share, batch.own_chunk_keys(), {}
        # KV of our own that is not finite says nothing about the pool's.
        unsound = share.check.bad_chunks(ours.arena, ours.offsets) if share.check else []
        for index, offset in enumerate(theirs.offsets):
            chunk, found = index // len(share.suffixes), None
            if offset != MISSING and chunk not in unsound:
                found = distance(share.section, share.values, ours.view(index), theirs.view(index))
                if found > self._job.removes_beyond:
                    wrong[chunk_keys[chunk]] = found
            self.progress.note_distance(chunk_keys[chunk], found)
        return list(wrong)
