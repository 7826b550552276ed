"""Object keys.

A key is 48 bytes and says all that a store needs to know about its object:

    namespace 12 | chunk 20 | parent 8 | stage 1 | section 1 | shard 2 | size 4

The first 40 bytes are the chunk key. `chunk` identifies a token prefix, and `parent` is the start of the
previous chunk's id, or zeros at the head of a prompt: from keys alone, any tier can rebuild the tree of
prefixes and evict tails first.

The last 8 bytes are the shard suffix. Pipeline stage, section and shard tell the objects of one chunk apart.
`size` is the object's length, so a reader never takes an object of another length for its own. Numbers are
big-endian. Other modules use the slices and functions here, and no offsets of their own.
"""

import struct
from collections.abc import Sequence
from typing import TypeAlias

from kvpool.errors import UnsupportedError

FORMAT_VERSION = 1

NAMESPACE_BYTES = 12
CHUNK_BYTES = 20
PARENT_BYTES = 8
KEY_BYTES = 48
MAX_OBJECT_BYTES = 2**32 - 1

NAMESPACE = slice(0, 12)
CHUNK = slice(12, 32)
PARENT = slice(32, 40)
CHUNK_KEY = slice(0, 40)
AFTER_NAMESPACE = slice(12, 48)
NO_PARENT = bytes(PARENT_BYTES)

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


def make_shard_suffix(size: int, *, stage: int = 0, section: int = 0, shard: int = 0) -> ShardSuffix:
    if not 0 < size <= MAX_OBJECT_BYTES:
        raise UnsupportedError(f"An object of {size} bytes is outside the limits of 1 byte to 4 GiB.")
    if max(stage, section) > 0xFF or shard > 0xFFFF:
        raise UnsupportedError("A key can name at most 256 stages, 256 sections and 65,536 shards.")
    return struct.pack(">BBHI", stage, section, shard, size)


def split_keys(joined: bytes) -> list[Key]:
    return [joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)]


def stage_of(suffix: ShardSuffix) -> int:
    return suffix[0]


def is_first_stage_and_shard(key: Key) -> bool:
    """Returns whether the object belongs to pipeline stage 0 and shard 0, in any section."""
    return not (key[40] or key[42] or key[43])


def size_of(key: Key | ShardSuffix) -> int:
    """Returns the length of the object's payload in bytes."""
    return int.from_bytes(key[-4:])


# The names of release 0.1.0.
STEM = CHUNK_KEY
Stem: TypeAlias = ChunkKey
Part: TypeAlias = ShardSuffix
make_stem, make_stems, make_part = make_chunk_key, make_chunk_keys, make_shard_suffix
