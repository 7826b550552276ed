"""Chooses the copy path at start-up: from fastest to safest, the first that passes its proof.

Only the thread that opens the device runs this, so every stream buffer is idle.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.accelerator.access import ArenaAccess
from kvpool.accelerator.dma import DmaQueue
from kvpool.accelerator.pipeline import SectionPath, TilePipeline
from kvpool.accelerator.proof import PathTrial, prove_round_trip, trial_copy
from kvpool.accelerator.repack import Repacker, SlicingRepacker
from kvpool.accelerator.tiling import PageSegments
from kvpool.errors import KVPoolError
from kvpool.layout import Section
from kvpool.store import Lease

_STRAIGHT = "DMA straight to the pages"


class _PathCandidate(NamedTuple):
    description: str
    setting: str | None
    build: Callable[[], SectionPath]


def describe(path: SectionPath) -> str:
    """Returns what the log calls a section's path."""
    return _STRAIGHT if isinstance(path, PageSegments) else _name_of(type(path))


def _name_of(kind: type[Repacker]) -> str:
    return str(vars(kind).get("description", kind.__name__))


class PathChooser:
    """Chooses each section's path, by running the trials of start-up on a device's pipeline."""

    def __init__(self, pipeline: TilePipeline, wait_for_model: Callable[[], None]) -> None:
        """`wait_for_model` blocks until the work on the calling thread's stream has ended."""
        self._pipeline, self._wait_for_model = pipeline, wait_for_model

    def batches_work(self, batches: DmaQueue) -> bool:
        """Returns whether batched copies work. In some virtual machines the driver has them but refuses."""
        buffer = self._pipeline.buffers[0]
        spare = buffer.bounce.numpy()[len(buffer.bounce) // 2 :]
        trial = PathTrial(batches.description, "batch", instead=self._pipeline.queue.description)
        return trial.passes(partial(self._prove_both_ways, spare, batches), buffer)

    def choose(self, section: Section, direct_bytes: int, repacker: type[Repacker] | None) -> SectionPath:
        """Returns the fastest path that passes its proof on the real cache. `repacker` is the plug-in's."""
        candidates = list(self._candidates(section, direct_bytes, repacker))
        proven: list[SectionPath] = []

        def attempt(candidate: _PathCandidate) -> None:
            path = candidate.build()
            self._prove_path(section, path)
            proven.append(path)

        for candidate, safer in zip(candidates, [*candidates[1:], None], strict=True):
            trial = PathTrial(candidate.description, candidate.setting, safer and safer.description)
            if trial.passes(partial(attempt, candidate), self._pipeline.buffers[0]):
                return proven[0]
        raise KVPoolError(f"No copy path of kvpool works on {section.device}. The warnings above say why.")

    def prove_chunk(self, lease: Lease, access: ArenaAccess, section: Section, path: SectionPath) -> None:
        """Proves the whole path between the cache and a lease of one chunk's objects."""
        if _pin(lease, section.object_bytes, access):
            access.prove(lambda _: self._prove_path(section, path, lease, access), self._pipeline.buffers[0])

    def prove_dma(self, lease: Lease, access: ArenaAccess) -> None:
        """Proves only the DMA, between a staging buffer and a lease of one small object."""
        memory = lease.view(0)
        if _pin(lease, len(memory), access):
            access.prove(partial(self._prove_both_ways, memory), self._pipeline.buffers[0])

    def _candidates(
        self, section: Section, direct_bytes: int, repacker: type[Repacker] | None
    ) -> Iterator[_PathCandidate]:
        if self._pipeline.queue.copy_batch and (pages := PageSegments.of(section, direct_bytes)):
            yield _PathCandidate(_STRAIGHT, "batch", lambda: pages)
        if repacker and repacker is not Repacker and repacker.fits(section):
            yield _PathCandidate(_name_of(repacker), "kernel", partial(self._warm, repacker, section))
        for kind in Repacker, SlicingRepacker:
            yield _PathCandidate(_name_of(kind), None, partial(self._warm, kind, section))

    @torch.inference_mode()
    def _warm(self, kind: type[Repacker], section: Section) -> Repacker:
        repacker = kind(section)
        for buffer in self._pipeline.buffers:
            try:
                with self._pipeline.queue.module.stream(buffer.stream):
                    repacker.warm_up(buffer)
            finally:
                buffer.drain()
        return repacker

    def _prove_path(
        self,
        section: Section,
        path: SectionPath,
        lease: Lease | None = None,
        access: ArenaAccess | None = None,
    ) -> None:
        copy = trial_copy(section, lease)

        def run(to_cache: bool) -> None:
            self._wait_for_model()
            self._pipeline.run(copy, path, access, to_cache)

        prove_round_trip(copy, run)
        self._wait_for_model()

    @torch.inference_mode()
    def _prove_both_ways(self, memory: NDArray[np.uint8], queue: DmaQueue) -> None:
        for to_device in False, True:
            queue.prove(self._pipeline.buffers[0], memory, to_device)


def _pin(lease: Lease, size: int, access: ArenaAccess) -> bool:
    """Pins the pieces that a lease lies in, and returns whether any of them is pinned.

    The rest of the arena is left for later, since graph capture may follow.
    """
    starts, pinner = lease.arena.address + lease.offsets, access.pinner
    ends = zip(pinner.piece_of(starts), pinner.piece_of(starts + size - 1), strict=True)
    pieces = sorted({piece for first, last in ends for piece in range(first, last + 1)})
    pinner.pin_now(pieces)
    return bool(pinner.pinned[pieces].any())
