"""Repacks a tile in two calls from Python, however many layers it has.

vllm-ascend gives each layer an allocation of its own, so torch indexing costs operators for every layer. But
where all layers are alike and their pages dense, objects and pages differ only by a transposition. One
strided copy does that for the whole tile, between the staging and the scratch buffer, and one call of
vllm-ascend's operator queues a copy for each page, between the scratch buffer and the cache.
"""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np
import torch

from kvpool.accelerator import CopyTile, Repacker, StreamBuffer
from kvpool.accelerator.repack import WHOLE_OBJECTS
from kvpool.accelerator.tiling import DmaSegments, Ints
from kvpool.layout import Region, Section
from kvpool_backends.npu import operators

_SHARD, _ROW = 2, 3
"""Dimensions of a region's view."""


def _page_order(region: Region) -> tuple[int, int] | None:
    """Returns the dimensions of shards and rows in a page's memory order, or None if the page has gaps."""
    for outer, inner in (_ROW, _SHARD), (_SHARD, _ROW):
        if region.view[0, 0].permute(outer - 2, inner - 2, 2).is_contiguous():
            return outer, inner
    return None


class TransposingRepacker(Repacker):
    """The repacker for layers that are all alike, with dense pages, and with K as wide as V."""

    description = "transposition and page copies"
    stretch = WHOLE_OBJECTS
    whole_chunks = True

    @classmethod
    def fits(cls, section: Section) -> bool:
        first = section.layers[0].regions
        shape, order = first[0].view.shape, _page_order(first[0])
        wanted = [(shape, order, side * shape[4], len(first) * shape[4]) for side in range(len(first))]
        alike = all(
            [(r.view.shape, _page_order(r), r.offset, r.pitch) for r in layer.regions] == wanted
            for layer in section.layers
        )
        return operators.has_batches() and order is not None and alike

    def __init__(self, section: Section) -> None:
        self.section = section
        first = section.layers[0].regions
        _, self._pages, _, self._rows, self._width = first[0].view.shape
        self._sides = len(first)
        self._rows_first = _page_order(first[0]) == (_ROW, _SHARD)
        places = [
            [(r.view.data_ptr(), r.view.stride(0), r.view.stride(1)) for r in layer.regions]
            for layer in section.layers
        ]
        address, self._block_stride, page_stride = np.array(places, np.int64).transpose(2, 0, 1)[:, :, None]
        self._address = address + np.arange(self._pages)[:, None] * page_stride
        """`[layer, page, side]`: where block 0 has each dense page."""

    def warm_up(self, slot: StreamBuffer) -> None:
        self._transpose(slot, chunks=1, layers=1, to_cache=False)

    def prepare(self, slot: StreamBuffer, wave: CopyTile, to_cache: bool) -> Callable[[], None]:
        section, edges = self.section, self.section.layer_offsets
        chunk = wave.staged // (section.shards * (edges[wave.layers.stop] - edges[wave.layers.start]))
        places, first = np.unique(chunk * section.blocks_per_object + wave.column, return_index=True)
        pages = self._page_segments(slot, wave, chunk[first], wave.column[first], wave.block[first])
        repack = partial(self._repack, slot, pages, int(chunk[-1]) + 1, len(wave.layers))
        if to_cache and len(wave.block) < len(places) * section.shards:
            # A page holds all shards, so those that the load leaves out are first staged from the cache.
            repack(False)
        return partial(repack, to_cache)

    def _page_segments(
        self, buffer: StreamBuffer, tile: CopyTile, chunk: Ints, column: Ints, block: Ints
    ) -> DmaSegments:
        """Returns the segments of these blocks' dense pages. Their `host` is in the scratch buffer."""
        layers = slice(tile.layers.start, tile.layers.stop)
        in_cache = self._address[layers] + block.reshape(-1, 1, 1, 1) * self._block_stride[layers]
        per_block, columns = self._pages * self._sides, self.section.blocks_per_object
        place = (chunk[:, None] * len(tile.layers) + np.arange(len(tile.layers))) * columns + column[:, None]
        size = self.section.shards * self._rows * self._width
        offset = (place[:, :, None] * per_block + np.arange(per_block)).ravel() * size
        in_scratch = buffer.scratch.data_ptr() + offset
        return DmaSegments(in_cache.ravel(), offset, in_scratch, np.full(len(offset), size)).merged()

    def _repack(
        self, buffer: StreamBuffer, pages: DmaSegments, chunks: int, layers: int, to_cache: bool
    ) -> None:
        buffer.keep(pages)
        if to_cache:
            self._transpose(buffer, chunks, layers, to_cache)
            operators.copy_batch(pages.device, pages.host, pages.size, operators.ON_DEVICE)
        else:
            operators.copy_batch(pages.host, pages.device, pages.size, operators.ON_DEVICE)
            self._transpose(buffer, chunks, layers, to_cache)

    def _transpose(self, buffer: StreamBuffer, chunks: int, layers: int, to_cache: bool) -> None:
        """Transposes between staging and scratch. The target is the dense side, as in `contiguous`."""
        word = torch.int32 if self._width % 4 == 0 else torch.int8
        pages = layers * self.section.blocks_per_object * self._pages
        # As objects: chunk, shard, page, row, side, word.
        shape = chunks, self.section.shards, pages, self._rows, self._sides, self._width // word.itemsize
        order = (0, 2, 4, 3, 1, 5) if self._rows_first else (0, 2, 4, 1, 3, 5)
        size = prod(shape) * word.itemsize
        objects = buffer.staging[:size].view(word).view(shape)
        as_pages = buffer.scratch[:size].view(word).view([shape[axis] for axis in order])
        if to_cache:
            as_pages.copy_(objects.permute(order))
        else:
            objects.copy_(as_pages.permute(np.argsort(order).tolist()))
