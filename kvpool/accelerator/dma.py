"""Queues copies between host and device, singly or in batches, and tests that their bytes arrive."""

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
"""The size of a trial copy. A driver may not use its copy engine for a shorter one."""


@dataclass(frozen=True)
class DmaQueue:
    """Hands DMA segments to the driver, either in batches or as one torch copy each."""

    module: Any
    copy_batch: Callable[[StreamBuffer, Ints, Ints, Ints, bool], None] | None = None
    """The plug-in's batched copy. Without it, torch copies are used, which reach only the staging buffer."""

    @property
    def description(self) -> str:
        return "batched copies" if self.copy_batch else "single copies"

    def submit(
        self,
        buffer: StreamBuffer,
        segments: DmaSegments,
        pinned: NDArray[np.bool_],
        arena: Arena,
        to_device: bool,
    ) -> None:
        """Queues the segments on the buffer's stream. Those that are not pinned use its bounce buffer."""
        if self.copy_batch:
            host = np.where(pinned, segments.host, buffer.bounce.data_ptr() + segments.staged)
            targets, sources = (segments.device, host) if to_device else (host, segments.device)
            buffer.keep(targets, sources, segments.size)
            self.copy_batch(buffer, targets, sources, segments.size, to_device)
            return
        memory = torch.from_numpy(arena.memory)
        columns = segments.staged, segments.host - arena.address, segments.size, pinned
        for staged, start, size, is_pinned in zip(*(column.tolist() for column in columns), strict=True):
            staged_bytes = buffer.staging[staged : staged + size]
            host_bytes = memory[start : start + size] if is_pinned else buffer.bounce[staged : staged + size]
            target, source = (staged_bytes, host_bytes) if to_device else (host_bytes, staged_bytes)
            target.copy_(source, non_blocking=True)

    def prove(self, buffer: StreamBuffer, memory: NDArray[np.uint8], to_device: bool) -> None:
        """Copies between the start of this pinned memory and an idle buffer. Raises unless the bytes arrive.

        A trial towards the device only reads the memory.
        """
        size = min(len(memory), len(buffer.staging) // 2, TRIAL_BYTES)
        arena, staging, bounce = Arena(memory[:size]), buffer.staging[:size], buffer.bounce[:size]
        starts = np.unique([0, size // 2])
        segments = DmaSegments(
            staging.data_ptr() + starts, starts, arena.address + starts, np.diff([*starts, size])
        )
        bounce.numpy()[:] = ~arena.memory
        try:
            with self.module.stream(buffer.stream):
                staging.copy_(bounce, non_blocking=True)
                self.submit(buffer, segments, np.ones(len(starts), np.bool_), arena, to_device)
                if to_device:
                    bounce.copy_(staging, non_blocking=True)
        finally:
            buffer.drain()
        if not np.array_equal(bounce.numpy(), arena.memory):
            raise KVPoolError("the bytes did not arrive")


def copy_bounced(segments: DmaSegments, buffer: StreamBuffer, arena: Arena, to_device: bool) -> None:
    """Copies segments between the arena and the bounce buffer, on the calling thread."""
    bounce = buffer.bounce.numpy()
    rows = np.stack([segments.staged, segments.host - arena.address, segments.size], 1)
    for staged, start, size in rows.tolist():
        staged_bytes, host_bytes = bounce[staged : staged + size], arena.memory[start : start + size]
        np.copyto(*((staged_bytes, host_bytes) if to_device else (host_bytes, staged_bytes)))
