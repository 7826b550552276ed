"""The sending threads, which save KV: reserve room in the store, copy the blocks into it, and commit.

The model's thread says which layers are computed, and the sending threads copy them. A whole-chunk save hears
of all layers at once, and a layer-wise one hears of them one by one. A batch that starts early has a lock, so
that one thread at a time advances it. No sending thread ever waits for the model's thread.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import numpy as np

from kvpool.config import Settings
from kvpool.device import Device, ScanRequest
from kvpool.errors import StoreError
from kvpool.store import Lease, Store
from kvpool.transfer.batches import BATCH_SECONDS, BatchedJob
from kvpool.transfer.direct import DirectPath
from kvpool.transfer.jobs import SaveJob, chunk_keys_of
from kvpool.transfer.split import KeyBatch, ReplicaTurn, SectionShare, split_for_save
from kvpool.utils.pace import LinkPace
from kvpool.utils.rounding import cdiv
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool


class SendingThreads:
    """One rank's threads for saves, and what they work with."""

    def __init__(
        self,
        store: Store,
        device: Device,
        direct: DirectPath | None,
        shares: Sequence[SectionShare],
        stats: StatsRecorder,
        settings: Settings,
    ) -> None:
        self.store, self.device, self.direct = store, device, direct
        self.shares, self.stats = shares, stats
        self.turns: Mapping[SectionShare, ReplicaTurn] = {}
        self.pool = PriorityThreadPool("send", settings.threads)
        self.fence_pool = PriorityThreadPool("fence", 1)
        """One thread that only waits for the device. A save's clock starts when that wait ends, so it runs
        for a save that queues behind a stalled store, and not for one that waits for a slow forward pass."""
        self.pace = LinkPace(BATCH_SECONDS)
        self.comparison_pace = LinkPace(BATCH_SECONDS)
        self.timeout = settings.job_timeout

    def save(self, job: SaveJob) -> "SaveOperation":
        parts = split_for_save(self.shares, chunk_keys_of(job.chunks), job.id, self.turns)
        progress = BatchedJob(job.id, self.timeout, parts, self.pace, self.store.batch_bytes)
        return SaveOperation(self, job, progress)


@dataclass(eq=False)
class _BatchWrite:
    """How far one batch has come."""

    batch: KeyBatch
    lease: Lease | None = None
    layers_copied: int = 0
    scan: ScanRequest | None = None
    ended: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class StepOperation(ABC):
    """A job on one rank that reads KV once a step has computed it."""

    def __init__(self, sender: SendingThreads, progress: BatchedJob) -> None:
        self._sender, self.progress = sender, progress

    def step_computed(self) -> None:
        """Starts whatever is left of the job. It is called once, after the model and any drafter."""
        fence = None
        with self.progress.failing_on_error():
            fence = self._sender.device.fence()
        if fence is None:
            self._start_after(None)
        else:
            self._sender.fence_pool.submit(partial(self._start_after, fence))

    def abandon(self, reason: str) -> None:
        """Ends the job with nothing done. It is called in place of `step_computed`."""
        self.progress.cancel(reason)
        self._start_after(None)

    def _start_after(self, fence: object) -> None:
        progress = self.progress
        if fence is not None:
            progress.run_if_active(partial(self._sender.device.wait, fence))
        progress.start_clock()
        self._submit(fence)
        progress.end_task()

    def _submit(self, fence: object) -> None:
        self.progress.submit_batches(self._sender.pool, partial(self._move_batch, fence), self.progress.job)

    @abstractmethod
    def _move_batch(self, fence: object, batch: KeyBatch) -> None: ...


