"""How far apart two computations of one object are, and how far rounding alone can put them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.layout import Section

TOLERANCES = {torch.float32: 0.01, torch.float16: 0.03, torch.bfloat16: 0.12, torch.float8_e4m3fn: 0.18}
"""By the coarsest type on the way to the cache. docs/reference/benchmarks.md has the measurements."""
FARTHEST = 2.0
"""The distance of a value from its negative, and of anything from a NaN."""


class ValueRange(NamedTuple):
    """Values of one type among the bytes that one block of one layer has in an object."""

    offset: int
    size: int
    dtype: torch.dtype
    columns: tuple[int, ...] = (1,)
    """The widths of the parts that repeat in it, such as K and V. Each is measured apart."""


def distance(
    section: Section, values: Sequence[ValueRange], ours: NDArray[np.uint8], theirs: NDArray[np.uint8]
) -> float:
    """Returns the largest relative difference between two objects, over their layers and columns.

    It is `|a - b| / max(|a|, |b|)` in the Euclidean norm. Taking K apart from V, and each layer apart from
    the others, keeps large values from hiding a fault among small ones.
    """
    layers, largest = len(section.layers), 0.0
    blocks = [
        torch.from_numpy(each.copy()).view(layers, section.blocks_per_object, -1) for each in (ours, theirs)
    ]
    for offset, size, dtype, columns in values:
        pair = torch.stack([each[:, :, offset : offset + size] for each in blocks]).view(dtype).float()
        if not pair.isfinite().all():
            return FARTHEST
        for part in torch.split(pair.view(2, layers, -1, sum(columns)), list(columns), dim=-1):
            # Scaled to at most 1, no square overflows.
            part = part / part.abs().amax(dim=(0, 2, 3), keepdim=True).clamp_min(torch.finfo().tiny)
            norms = part.norm(dim=(2, 3)).amax(dim=0).clamp_min(torch.finfo().tiny)
            largest = max(largest, float(((part[0] - part[1]).norm(dim=(1, 2)) / norms).max()))
    return largest
