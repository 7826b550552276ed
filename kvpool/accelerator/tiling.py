"""Splits a copy into tiles that each fit one staging buffer, and a tile into segments for DMA."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.device import Copy
from kvpool.layout import SKIP, Layer, Section

Ints = NDArray[np.int64]

MAX_ITEMS = 8192
"""The most blocks times shards in a tile, unless one object alone has more."""


class DmaSegments(NamedTuple):
    """Contiguous ranges of bytes, each with its start on the device, in staging and on the host."""

    device: Ints
    """An address in the staging buffer or the cache."""
    staged: Ints
    """An offset in the staging buffer, and likewise in the bounce buffer."""
    host: Ints
    """An address in the arena."""
    size: Ints

    def where(self, chosen: NDArray[np.bool_] | Ints) -> "DmaSegments":
        return DmaSegments(*(column[chosen] for column in self))

    def merged(self) -> "DmaSegments":
        """Returns the segments, with each joined to the previous one if it follows it in all three places."""
        starts = np.stack(self[:3])
        apart = (starts[:, 1:] != starts[:, :-1] + self.size[:-1]).any(axis=0)
        first = np.flatnonzero(np.concatenate([[True], apart]))
        return self.where(first)._replace(size=np.add.reduceat(self.size, first))

    def cut(self, borders: Ints) -> "DmaSegments":
        """Splits segments at these sorted host addresses, of which the first and last enclose them all."""
        first = borders.searchsorted(self.host, "right") - 1
        parts = borders.searchsorted(self.host + self.size, "left") - first
        if (parts == 1).all():
            return self
        segments = self.where(np.repeat(np.arange(len(parts)), parts))
        piece = np.arange(parts.sum()) + np.repeat(first - (parts.cumsum() - parts), parts)
        skipped = np.maximum(borders[piece] - segments.host, 0)
        size = np.minimum(borders[piece + 1] - segments.host, segments.size) - skipped
        return DmaSegments(
            segments.device + skipped, segments.staged + skipped, segments.host + skipped, size
        )


@dataclass(frozen=True, eq=False)
class CopyTile:
    """Some layers of some objects, back to back in the staging buffer.

    Each array has one entry per item: a block of an object.
    """

    section: Section
    layers: range
    block: Ints
    shard: Ints
    column: Ints
    """Which of its object's blocks the item is."""
    staged: Ints
    """Where the first of these layers of its object starts in the staging buffer."""
    host: Ints
    """The address of the same byte in the arena."""
    whole: bool
    """Whether no block is skipped."""

    def staged_segments(self, staging: int, with_skipped: bool = False) -> DmaSegments:
        """Returns the segments between the arena and the staging buffer at the address `staging`.

        An object is one segment if none of its blocks is skipped, or if `with_skipped` has those copied too.
        """
        edges = np.array(self.section.layer_offsets[self.layers.start : self.layers.stop + 1])
        edges -= edges[0]
        per_object = self.section.blocks_per_object
        _, first, blocks = np.unique(self.staged, return_index=True, return_counts=True)
        entire = (blocks == per_object) | with_skipped
        staged = self.staged[first[entire]]
        objects = DmaSegments(
            staging + staged, staged, self.host[first[entire]], np.full(len(staged), edges[-1])
        )
        if entire.all():
            return objects
        size = np.diff(edges) // per_object
        within = edges[:-1] + self.column[:, None] * size
        parts = self._segments(staging + self.staged[:, None] + within, within, size)
        parts = parts.where(np.repeat(~entire, blocks * len(size)))
        segments = DmaSegments(*(np.concatenate(pair) for pair in zip(objects, parts, strict=True)))
        return segments.where(segments.staged.argsort())

    def direct_segments(self, pages: "PageSegments") -> DmaSegments:
        """Returns the segments between the arena and the cache itself."""
        rows = pages.table[pages.first[self.layers.start] : pages.first[self.layers.stop]]
        address, block_stride, shard_stride, offset, column_stride, size = rows.T
        within = offset - self.section.layer_offsets[self.layers.start] + self.column[:, None] * column_stride
        device = address + self.block[:, None] * block_stride + self.shard[:, None] * shard_stride
        return self._segments(device, within, size)

    staged_runs, direct_runs = staged_segments, direct_segments  # Their names in 0.1.0.

    def _segments(self, device: Ints, within: Ints, size: Ints) -> DmaSegments:
        staged, host = self.staged[:, None] + within, self.host[:, None] + within
        return DmaSegments(device.ravel(), staged.ravel(), host.ravel(), np.tile(size, len(within)))


