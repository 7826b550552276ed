"""Leases our objects' bytes wherever they lie: in our own namespace, or in a peer's.

Where a peer cuts its objects as we do, the lease is the store's own. Otherwise our objects are put together
in private memory, which costs one more copy. Any thread may call a reader.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from kvpool.keys import ChunkKey, Key, pop_keys, size_of
from kvpool.sharing.translation import ChunkOrigin, ObjectPiece, pieces_of
from kvpool.store import MISSING, Arena, Lease, Store, reading
from kvpool.transfer.split import KeyBatch
from kvpool.utils.rounding import round_up

OBJECT_ALIGNMENT = 64


class ObjectReader:
    """Acquires and releases batches of our objects."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def acquire(self, batch: KeyBatch, origins: Mapping[ChunkKey, ChunkOrigin]) -> Lease:
        """Returns a lease with the batch's objects, in the order of `batch.keys`."""
        if not origins:
            return self._store.acquire(batch.keys())
        objects = [
            pieces_of(chunk_key, suffix, origins.get(chunk_key))
            for chunk_key in batch.own_chunk_keys()
            for suffix in batch.share.suffixes
        ]
        if all(pieces[0].source is None for pieces in objects):
            return self._store.acquire([pieces[0].key for pieces in objects])
        return self._assemble(private_lease(batch.keys()), objects)

    def release(self, lease: Lease) -> None:
        if lease.arena.is_transient:
            lease.arena.close()
        else:
            self._store.release(lease)

    def _assemble(self, lease: Lease, objects: Sequence[Sequence[ObjectPiece]]) -> Lease:
        uses: dict[Key, list[tuple[int, ObjectPiece]]] = defaultdict(list)
        for index, pieces in enumerate(objects):
            for piece in pieces:
                uses[piece.key].append((index, piece))
        keys, incomplete = deque(uses), []
        while keys:
            with reading(self._store, pop_keys(keys, self._store.batch_bytes)) as stored:
                for place, key in enumerate(stored.keys):
                    for index, piece in uses[key]:
                        if stored.offsets[place] == MISSING:
                            incomplete.append(index)
                        else:
                            piece.copy(stored.view(place), lease.view(index))
        lease.offsets[incomplete] = MISSING
        return lease


def private_lease(keys: Sequence[Key]) -> Lease:
    """Returns room for these objects in memory that no store knows. Closing its arena ends it."""
    *offsets, size = 0, *accumulate(round_up(size_of(key), OBJECT_ALIGNMENT) for key in keys)
    memory = np.empty(size + OBJECT_ALIGNMENT, np.uint8)
    arena = Arena(memory[-memory.ctypes.data % OBJECT_ALIGNMENT :][:size], is_transient=True)
    return Lease(keys, arena, np.array(offsets, np.int64))
