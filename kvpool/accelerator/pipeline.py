"""Runs a copy as tiles, two at a time in each direction.

A thread that copies takes one of its direction's stream buffers for each tile, until that tile has finished.
Each buffer has its own stream, so one tile is repacked during another's DMA, saves never queue ahead of
loads, and nothing waits for the whole device.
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
from kvpool.accelerator.tiling import CopyTile, DmaSegments, PageSegments, split_into_tiles
from kvpool.device import Copy
from kvpool.errors import KVPoolError
from kvpool.store import Arena

SectionPath = PageSegments | Repacker
"""How a section's bytes travel: by DMA straight to its pages, or through staging and a repacker."""


@dataclass(eq=False)
class _PendingCopy:
    """The copy of one tile, from when it has a stream buffer until it has finished."""

    buffer: StreamBuffer
    arena: Arena
    to_device: bool
    left_in_bounce: DmaSegments | None = None
    """What is still to be copied from the bounce buffer into the arena, once the stream is done."""


class TilePipeline:
    """Runs copies on the stream buffers of one device. Any thread may call `run`."""

    def __init__(self, buffers: list[StreamBuffer], queue: DmaQueue) -> None:
        self.buffers = buffers
        self.queue = queue
        """The DMA queue for copies to and from the bounce buffers."""
        self._free: dict[bool, SimpleQueue[StreamBuffer | None]] = {False: SimpleQueue(), True: SimpleQueue()}
        for index, buffer in enumerate(buffers):
            self._free[index % 2 == 0].put(buffer)

    @torch.inference_mode()
    def run(self, copy: Copy, path: SectionPath, access: ArenaAccess | None, to_device: bool) -> None:
        """Runs a copy, and returns or raises once no byte is moving. Without `access`, all is bounced."""
        if not (buffers := self.buffers):
            raise KVPoolError("The device is closed.")
        buffer_bytes = len(buffers[0].staging)
        cut = (path.stretch, path.whole_chunks) if isinstance(path, Repacker) else (buffer_bytes, False)
        in_progress: deque[_PendingCopy] = deque()
        try:
            for tile in split_into_tiles(copy, buffer_bytes, *cut):
                buffer = self._acquire_buffer(in_progress, to_device)
                in_progress.append(_PendingCopy(buffer, copy.arena, to_device))
                self._start_copy(in_progress[-1], tile, path, access)
        finally:
            with ExitStack() as finishing:  # It finishes every copy, even if some raise.
                for pending in reversed(in_progress):
                    finishing.callback(self._finish_copy, pending)

    def close(self) -> None:
        """Waits for the pending copies, and frees the stream buffers."""
        for free in self._free.values():
            for _ in range(len(self.buffers) // 2):
                free.get()
            free.put(None)
        self.buffers = []

    def _acquire_buffer(self, in_progress: deque[_PendingCopy], to_device: bool) -> StreamBuffer:
        """Returns a free stream buffer. If there is none, it finishes this thread's oldest pending copy.

        A thread blocks only while it has no buffer, so threads cannot deadlock.
        """
        while True:
            try:
                buffer = self._free[to_device].get(block=not in_progress)
            except Empty:
                self._finish_copy(in_progress.popleft())
                continue
            if buffer is None:
                self._free[to_device].put(None)
                raise KVPoolError("The device is closed.")
            return buffer

    def _start_copy(
        self, pending: _PendingCopy, tile: CopyTile, path: SectionPath, access: ArenaAccess | None
    ) -> None:
        """Queues a tile's repacking and DMA on its buffer's stream."""
        buffer, arena, to_device = pending.buffer, pending.arena, pending.to_device
        # A load stages its skipped blocks too, which takes fewer segments. The repacker leaves them out.
        staged = tile.staged_segments(buffer.staging.data_ptr(), with_skipped=to_device).merged()
        needs_batches = isinstance(path, PageSegments)
        route = access and access.route(staged, buffer, to_device, needs_batches)
        route = route or TileRoute(self.queue, np.array([0, 2**63 - 1]), np.array([False]))
        staged, pinned = route.split(staged)
        bounced = staged.where(~pinned)
        if to_device:
            copy_bounced(bounced, buffer, arena, to_device)
        with self.queue.module.stream(buffer.stream):
            if isinstance(path, PageSegments):
                segments, pinned = route.split(tile.direct_segments(path).merged())
                route.queue.submit(buffer, segments, pinned, arena, to_device)
            else:
                # The table is uploaded first. After the tile's DMA, it could wait for another tile's too.
                repack = path.prepare(buffer, tile, to_device)
                if not to_device:
                    repack()
                route.queue.submit(buffer, staged, pinned, arena, to_device)
                if to_device:
                    repack()
        if not to_device:
            pending.left_in_bounce = bounced

    def _finish_copy(self, pending: _PendingCopy) -> None:
        """Waits for a tile's stream, copies out what a save bounced, and frees the stream buffer."""
        try:
            pending.buffer.drain()
            if pending.left_in_bounce:
                copy_bounced(pending.left_in_bounce, pending.buffer, pending.arena, pending.to_device)
        finally:
            self._free[pending.to_device].put(pending.buffer)
