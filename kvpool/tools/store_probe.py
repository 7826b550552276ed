"""The round trips of `kvpool doctor`: random bytes go into a store, come back elsewhere and are compared."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.keys import CHUNK_BYTES, NAMESPACE_BYTES, make_chunk_keys, make_shard_suffix
from kvpool.namespace.registry import KEYS
from kvpool.store import Role, Store, StoreContext, open_store

TRIP_BYTES = 2**25
LAYERS, HEADS, HEAD_BYTES, BLOCK_TOKENS = 8, 2, 512, 64
OBJECT_BYTES = LAYERS * HEAD_BYTES * BLOCK_TOKENS


class RoundTripError(StoreError):
    """The store answers, but the bytes did not move. What was logged meanwhile may have the cause."""


@dataclass(frozen=True)
class RoundTrip:
    store: Store
    sent: Any
    received: Any
    """Arrays or tensors of bytes."""
    save: Callable[[], bool]
    load: Callable[[], bool]
    """Whether all of the bytes moved."""
    remove: Callable[[], None]

    def speeds(self) -> dict[str, int]:
        """Bytes a second, the better of two trips. Nothing is left in the store."""
        best = {"save": 0, "load": 0}
        for _ in range(2):
            self.received[:] = 0
            try:
                for direction, move in (("save", self.save), ("load", self.load)):
                    started = time.perf_counter()
                    if not move():
                        raise RoundTripError(f"The {direction} did not move all of its bytes.")
                    speed = round(self.sent.nbytes / (time.perf_counter() - started))
                    best[direction] = max(best[direction], speed)
            finally:
                with suppress(StoreError):  # A tier below may be down, which its own check reports.
                    self.remove()
            if not (self.sent == self.received).all():
                raise StoreError("The bytes that came back are not those that were saved.")
        return best


@contextmanager
def device_trip(given: Mapping[str, Any], device: str, role: Role) -> Iterator[RoundTrip]:
    """From paged tensors and back, through the same threads and copies as an engine's KV."""
    import torch

    from kvpool.api import Pool

    settings = Settings.of({**given, "chunk_tokens": BLOCK_TOKENS})
    with Pool(settings, device=device, guest=role is Role.TOOL) as pool:
        count = _fitting(pool.store, HEADS * OBJECT_BYTES)
        shape = (LAYERS, 2 * count, HEADS, BLOCK_TOKENS, HEAD_BYTES)
        cache = torch.randint(256, shape, dtype=torch.uint8).to(device)
        pool.register(list(cache), model=secrets.token_hex(8))
        tokens = range(count * BLOCK_TOKENS)
        yield RoundTrip(
            pool.store,
            cache[:, :count],
            cache[:, count:],
            lambda: pool.save(tokens, range(count)) == len(tokens),
            lambda: pool.load(tokens, range(count, 2 * count)) == len(tokens),
            lambda: pool.remove(tokens),
        )


@contextmanager
def host_trip(given: Mapping[str, Any], role: Role) -> Iterator[RoundTrip]:
    """From host memory and back. It needs no torch."""
    with closing(open_store(StoreContext(Settings.of(given), role))) as store:
        count, step = _fitting(store, OBJECT_BYTES), max(store.batch_bytes // OBJECT_BYTES, 1)
        chunks = [secrets.token_bytes(CHUNK_BYTES) for _ in range(count)]
        chunk_keys = make_chunk_keys(secrets.token_bytes(NAMESPACE_BYTES), chunks)
        keys = [chunk_key + make_shard_suffix(OBJECT_BYTES) for chunk_key in chunk_keys]
        sent, received = np.random.default_rng().integers(256, size=(2, count, OBJECT_BYTES), dtype=np.uint8)

        def move(start: int, saving: bool) -> bool:
            lease = (store.reserve if saving else store.acquire)(keys[start : start + step])
            try:
                if (lease.offsets < 0).any():
                    return False
                for index in range(len(lease.keys)):
                    lent = lease.view(index)
                    np.copyto(*((lent, sent[start + index]) if saving else (received[start + index], lent)))
                if saving:
                    store.commit(lease)
                return True
            except StoreError as error:
                raise RoundTripError(str(error)) from error
            finally:
                store.release(lease)

        yield RoundTrip(
            store,
            sent,
            received,
            lambda: all(move(start, True) for start in range(0, count, step)),
            lambda: all(move(start, False) for start in range(0, count, step)),
            lambda: store.remove(keys),
        )


def _fitting(store: Store, size: int) -> int:
    """How many pieces of this size a trip moves. A small pool loses little of what it holds to them."""
    store.exists(KEYS[:1])  # If the store is down, this raises the cause, where a save would only fail.
    return max(min(TRIP_BYTES, (store.info().capacity or 2**62) // 16) // size, 1)
