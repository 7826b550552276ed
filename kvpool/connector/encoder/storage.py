"""How one encoding lies in a store: pieces of its bytes, and a manifest that is written last.

A key carries its object's size, which a reader does not know, so it first reads the manifest, whose size is
fixed. The keys of the pieces come from the whole manifest, and so from the digest of the content: the pieces
of two producers whose results differ in the last bit can never mix. Any thread may call these functions.
"""

import hashlib
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from kvpool.errors import StoreError
from kvpool.keys import (
    CHUNK,
    NAMESPACE,
    ChunkKey,
    Key,
    make_chunk_key,
    make_chunk_keys,
    make_shard_suffix,
    size_of,
)
from kvpool.store import Store, get_bytes, reading, writing

PIECE_BYTES = 2**18
"""Large enough to cross a network at full speed, and small enough for the least staging memory."""
MAX_DIMENSIONS = 8
MAX_BYTES = 2**36

_MAGIC = b"kvpool-encoding1"
_FORMAT = struct.Struct(f">16s32sQ{MAX_DIMENSIONS}Q16s")
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def encoding_chunk_key(
    namespace: bytes, identifier: str, modality: str, rows: int, salt: bytes = b""
) -> ChunkKey:
    """Returns the key of an item's manifest. A request can choose the identifier, so that is hashed."""
    described = json.dumps([identifier, modality, rows, salt.hex()])
    return make_chunk_key(namespace, hashlib.sha256(described.encode()).digest())


@dataclass(frozen=True)
class EncodingManifest:
    """An encoding's type, shape and digest. It is stored last, and names the objects that have the bytes."""

    dtype: str
    shape: tuple[int, ...]
    digest: bytes

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        manifest = cls(str(tensor.dtype), tuple(tensor.shape), xxhash.xxh3_128_digest(_bytes_of(tensor)))
        if not manifest.valid:
            raise StoreError(f"an encoding of shape {manifest.shape} is outside the limits of an entry")
        return manifest

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        magic, dtype, dimensions, *extents, digest = _FORMAT.unpack(data)
        manifest = cls(dtype.rstrip(b"\0").decode("latin-1"), tuple(extents[:dimensions]), digest)
        return manifest if magic == _MAGIC and manifest.valid and manifest.pack() == data else None

    def pack(self) -> bytes:
        extents = self.shape + (0,) * (MAX_DIMENSIONS - len(self.shape))
        return _FORMAT.pack(_MAGIC, self.dtype.encode(), len(self.shape), *extents, self.digest)

    @property
    def valid(self) -> bool:
        return self.dtype in _DTYPES and 0 < len(self.shape) <= MAX_DIMENSIONS and 0 < self.size <= MAX_BYTES

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize

    def piece_keys(self, chunk_key: ChunkKey) -> list[Key]:
        """Returns the pieces' keys. They are chained as chunks are, so a store evicts the tail first."""
        seed, size = chunk_key + self.pack(), self.size
        starts = range(0, size, PIECE_BYTES)
        chunks = [hashlib.sha256(seed + start.to_bytes(8)).digest() for start in starts]
        chunk_keys = make_chunk_keys(chunk_key[NAMESPACE], chunks, chunk_key[CHUNK])
        return [
            s + make_shard_suffix(min(PIECE_BYTES, size - at))
            for s, at in zip(chunk_keys, starts, strict=True)
        ]


def manifest_key(chunk_key: ChunkKey) -> Key:
    return chunk_key + make_shard_suffix(_FORMAT.size)


def find(store: Store, chunk_key: ChunkKey, rows: int) -> EncodingManifest | None:
    """Returns the manifest of an entry that the store has in full. Like any lookup, it is a hint."""
    keys = [manifest_key(chunk_key)]
    if not any(store.exists(keys)):
        return None
    data = get_bytes(store, keys).get(keys[0])
    manifest = EncodingManifest.parse(data) if data else None
    whole = manifest and manifest.shape[0] == rows and all(store.exists(manifest.piece_keys(chunk_key)))
    return manifest if whole else None


def write(store: Store, chunk_key: ChunkKey, tensor: torch.Tensor) -> Iterator[int]:
    """Stores a contiguous host tensor unless the entry is there. Yields the bytes written by each batch."""
    if find(store, chunk_key, len(tensor)):
        return
    manifest = EncodingManifest.of(tensor)
    for keys, data in _batches(store, manifest.piece_keys(chunk_key), _bytes_of(tensor)):
        yield _put(store, keys, data)
    key = manifest_key(chunk_key)
    if any(store.exists([key])):
        if find(store, chunk_key, len(tensor)):
            return
        store.remove([key])  # It is damaged, or its pieces were another producer's and are gone.
    _put(store, [key], memoryview(manifest.pack()))


def empty(manifest: EncodingManifest) -> torch.Tensor:
    return torch.empty(manifest.shape, dtype=_DTYPES[manifest.dtype], device="cpu")


def read(
    store: Store, chunk_key: ChunkKey, manifest: EncodingManifest, tensor: torch.Tensor
) -> Iterator[int]:
    """Fills `tensor`, and yields the bytes of each batch. Raises unless the whole matches the digest."""
    pieces, digest = manifest.piece_keys(chunk_key), xxhash.xxh3_128()
    for keys, data in _batches(store, pieces, _bytes_of(tensor)):
        with reading(store, keys) as lease:
            if not lease.complete:
                raise StoreError("an object was evicted or found damaged after its lookup")
            for index in range(len(keys)):
                _piece(data, index)[:] = lease.view(index)
        digest.update(data)
        yield len(data)
    if digest.digest() != manifest.digest:
        remove(store, chunk_key, manifest)
        raise StoreError("an encoding does not match its digest, and was removed")


def remove(store: Store, chunk_key: ChunkKey, manifest: EncodingManifest) -> None:
    store.remove([manifest_key(chunk_key), *manifest.piece_keys(chunk_key)])


def _put(store: Store, keys: list[Key], data: memoryview) -> int:
    with writing(store, keys) as lease:
        if not lease.complete:
            raise StoreError("the store has no room for an encoding")
        lacking = [index for index, offset in enumerate(lease.offsets) if offset >= 0]
        for index in lacking:
            lease.view(index)[:] = _piece(data, index)
    return sum(size_of(keys[index]) for index in lacking)


def _batches(store: Store, keys: list[Key], data: memoryview) -> Iterator[tuple[list[Key], memoryview]]:
    count = max(1, store.batch_bytes // PIECE_BYTES)
    for first in range(0, len(keys), count):
        yield keys[first : first + count], data[first * PIECE_BYTES : (first + count) * PIECE_BYTES]


def _piece(data: memoryview, index: int) -> NDArray[np.uint8]:
    """Returns a piece as an array, because numpy copies without the GIL."""
    return np.frombuffer(data[index * PIECE_BYTES : (index + 1) * PIECE_BYTES], np.uint8)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
