"""Queues the copies that cross the link between host and device, singly or in batches, and tries them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.accelerator.stream_buffer import StreamBuffer
from kvpool.accelerator.tiling import DmaSegments, Ints
from kvpool.errors import KVPoolError
from kvpool.store import Arena

TRIAL_BYTES = 256 << 10
"""Enough for a driver to use its copy engine, which it may not do for a short copy."""


@dataclass(frozen=True)
class DmaQueue:
    """One way of handing runs to the driver."""

    module: Any
    copy_batch: Callable[[StreamBuffer, Ints, Ints, Ints, bool], None] | None = None
    """None for one torch copy per run. Those reach only the staging buffer, not the cache."""

    @property
    def description(self) -> str:
        return "batched copies" if self.copy_batch else "single copies"

    def queue(
        self, slot: StreamBuffer, runs: DmaSegments, pinned: NDArray[np.bool_], arena: Arena, to_device: bool
    ) -> None:
        """Queues the runs on the slot's stream. The bounce buffer stands in for those that are not pinned."""
        if self.copy_batch:
            host = np.where(pinned, runs.host, slot.bounce.data_ptr() + runs.staged)
            targets, sources = (runs.device, host) if to_device else (host, runs.device)
            slot.keep(targets, sources, runs.size)
            self.copy_batch(slot, targets, sources, runs.size, to_device)
            return
        memory = torch.from_numpy(arena.memory)
        columns = runs.staged, runs.host - arena.address, runs.size, pinned
        for staged, start, size, is_pinned in zip(*(column.tolist() for column in columns), strict=True):
            near = slot.staging[staged : staged + size]
            far = memory[start : start + size] if is_pinned else slot.bounce[staged : staged + size]
            target, source = (near, far) if to_device else (far, near)
            target.copy_(source, non_blocking=True)

    def prove(self, slot: StreamBuffer, memory: NDArray[np.uint8], to_device: bool) -> None:
        """Copies between the start of this pinned memory and an idle slot. Raises unless the bytes arrive.

        A trial towards the device only reads the memory.
        """
        size = min(len(memory), len(slot.staging) // 2, TRIAL_BYTES)
        arena, staging, bounce = Arena(memory[:size]), slot.staging[:size], slot.bounce[:size]
        starts = np.unique([0, size // 2])
        runs = DmaSegments(
            staging.data_ptr() + starts, starts, arena.address + starts, np.diff([*starts, size])
        )
        bounce.numpy()[:] = ~arena.memory
        try:
            with self.module.stream(slot.stream):
                staging.copy_(bounce, non_blocking=True)
                self.queue(slot, runs, np.ones(len(starts), np.bool_), arena, to_device)
                if to_device:
                    bounce.copy_(staging, non_blocking=True)
        finally:
            slot.drain()
        if not np.array_equal(bounce.numpy(), arena.memory):
            raise KVPoolError("the bytes did not arrive")


def copy_bounced(runs: DmaSegments, slot: StreamBuffer, arena: Arena, to_device: bool) -> None:
    """Copies runs between the arena and the slot's bounce buffer, on the calling thread."""
    bounce = slot.bounce.numpy()
    for staged, start, size in np.stack([runs.staged, runs.host - arena.address, runs.size], 1).tolist():
        near, far = bounce[staged : staged + size], arena.memory[start : start + size]
        np.copyto(*((near, far) if to_device else (far, near)))
