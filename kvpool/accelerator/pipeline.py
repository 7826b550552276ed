"""Runs a copy as waves, two at a time in each direction.

A thread that copies borrows slots from its direction's pool, one for each wave in flight. A slot has its own
stream, so one wave is repacked while another crosses the link, saves never queue ahead of loads, and nothing
waits for the whole device.
"""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import numpy as np
import torch

from kvpool.accelerator.access import ArenaAccess, TileRoute
from kvpool.accelerator.dma import DmaQueue, copy_bounced
from kvpool.accelerator.repack import Repacker
from kvpool.accelerator.stream_buffer import StreamBuffer
from kvpool.accelerator.tiling import CopyTile, DmaSegments, PageSegments, waves
from kvpool.device import Copy
from kvpool.errors import KVPoolError
from kvpool.store import Arena

SectionPath = PageSegments | Repacker
"""How a section's bytes travel: by DMA straight to its pages, or through staging and a repacker."""


@dataclass(eq=False)
class _PendingCopy:
    slot: StreamBuffer
    arena: Arena
    to_device: bool
    unbounce: DmaSegments | None = None
    """What is still to be copied from the bounce buffer into the arena, once the stream is done."""


class TilePipeline:
    """The slots of one device, and the waves in flight on them. Any thread may call `run`."""

    def __init__(self, slots: list[StreamBuffer], queue: DmaQueue) -> None:
        self.slots = slots
        self.queue = queue
        """How the bounce buffers are reached."""
        self._free: dict[bool, SimpleQueue[StreamBuffer | None]] = {False: SimpleQueue(), True: SimpleQueue()}
        for index, slot in enumerate(slots):
            self._free[index % 2 == 0].put(slot)

    @torch.inference_mode()
    def run(self, copy: Copy, path: SectionPath, access: ArenaAccess | None, to_device: bool) -> None:
        """Returns, or raises, once no byte is moving. Without `access`, every byte is bounced."""
        if not (slots := self.slots):
            raise KVPoolError("The device is closed.")
        room = len(slots[0].staging)
        cut = (path.stretch, path.whole_chunks) if isinstance(path, Repacker) else (room, False)
        flights: deque[_PendingCopy] = deque()
        try:
            for wave in waves(copy, room, *cut):
                flights.append(_PendingCopy(self._borrow(flights, to_device), copy.arena, to_device))
                self._launch(flights[-1], wave, path, access)
        finally:
            with ExitStack() as landings:  # lands every one, even if some raise
                for flight in reversed(flights):
                    landings.callback(self._land, flight)

    def close(self) -> None:
        """Waits for the waves in flight, and lets the slots go."""
        for free in self._free.values():
            for _ in range(len(self.slots) // 2):
                free.get()
            free.put(None)
        self.slots = []

    def _borrow(self, flights: deque[_PendingCopy], to_device: bool) -> StreamBuffer:
        """Blocks only while this thread holds no slot, so threads cannot wait for each other in a ring."""
        while True:
            try:
                slot = self._free[to_device].get(block=not flights)
            except Empty:
                self._land(flights.popleft())
                continue
            if slot is None:
                self._free[to_device].put(None)
                raise KVPoolError("The device is closed.")
            return slot

    def _launch(
        self, flight: _PendingCopy, wave: CopyTile, path: SectionPath, access: ArenaAccess | None
    ) -> None:
        slot, arena, to_device = flight.slot, flight.arena, flight.to_device
        # A load stages its skipped blocks too, since that keeps its runs few. The repacker leaves them out.
        staged = wave.staged_runs(slot.staging.data_ptr(), with_skipped=to_device).merged()
        route = access and access.route(staged, slot, to_device, needs_batches=isinstance(path, PageSegments))
        route = route or TileRoute(self.queue, np.array([0, 2**63 - 1]), np.array([False]))
        staged, pinned = route.split(staged)
        bounced = staged.where(~pinned)
        if to_device:
            copy_bounced(bounced, slot, arena, to_device)
        with self.queue.module.stream(slot.stream):
            if isinstance(path, PageSegments):
                route.queue.queue(slot, *route.split(wave.direct_runs(path).merged()), arena, to_device)
            else:
                # The table goes first. Behind the wave, it could wait for the other slot's wave as well.
                repack = path.prepare(slot, wave, to_device)
                if not to_device:
                    repack()
                route.queue.queue(slot, staged, pinned, arena, to_device)
                if to_device:
                    repack()
        if not to_device:
            flight.unbounce = bounced

    def _land(self, flight: _PendingCopy) -> None:
        try:
            flight.slot.drain()
            if flight.unbounce:
                copy_bounced(flight.unbounce, flight.slot, flight.arena, flight.to_device)
        finally:
            self._free[flight.to_device].put(flight.slot)
