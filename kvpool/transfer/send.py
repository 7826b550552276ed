"""The sending threads, which save KV: reserve room in the store, copy the blocks into it, and commit.

The model's thread says which layers are computed, and the sending threads copy them. A whole-chunk save hears
of all layers at once, and a layer-wise one hears of them one by one. Each batch has a lock, so that one
thread at a time advances it. No sending thread ever waits for the model's thread.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kvpool.device import Device, ScanRequest
from kvpool.errors import StoreError
from kvpool.store import Lease, Store
from kvpool.transfer.direct import DirectPath
from kvpool.transfer.jobs import SaveJob, chunk_keys_of
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.split import KeyBatch, SectionShare, split_for_save
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool


@dataclass(frozen=True, eq=False)
class SendingThreads:
    """One rank's threads for saves, and what they work with."""

    store: Store
    device: Device
    direct: DirectPath | None
    shares: Sequence[SectionShare]
    stats: StatsRecorder
    pool: PriorityThreadPool
    fence_pool: PriorityThreadPool
    """One thread that only waits for the device. A save's clock starts when that wait ends, so it runs for a
    save that queues behind a slow store, and not for one that waits for a slow forward pass."""

    def save(self, job: SaveJob, progress: JobProgress) -> "SaveOperation":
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


class SaveOperation:
    """One save job on one rank. The model's thread calls its public methods."""

    def __init__(self, sender: SendingThreads, job: SaveJob, progress: JobProgress) -> None:
        self._sender, self._job, self._progress = sender, job, progress
        self._writes: list[_BatchWrite] | None = None
        self._early_writes: dict[SectionShare, _BatchWrite] = {}
        self._layers_computed: dict[SectionShare, int] = {}

    def layer_computed(self, share: SectionShare, layer: int) -> None:
        """Starts to copy this layer, if every layer before it in the section has been announced."""
        sender = self._sender
        with self._progress.failing_on_error():
            if self._writes is None:
                # A batch keeps its lease for the whole step, so only each section's first one starts early.
                self._writes = self._plan(sender.store.loan_bytes // (2 * len(sender.shares)))
                self._early_writes = {write.batch.share: write for write in reversed(self._writes)}
            if share in self._early_writes and self._layers_computed.get(share, 0) == layer:
                self._layers_computed[share] = layer + 1
                task = partial(self._copy_early, self._early_writes[share], layer + 1, sender.device.fence())
                sender.pool.submit(task, self._job.id)

    def step_computed(self) -> None:
        """Copies whatever is left, and commits. It is called once, after the model and any drafter."""
        fence = None
        with self._progress.failing_on_error():
            fence = self._sender.device.fence()
        if fence is None:
            self._start_after(None)
        else:
            self._sender.fence_pool.submit(partial(self._start_after, fence))

    def abandon(self, reason: str) -> None:
        """Ends the save with nothing stored. It is called in place of `step_computed`."""
        self._progress.cancel(reason)
        self._sender.pool.submit(partial(self._submit_batches, None), self._job.id)

    def _plan(self, batch_bytes: int) -> list[_BatchWrite]:
        batches = split_for_save(
            self._sender.shares, chunk_keys_of(self._job.chunks), self._job.id, batch_bytes
        )
        return [_BatchWrite(batch) for batch in batches]

    def _start_after(self, fence: object) -> None:
        if fence is not None:
            self._progress.run_if_active(partial(self._sender.device.wait, fence))
        self._progress.start_clock()
        self._sender.pool.submit(partial(self._submit_batches, fence), self._job.id)

    def _submit_batches(self, fence: object) -> None:
        with self._progress.failing_on_error():
            self._submit(self._writes or self._plan(self._sender.store.batch_bytes), fence)
        self._progress.end_task()

    def _submit(self, writes: Sequence[_BatchWrite], fence: object) -> None:
        self._progress.open_tasks(len(writes))
        for write in writes:
            self._sender.pool.submit(partial(self._finish_batch, write, fence), self._job.id)

    def _copy_early(self, write: _BatchWrite, layers: int, fence: object) -> None:
        with write.lock:
            if not write.ended:
                self._progress.run_if_active(partial(self._copy, write, layers, fence))

    def _finish_batch(self, write: _BatchWrite, fence: object) -> None:
        """Writes a batch unless the job has failed. Either way it gives back any lease that the batch has."""
        with write.lock, self._progress.failing_on_error():
            write.ended = True
            if direct := self._sender.direct:
                self._progress.run_if_active(partial(self._write_direct, direct, write.batch, fence))
            else:
                self._progress.run_if_active(partial(self._write_staged, write, fence))
            if write.lease:
                self._sender.store.release(write.lease)
        self._progress.end_task()

    def _copy(self, write: _BatchWrite, layers: int, fence: object) -> Lease:
        """Copies the batch's first `layers` layers into its lease, as far as they are not there yet."""
        lease = write.lease = write.lease or self._sender.store.reserve(write.batch.keys())
        if layers > write.layers_copied and (lease.offsets >= 0).any():
            copy = write.batch.copy(self._job.chunks, lease, range(write.layers_copied, layers))
            if (check := write.batch.share.check) and len(copy.layers) == len(copy.section.layers):
                write.scan = check.request()
            self._sender.device.gather(replace(copy, scan=write.scan), fence)
            write.layers_copied = layers
        return lease

    def _write_staged(self, write: _BatchWrite, fence: object) -> None:
        store, batch, check = self._sender.store, write.batch, write.batch.share.check
        lease = self._copy(write, len(batch.share.section.layers), fence)
        bad = write.scan.bad_chunks if write.scan else None
        if bad is None and check:
            bad = check.bad_chunks(lease.arena, lease.offsets)
        if bad:
            store.release(lease)
            return self._write_without(batch, bad, fence)
        written, had_room = int((lease.offsets >= 0).sum()), lease.complete
        store.commit(lease)
        self._count_saved(batch, written)
        if not had_room:
            raise StoreError("the store has no room for a save")

    def _write_direct(self, direct: DirectPath, batch: KeyBatch, fence: object) -> None:
        blocks = batch.blocks(self._job.chunks)
        if bad := direct.bad_chunks(batch.share.check, blocks):
            return self._write_without(batch, bad, fence)
        self._count_saved(batch, direct.put(batch, blocks))

    def _write_without(self, batch: KeyBatch, bad: Sequence[int], fence: object) -> None:
        """Writes the batch's other chunks anew, since a store commits a reservation whole or not at all."""
        self._progress.not_finite.update(batch.chunk_keys_at(bad))
        self._submit([_BatchWrite(rest) for rest in batch.without(bad)], fence)

    def _count_saved(self, batch: KeyBatch, objects: int) -> None:
        self._sender.stats.count("bytes", objects * batch.share.section.object_bytes, "save")
