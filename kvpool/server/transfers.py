"""Moves one batch between a tier's store and the arena. These functions run on the tier's threads.

A `TierStore` does that in place. Any other store leases out memory of its own, which costs a copy.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import Key, size_of
from kvpool.remote import TierStore
from kvpool.store import MISSING, Store, reading, writing


def read_into(
    store: Store, memory: NDArray[np.uint8], keys: Sequence[Key], starts: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Brings objects to these offsets in the arena, and returns for each whether it arrived."""
    if isinstance(store, TierStore):
        return store.read_into(keys, starts)
    with reading(store, keys) as lease:
        for index in np.flatnonzero(lease.offsets >= 0).tolist():
            memory[starts[index] : starts[index] + size_of(keys[index])] = lease.view(index)
        return lease.offsets >= 0


def write_from(
    store: Store, memory: NDArray[np.uint8], keys: Sequence[Key], starts: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Stores the objects at these offsets in the arena, and returns for each whether the store has it."""
    if isinstance(store, TierStore):
        return store.write_from(keys, starts)
    with writing(store, keys) as lease:
        for index in np.flatnonzero(lease.offsets >= 0).tolist():
            lease.view(index)[:] = memory[starts[index] : starts[index] + size_of(keys[index])]
    return np.not_equal(lease.offsets, MISSING)
