"""Where each byte of a copy must go, worked out with NumPy, and random copies to check against it."""

from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

from kvpool.device import Copy
from kvpool.layout import SKIP, Layer, Region, Section
from kvpool.store import Arena
from kvpool.utils.rounding import round_up


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def arena_of(size, seed=1):
    """Full of noise, on a 64-byte boundary and usually not on a page's."""
    memory = np.empty(size + 64, np.uint8)
    memory = memory[-memory.ctypes.data % 64 :][:size]
    memory[:] = noise(size, seed)
    return Arena(memory)


def bytes_of(tensor):
    """A copy of the whole allocation behind a tensor."""
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return whole.cpu().numpy().copy()


def expected(copy, to_cache):
    """The cache's one allocation and the arena, as they must be after `copy`."""
    section = copy.section
    cache, arena = bytes_of(section.layers[0].regions[0].view), copy.arena.memory.copy()
    for index in copy.layers:
        layer = section.layers[index]
        for region in layer.regions:
            _, pages, _, rows, width = region.view.shape
            page, row, byte = np.ix_(range(pages), range(rows), range(width))
            per_block, per_page, per_shard, per_row, _ = region.view.stride()
            in_block = region.view.storage_offset() + page * per_page + row * per_row + byte
            in_layer = (
                section.layer_offsets[index] + region.offset + (page * rows + row) * region.pitch + byte
            )
            for (chunk, column), block in np.ndenumerate(copy.blocks):
                for shard, start in enumerate(copy.offsets[chunk]):
                    if block == SKIP or start < 0:
                        continue
                    in_cache = in_block + block * per_block + shard * per_shard
                    in_arena = in_layer + start + column * layer.block_bytes
                    if to_cache:
                        cache[in_cache] = arena[in_arena]
                    else:
                        arena[in_arena] = cache[in_cache]
    return cache, arena


def check(device, copy, to_cache):
    """Runs a copy, and compares every byte of the cache and the arena, also those that must not change."""
    cache, arena = expected(copy, to_cache)
    (device.scatter if to_cache else device.gather)(copy, device.fence())
    assert np.array_equal(copy.arena.memory, arena)
    assert np.array_equal(bytes_of(copy.section.layers[0].regions[0].view), cache)


def copy_of(section, blocks, arena=None, seed=0):
    """All layers of these blocks, with the objects shuffled and spaced out in an arena."""
    blocks = np.array(blocks, np.int64).reshape(-1, section.blocks_per_object)
    pitch, count = round_up(section.object_bytes, 64), len(blocks) * section.shards
    offsets = np.random.default_rng(seed).permutation(count + 1)[:count].reshape(-1, section.shards) * pitch
    arena = arena or arena_of((count + 1) * pitch, seed + 1)
    return Copy(section, blocks, arena, offsets, range(len(section.layers)))


@dataclass(frozen=True)
class Shape:
    """One layer: regions of these widths, with dimensions in this memory order and gaps between them."""

    pages: int
    rows: int
    widths: tuple
    order: tuple = (0, 1, 3, 2)
    gaps: tuple = (0, 0, 0, 0, 0)
    interleaved: bool = True
    """The regions share each row of the object, as K and V do. Otherwise they follow one another."""


def section_of(shapes, num_blocks, shards, blocks_per_object=1, device="cpu"):
    """A section full of noise, whose regions lie in one allocation made as vLLM makes it."""
    end, planned = 0, []
    for shape in shapes:
        planned.append([])
        for index, width in enumerate(shape.widths):
            size, strides, step = (num_blocks, shape.pages, shards, shape.rows, width), [1] * 5, width
            for dimension in reversed(shape.order):
                strides[dimension] = step + shape.gaps[dimension]
                step = strides[dimension] * size[dimension]
            before, start = sum(shape.widths[:index]), end + shape.gaps[4]
            place = (before, sum(shape.widths))
            if not shape.interleaved:
                place = (before * shape.pages * shape.rows, width)
            planned[-1].append(((size, strides, start), place))
            end = start + step
    with torch.inference_mode():
        memory = torch.from_numpy(noise(end)).to(device, copy=True)
    layers = (
        Layer(f"layer.{index}", tuple(Region(memory.as_strided(*view), *place) for view, place in regions))
        for index, regions in enumerate(planned)
    )
    return Section(tuple(layers), blocks_per_object)


@st.composite
def copies(draw, device="cpu"):
    unit = draw(st.sampled_from([64, 16, 8, 4, 2, 1]))
    small = st.integers(1, 3)
    shapes = st.builds(
        Shape,
        pages=small,
        rows=st.integers(1, 5),
        widths=st.lists(st.sampled_from([unit, 3 * unit, 192 + unit]), min_size=1, max_size=3).map(tuple),
        order=st.permutations(range(4)),
        gaps=st.tuples(*[st.sampled_from([0, 0, unit, 5 * unit])] * 5),
        interleaved=st.booleans(),
    )
    chunks, shards, per_object = draw(st.sampled_from([2, 1, 3, 4, 0])), draw(small), draw(small)
    num_blocks = chunks * per_object + draw(small)
    section = section_of(
        draw(st.lists(shapes, min_size=1, max_size=3)), num_blocks, shards, per_object, device
    )
    copy = copy_of(section, draw(st.permutations(range(num_blocks)))[: chunks * per_object], seed=draw(small))
    for table in copy.blocks, copy.offsets:
        if table.size:
            table.flat[draw(st.lists(st.integers(0, table.size - 1), max_size=2))] = SKIP
    copy.offsets[copy.offsets < 0] = draw(st.sampled_from([-1, -2]))
    first = draw(st.integers(0, len(section.layers) - 1))
    stop = len(section.layers) - draw(st.integers(0, len(section.layers) - first))
    return Copy(section, copy.blocks, copy.arena, copy.offsets, range(first, stop))
