"""Saves: reserve, copy, commit.

The model's thread says which layers are computed, and sending threads copy them. A whole-chunk save hears of
all layers at once; a layer-wise one hears of them one by one. Each batch has a lock, so that one thread at a
time advances it, and no sending thread ever waits for the model's thread.

A save's clock starts when the device has finished its step. One thread waits for the fences and does nothing
else, so that the clock still runs for a save that queues behind a slow store.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kvpool.device import ScanRequest
from kvpool.errors import StoreError
from kvpool.store import DirectStore, Lease
from kvpool.transfer.jobs import SaveJob
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.split import KeyBatch, Rank, SectionShare, chunk_keys_of
from kvpool.utils.threads import PriorityThreadPool


@dataclass(eq=False)
class _BatchWrite:
    batch: KeyBatch
    lease: Lease | None = None
    layers_copied: int = 0
    scan: ScanRequest | None = None
    ended: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class SaveOperation:
    def __init__(
        self,
        rank: Rank,
        lane: PriorityThreadPool,
        fence_lane: PriorityThreadPool,
        job: SaveJob,
        run: JobProgress,
    ) -> None:
        self._rank, self._lane, self._fence_lane, self._job, self._run = rank, lane, fence_lane, job, run
        self._writings: list[_BatchWrite] | None = None
        self._early: dict[SectionShare, _BatchWrite] = {}
        self._computed: dict[SectionShare, int] = {}

    def layer_computed(self, share: SectionShare, layer: int) -> None:
        """Starts to copy this layer, if every layer before it in the section has been announced."""
        with self._run.guard():
            if self._writings is None:
                # A batch keeps its lease for the whole step, so only each section's first one starts early.
                self._writings = self._plan(self._rank.store.loan_bytes // (2 * len(self._rank.shares)))
                self._early = {writing.batch.share: writing for writing in reversed(self._writings)}
            if share in self._early and self._computed.get(share, 0) == layer:
                self._computed[share] = layer + 1
                task = partial(self._advance, self._early[share], layer + 1, self._rank.device.fence())
                self._lane.submit(task, self._job.id)

    def step_computed(self) -> None:
        """Copies whatever is left, and commits. Called once, after the forward pass and any drafting."""
        fence = None
        with self._run.guard():
            fence = self._rank.device.fence()
        if fence is None:
            self._start_after(None)
        else:
            self._fence_lane.submit(partial(self._start_after, fence))

    def abandon(self, reason: str) -> None:
        """Ends the save with nothing stored. Called in place of `step_computed`."""
        self._run.cancel(reason)
        self._lane.submit(partial(self._finish, None), self._job.id)

    def _plan(self, limit: int) -> list[_BatchWrite]:
        return [
            _BatchWrite(batch)
            for batch in self._rank.to_save(chunk_keys_of(self._job.chunks), self._job.id, limit)
        ]

    def _start_after(self, fence: object) -> None:
        if fence is not None:
            self._run.attempt(partial(self._rank.device.wait, fence))
        self._run.start_clock()
        self._lane.submit(partial(self._finish, fence), self._job.id)

    def _finish(self, fence: object) -> None:
        with self._run.guard():
            self._submit_commits(self._writings or self._plan(self._rank.store.batch_bytes), fence)
        self._run.end_step()

    def _submit_commits(self, writings: Sequence[_BatchWrite], fence: object) -> None:
        self._run.open_steps(len(writings))
        for writing in writings:
            self._lane.submit(partial(self._commit, writing, fence), self._job.id)

    def _advance(self, writing: _BatchWrite, layers: int, fence: object) -> None:
        with writing.lock:
            if not writing.ended:
                self._run.attempt(partial(self._copy, writing, layers, fence))

    def _commit(self, writing: _BatchWrite, fence: object) -> None:
        with writing.lock, self._run.guard():
            writing.ended = True
            self._run.attempt(partial(self._write, writing, fence))
            if writing.lease:
                self._rank.store.release(writing.lease)
        self._run.end_step()

    def _copy(self, writing: _BatchWrite, layers: int, fence: object) -> Lease:
        lease = writing.lease = writing.lease or self._rank.store.reserve(writing.batch.keys())
        if layers > writing.layers_copied and (lease.offsets >= 0).any():
            copy = writing.batch.copy(self._job.chunks, lease, range(writing.layers_copied, layers))
            if (check := writing.batch.share.check) and len(copy.layers) == len(copy.section.layers):
                writing.scan = check.request()
            self._rank.device.gather(replace(copy, scan=writing.scan), fence)
            writing.layers_copied = layers
        return lease

    def _write(self, writing: _BatchWrite, fence: object) -> None:
        rank, batch = self._rank, writing.batch
        store, section = rank.store, batch.share.section
        if isinstance(store, DirectStore):
            blocks = batch.blocks(self._job.chunks)
            if bad := rank.not_finite(batch, blocks):
                return self._write_without(batch, bad, fence)
            written, complete = store.put_pages(batch.keys(), *section.pieces(blocks)), True
        else:
            lease = self._copy(writing, len(section.layers), fence)
            seen = writing.scan.bad_chunks if writing.scan else None
            if bad := rank.not_finite(batch, lease) if seen is None else seen:
                store.release(lease)
                return self._write_without(batch, bad, fence)
            written, complete = int((lease.offsets >= 0).sum()), lease.complete
            store.commit(lease)
        rank.stats.count("bytes", written * section.object_bytes, "save")
        if not complete:
            raise StoreError("the store has no room for a save")

    def _write_without(self, batch: KeyBatch, bad: Sequence[int], fence: object) -> None:
        """Writes the batch's other chunks anew, since a store commits a reservation whole or not at all."""
        self._run.not_finite.update(batch.chunk_keys_at(bad))
        self._submit_commits([_BatchWrite(rest) for rest in batch.without(bad)], fence)
