"""The policy for a store that keeps the bytes itself: keys go in, and victims come out."""

from collections.abc import Sequence

import numpy as np

from kvpool.keys import Key, split_keys
from kvpool.store import MISSING
from kvpool_native._index import Index


class EvictionPolicy:
    """Which objects a store of `capacity` bytes holds. An object costs its size plus `overhead`.

    Victims are whole chunks, tails before heads. A chunk counts as reused when it is loaded after a
    lookup, or written again after its eviction, so the ranks of one request count once. Keys come in
    prompt order. Not thread-safe: call it under the store's lock.
    """

    def __init__(self, capacity: int, overhead: int = 0) -> None:
        self._index = Index(capacity, overhead)

    def __contains__(self, key: Key) -> bool:
        """Unlike `lookup`, this leaves no trace."""
        return self._index.peek(key) == b"\1"

    def lookup(self, keys: Sequence[Key]) -> bytes:
        """For `exists`. Per key, 1 if it is held and 0 if not."""
        return self._index.lookup(b"".join(keys))

    def touch(self, keys: Sequence[Key]) -> None:
        """For `get`: these objects were loaded. Unknown keys are ignored."""
        self._index.release(self._index.acquire(b"".join(keys))[1])

    def insert(self, keys: Sequence[Key]) -> list[Key]:
        """For `put`. Returns what the store must not keep: the victims, and those of `keys` without room.

        A prompt never evicts its own head, so the tail of one that is larger than the store has no room.
        """
        offsets, ticket = self._index.reserve(b"".join(keys))
        self._index.commit(ticket)
        refused = np.flatnonzero(np.frombuffer(offsets, np.int64) == MISSING)
        return split_keys(self._index.take_evicted()) + [keys[i] for i in refused]

    def evict(self, size: int) -> list[Key]:
        """Gives up at least `size` bytes, or all there is, and returns the victims. For a full disk."""
        self._index.evict(size)
        return split_keys(self._index.take_evicted())

    def remove(self, keys: Sequence[Key]) -> None:
        """The store lost or deleted these objects. Unknown keys are ignored."""
        self._index.remove(b"".join(keys))
        self._index.take_evicted()
