"""Says which chunk lies in each slot of the memory that replicas share, who fetches it, and who needs it.

This is plain data, and nothing here waits. A replica is named by its bit, and a set of them by a mask. Two
rules keep the bytes right: only a slot's claimant writes it, and a slot is reused only when it has no reader.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import islice

import msgspec

from kvpool.keys import ChunkKey

MAX_REPLICAS = 64
MAX_SLOTS = 4096
MAX_JOBS = 256
"""Jobs without a slot are forgotten beyond so many. They pile up only where a replica never ends them."""


class SlotState(IntEnum):
    """How far the fetch of a slot's chunk has come."""

    EMPTY = 0
    CLAIMED = 1
    FILLED = 2
    LOST = 3
    """The store lacks some object of the chunk."""


class ChunkSlot(msgspec.Struct, array_like=True, gc=False):
    """The room for one chunk of one job."""

    number: int
    awaited_by: int
    """The replicas that have yet to come to this chunk."""
    readers: int = 0
    """The replicas that fetch it, wait for it or have it leased."""
    state: SlotState = SlotState.EMPTY
    claimant: int = 0


class JobSlots(msgspec.Struct, array_like=True):
    """One load or prefetch, which every replica gets."""

    slots: dict[ChunkKey, ChunkSlot] = {}
    next_row: dict[int, int] = {}
    """By replica, the first chunk that it has not come to."""
    ended: int = 0

    @property
    def lead(self) -> int:
        """By how many chunks the first replica is ahead of the last."""
        return sum(bool(slot.awaited_by) for slot in self.slots.values())


class FetchTable(msgspec.Struct, array_like=True):
    """The state that the replicas of one section share."""

    present: int = 0
    """The replicas for which chunks are kept. One that stalls is absent until it acts again."""
    actions: dict[int, int] = {}
    """By replica, a count that rises while it makes progress."""
    jobs: dict[int, JobSlots] = {}
    waits: dict[tuple[int, ChunkKey], int] = {}
    """By replica and first chunk, for whom each batch that finds no room waits. The oldest comes first."""

    def note_action(self, replica: int) -> None:
        self.present |= replica
        self.actions[replica] = self.actions.get(replica, 0) + 1

    def job(self, job: int) -> JobSlots:
        return self.jobs.setdefault(job, JobSlots())

    def in_the_way(self, job: int, chunk_keys: Sequence[ChunkKey], slots: int, max_lead: int) -> int:
        """Returns the replicas that must catch up before these chunks get room."""
        own = self.job(job)
        if not (needed := sum(key not in own.slots for key in chunk_keys)):
            return 0
        if own.lead and own.lead + needed > max_lead:
            return _awaiting([own])
        return _awaiting(list(self.jobs.values())) if self._used + needed > slots else 0

    def wait(self, replica: int, chunk_key: ChunkKey, others: int) -> bool:
        """Notes that a batch waits for `others`. Returns False if a later one waits for this replica."""
        self.waits[replica, chunk_key] = others
        later = islice(self.waits.items(), list(self.waits).index((replica, chunk_key)) + 1, None)
        return not any(awaited & replica for _, awaited in later)

    def stop_waiting(self, replica: int, chunk_key: ChunkKey) -> None:
        self.waits.pop((replica, chunk_key), None)

    def enter(
        self, replica: int, job: int, rows: range, chunk_keys: Sequence[ChunkKey], slots: int
    ) -> list[int] | None:
        """Makes a replica a reader of these chunks, and returns their slots. None if there is no room."""
        own = self.job(job)
        self.stop_waiting(replica, chunk_keys[0])
        own.next_row[replica] = max(own.next_row.get(replica, 0), rows.stop)
        has_room = self._used + sum(key not in own.slots for key in chunk_keys) <= slots
        free = self._free_numbers(slots)
        for row, key in zip(rows, chunk_keys, strict=True):
            if has_room and key not in own.slots:
                behind = sum(each for each in bits_of(self.present) if own.next_row.get(each, 0) <= row)
                own.slots[key] = ChunkSlot(next(free), behind & ~own.ended)
            if slot := own.slots.get(key):
                slot.awaited_by &= ~replica
                slot.readers |= replica * has_room
        self._sweep()
        return [own.slots[key].number for key in chunk_keys] if has_room else None

    def claim(self, replica: int, job: int, chunk_keys: Sequence[ChunkKey], most: int) -> range:
        """Claims the first run of these chunks that nobody is fetching, and returns their indices."""
        slots = [self.jobs[job].slots[key] for key in chunk_keys]
        start = stop = next((i for i, slot in enumerate(slots) if slot.state is SlotState.EMPTY), len(slots))
        while stop < min(start + most, len(slots)) and slots[stop].state is SlotState.EMPTY:
            slots[stop].state, slots[stop].claimant = SlotState.CLAIMED, replica
            stop += 1
        return range(start, stop)

    def publish(self, job: int, chunk_keys: Sequence[ChunkKey], is_filled: Sequence[bool]) -> None:
        for key, filled in zip(chunk_keys, is_filled, strict=True):
            slot = self.jobs[job].slots[key]
            slot.state, slot.claimant = SlotState.FILLED if filled else SlotState.LOST, 0

    def leave(self, replica: int, job: int, chunk_keys: Sequence[ChunkKey]) -> None:
        """Ends a replica's use of these chunks. Another may then fetch those that it has only claimed."""
        for key in chunk_keys:
            slot = self.jobs[job].slots[key]
            slot.readers &= ~replica
            if slot.claimant == replica:
                slot.state, slot.claimant = SlotState.EMPTY, 0
        self._sweep()

    def end_job(self, replica: int, job: int) -> None:
        """Keeps no more chunks of a job for a replica."""
        own = self.job(job)
        own.ended |= replica
        for slot in own.slots.values():
            slot.awaited_by &= ~replica
        self._sweep()

    def give_up_on(self, replicas: int) -> None:
        """Keeps no more chunks for these replicas. Their leases stay, as they may only be slow."""
        self.present &= ~replicas
        self.waits = {batch: others for batch, others in self.waits.items() if not batch[0] & replicas}
        for job in self.jobs.values():
            for slot in job.slots.values():
                slot.awaited_by &= ~replicas
        self._sweep()

    @property
    def _used(self) -> int:
        return sum(len(job.slots) for job in self.jobs.values())

    def _free_numbers(self, slots: int) -> Iterator[int]:
        """Yields the lowest first, so that memory which is not needed is never touched."""
        used = {slot.number for job in self.jobs.values() for slot in job.slots.values()}
        yield from (number for number in range(slots) if number not in used)

    def _sweep(self) -> None:
        everyone = sum(self.actions)
        for number, job in list(self.jobs.items()):
            job.slots = {key: slot for key, slot in job.slots.items() if slot.readers or slot.awaited_by}
            if not job.slots and (job.ended == everyone or len(self.jobs) > MAX_JOBS):
                del self.jobs[number]


def bits_of(mask: int) -> list[int]:
    return [1 << place for place in range(mask.bit_length()) if mask >> place & 1]


def _awaiting(jobs: Sequence[JobSlots]) -> int:
    mask = 0
    for job in jobs:
        for slot in job.slots.values():
            mask |= slot.awaited_by
    return mask
