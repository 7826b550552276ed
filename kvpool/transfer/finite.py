"""Keeps KV with NaN or infinity out of the pool, and out of an engine if the pool has some already.

One bad forward pass would otherwise spoil a prefix for every engine, for as long as its objects last. Only
some layers are scanned, which whoever knows the model chooses: a NaN in one layer reaches all later ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.device import ScanRequest
from kvpool.layout import Section
from kvpool.store import Arena
from kvpool_native._copy import find_non_finite

NON_FINITE_BITS = {
    torch.float32: (0x7F800000, 0x7F800000),
    torch.bfloat16: (0x7F80, 0x7F80),
    torch.float16: (0x7C00, 0x7C00),
    torch.float8_e5m2: (0x7C, 0x7C),
    torch.float8_e4m3fn: (0x7F, 0x7F),
    torch.float8_e4m3fnuz: (0xFF, 0x80),
    torch.float8_e5m2fnuz: (0xFF, 0x80),
}
"""By type: a mask, and what the masked bits of a NaN or an infinity equal."""


class FloatRange(NamedTuple):
    """Values of one type among the bytes that one layer has in an object."""

    layer: int
    offset: int
    size: int
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class FiniteCheck:
    """Which bytes of a section's objects are scanned. It has at most one range for each layer."""

    section: Section
    ranges: Sequence[FloatRange]

    def bad_chunks(self, arena: Arena, offsets: NDArray[np.int64]) -> list[int]:
        """Returns the numbers of the chunks that hold a NaN or an infinity. `offsets` are as in a lease."""
        found = find_non_finite(arena.memory, offsets.ravel(), self._spans)
        return sorted({index // self.section.shards for index in found})

    def request(self) -> ScanRequest | None:
        """Returns this check as a device can make it while it copies, if it covers only whole layers."""
        starts = self.section.layer_offsets
        if any(each.size != starts[each.layer + 1] - starts[each.layer] for each in self.ranges):
            return None
        return ScanRequest({r.layer: (r.dtype.itemsize, *NON_FINITE_BITS[r.dtype]) for r in self.ranges})

    @cached_property
    def narrowed(self) -> "FiniteCheck":
        """The same check, for objects that hold the scanned layers alone."""
        layers = tuple(self.section.layers[each.layer] for each in self.ranges)
        ranges = [each._replace(layer=index) for index, each in enumerate(self.ranges)]
        return FiniteCheck(replace(self.section, layers=layers), ranges)

    @cached_property
    def _spans(self) -> list[tuple[int, int, int, int, int]]:
        starts = self.section.layer_offsets
        return [_span(starts[each.layer] + each.offset, each.size, each.dtype) for each in self.ranges]


def is_finite(tensor: torch.Tensor) -> bool:
    """Returns whether a contiguous host tensor is free of NaN and infinity."""
    if tensor.dtype not in NON_FINITE_BITS:
        return True
    data = tensor.view(-1).view(torch.uint8).numpy()
    return not find_non_finite(data, np.zeros(1, np.int64), [_span(0, len(data), tensor.dtype)])


def _span(offset: int, size: int, dtype: torch.dtype) -> tuple[int, int, int, int, int]:
    return offset, size, dtype.itemsize, *NON_FINITE_BITS[dtype]
