"""The eviction policy for a store that keeps the bytes itself."""

from collections.abc import Sequence

import numpy as np

from kvpool.keys import Key, sizes_of, split_keys
from kvpool.store import MISSING
from kvpool_native._index import Index


class EvictionPolicy:
    """Decides what a store of `capacity` bytes keeps. An object costs its size plus `overhead`.

    Victims are whole chunks, tails before heads. A chunk counts as reused when it is loaded after a
    lookup, or written again after its eviction, so the ranks of one request count once. Keys come in
    prompt order. Not thread-safe: call it under the store's lock.
    """

    def __init__(self, capacity: int, overhead: int = 0) -> None:
        self._index = Index(capacity, overhead)
        self._capacity = capacity
        self._handover_bytes = 0
        """So many more bytes of inserts are taken to be hand-overs."""

    def __contains__(self, key: Key) -> bool:
        """Returns whether the store has the object. Unlike `lookup`, this does not count as a use."""
        return self._index.peek(key) == b"\1"

    def lookup(self, keys: Sequence[Key]) -> bytes:
        """Records a lookup, and returns 1 for each key that the store has and 0 for the others."""
        return self._index.lookup(b"".join(keys))

    def touch(self, keys: Sequence[Key]) -> None:
        """Records that these objects were loaded. Unknown keys are ignored."""
        self._index.release(self._index.acquire(b"".join(keys))[1])

    def insert(self, keys: Sequence[Key]) -> list[Key]:
        """Adds objects, and returns those that the store must not keep: victims, and keys without room.

        A prompt never evicts its own head, so the tail of one that is larger than the store has no room.
        """
        offsets, ticket = self._index.reserve(b"".join(keys))
        self._index.commit(ticket)
        if self._handover_bytes > 0:
            self._handover_bytes -= int(sizes_of(keys).sum())
            self._index.set_handing_over(self._handover_bytes > 0)
        refused = np.flatnonzero(np.frombuffer(offsets, np.int64) == MISSING)
        return split_keys(self._index.take_evicted()) + [keys[i] for i in refused]

    def evict(self, size: int) -> list[Key]:
        """Evicts at least `size` bytes, or all there is, and returns the victims. A full disk needs this."""
        self._index.evict(size)
        return split_keys(self._index.take_evicted())

    def remove(self, keys: Sequence[Key]) -> None:
        """Forgets objects that the store has lost or deleted. Unknown keys are ignored."""
        self._index.remove(b"".join(keys))
        self._index.take_evicted()

    def expect_handover(self) -> None:
        """Has the next `capacity` bytes of inserts wait for their reader as long as under LRU."""
        self._handover_bytes = self._capacity
        self._index.set_handing_over(True)
