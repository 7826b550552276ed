"""The host memory that objects pass through on their way to and from a remote store.

Any thread may allocate and release; one lock guards the free list. Short-lived threads prefault the pages,
and zero what transfers have left behind.
"""

import os
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from kvpool.config import format_size
from kvpool.errors import StoreError
from kvpool.remote.leftovers import PAUSE_SECONDS, WIPE_SECONDS, LeftoverMap
from kvpool.store import Arena
from kvpool.utils.memory import HUGE_PAGE_BYTES, PAGE, PAGED_BYTES, create_memory_file, map_file, prefault
from kvpool.utils.released_paths import keep_released_names
from kvpool.utils.rounding import cdiv, round_up
from kvpool.utils.threads import run_in_thread

CACHE_LINE_BYTES = 64


@dataclass(frozen=True, eq=False)
class StagingBuffer:
    """The staging memory of one transfer, which need not be contiguous."""

    starts: list[int]
    """Where each of the requested sizes lies."""
    extents: list[tuple[int, int]]
    """The start and end of each range of the arena that the buffer occupies."""
    for_writing: bool

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.extents)


class StagingAllocator:
    """Allocates buffers for transfers from one arena.

    Reads fill the arena from the bottom and writes from the top, so that neither fragments the other's
    memory. Half of `transfer_bytes` is for reads alone, however many writes are waiting or stuck.
    """

    def __init__(self, transfer_bytes: int, hold_bytes: int) -> None:
        # The arena starts and ends on a huge page's boundary, as registration with an Ascend link requires.
        self.size = round_up(transfer_bytes + hold_bytes + hold_bytes * PAGE // PAGED_BYTES, HUGE_PAGE_BYTES)
        self.half = transfer_bytes // 2 // PAGE * PAGE
        self.descriptor = create_memory_file("kvpool-staging", self.size)
        self.arena = Arena(map_file(self.descriptor, transparent_huge_pages=True))
        self.memory = self.arena.memory.data
        self._changed = threading.Condition()
        self._free = [(0, self.size)]
        self._write_bytes = 0
        self._in_transfer: set[StagingBuffer] = set()
        self._leftovers = LeftoverMap(self.size)
        self._closing = threading.Event()
        self._is_wiping = False

    @property
    def free_bytes(self) -> int:
        with self._changed:
            return sum(end - start for start, end in self._free)

    def prefault(self) -> None:
        """Starts a thread that allocates the pages which transfers use, so that they take no page faults."""
        run_in_thread(partial(prefault, self._transfer_pages(self.arena.memory)), "prefault")

    def allocate(self, sizes: Sequence[int], for_writing: bool, timeout: float) -> StagingBuffer | None:
        """Returns a buffer with room for all of `sizes`, or None if none came free in time.

        The time behind transfers does not count, since each has its own deadline. Of the other direction,
        those are only the transfers that were there first.
        """
        # Objects that start on a page come first, so that each extent needs only its own start aligned.
        order = sorted(range(len(sizes)), key=lambda index: sizes[index] < PAGED_BYTES)
        unit = _alignment(max(sizes, default=0))
        ends = [0, *accumulate(round_up(sizes[index], _alignment(sizes[index])) for index in order)]
        limit = self.size - self.half if for_writing else self.size
        if ends[-1] > limit:
            raise StoreError(
                f"A transfer of {format_size(ends[-1])} does not fit in the {format_size(limit)} of staging "
                f"memory that it may use. Set staging_memory to {cdiv(2 * ends[-1], 2**20) + 1}MiB or more."
            )
        with self._changed:
            first = set(self._in_transfer)

            def is_behind_transfer() -> bool:
                return any(other.for_writing == for_writing or other in first for other in self._in_transfer)

            while True:
                found = self._changed.wait_for(
                    lambda: self._try_allocate(ends, unit, for_writing) or is_behind_transfer(), timeout
                )
                if isinstance(found, StagingBuffer):
                    found.starts[:] = [start for _, start in sorted(zip(order, found.starts, strict=True))]
                    return found
                if not found or not timeout:
                    return None
                self._changed.wait()

    @contextmanager
    def transferring(self, buffer: StagingBuffer) -> Iterator[None]:
        """Says that the buffer's objects are on their way, so that its memory is worth waiting for."""
        with self._changed:
            self._in_transfer.add(buffer)
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._in_transfer.remove(buffer)
                self._changed.notify_all()

    def release(self, buffer: StagingBuffer) -> None:
        with self._changed:
            for start, end in buffer.extents:
                first = last = bisect_left(self._free, (start, end))
                if first and self._free[first - 1][1] == start:
                    first -= 1
                    start = self._free[first][0]
                if last < len(self._free) and self._free[last][0] == end:
                    end = self._free[last][1]
                    last += 1
                self._free[first:last] = [(start, end)]
            self._write_bytes -= buffer.size * buffer.for_writing
            self._leftovers.add(buffer.extents)
            if not (self._is_wiping or self._closed):
                self._is_wiping = True
                run_in_thread(self._wipe_leftovers, "wipe")
            self._changed.notify_all()
            self._unmap_if_unused()

    def close(self) -> None:
        """Refuses further allocations. The memory is unmapped once every buffer has been released."""
        with self._changed:
            self._closing.set()
            self._unmap_if_unused()

    @property
    def _closed(self) -> bool:
        return self._closing.is_set()

    def _wipe_leftovers(self) -> None:
        """Zeroes free memory that has held objects, until there is none."""
        while True:
            with self._changed:
                self._is_wiping = bool(self._leftovers) and not self._closed
                if not self._is_wiping:
                    return
                units = self._leftovers.next_round()
            for unit in units:
                with self._changed:
                    for start, end in self._leftovers.take(unit, self._free):
                        self.arena.memory[start:end] = 0
                self._closing.wait(PAUSE_SECONDS)
            self._closing.wait(WIPE_SECONDS)

    def _transfer_pages(self, memory: NDArray[np.uint8]) -> Iterator[NDArray[np.uint8]]:
        """Yields huge pages from both ends inwards, the order in which they are used, until the close."""
        for offset in range(0, self.half, HUGE_PAGE_BYTES):
            for start in (offset, len(memory) - HUGE_PAGE_BYTES - offset):
                if self._closed:
                    return
                yield memory[start : start + HUGE_PAGE_BYTES]

    def _unmap_if_unused(self) -> None:
        if self._closed and self._free == [(0, self.size)]:
            self._free = []
            self.arena.close()
            self.memory = memoryview(b"")
            os.close(self.descriptor)

    def _try_allocate(self, ends: list[int], unit: int, for_writing: bool) -> StagingBuffer | None:
        """Places consecutive objects in the free ranges, first fit. Returns None if they do not all fit.

        `ends` has the running total of the objects' padded sizes, from 0.
        """
        if self._closed:
            raise StoreError("The store is closed.")
        # A write that is larger than the writes' half runs alone, and uses the prefetch memory too.
        if for_writing and self._write_bytes and self._write_bytes + ends[-1] > self.half:
            return None
        starts: list[int] = []
        extents, free = [], []
        for low, high in reversed(self._free) if for_writing else self._free:
            done = len(starts)
            floor, ceiling = round_up(max(low, self.half * for_writing), unit), high // unit * unit
            fit = bisect_right(ends, ends[done] + ceiling - floor) - 1
            if fit > done:
                length = ends[fit] - ends[done]
                start = (ceiling - length) // unit * unit if for_writing else floor
                starts += [start + end - ends[done] for end in ends[done:fit]]
                extents.append((start, start + length))
                free += [(low, start), (start + length, high)]
            else:
                free.append((low, high))
        if len(starts) < len(ends) - 1:
            return None
        self._free = sorted(extent for extent in free if extent[0] < extent[1])
        self._write_bytes += ends[-1] * for_writing
        return StagingBuffer(starts, extents, for_writing)


def _alignment(size: int) -> int:
    return PAGE if size >= PAGED_BYTES else CACHE_LINE_BYTES


keep_released_names(__name__)
