"""Lets the replicas on one host fetch each chunk once between them, through memory that they share.

Every replica gets the same job. Each claims some chunks of its batch that nobody has claimed, fetches and
verifies them with its own store client, and copies them into their slots. It takes the others from there. So
the work spreads over all clients, and no store ever writes into the shared memory.

A replica that is far ahead waits for the last one, which costs nothing: a load ends only when all have it.
Whoever waits for a replica that makes no progress gives up on it, and goes on alone.

The receiving threads make all calls to a `SharedFetch`, and the model's thread those to `ReplicaGroups`.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvpool.config import Settings
from kvpool.keys import ShardSuffix
from kvpool.store import MISSING, Arena, Lease, Store, capabilities_of
from kvpool.transfer.fetch import FetchJob
from kvpool.transfer.fetch_table import MAX_REPLICAS, MAX_SLOTS, FetchTable, SlotState, bits_of
from kvpool.transfer.progress import JobStoppedError
from kvpool.transfer.reader import OBJECT_ALIGNMENT, ObjectReader
from kvpool.transfer.shared_file import (
    VALUE_BYTES,
    SharedFile,
    SharedFileAddress,
    SharedValue,
    SharedValueError,
)
from kvpool.transfer.split import KeyBatch, SectionShare
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.rounding import cdiv, round_up

log = RateLimitedLogger(__name__)

LEADS_IN_MEMORY = 4
"""The memory holds so many times a job's largest lead, so that other jobs can overtake it."""
SMALLEST_CLAIM_BYTES = 2**20
"""A smaller part of a batch is not worth a call of its own."""
CHECKS_PER_PATIENCE = 16


class ReplicaOffer(NamedTuple):
    """What a rank tells the others of a section that they may have too."""

    suffix: ShardSuffix
    """Its first, which is equal on all ranks that have the same bytes."""
    replica: int
    file: SharedFileAddress


