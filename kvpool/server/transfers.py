"""Moves one batch between a tier's store and the arena. These functions run on the tier's threads.

A `TierStore` does that in place. Any other store leases out memory of its own, which costs a copy.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvpool.erasure.log import RecordAccess
from kvpool.errors import StoreError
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
    store: Store,
    memory: NDArray[np.uint8],
    keys: Sequence[Key],
    starts: NDArray[np.int64],
    written: NDArray[np.float64] | None = None,
) -> NDArray[np.bool_]:
    """Stores the objects at these offsets in the arena, and returns for each whether the store has it.

    Under `max_age`, `written` has their dates.
    """
    if isinstance(store, TierStore):
        return store.write_from(keys, starts, written)
    with writing(store, keys) as lease:
        for index in np.flatnonzero(lease.offsets >= 0).tolist():
            lease.view(index)[:] = memory[starts[index] : starts[index] + size_of(keys[index])]
    return np.not_equal(lease.offsets, MISSING)


def written_at(store: Store, keys: Sequence[Key]) -> NDArray[np.float64]:
    """Under `max_age`, returns when each object was first written, or 0 if it is absent."""
    assert isinstance(store, TierStore)
    return store.written_at(keys)


class ArenaRecords(RecordAccess):
    """Moves single records through one piece of the arena, since a tier may reach no other memory."""

    def __init__(self, store: Store, memory: NDArray[np.uint8], starts: NDArray[np.int64]) -> None:
        super().__init__(store)
        self._memory, self._starts = memory, starts

    def read(self, key: Key) -> bytes | None:
        has_arrived = read_into(self.store, self._memory, [key], self._starts)[0]
        return self._memory[self._starts[0] :][: size_of(key)].tobytes() if has_arrived else None

    def write(self, key: Key, data: bytes) -> None:
        self._memory[self._starts[0] :][: len(data)] = np.frombuffer(data, np.uint8)
        if not write_from(self.store, self._memory, [key], self._starts)[0]:
            raise StoreError("The store has no room for the record of an erasure.")
