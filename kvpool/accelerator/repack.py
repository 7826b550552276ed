"""Moves a tile between the cache and a staging buffer, on the device, with plain torch operations."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from math import gcd

import numpy as np
import torch

from kvpool.accelerator.stream_buffer import StreamBuffer
from kvpool.accelerator.tiling import CopyTile
from kvpool.layout import Region, Section

WHOLE_OBJECTS = 1 << 40
"""A `Repacker.stretch` that gives the fewest and longest copies."""


def alignment(section: Section, region: Region) -> int:
    """Returns the largest size that divides a region's rows and all strides, in the cache and in staging."""
    view = region.view
    strides = (stride for stride, extent in zip(view.stride()[:4], view.shape, strict=False) if extent > 1)
    pitch = region.pitch if view.shape[1] * view.shape[3] > 1 else 0
    return gcd(view.shape[4], pitch, *strides, *(layer.block_bytes for layer in section.layers))


class Repacker:
    """Moves tiles between the cache and a staging buffer. A plug-in subclasses it to use its own kernel.

    This class indexes each side as a contiguous table of equal cells. Indexing the strided views would be
    shorter, but torch may do that through a dense copy of the whole view. That is slow, and writing such a
    copy back would undo what the model wrote meanwhile.
    """

    description = "torch indexing"
    """What the log calls it."""
    stretch = 512 << 10
    """The bytes of each object that a tile should take. Indexing costs calls per layer, so this is small."""
    whole_chunks = False
    """Whether each tile must have all shards of its chunks, side by side."""

    @classmethod
    def fits(cls, section: Section) -> bool:
        """Returns whether this repacker can handle the section's layout."""
        return True

    def __init__(self, section: Section) -> None:
        self.section = section
        self._layers = [
            [_Cells(section, index, r) for r in layer.regions] for index, layer in enumerate(section.layers)
        ]

    def warm_up(self, slot: StreamBuffer) -> None:
        """Compiles or loads the kernels, without writing to the cache."""
        self._run(slot, range(1), slot.upload(np.zeros(4, np.int64)), to_cache=False)

    def prepare(self, slot: StreamBuffer, wave: CopyTile, to_cache: bool) -> Callable[[], None]:
        """Uploads the table of the tile `wave`, and returns the call that repacks the tile.

        Both queue their work on the stream of the stream buffer `slot`.
        """
        items = slot.upload(np.concatenate([wave.block, wave.shard, wave.staged, wave.column]))
        return partial(self._run, slot, wave.layers, items, to_cache)

    def _run(self, buffer: StreamBuffer, layers: range, items: torch.Tensor, to_cache: bool) -> None:
        block, shard, staged, column = items.view(4, -1, 1, 1, 1)

        # Cells are counted from the region's own start, so regions of one shape share their indices.
        @cache
        def indices(cell: int, shape: tuple[int, ...], steps: tuple[int, ...]) -> list[torch.Tensor]:
            pages, rows, cells = (torch.arange(extent, device=items.device) for extent in shape)
            pages, rows = pages.view(-1, 1, 1), rows.view(-1, 1)
            per_block, per_page, per_shard, per_row, per_column, pitch = steps
            in_cache = block * per_block + shard * per_shard + (pages * per_page + rows * per_row + cells)
            in_staging = staged // cell + column * per_column + ((pages * shape[1] + rows) * pitch + cells)
            return [in_cache.view(-1), in_staging.view(-1)]

        start = self.section.layer_offsets[layers.start]
        for layer in self._layers[layers.start : layers.stop]:
            for cells in layer:
                in_cache, in_staging = indices(cells.size, cells.shape, cells.steps)
                staging = cells.table(buffer.staging[cells.offset - start :])
                if to_cache:
                    cells.cache.index_copy_(0, in_cache, staging.index_select(0, in_staging))
                else:
                    staging.index_copy_(0, in_staging, cells.cache.index_select(0, in_cache))


class SlicingRepacker(Repacker):
    """Copies each block of each region by itself. It is the slowest way, and needs only `Tensor.copy_`."""

    description = "one torch copy per block"
    stretch = WHOLE_OBJECTS

    def __init__(self, section: Section) -> None:
        self.section = section

    def warm_up(self, slot: StreamBuffer) -> None:
        pass

    def prepare(self, slot: StreamBuffer, wave: CopyTile, to_cache: bool) -> Callable[[], None]:
        return partial(self._copy_blocks, slot, wave, to_cache)

    def _copy_blocks(self, buffer: StreamBuffer, tile: CopyTile, to_cache: bool) -> None:
        edges = self.section.layer_offsets
        items = np.stack([tile.block, tile.shard, tile.staged, tile.column], axis=1).tolist()
        for index, (block, shard, staged, column) in product(tile.layers, items):
            layer = self.section.layers[index]
            start = staged + edges[index] - edges[tile.layers.start] + column * layer.block_bytes
            for region in layer.regions:
                in_cache = region.view[block, :, shard]
                strides = in_cache.shape[1] * region.pitch, region.pitch, 1
                in_staging = buffer.staging[start + region.offset :].as_strided(in_cache.shape, strides)
                target, source = (in_cache, in_staging) if to_cache else (in_staging, in_cache)
                target.copy_(source)


class _Cells:
    """A region as a table of cells, which are the largest pieces that its alignment allows."""

    def __init__(self, section: Section, layer: int, region: Region) -> None:
        view = region.view
        self.size = alignment(section, region)
        self.offset = section.layer_offsets[layer] + region.offset
        self.shape = (view.shape[1], view.shape[3], view.shape[4] // self.size)
        steps = (*view.stride()[:4], section.layers[layer].block_bytes, region.pitch)
        self.steps = tuple(step // self.size for step in steps)
        wide = gcd(self.size, region.offset, int(view.storage_offset())) % 4 == 0
        self._dtype = torch.int32 if wide else torch.int8
        reach = 1 + sum(
            (extent - 1) * stride for extent, stride in zip(view.shape, view.stride(), strict=True)
        )
        self.cache = self.table(view.as_strided((reach,), (1,)))

    def table(self, memory: torch.Tensor) -> torch.Tensor:
        count = len(memory) // self.size
        return memory[: count * self.size].view(self._dtype).view(count, -1)
