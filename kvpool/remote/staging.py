"""The host memory that objects pass through on their way to and from a remote store.

Any thread may take and give back room; one lock guards the free list. A short-lived thread touches the pages.
"""

import ctypes
import mmap
import os
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from kvpool.config import format_size
from kvpool.errors import StoreError
from kvpool.store import Arena

ALIGNMENT = 64
HUGE_PAGE = 2 * 2**20
"""The arena starts and ends on such a boundary, as registration with an Ascend link requires."""
MADV_POPULATE_WRITE = 23


@dataclass(frozen=True)
class Room:
    starts: list[int]
    """Where each of the requested sizes lies."""
    extents: list[tuple[int, int]]
    for_writing: bool

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.extents)


class Staging:
    """Reads fill the arena from the bottom and writes from the top, so that neither splinters the other.

    Half of `transfer_bytes` is for reads alone, however many writes are waiting or stuck.
    """

    def __init__(self, transfer_bytes: int, hold_bytes: int) -> None:
        self.size = _round_up(transfer_bytes + hold_bytes, HUGE_PAGE)
        self.half = transfer_bytes // 2 // ALIGNMENT * ALIGNMENT
        self.descriptor = os.memfd_create("kvpool-staging")
        # A file offset and its address agree modulo the page size only, so the arena may start further in.
        os.ftruncate(self.descriptor, self.size + HUGE_PAGE)
        whole = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        self.file_offset = -whole.ctypes.data % HUGE_PAGE
        self.arena = Arena(whole[self.file_offset :][: self.size])
        self.memory = self.arena.memory.data
        self._changed = threading.Condition()
        self._free = [(0, self.size)]
        self._writing = 0
        self._closed = False

    @property
    def free_bytes(self) -> int:
        with self._changed:
            return sum(end - start for start, end in self._free)

    def prefault(self) -> None:
        """Has the parts that transfers use backed by pages, in the background and without the GIL."""

        def touch(memory: memoryview, address: int) -> None:  # `memory` keeps the mapping alive.
            madvise = ctypes.CDLL(None).madvise
            madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
            for step in range(0, self.half, HUGE_PAGE):
                for start in (step, len(memory) - HUGE_PAGE - step):
                    if self._closed or madvise(address + start, HUGE_PAGE, MADV_POPULATE_WRITE):
                        return

        arguments = self.memory, self.arena.address
        threading.Thread(target=touch, args=arguments, name="kvpool-prefault", daemon=True).start()

    def take(self, sizes: Sequence[int], for_writing: bool, timeout: float) -> Room | None:
        """Room for all of `sizes`, or None if it did not come free in time."""
        ends = [0, *accumulate(_round_up(size, ALIGNMENT) for size in sizes)]
        limit = self.size - self.half if for_writing else self.size
        if ends[-1] > limit:
            raise StoreError(
                f"A transfer of {format_size(ends[-1])} does not fit in the {format_size(limit)} of staging "
                f"memory that it may use. Set staging_memory to {-(-2 * ends[-1] // 2**20) + 1}MiB or more."
            )
        with self._changed:
            return self._changed.wait_for(lambda: self._carve(ends, for_writing), timeout)

    def give_back(self, room: Room) -> None:
        with self._changed:
            for start, end in room.extents:
                first = last = bisect_left(self._free, (start, end))
                if first and self._free[first - 1][1] == start:
                    first -= 1
                    start = self._free[first][0]
                if last < len(self._free) and self._free[last][0] == end:
                    end = self._free[last][1]
                    last += 1
                self._free[first:last] = [(start, end)]
            self._writing -= room.size * room.for_writing
            self._changed.notify_all()
            self._finish()

    def close(self) -> None:
        """The memory goes once all room is given back."""
        with self._changed:
            self._closed = True
            self._finish()

    def _finish(self) -> None:
        if self._closed and self._free == [(0, self.size)]:
            self._free = []
            self.arena.close()
            self.memory = memoryview(b"")
            os.close(self.descriptor)

    def _carve(self, ends: list[int], for_writing: bool) -> Room | None:
        if self._closed:
            raise StoreError("The store is closed.")
        # A write that is larger than the writes' half goes alone, into the room for held bytes.
        if for_writing and self._writing and self._writing + ends[-1] > self.half:
            return None
        starts: list[int] = []
        extents, free = [], []
        for low, high in reversed(self._free) if for_writing else self._free:
            done = len(starts)
            floor = max(low, self.half) if for_writing else low
            fit = bisect_right(ends, ends[done] + high - floor) - 1
            if fit > done:
                length = ends[fit] - ends[done]
                start = high - length if for_writing else low
                starts += [start + end - ends[done] for end in ends[done:fit]]
                extents.append((start, start + length))
                low, high = (low, start) if for_writing else (start + length, high)
            if low < high:
                free.append((low, high))
        if len(starts) < len(ends) - 1:
            return None
        self._free = sorted(free)
        self._writing += ends[-1] * for_writing
        return Room(starts, extents, for_writing)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
