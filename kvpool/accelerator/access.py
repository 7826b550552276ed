"""Decides how DMA reaches an arena: in batches, by single copies, or only through a bounce buffer.

A DMA queue is used on an arena's pinned memory only once it has been proven on that arena, in that direction.
The first tile that could use it proves it on its own objects, which covers arenas that appear after start-up.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.accelerator.dma import DmaQueue
from kvpool.accelerator.pinning import ArenaPinner
from kvpool.accelerator.proof import PathTrial
from kvpool.accelerator.stream_buffer import StreamBuffer
from kvpool.accelerator.tiling import DmaSegments, Ints
from kvpool.store import Arena

BOUNCED = "a bounce buffer"


class TileRoute(NamedTuple):
    """The DMA queue and the pinned pieces that one tile uses. They are fixed until its copy has finished."""

    queue: DmaQueue
    borders: Ints
    pinned: NDArray[np.bool_]
    """Whether DMA may reach the piece that starts at each border."""

    def split(self, segments: DmaSegments) -> tuple[DmaSegments, NDArray[np.bool_]]:
        """Returns the segments, cut so that each lies in one piece, and whether DMA may reach each."""
        segments = segments.cut(self.borders)
        return segments, self.pinned[self.borders.searchsorted(segments.host, "right") - 1]


class ArenaAccess:
    """One arena's pinner, and the DMA queues that have not failed on it. The lock guards their proofs."""

    def __init__(self, arena: Arena, pinner: ArenaPinner, queues: list[DmaQueue]) -> None:
        """`queues` come fastest first."""
        self.pinner = pinner
        self._arena, self._queues = arena, queues
        self._proven: set[bool] = set()
        """The directions in which the first queue has been proven."""
        self._lock = threading.Lock()

    @property
    def queue(self) -> DmaQueue | None:
        """The fastest queue that has not failed, or None if every byte must go through a bounce buffer."""
        return next(iter(self._queues), None)

    def route(
        self, segments: DmaSegments, buffer: StreamBuffer, to_device: bool, needs_batches: bool
    ) -> TileRoute | None:
        """Returns the route for a tile's segments, or None if they must be bounced. `buffer` must be idle."""
        pinner = self.pinner
        segments, pinned = segments.cut(pinner.borders), pinner.pinned.copy()
        pieces = pinner.piece_of(segments.host)
        if not pinned[pieces].all():
            pinner.note_use(pieces.tolist())
        if not pinned[pieces].any():
            return None
        with self._lock:
            if to_device not in self._proven:
                longest = np.argmax(segments.size * pinned[pieces])
                memory = self._arena.memory[segments.host[longest] - self._arena.address :][
                    : segments.size[longest]
                ]
                self.prove(lambda queue: queue.prove(buffer, memory, to_device), buffer)
                self._proven.add(to_device)
            queue = self.queue
        if queue is None or (needs_batches and not queue.copy_batch):
            return None
        return TileRoute(queue, pinner.borders, pinned)

    def prove(self, attempt: Callable[[DmaQueue], object], buffer: StreamBuffer) -> None:
        """Drops queues until `attempt` passes with the fastest one left. With none left, pinning ends."""
        while queue := self.queue:
            safer = self._queues[1:]
            trial = PathTrial(
                f"{queue.description} on the pool's pinned memory",
                setting="batch" if queue.copy_batch else "pin",
                instead=safer[0].description if safer else BOUNCED,
            )
            if trial.passes(partial(attempt, queue), buffer):
                return
            self._queues, self._proven = [each for each in self._queues if each is not queue], set()
        self.pinner.cancel()
