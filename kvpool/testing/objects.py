"""Objects whose bytes follow from their keys, and the steps that move them through a store."""

import os
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from kvpool.errors import StoreError
from kvpool.keys import CHUNK_BYTES, NAMESPACE_BYTES, Key, make_chunk_keys, make_shard_suffix, size_of
from kvpool.store import Store, reading, writing

T = TypeVar("T")


def make_keys(count: int, size: int = 4096, namespace: bytes | None = None, shards: int = 1) -> list[Key]:
    """Returns the keys of a new prompt of `count` chunks, by default in a new namespace."""
    chunks = [os.urandom(CHUNK_BYTES) for _ in range(count)]
    chunk_keys = make_chunk_keys(namespace or os.urandom(NAMESPACE_BYTES), chunks)
    return [
        chunk_key + make_shard_suffix(size, shard=shard)
        for chunk_key in chunk_keys
        for shard in range(shards)
    ]


def payload_of(key: Key) -> bytes:
    """Returns the bytes that `save` stores under this key."""
    words = np.random.SFC64(int.from_bytes(key)).random_raw(size_of(key) // 8 + 1)
    return words.tobytes()[: size_of(key)]


def save(store: Store, keys: Sequence[Key]) -> int:
    """Writes the objects that the store lacks, and returns how many those were."""
    with writing(store, keys) as lease:
        reserved = np.flatnonzero(lease.offsets >= 0).tolist()
        for index in reserved:
            lease.view(index)[:] = np.frombuffer(payload_of(keys[index]), np.uint8)
    return len(reserved)


def load(store: Store, keys: Sequence[Key]) -> list[bool]:
    """Returns for each key whether the store delivered it. Fails the test if a byte is wrong."""
    with reading(store, keys) as lease:
        found: list[bool] = (lease.offsets >= 0).tolist()
        wrong = [i for i, key in enumerate(keys) if found[i] and lease.view(i).tobytes() != payload_of(key)]
        assert not wrong, f"The objects at {wrong} have wrong bytes."
        return found


def eventually(condition: Callable[[], T], timeout: float = 60) -> T:
    """Returns the first true value of `condition()`. A `StoreError` counts as false."""
    deadline = time.monotonic() + timeout
    while True:
        problem = None
        try:
            if value := condition():
                return value
        except StoreError as error:
            problem = error
        if time.monotonic() > deadline:
            raise AssertionError(f"The condition did not hold within {timeout} s.") from problem
        time.sleep(0.02)
