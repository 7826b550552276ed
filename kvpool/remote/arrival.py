"""Sees a read make progress from outside its backend, by the bytes that arrive in its buffers."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

MARK, MARK_STRIDE = 0xA5, 2**16
"""A read's buffers have this byte at these intervals, so that the arrival of their objects can be seen."""


def watch(
    memory: NDArray[np.uint8], starts: NDArray[np.int64], sizes: NDArray[np.int64]
) -> Callable[[], int]:
    """Marks empty buffers, and returns a function that counts the marks that have been overwritten."""
    counts = -(-sizes // MARK_STRIDE)
    earlier = np.cumsum(counts) - counts
    marks = np.repeat(starts - earlier * MARK_STRIDE, counts) + np.arange(counts.sum()) * MARK_STRIDE
    memory[marks] = MARK
    return lambda: int(np.count_nonzero(memory[marks] != MARK))