class PageSegments(NamedTuple):
    """The ranges of one block of one shard that are contiguous both in the cache and in the object."""

    table: Ints
    first: list[int]
    """Per layer, its first row in the table."""

    @classmethod
    def of(cls, section: Section, min_mean: int) -> "PageSegments | None":
        """Returns the section's segments, or None if they are shorter than `min_mean` bytes on average."""
        table: list[_PageSegment] = []
        first = [0]
        for layer, start in zip(section.layers, section.layer_offsets, strict=False):
            for segment in _segments_of(layer, start):
                if len(table) > first[-1] and table[-1].is_followed_by(segment):
                    table[-1] = table[-1]._replace(size=table[-1].size + segment.size)
                else:
                    table.append(segment)
            if len(table) * min_mean * section.blocks_per_object > section.object_bytes:
                return None
            first.append(len(table))
        return cls(np.array(table, np.int64), first)


class _PageSegment(NamedTuple):
    """A row of `PageSegments.table`: a segment of block 0 and shard 0, with the strides to the others."""

    address: int
    block_stride: int
    shard_stride: int
    offset: int
    column_stride: int
    size: int

    def is_followed_by(self, other: "_PageSegment") -> bool:
        end = self._replace(address=self.address + self.size, offset=self.offset + self.size)
        return other == end._replace(size=other.size)


def _segments_of(layer: Layer, start: int) -> Iterator[_PageSegment]:
    for region in layer.regions:
        _, pages, shards, rows, width = region.view.shape
        block_stride, page_stride, shard_stride, row_stride, _ = region.view.stride()
        step = rows if row_stride == region.pitch == width else 1
        for page in range(pages):
            for row in range(0, rows, step):
                yield _PageSegment(
                    region.view.data_ptr() + page * page_stride + row * row_stride,
                    block_stride,
                    shard_stride if shards > 1 else 0,
                    start + region.offset + (page * rows + row) * region.pitch,
                    layer.block_bytes,
                    step * width,
                )


def split_into_tiles(
    copy: Copy, buffer_bytes: int, stretch: int, whole_chunks: bool = False
) -> Iterator[CopyTile]:
    """Yields a copy's tiles, for a staging buffer of `buffer_bytes` that holds any one layer of a chunk.

    A tile takes up to `stretch` bytes of each object, and more if that leaves room. With `whole_chunks`, all
    shards of a chunk lie side by side in one tile, and a shard that is left out keeps its place.
    """
    section, edges = copy.section, copy.section.layer_offsets
    wanted = (copy.offsets >= 0) & (copy.blocks != SKIP).any(axis=1, keepdims=True)
    together = section.shards if whole_chunks else 1
    chunks, shards = np.nonzero(wanted | wanted.any(axis=1, keepdims=True) if whole_chunks else wanted)
    stretch = min(buffer_bytes // together, max(stretch, buffer_bytes // max(1, len(chunks))))
    start = copy.layers.start
    while start < copy.layers.stop:
        stop = min(copy.layers.stop, max(start + 1, bisect_right(edges, edges[start] + stretch) - 1))
        span = edges[stop] - edges[start]
        count = together * max(
            1, min(buffer_bytes // span, MAX_ITEMS // section.blocks_per_object) // together
        )
        for first in range(0, len(chunks), count):
            chunk, shard = chunks[first : first + count], shards[first : first + count]
            blocks = copy.blocks[chunk]
            place, column = np.nonzero((blocks != SKIP) & wanted[chunk, shard][:, None])
            host = copy.arena.address + edges[start] + copy.offsets[chunk, shard]
            yield CopyTile(
                section,
                range(start, stop),
                block=blocks[place, column],
                shard=shard[place],
                column=column,
                staged=place * span,
                host=host[place],
                whole=len(place) == blocks.size,
            )
        start = stop