class _Patience:
    """Tells, during one wait, which replicas have made no progress for too long."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last_change: dict[int, tuple[int, float]] = {}

    def give_up_on_stalled(self, table: FetchTable, replicas: int) -> None:
        for replica in bits_of(replicas & table.present):
            actions, now = table.actions.get(replica, 0), time.monotonic()
            seen, since = self._last_change.setdefault(replica, (actions, now))
            if actions != seen:
                self._last_change[replica] = actions, now
            elif now > since + self._seconds:
                table.give_up_on(replica)


class SharedFetch:
    """One rank's side of the fetches of one section. Its leases lie in the shared memory."""

    def __init__(
        self, file: SharedFile, share: SectionShare, replicas: int, store: Store, settings: Settings
    ) -> None:
        """`replicas` is the mask of those that are known to take part."""
        memory = file.map()
        self.arena = Arena(memory[VALUE_BYTES:])
        self._reader, self._own, self._replicas = ObjectReader(store), 1 << share.replica, replicas
        self._patience = min(settings.timeout, settings.hold_timeout, settings.job_timeout) / 2
        self._table = SharedValue(file, memory, FetchTable, self._patience)
        self._slot_bytes, self._max_lead = _slot_bytes(share), _max_lead(share, settings)
        self._slots = len(self.arena.memory) // self._slot_bytes
        self._starts = np.arange(0, self._slot_bytes, self._slot_bytes // len(share.suffixes))
        """Where each object lies in a slot."""
        self.largest_batch = min(
            store.batch_bytes * replicas.bit_count(),
            max(store.loan_bytes // settings.threads, store.batch_bytes),
            max(self._max_lead // (2 * settings.threads), 1) * share.chunk_bytes,
        )
        """A batch is divided among the replicas, but must fit one's staging memory if that goes on alone."""
        self._leases: dict[Lease, tuple[int, KeyBatch]] = {}
        self._changes: deque[Callable[[FetchTable], None]] = deque()
        """Those that must not be lost, until the table can be locked."""
        self._change(lambda table: table.note_action(self._own))  # The others may not know of this one.

    def acquire(self, fetch: FetchJob, batch: KeyBatch) -> Lease:
        """Returns a lease with the batch's objects, in the order of `batch.keys`."""
        try:
            numbers = self._enter(fetch, batch)
        except SharedValueError as error:
            log.fault("A rank fetches its KV alone, because %s.", error)
            numbers = None
        with fetch.pace_of(batch).moving(batch.size):
            lease = self._fetch_together(fetch, batch, numbers) if numbers else None
            return lease or self._reader.acquire(batch, fetch.origins_of(batch))

    def release(self, lease: Lease) -> None:
        if lease.arena is not self.arena:
            self._reader.release(lease)
        elif leased := self._leases.pop(lease, None):
            job, batch = leased
            self._change(lambda table: table.leave(self._own, job, batch.own_chunk_keys()))

    def end_job(self, job: int) -> None:
        """Tells the other replicas to keep no more of a job's chunks for this one."""
        self._change(lambda table: table.end_job(self._own, job))

    def _enter(self, fetch: FetchJob, batch: KeyBatch) -> list[int] | None:
        """Returns the batch's slots once the other replicas have caught up, or None if there is no room."""
        keys, patience = batch.own_chunk_keys(), _Patience(self._patience)
        try:
            while True:
                with self._locked() as table:
                    if not fetch.ok:  # Seen under the lock, so that no batch enters after its job's end.
                        break
                    others = table.in_the_way(fetch.job, keys, self._slots, self._max_lead) & ~self._own
                    patience.give_up_on_stalled(table, others)
                    if not (others and table.wait(self._own, keys[0], others)):
                        table.note_action(self._own)
                        return table.enter(self._own, fetch.job, batch.rows, keys, self._slots)
                fetch.note_progress(time.monotonic())
                self._wait_for_change(table)
            raise JobStoppedError
        except BaseException:
            self._change(lambda table: table.stop_waiting(self._own, keys[0]))
            raise

    def _fetch_together(self, fetch: FetchJob, batch: KeyBatch, numbers: Sequence[int]) -> Lease | None:
        """Returns a lease on the batch's slots once they are filled, or None if that cannot be awaited."""
        offsets = np.array(numbers, np.int64)[:, None] * self._slot_bytes + self._starts
        lease = Lease(batch.keys(), self.arena, offsets.ravel())
        self._leases[lease] = fetch.job, batch
        states = None
        try:
            with suppress(SharedValueError):
                states = self._fill(fetch, batch, lease)
        finally:
            if states is None:
                self.release(lease)
        if states is None:
            log.fault("A rank fetches its KV alone, because another rank has stalled.")
            return None
        offsets[[state is SlotState.LOST for state in states]] = MISSING
        return lease

    def _fill(self, fetch: FetchJob, batch: KeyBatch, lease: Lease) -> list[SlotState] | None:
        """Fetches the chunks that nobody else does, and returns the state of all. None if one has stalled."""
        keys, patience = batch.own_chunk_keys(), _Patience(self._patience)
        most = max(cdiv(len(keys), self._replicas.bit_count()), SMALLEST_CLAIM_BYTES // self._slot_bytes)
        while fetch.ok:
            with self._locked() as table:
                claimed = table.claim(self._own, fetch.job, keys, most)
                slots = [table.jobs[fetch.job].slots[key] for key in keys]
                claimants = sum({slot.claimant for slot in slots})
                patience.give_up_on_stalled(table, claimants & ~self._own)
            if claimed:
                self._fetch_claimed(fetch, batch, lease, claimed)
            elif not claimants:
                return [slot.state for slot in slots]
            elif claimants & ~table.present:
                return None
            else:
                self._wait_for_change(table)
        raise JobStoppedError

    def _fetch_claimed(self, fetch: FetchJob, batch: KeyBatch, lease: Lease, claimed: range) -> None:
        part = replace(batch, rows=batch.rows[claimed.start : claimed.stop])
        fetched = self._reader.acquire(part, fetch.origins_of(batch))
        try:
            is_there = fetched.offsets != MISSING
            for index in np.flatnonzero(is_there).tolist():
                np.copyto(lease.view(claimed.start * len(self._starts) + index), fetched.view(index))
        finally:
            self._reader.release(fetched)
        is_filled = [bool(row.all()) for row in is_there.reshape(len(claimed), -1)]
        self._change(lambda table: table.publish(fetch.job, part.own_chunk_keys(), is_filled))

    def _wait_for_change(self, seen: FetchTable) -> None:
        self._table.wait_for_change(seen, self._patience / CHECKS_PER_PATIENCE)

    def _change(self, change: Callable[[FetchTable], None]) -> None:
        self._changes.append(change)
        with suppress(SharedValueError), self._locked():
            pass

    @contextmanager
    def _locked(self) -> Iterator[FetchTable]:
        with self._table.locked() as table:
            if not table.actions:
                table.present = self._replicas
                table.actions = dict.fromkeys(bits_of(self._replicas), 0)
            while self._changes:
                table.note_action(self._own)
                self._changes.popleft()(table)
            yield table


class ReplicaGroups:
    """Finds, for each of a rank's sections, the ranks on its host that load the same bytes."""

    def __init__(
        self, shares: Sequence[SectionShare], store: Store, settings: Settings, hold_bytes: int
    ) -> None:
        """Creates a file for each section that has replicas. Each host will use the first that is offered."""
        self._store, self._settings = store, settings
        self._files: dict[SectionShare, SharedFile] = {}
        # A node server fetches each object once by itself, and a direct store shows us no bytes.
        if (declared := capabilities_of(settings)).leases_in_place or declared.direct:
            return
        try:
            for share in (each for each in shares if 1 < each.replicas <= MAX_REPLICAS):
                held = hold_bytes // sum(each.chunk_bytes for each in shares if each.group == share.group)
                slots = min(LEADS_IN_MEMORY * _max_lead(share, settings) + held, MAX_SLOTS)
                self._files[share] = SharedFile.create(slots * _slot_bytes(share))
        except OSError as error:
            _warn_alone(error)

    @property
    def offers(self) -> list[ReplicaOffer]:
        return [ReplicaOffer(s.suffixes[0], s.replica, file.address) for s, file in self._files.items()]

    def join(self, offers: Sequence[ReplicaOffer]) -> dict[SectionShare, SharedFetch]:
        """Returns the sections whose fetches are shared. Every rank must be given the same offers."""
        joined = {}
        for share, own in self._files.items():
            near = [o for o in offers if (o.suffix, o.file.host) == (share.suffixes[0], own.address.host)]
            replicas = sum({1 << each.replica for each in near} | {1 << share.replica})
            if near and (replicas.bit_count() > 1 or not _lists_all(share, offers)):
                try:
                    file = SharedFile.open(near[0].file)
                    joined[share] = SharedFetch(file, share, replicas, self._store, self._settings)
                except OSError as error:
                    _warn_alone(error)
        return joined

    def close(self) -> None:
        self._files.clear()


def _lists_all(share: SectionShare, offers: Sequence[ReplicaOffer]) -> bool:
    """vLLM's handshake leaves out ranks that differ only in their prefill context, yet they take part."""
    return sum(each.suffix == share.suffixes[0] for each in offers) == share.replicas


def _slot_bytes(share: SectionShare) -> int:
    return round_up(share.section.object_bytes, OBJECT_ALIGNMENT) * len(share.suffixes)


def _max_lead(share: SectionShare, settings: Settings) -> int:
    """Returns by how many chunks of a job one replica may be ahead of another."""
    chunks = settings.staging_memory // 2 // _slot_bytes(share)
    return min(max(chunks, settings.threads), MAX_SLOTS // (4 * LEADS_IN_MEMORY))


def _warn_alone(error: OSError) -> None:
    log.warning("This rank cannot share memory with its host's others, so it fetches KV alone: %s.", error)
