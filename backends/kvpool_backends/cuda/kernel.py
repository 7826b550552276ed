"""Moves a tile between the cache and a staging buffer in one Triton launch, for any layers and strides."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from math import gcd

import numpy as np
import triton
import triton.language as tl

from kvpool.accelerator import CopyTile, Repacker, StreamBuffer, alignment
from kvpool.accelerator.repack import WHOLE_OBJECTS
from kvpool.accelerator.tiling import Ints
from kvpool.layout import SKIP, Section
from kvpool.utils.rounding import cdiv

UNITS = 1024
"""How many units one program moves."""
WORDS = {16: tl.int32, 8: tl.int32, 4: tl.int32, 2: tl.int16, 1: tl.int8}
"""By the size of a unit, which one thread moves in one access: the words that it is made of."""


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def repack(  # type: ignore[no-untyped-def]
    regions,
    items,
    splits,
    TO_CACHE: tl.constexpr,
    UNIT: tl.constexpr,
    WORD: tl.constexpr,
    UNITS: tl.constexpr,
):
    """Program (i, j) moves part `i % splits` of item `i // splits` of region `j`. The tables are int64."""
    item = items + tl.program_id(0) // splits * 4
    block, shard, staged, column = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    region = regions + tl.program_id(1) * 12
    cache = tl.load(region) + block * tl.load(region + 1) + shard * tl.load(region + 2)
    page_stride, row_stride = tl.load(region + 3), tl.load(region + 4)
    staged += tl.load(region + 5) + column * tl.load(region + 6)
    pitch = tl.load(region + 7)
    # Counts within one block fit 32 bits, which divide much faster. Every address has 64.
    rows, width = tl.load(region + 8).to(tl.int32), tl.load(region + 9).to(tl.int32)
    units = tl.load(region + 10).to(tl.int32)

    unit = tl.program_id(0) % splits * UNITS + tl.arange(0, UNITS)
    row, byte = unit // width, (unit % width).to(tl.int64) * UNIT
    cache += row // rows * page_stride + row % rows * row_stride + byte
    staged += row * pitch + byte

    words = tl.arange(0, UNIT * 8 // WORD.primitive_bitwidth)[None, :]
    in_cache = tl.multiple_of(cache.to(tl.pointer_type(WORD))[:, None] + words, [UNIT, UNIT])
    in_staging = tl.multiple_of(staged.to(tl.pointer_type(WORD))[:, None] + words, [UNIT, UNIT])
    mask = ((unit < units) & (block >= 0))[:, None]
    if TO_CACHE:
        tl.store(in_cache, tl.load(in_staging, mask), mask)
    else:
        tl.store(in_staging, tl.load(in_cache, mask), mask)


class TritonRepacker(Repacker):
    """Repacks a tile in one launch of `repack`."""

    description = "the Triton kernel"
    stretch = WHOLE_OBJECTS

    def __init__(self, section: Section) -> None:
        self.section = section
        regions = [region for layer in section.layers for region in layer.regions]
        self.unit = gcd(16, *(gcd(alignment(section, r), r.offset, r.view.data_ptr()) for r in regions))
        table = []
        for layer, start in zip(section.layers, section.layer_offsets, strict=False):
            for region in layer.regions:
                _, pages, _, rows, width = region.view.shape
                block_stride, page_stride, shard_stride, row_stride, _ = region.view.stride()
                in_cache = region.view.data_ptr(), block_stride, shard_stride, page_stride, row_stride
                in_object = start + region.offset, layer.block_bytes, region.pitch
                # The 0 keeps what follows 16-byte aligned, or Triton would compile a second kernel.
                table.append(
                    (*in_cache, *in_object, rows, width // self.unit, pages * rows * width // self.unit, 0)
                )
        self._table = np.array(table, np.int64)
        self._first = [0, *accumulate(len(layer.regions) for layer in section.layers)]

    def warm_up(self, slot: StreamBuffer) -> None:
        launch = self._upload(slot, self._table[:1], np.array([[SKIP, 0, 0, 0]]))
        launch(False)
        launch(True)

    def prepare(self, slot: StreamBuffer, wave: CopyTile, to_cache: bool) -> Callable[[], None]:
        regions = self._table[self._first[wave.layers.start] : self._first[wave.layers.stop]]
        origin = slot.staging.data_ptr() - self.section.layer_offsets[wave.layers.start]
        items = np.stack([wave.block, wave.shard, origin + wave.staged, wave.column], axis=1)
        return partial(self._upload(slot, regions, items), to_cache)

    def _upload(self, buffer: StreamBuffer, regions: Ints, items: Ints) -> Callable[[bool], None]:
        tables = buffer.upload(np.concatenate([regions.ravel(), items.ravel()]))
        splits = cdiv(int(regions[:, 10].max()), UNITS)

        def launch(to_cache: bool) -> None:
            repack[len(items) * splits, len(regions)](
                tables, tables[regions.size :], splits, to_cache, self.unit, WORDS[self.unit], UNITS
            )

        return launch
