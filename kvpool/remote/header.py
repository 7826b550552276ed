"""The header of an object that leaves the machine's memory.

    magic 6 | format version 2 | checksum 8 | key 48 | payload

The key ends with the payload's length. The checksum is XXH3-64 of the key and the payload.
"""

import xxhash

from kvpool.keys import FORMAT_VERSION, Key, size_of

HEADER_BYTES = 64
MAGIC = b"KVPOOL" + FORMAT_VERSION.to_bytes(2)


def seal(key: Key, stored: memoryview) -> None:
    """Writes the header in front of the payload, which is already in place."""
    stored[16:HEADER_BYTES] = key
    stored[:16] = MAGIC + _checksum(stored)


def is_intact(key: Key, stored: memoryview) -> bool:
    """Returns whether these bytes, which may be anything, are what was sealed under `key`."""
    return (
        len(stored) == HEADER_BYTES + size_of(key)
        and stored[16:HEADER_BYTES] == key
        and stored[:16] == MAGIC + _checksum(stored)
    )


def _checksum(stored: memoryview) -> bytes:
    # In older releases of xxhash, only `update` releases the GIL.
    state = xxhash.xxh3_64()
    state.update(stored[16:])
    return state.digest()
