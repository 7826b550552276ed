"""The header of an object that leaves the machine's memory without encryption.

    magic 6 | format version 2 | checksum 8 | key 48 | payload

The key ends with the payload's length. The checksum is XXH3-64 of the key and the payload.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray
from xxhash import _xxhash  # type: ignore[attr-defined]

from kvpool.keys import FORMAT_VERSION, Key, size_of
from kvpool.remote.envelope import HEADER_BYTES as HEADER_BYTES
from kvpool.remote.envelope import Envelope, Locations
from kvpool.store import MISSING
from kvpool_native._checksum import Checksummer

MAGIC = b"KVPOOL" + FORMAT_VERSION.to_bytes(2)


def _hash_through_python(address: int, size: int) -> int:
    return xxhash.xxh3_64_intdigest(memoryview((ctypes.c_char * size).from_address(address)))


# A batch is hashed without the GIL, by the C function in xxhash's module. No release promises to export it.
_library = ctypes.CDLL(_xxhash.__file__)
_hash = (
    getattr(_library, "XXH3_64bits_dispatch", None)
    or getattr(_library, "XXH3_64bits", None)
    or ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t)(_hash_through_python)
)
_checksummer = Checksummer(MAGIC, ctypes.cast(_hash, ctypes.c_void_p).value or 0)


class ChecksumEnvelope(Envelope):
    """Puts the header before a payload that stays as it is."""

    changes_payloads = False

    def seal(self, keys: Sequence[Key], plain: Locations, stored: Locations) -> Locations:
        _checksummer.seal(stored.memory, b"".join(keys), stored.starts)
        return stored

    def open(self, keys: Sequence[Key], plain: Locations, stored: Locations) -> NDArray[np.int64]:
        intact = _checksummer.check(stored.memory, b"".join(keys), stored.starts)
        return np.where(np.frombuffer(intact, np.bool_), stored.starts, MISSING)


def seal(key: Key, stored: memoryview) -> None:
    """Writes one object's header in front of its payload, which is already in place."""
    _checksummer.seal(np.frombuffer(stored, np.uint8), key, np.array([HEADER_BYTES]))


def is_intact(key: Key, stored: memoryview) -> bool:
    """Returns whether these bytes, which may be anything, are what was sealed under `key`."""
    return len(stored) == HEADER_BYTES + size_of(key) and any(
        _checksummer.check(np.frombuffer(stored, np.uint8).copy(), key, np.array([HEADER_BYTES]))
    )