class SaveOperation(StepOperation):
    """One save job on one rank. The model's thread calls its public methods."""

    def __init__(self, sender: SendingThreads, job: SaveJob, progress: BatchedJob) -> None:
        super().__init__(sender, progress)
        self._job = job
        self._early_writes: dict[SectionShare, _BatchWrite] = {}
        self._layers_computed: dict[SectionShare, int] = {}

    def layer_computed(self, share: SectionShare, layer: int) -> None:
        """Starts to copy this layer, if every layer before it in the section has been announced."""
        sender = self._sender
        if self._layers_computed.get(share, 0) != layer:
            return
        self._layers_computed[share] = layer + 1
        with self.progress.failing_on_error():
            # A batch keeps its lease for the whole step, so only each section's first one starts early.
            size = sender.store.loan_bytes // (2 * len(sender.shares))
            if layer == 0 and (batch := self.progress.take(share, size)):
                self._early_writes[share] = _BatchWrite(batch)
            if write := self._early_writes.get(share):
                task = partial(self._copy_early, write, layer + 1, sender.device.fence())
                sender.pool.submit(task, self._job.id)

    def _submit(self, fence: object) -> None:
        self.progress.open_tasks(len(self._early_writes))
        for write in self._early_writes.values():
            self._sender.pool.submit(partial(self._finish_early_write, write, fence), self._job.id)
        super()._submit(fence)

    def _copy_early(self, write: _BatchWrite, layers: int, fence: object) -> None:
        with write.lock:
            if not write.ended:
                self.progress.run_if_active(partial(self._copy, write, layers, fence))

    def _finish_early_write(self, write: _BatchWrite, fence: object) -> None:
        """Writes the batch unless the job has failed. Either way it gives back any lease that it has."""
        with write.lock:
            write.ended = True
        with self.progress.failing_on_error():
            self.progress.run_if_active(partial(self._write, write, fence))
            self._release(write)
        self.progress.end_task()

    def _move_batch(self, fence: object, batch: KeyBatch) -> None:
        self._write(_BatchWrite(batch), fence)

    def _write(self, write: _BatchWrite, fence: object) -> None:
        batch, direct = write.batch, self._sender.direct
        try:
            with self._sender.pace.moving(batch.size):
                bad = self._write_direct(direct, batch) if direct else self._write_staged(write, fence)
        finally:
            self._release(write)
        # The other chunks are written anew, since a store commits a reservation whole or not at all.
        if bad:
            self.progress.note_not_finite(batch.chunk_keys_at(bad))
            for rest in batch.without(bad):
                self._move_batch(fence, rest)

    def _release(self, write: _BatchWrite) -> None:
        if lease := write.lease:
            write.lease = None
            self._sender.store.release(lease)

    def _copy(self, write: _BatchWrite, layers: int, fence: object) -> Lease:
        """Copies the batch's first `layers` layers into its lease, as far as they are not there yet."""
        lease = write.lease = write.lease or self._sender.store.reserve(write.batch.keys())
        if layers > write.layers_copied and (lease.offsets >= 0).any():
            copy = write.batch.copy(self._job.chunks, lease, range(write.layers_copied, layers))
            if (check := write.batch.share.check) and len(copy.layers) == len(copy.section.layers):
                write.scan = check.request()
            with self.progress.using_blocks():
                self._sender.device.gather(replace(copy, scan=write.scan), fence)
            write.layers_copied = layers
        return lease

    def _write_staged(self, write: _BatchWrite, fence: object) -> Sequence[int]:
        """Commits the batch, or else returns its chunks that are not finite."""
        batch, check = write.batch, write.batch.share.check
        lease = self._copy(write, len(batch.share.section.layers), fence)
        bad = write.scan.bad_chunks if write.scan else None
        if bad is None and check:
            bad = check.bad_chunks(lease.arena, lease.offsets)
        if bad:
            return bad
        is_new, had_room = (lease.offsets >= 0).reshape(len(batch.rows), -1), lease.complete
        self._sender.store.commit(lease)
        self._count_saved(batch, int(is_new.sum()))
        if not had_room:
            raise StoreError("the store has no room for a save")
        self.progress.note_finished(batch, compress(batch.own_chunk_keys(), np.any(is_new, axis=1)))
        return ()

    def _write_direct(self, direct: DirectPath, batch: KeyBatch) -> Sequence[int]:
        """Has the store take the batch's pages, or else returns its chunks that are not finite."""
        blocks = batch.blocks(self._job.chunks)
        with self.progress.using_blocks():
            if bad := direct.bad_chunks(batch.share.check, blocks):
                return bad
            objects = direct.put(batch, blocks)
        self._count_saved(batch, objects)
        # The store says only how many objects were new. It is a prompt's end that it usually lacks.
        present = len(batch.rows) - cdiv(objects, len(batch.share.suffixes))
        self.progress.note_finished(batch, batch.own_chunk_keys()[present:])
        return ()

    def _count_saved(self, batch: KeyBatch, objects: int) -> None:
        self._sender.stats.count("bytes", objects * batch.share.section.object_bytes, "save")
