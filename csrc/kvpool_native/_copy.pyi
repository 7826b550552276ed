from collections.abc import Mapping, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

class Stores(Enum):
    PORTABLE = 0
    SSE2 = 1
    AVX2 = 2

def available_stores() -> list[Stores]:
    """The kinds of store instruction that this processor has, slowest first."""

def find_non_finite(
    arena: NDArray[np.uint8], offsets: NDArray[np.int64], spans: Sequence[tuple[int, int, int, int, int]]
) -> list[int]:
    """Returns the indices of the objects at `offsets` that hold a NaN or an infinity in one of `spans`.

    A span is an offset in the object, a size, the bytes of one value, a mask, and what the masked bits of
    such a value equal. It scans without the GIL, and leaves out offsets below zero.
    """

class Plan:
    def __init__(
        self, layers: Sequence[Sequence[tuple[NDArray[np.uint8], int, int]]], blocks_per_object: int
    ) -> None:
        """Takes each layer's regions as (view, offset, pitch)."""

    def run(
        self,
        to_cache: bool,
        blocks: NDArray[np.int64],
        arena: NDArray[np.uint8],
        offsets: NDArray[np.int64],
        first_layer: int,
        stop_layer: int,
        threads: int,
        stores: Stores,
        scanned: Mapping[int, tuple[int, int, int]] = ...,
    ) -> list[int]:
        """Copies without the GIL. Whatever is out of bounds raises ValueError before any byte moves.

        It returns the chunks that have a NaN or an infinity in one of the `scanned` layers. Each of those has
        the bytes of one value, a mask and a pattern, as in a span.
        """
