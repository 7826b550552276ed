"""How `kvpool doctor` tests a store: random bytes go in, come back elsewhere, and are compared."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.eviction.probes import make_probe_namespace, room_for_probes
from kvpool.keys import CHUNK_BYTES, make_chunk_keys, make_shard_suffix
from kvpool.namespace.registry import KEYS
from kvpool.store import Role, Store, StoreContext, open_store, reading, writing

PROBE_BYTES = 2**25
LAYERS, HEADS, HEAD_BYTES, BLOCK_TOKENS = 8, 2, 512, 64
OBJECT_BYTES = LAYERS * HEAD_BYTES * BLOCK_TOKENS


class RoundTripError(StoreError):
    """The store answers, but the bytes did not move. What was logged meanwhile may have the cause."""


class StoreFullError(StoreError):
    """The store answers, and would have to evict for a probe."""

    def __init__(self, store: Store) -> None:
        super().__init__("it answers lookups, and is too full to try a save without evicting")
        self.info, self.status = store.info(), store.status()


@dataclass(frozen=True)
class StoreProbe:
    """An open store, with bytes to send through it and a place to receive them."""

    store: Store
    sent: Any
    received: Any
    """Both are arrays, or both are tensors."""
    reset: Callable[[], None]
    """Makes the next save write every object again."""
    save: Callable[[], bool]
    load: Callable[[], bool]
    """Each returns whether all of the bytes moved."""

    def speeds(self) -> dict[str, int]:
        """Returns the bytes a second of the better of two round trips. Raises if either goes wrong."""
        best = {"save": 0, "load": 0}
        for _ in range(2):
            self.received[:] = 0
            self.reset()
            for direction, move in (("save", self.save), ("load", self.load)):
                started = time.perf_counter()
                if not move():
                    raise RoundTripError(f"The {direction} did not move all of its bytes.")
                speed = round(self.sent.nbytes / (time.perf_counter() - started))
                best[direction] = max(best[direction], speed)
            if not (self.sent == self.received).all():
                raise StoreError("The bytes that came back are not those that were saved.")
        return best


@contextmanager
def device_probe(settings: Settings, device: str, role: Role) -> Iterator[StoreProbe]:
    """Yields a probe that moves paged tensors, through the same threads and copies as an engine's KV."""
    import torch

    from kvpool.tools.cache_shapes import CacheShape
    from kvpool.tools.round_trip import RoundTrip

    shape = CacheShape("doctor", groups=1, layers=LAYERS, heads=HEADS, width=HEAD_BYTES // 2)
    with closing(open_store(StoreContext(settings, role, device=device))) as store:
        chunks = _count_that_fits(store, shape.block_bytes(BLOCK_TOKENS))
        size = LAYERS, 2 * chunks, BLOCK_TOKENS, HEADS, shape.width
        cache = torch.randint(-(2**15), 2**15, size, dtype=torch.int16).to(device)
        sources, targets = np.arange(2 * chunks).reshape(2, 1, chunks, 1)
        with closing(RoundTrip(store, settings, shape, cache, blocks_per_object=1)) as trip:
            yield StoreProbe(
                store,
                sent=cache[:, :chunks],
                received=cache[:, chunks:],
                reset=lambda: trip.new_prompt(chunks),
                save=lambda: trip.save(sources),
                # An engine loads only what a lookup has found.
                load=lambda: all(store.exists(trip.keys())) and trip.load(targets),
            )


@contextmanager
def host_probe(settings: Settings, role: Role) -> Iterator[StoreProbe]:
    """Yields a probe that moves host memory, as the node server does with a tier. It needs no torch."""
    with closing(open_store(StoreContext(settings, role))) as store:
        count, step = _count_that_fits(store, OBJECT_BYTES), max(store.batch_bytes // OBJECT_BYTES, 1)
        hashes = [secrets.token_bytes(CHUNK_BYTES) for _ in range(count)]
        chunk_keys = make_chunk_keys(make_probe_namespace(), hashes)
        keys = [chunk_key + make_shard_suffix(OBJECT_BYTES) for chunk_key in chunk_keys]
        sent, received = np.random.default_rng().integers(256, size=(2, count, OBJECT_BYTES), dtype=np.uint8)
        batches = [slice(start, start + step) for start in range(0, count, step)]

        def save(batch: slice) -> bool:
            try:
                with writing(store, keys[batch]) as lease:
                    for index in np.flatnonzero(lease.offsets >= 0):
                        lease.view(int(index))[:] = sent[batch][index]
            except StoreError as error:
                raise RoundTripError(str(error)) from error
            return bool((lease.offsets >= 0).all())

        def load(batch: slice) -> bool:
            with reading(store, keys[batch]) as lease:
                for index in np.flatnonzero(lease.offsets >= 0):
                    received[batch][index] = lease.view(int(index))
            return lease.complete

        def remove() -> None:
            with suppress(StoreError):  # A tier below may be down, which its own check reports.
                store.remove(keys)

        try:
            yield StoreProbe(
                store,
                sent,
                received,
                reset=remove,
                save=lambda: all(map(save, batches)),
                load=lambda: all(map(load, batches)),
            )
        finally:
            remove()


def _count_that_fits(store: Store, size: int) -> int:
    """Returns how many pieces of this size to move: few enough that the store evicts nothing."""
    store.exists(KEYS[:1])  # If the store is down, this raises the cause, where a save would only fail.
    # Half is left for the store's overhead, and for what engines write meanwhile.
    if (room := room_for_probes(store.status()) // 2) < size:
        raise StoreFullError(store)
    return max(min(PROBE_BYTES, room, (store.info().capacity or 2**62) // 16) // size, 1)
