"""Saves and loads a made-up prompt through one rank's whole path, for `kvpool doctor` and `kvpool bench`."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import numpy as np
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.eviction.probes import make_probe_namespace
from kvpool.keys import CHUNK_BYTES, ChunkKey, Key, make_chunk_keys
from kvpool.store import Store, capabilities_of
from kvpool.tools.cache_shapes import Cache, CacheShape
from kvpool.transfer import ChunkBlocks, LoadJob, SaveJob, TransferWorker

_REMOVE_BATCH = 1024
"""Keys in one call to `remove`, so that a large prompt stays within the store's timeout."""


class RoundTrip:
    """Moves one prompt at a time between a paged cache and a store, in a random namespace.

    Block tables are indexed `[group, chunk, block]`. Closing it removes what it wrote.
    """

    def __init__(
        self, store: Store, settings: Settings, shape: CacheShape, cache: Cache, blocks_per_object: int
    ) -> None:
        direct = capabilities_of(settings).direct
        self._store = store
        self._shares = (shape.opaque() if direct else shape).shares(cache, blocks_per_object)
        self._transfers = TransferWorker.open(store, self._shares, settings, direct=direct)
        self.device = self._transfers.device
        self._namespace = make_probe_namespace()
        self._chunk_keys: Sequence[ChunkKey] = ()
        self._job_ids = count()

    def new_prompt(self, chunks: int) -> None:
        """Makes up the keys of a prompt. It removes the last one, which the store might otherwise prefer."""
        self._remove_prompt()
        hashes = [secrets.token_bytes(CHUNK_BYTES) for _ in range(chunks)]
        self._chunk_keys = make_chunk_keys(self._namespace, hashes)

    def keys(self) -> list[Key]:
        """Returns the keys of the present prompt's objects."""
        return [key for share in self._shares for key in share.keys(self._chunk_keys)]

    def save(self, blocks: NDArray[np.int64]) -> bool:
        """Saves the prompt from these blocks, and returns whether the job succeeded."""
        job = SaveJob(next(self._job_ids), self._by_group(blocks))
        self._transfers.save(job).step_computed()
        return self._transfers.finish(job.id)

    def load(self, blocks: NDArray[np.int64]) -> bool:
        """Loads the prompt into these blocks, and returns whether the job succeeded."""
        job = LoadJob(next(self._job_ids), self._by_group(blocks))
        self._transfers.load(job)
        return self._transfers.finish(job.id)

    def close(self) -> None:
        self._transfers.close()  # This comes first, so that no late save follows the removal.
        self._remove_prompt()

    def _remove_prompt(self) -> None:
        # It goes by key, because a backend need not implement `clear`.
        keys = self.keys()
        for start in range(0, len(keys), _REMOVE_BATCH):
            with suppress(StoreError):  # One tier may be down while the transfers work.
                self._store.remove(keys[start : start + _REMOVE_BATCH])

    def _by_group(self, blocks: NDArray[np.int64]) -> dict[int, ChunkBlocks]:
        return {group: ChunkBlocks(self._chunk_keys, table) for group, table in enumerate(blocks)}
