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
from kvpool.keys import CHUNK, NAMESPACE, Key, Stem, make_part, make_stem, make_stems, size_of
from kvpool.store import Store
from kvpool.transfer.receive import acquire_all

PIECE_BYTES = 2**18
"""Large enough to cross a network at full speed, and small enough for the least staging memory."""
MAX_DIMENSIONS = 8
MAX_BYTES = 2**36

_MAGIC = b"kvpool-encoding1"
_FORMAT = struct.Struct(f">16s32sQ{MAX_DIMENSIONS}Q16s")
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def entry_stem(namespace: bytes, identifier: str, modality: str, rows: int, salt: bytes = b"") -> Stem:
    """A request can choose the identifier, so only its hash is used."""
    described = json.dumps([identifier, modality, rows, salt.hex()])
    return make_stem(namespace, hashlib.sha256(described.encode()).digest())


@dataclass(frozen=True)
class Manifest:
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

    def piece_keys(self, stem: Stem) -> list[Key]:
        """The pieces follow the manifest as a prompt's chunks do, so a store evicts an entry tail first."""
        seed, size = stem + self.pack(), self.size
        starts = range(0, size, PIECE_BYTES)
        chunks = [hashlib.sha256(seed + start.to_bytes(8)).digest() for start in starts]
        stems = make_stems(stem[NAMESPACE], chunks, stem[CHUNK])
        return [s + make_part(min(PIECE_BYTES, size - at)) for s, at in zip(stems, starts, strict=True)]


def manifest_key(stem: Stem) -> Key:
    return stem + make_part(_FORMAT.size)


def find(store: Store, stem: Stem, rows: int) -> Manifest | None:
    """The manifest of an entry that the store has in full. Like any lookup, it is a hint."""
    keys = [manifest_key(stem)]
    if not any(store.exists(keys)):
        return None
    loan = store.acquire(keys)
    try:
        manifest = Manifest.parse(loan.view(0).tobytes()) if loan.complete else None
    finally:
        store.release(loan)
    whole = manifest and manifest.shape[0] == rows and all(store.exists(manifest.piece_keys(stem)))
    return manifest if whole else None


def write(store: Store, stem: Stem, tensor: torch.Tensor) -> Iterator[int]:
    """Stores a contiguous host tensor unless the entry is there. Yields the bytes written by each batch."""
    if find(store, stem, len(tensor)):
        return
    manifest = Manifest.of(tensor)
    for keys, data in _batches(store, manifest.piece_keys(stem), _bytes_of(tensor)):
        yield _put(store, keys, data)
    key = manifest_key(stem)
    if any(store.exists([key])):
        if find(store, stem, len(tensor)):
            return
        store.remove([key])  # It is damaged, or its pieces were another producer's and are gone.
    _put(store, [key], memoryview(manifest.pack()))


def empty(manifest: Manifest) -> torch.Tensor:
    return torch.empty(manifest.shape, dtype=_DTYPES[manifest.dtype], device="cpu")


def read(store: Store, stem: Stem, manifest: Manifest, tensor: torch.Tensor) -> Iterator[int]:
    """Fills `tensor`, and yields the bytes of each batch. Raises unless the whole matches the digest."""
    pieces, digest = manifest.piece_keys(stem), xxhash.xxh3_128()
    for keys, data in _batches(store, pieces, _bytes_of(tensor)):
        loan = acquire_all(store, keys)
        try:
            for index in range(len(keys)):
                _piece(data, index)[:] = loan.view(index)
        finally:
            store.release(loan)
        digest.update(data)
        yield len(data)
    if digest.digest() != manifest.digest:
        remove(store, stem, manifest)
        raise StoreError("an encoding does not match its digest, and was removed")


def remove(store: Store, stem: Stem, manifest: Manifest) -> None:
    store.remove([manifest_key(stem), *manifest.piece_keys(stem)])


def _put(store: Store, keys: list[Key], data: memoryview) -> int:
    loan = store.reserve(keys)
    try:
        if not loan.complete:
            raise StoreError("the store has no room for an encoding")
        lacking = [index for index, offset in enumerate(loan.offsets) if offset >= 0]
        for index in lacking:
            loan.view(index)[:] = _piece(data, index)
        store.commit(loan)
    finally:
        store.release(loan)
    return sum(size_of(keys[index]) for index in lacking)


def _batches(store: Store, keys: list[Key], data: memoryview) -> Iterator[tuple[list[Key], memoryview]]:
    count = max(1, store.batch_bytes // PIECE_BYTES)
    for first in range(0, len(keys), count):
        yield keys[first : first + count], data[first * PIECE_BYTES : (first + count) * PIECE_BYTES]


def _piece(data: memoryview, index: int) -> NDArray[np.uint8]:
    """As an array, because numpy copies without the GIL."""
    return np.frombuffer(data[index * PIECE_BYTES : (index + 1) * PIECE_BYTES], np.uint8)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
