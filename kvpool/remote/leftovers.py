"""Finds the staging memory that has held objects and is no longer in use, so that it can be zeroed.

Nothing tells a rank of an erasure or of an object's age, so no bytes may linger. Memory that transfers keep
reusing is passed over for a while, since they overwrite it. The allocator's lock guards every call.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from kvpool.utils.rounding import cdiv

WIPE_SECONDS = 0.5
FULL_WIPE_ROUNDS = 20
"""Every so many rounds, memory in steady use is zeroed too: a read that misses overwrites nothing."""
UNIT_BYTES = 2**20
PAUSE_SECONDS = 0.0002
"""After each unit, so that a transfer which waits for the lock gets it."""


class LeftoverMap:
    """For each unit of the memory, the round in which a buffer in it was last released."""

    def __init__(self, size: int) -> None:
        self._released_in = np.zeros(cdiv(size, UNIT_BYTES), np.int64)
        """0 where the free memory is all zeros."""
        self._round = 1

    def __bool__(self) -> bool:
        return bool(self._released_in.any())

    def add(self, extents: Iterable[tuple[int, int]]) -> None:
        for start, end in extents:
            self._released_in[start // UNIT_BYTES : cdiv(end, UNIT_BYTES)] = self._round

    def next_round(self) -> list[int]:
        """Returns the units that are due."""
        is_due = self._released_in > 0
        if self._round % FULL_WIPE_ROUNDS:
            is_due &= self._released_in < self._round
        self._round += 1
        units: list[int] = np.flatnonzero(is_due).tolist()
        return units

    def take(self, unit: int, free: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Returns the free ranges within a unit, which the caller must zero."""
        self._released_in[unit] = 0
        first, last = unit * UNIT_BYTES, (unit + 1) * UNIT_BYTES
        return [(max(start, first), min(end, last)) for start, end in free if start < last and end > first]
