"""Object keys.

A key is 48 bytes and says all that a store needs to know about its object:

    namespace 12 | chunk 20 | parent 8 | stage 1 | section 1 | shard 2 | size 4

The first 40 bytes are the chunk key. `chunk` identifies a token prefix, and `parent` is the start of the
previous chunk's id, or zeros at the head of a prompt: from keys alone, any tier can rebuild the tree of
prefixes and evict tails first. In format 2, `chunk` is 14 bytes for the prefix and 6 for its tenant.

The last 8 bytes are the shard suffix. Pipeline stage, section and shard tell the objects of one chunk apart.
`size` is the object's length, so a reader never takes an object of another length for its own. The top bit of
`section` marks format 2. Numbers are big-endian. Other modules use the slices and functions here, and no
offsets of their own.
"""

import hashlib
import struct
from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvpool.errors import UnsupportedError

FORMAT_VERSION = 1
"""That of an object's header, name and directory, which both formats of key have in common."""
KEY_FORMAT = 2
"""How engines make their keys."""

NAMESPACE_BYTES = 12
CHUNK_BYTES = 20
PREFIX_BYTES = 14
TENANT_BYTES = 6
PARENT_BYTES = 8
KEY_BYTES = 48
MAX_OBJECT_BYTES = 2**32 - 1
MAX_BATCH_OBJECTS = 4096

NAMESPACE = slice(0, 12)
CHUNK = slice(12, 32)
TENANT = slice(26, 32)
PARENT = slice(32, 40)
CHUNK_KEY = slice(0, 40)
AFTER_NAMESPACE = slice(12, 48)
TABLE = b"kvpool-table"
"""The namespace of the pool's own records."""
PROBE_PREFIX = b"probe-"
"""The start of the namespaces in which commands try a store."""
NO_PARENT = bytes(PARENT_BYTES)
NO_TENANT = bytes(TENANT_BYTES)
_FORMAT_2_MARK = 0x80

Key: TypeAlias = bytes
ChunkKey: TypeAlias = bytes
"""The first 40 bytes of a key, which all objects of one chunk share."""
ShardSuffix: TypeAlias = bytes
"""The last 8 bytes of a key: `chunk_key + suffix` is a key."""


def make_chunk_key(namespace: bytes, chunk: bytes, parent: bytes = NO_PARENT) -> ChunkKey:
    """Returns the key of the chunk with digest `chunk`, which follows the chunk with digest `parent`."""
    return namespace + chunk[:CHUNK_BYTES].ljust(CHUNK_BYTES, b"\0") + parent[:PARENT_BYTES]


def make_chunk_keys(namespace: bytes, chunks: Sequence[bytes], parent: bytes = NO_PARENT) -> list[ChunkKey]:
    """Returns the chunk keys of consecutive chunks."""
    return [make_chunk_key(namespace, *pair) for pair in zip(chunks, [parent, *chunks], strict=False)]


def make_shard_suffix(
    size: int, *, stage: int = 0, section: int = 0, shard: int = 0, key_format: int = 1
) -> ShardSuffix:
    if not 0 < size <= MAX_OBJECT_BYTES:
        raise UnsupportedError(f"An object of {size} bytes is outside the limits of 1 byte to 4 GiB.")
    if max(stage, section) > 0xFF or shard > 0xFFFF:
        raise UnsupportedError("A key can name at most 256 stages, 256 sections and 65,536 shards.")
    if key_format == KEY_FORMAT:
        if section >= _FORMAT_2_MARK:
            raise UnsupportedError("A key of format 2 can name at most 128 sections.")
        section |= _FORMAT_2_MARK
    return struct.pack(">BBHI", stage, section, shard, size)


def split_keys(joined: bytes) -> list[Key]:
    return [joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)]


def stage_of(suffix: ShardSuffix) -> int:
    return suffix[0]


def shard_of(suffix: ShardSuffix) -> int:
    return int.from_bytes(suffix[2:4])


def tenant_id(salt: str | None) -> bytes:
    """Returns what stands for a `cache_salt` in keys of format 2."""
    if not salt:
        return NO_TENANT
    return hashlib.blake2s(salt.encode(errors="surrogatepass"), digest_size=TENANT_BYTES).digest()


def tenant_of(key: Key) -> bytes | None:
    """Returns the `tenant_id` of an object, or None for a key of format 1, which does not tell."""
    return key[TENANT] if key[41] & _FORMAT_2_MARK else None


def stage_and_shard(key: Key) -> tuple[int, int]:
    """Returns the object's pipeline stage and shard, which say what rank loads it."""
    return key[40], key[42] << 8 | key[43]


def size_of(key: Key | ShardSuffix) -> int:
    """Returns the length of the object's payload in bytes."""
    return int.from_bytes(key[-4:])


def sizes_of(keys: Sequence[Key]) -> NDArray[np.int64]:
    """Returns `size_of` each key."""
    return np.frombuffer(b"".join(keys), ">u4")[KEY_BYTES // 4 - 1 :: KEY_BYTES // 4].astype(np.int64)


def pop_keys(keys: deque[Key], room: int, most: int = MAX_BATCH_OBJECTS) -> list[Key]:
    """Pops the first key, and as many more as fit with it in `room` bytes."""
    batch = [keys.popleft()]
    room -= size_of(batch[0])
    while keys and len(batch) < most and (room := room - size_of(keys[0])) >= 0:
        batch.append(keys.popleft())
    return batch


# The names of release 0.1.0.
STEM = CHUNK_KEY
Stem: TypeAlias = ChunkKey
Part: TypeAlias = ShardSuffix
make_stem, make_stems, make_part = make_chunk_key, make_chunk_keys, make_shard_suffix
