"""How DMA reaches an arena: in batches, by single copies, or only through a bounce buffer.

No copy uses an arena's pinned memory by a way that has not been proven on that arena, in that direction. The
first wave that could do so proves it on its own objects, so an arena that appears after start-up is covered.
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
    """How one wave crosses the link. It does not change while the wave is in flight."""

    queue: DmaQueue
    borders: Ints
    pinned: NDArray[np.bool_]
    """Whether DMA may reach the piece that starts at each border."""

    def split(self, runs: DmaSegments) -> tuple[DmaSegments, NDArray[np.bool_]]:
        """The runs, cut so that each lies in one piece, and whether DMA may reach each."""
        runs = runs.cut(self.borders)
        return runs, self.pinned[self.borders.searchsorted(runs.host, "right") - 1]


class ArenaAccess:
    """The pinning of one arena, and the ways to it that have not failed. The lock guards their proofs."""

    def __init__(self, arena: Arena, pinner: ArenaPinner, queues: list[DmaQueue]) -> None:
        """`queues` come fastest first."""
        self.pinner = pinner
        self._arena, self._queues = arena, queues
        self._proven: set[bool] = set()
        """The directions in which the first queue has been proven."""
        self._lock = threading.Lock()

    @property
    def queue(self) -> DmaQueue | None:
        """The fastest way that has not failed. None if every byte must go through a bounce buffer."""
        return next(iter(self._queues), None)

    def route(
        self, runs: DmaSegments, slot: StreamBuffer, to_device: bool, needs_batches: bool
    ) -> TileRoute | None:
        """The route for a wave that has these runs and holds this idle slot. None if it must be bounced."""
        pinner = self.pinner
        runs, pinned = runs.cut(pinner.borders), pinner.pinned.copy()
        pieces = pinner.piece_of(runs.host)
        if not pinned[pieces].all():
            pinner.note_use(pieces.tolist())
        if not pinned[pieces].any():
            return None
        with self._lock:
            if to_device not in self._proven:
                longest = np.argmax(runs.size * pinned[pieces])
                memory = self._arena.memory[runs.host[longest] - self._arena.address :][: runs.size[longest]]
                self.prove(lambda queue: queue.prove(slot, memory, to_device), slot)
                self._proven.add(to_device)
            queue = self.queue
        if queue is None or (needs_batches and not queue.copy_batch):
            return None
        return TileRoute(queue, pinner.borders, pinned)

    def prove(self, attempt: Callable[[DmaQueue], object], slot: StreamBuffer) -> None:
        """Drops ways until `attempt` passes with the fastest one that is left."""
        while queue := self.queue:
            safer = self._queues[1:]
            trial = PathTrial(
                f"{queue.description} on the pool's pinned memory",
                setting="batch" if queue.copy_batch else "pin",
                instead=safer[0].description if safer else BOUNCED,
            )
            if trial.passes(partial(attempt, queue), slot):
                return
            self._queues, self._proven = [each for each in self._queues if each is not queue], set()
        self.pinner.give_up()
