"""A KV cache as plain strided regions, and where each of their bytes goes in an object.

An object holds one chunk of one section for one shard: layer after layer, within a layer block after block,
and within a block row after row. In canonical form a shard is a KV head and a row is one token's K then V.
In opaque form a rank's whole page is the one shard, and the rows are its contiguous runs in memory order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.errors import UnsupportedError

SKIP = -1
"""In place of a block id: leave this block out of the copy."""


@dataclass(frozen=True, eq=False)
class Region:
    """One tensor of one layer.

    Byte `[block, page, shard, row, b]` of `view` is byte `offset + (page * rows + row) * pitch + b` of that
    block's bytes in that shard's object. A block has several pages where kernels use smaller blocks.
    """

    view: torch.Tensor
    """uint8, `[blocks, pages, shards, rows, width]`, with any strides but contiguous in `width`."""
    offset: int
    pitch: int


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer's KV cache, as one region for each of its tensors."""

    name: str
    regions: tuple[Region, ...]

    @property
    def shards(self) -> int:
        return self.regions[0].view.shape[2]

    @cached_property
    def block_bytes(self) -> int:
        """The bytes that one block of one shard takes in an object."""
        return sum(region.view[0, :, 0].numel() for region in self.regions)


@dataclass(frozen=True, eq=False)
class Section:
    """Layers that share a block table and are sharded alike, and so are stored together."""

    layers: tuple[Layer, ...]
    blocks_per_object: int

    @property
    def shards(self) -> int:
        return self.layers[0].shards

    @property
    def num_blocks(self) -> int:
        return self.layers[0].regions[0].view.shape[0]

    @property
    def device(self) -> torch.device:
        return self.layers[0].regions[0].view.device

    @cached_property
    def layer_offsets(self) -> tuple[int, ...]:
        """The offset of each layer in an object, followed by the object's size."""
        return (0, *accumulate(layer.block_bytes * self.blocks_per_object for layer in self.layers))

    @property
    def object_bytes(self) -> int:
        return self.layer_offsets[-1]

    def pieces(self, blocks: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the addresses `[objects, pieces]` and sizes `[pieces]` that make up opaque objects.

        The pieces of a skipped block have the address 0.
        """
        column, base, stride, size = self._pieces
        ids = blocks[:, column]
        return np.where(ids == SKIP, 0, base + ids * stride), size

    @cached_property
    def _pieces(self) -> NDArray[np.int64]:
        table = [
            (column, view[0, page, 0, row].data_ptr(), view.stride(0), view.shape[4])
            for layer in self.layers
            for column in range(self.blocks_per_object)
            for view in (region.view for region in layer.regions)
            for page in range(view.shape[1])
            for row in range(view.shape[3])
        ]
        return np.array(table, np.int64).T


def allocations(sections: Iterable[Section]) -> list[tuple[int, int]]:
    """Returns the address and length of each allocation that the sections lie in."""
    views = (region.view for section in sections for layer in section.layers for region in layer.regions)
    return sorted({(view.untyped_storage().data_ptr(), view.untyped_storage().nbytes()) for view in views})


def canonical_layer(name: str, tensors: Sequence[torch.Tensor], num_blocks: int) -> Layer:
    """Builds a layer from tensors indexed `[block, head, token, content]`: packed K|V, or K and then V."""
    views = [_by_block(name, _as_bytes(name, tensor), num_blocks) for tensor in tensors]
    if any(view.dim() != 5 or view.shape[:4] != views[0].shape[:4] for view in views):
        raise UnsupportedError(f"The cache of layer {name} is not indexed by block, head and token.")
    offsets = [0, *accumulate(view.shape[4] for view in views)]
    return Layer(
        name, tuple(Region(v, offset, offsets[-1]) for v, offset in zip(views, offsets, strict=False))
    )


def opaque_layer(name: str, tensors: Sequence[torch.Tensor], num_blocks: int) -> Layer:
    """Builds a layer from tensors of any layout whose first dimension counts (kernel) blocks."""
    regions, offset = [], 0
    for tensor in tensors:
        if not tensor.numel():
            continue
        view = _by_block(name, _as_bytes(name, tensor.unsqueeze(-1)), num_blocks)
        *outer, (width, _) = _merged_dimensions(view.shape[1:], view.stride()[1:])
        if len(outer) > 2:
            raise UnsupportedError(f"The pages of layer {name} are split in more ways than kvpool can copy.")
        (pages, page_stride), (rows, row_stride) = [(1, 0)] * (2 - len(outer)) + outer
        shape, strides = (num_blocks, pages, 1, rows, width), (view.stride(0), page_stride, 0, row_stride, 1)
        regions.append(Region(view.as_strided(shape, strides), offset, width))
        offset += pages * rows * width
    if not regions:
        raise UnsupportedError(f"The cache of layer {name} is empty.")
    return Layer(name, tuple(regions))


def _as_bytes(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.stride(-1) != 1:
        raise UnsupportedError(f"The cache of layer {name} is not contiguous in its last dimension.")
    return tensor.view(torch.uint8)


def _by_block(name: str, tensor: torch.Tensor, num_blocks: int) -> torch.Tensor:
    if tensor.shape[0] % num_blocks:
        raise UnsupportedError(
            f"The cache of layer {name} has {tensor.shape[0]} pages in its first dimension, "
            f"which is no multiple of the {num_blocks} blocks of the engine."
        )
    return tensor.view(num_blocks, -1, *tensor.shape[1:])


def _merged_dimensions(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Returns dimensions as (extent, stride) in memory order, neighbours merged. The last has stride 1."""
    merged = [(1, 1)]
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        inner_extent, inner_stride = merged[0]
        if stride == inner_extent * inner_stride:
            merged[0] = (inner_extent * extent, inner_stride)
        elif extent > 1:
            merged.insert(0, (extent, stride))
    return merged
