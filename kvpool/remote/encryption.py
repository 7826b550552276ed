"""Encrypts objects with AES-256-GCM, which also takes the checksum's place.

    magic 6 | format version 2 | secret's id 8 | salt 20 | nonce 12 | ciphertext | tag 16

Each batch has an AES key of its own, the HMAC-SHA256 of a random salt under the secret. Random nonces under
one key would be safe for only 2^32 objects, which a busy cluster writes in a day. The tag also covers the
object's key, so an object cannot pass for another.
"""

import hmac
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from kvpool.keys import FORMAT_VERSION, Key, sizes_of
from kvpool.remote.envelope import HEADER_BYTES, Envelope, Locations
from kvpool.store import MISSING

MAGIC = b"KVPENC" + FORMAT_VERSION.to_bytes(2)
_ID_END, _SALT_END, _NONCE_END = 16, 36, 48


class EncryptedEnvelope(Envelope):
    """Seals with the first of its secrets, and opens with any."""

    changes_payloads = True

    def __init__(self, secrets: Sequence[bytes]) -> None:
        self._secrets = {MAGIC + hmac.digest(secret, b"id", "sha256")[:8]: secret for secret in secrets}
        """By the start of the headers that each one makes."""

    def seal(self, keys: Sequence[Key], plain: Locations, stored: Locations) -> Locations:
        salted = next(iter(self._secrets)) + os.urandom(_SALT_END - _ID_END)
        cipher, starts = self._cipher(salted), stored.starts.copy()
        for index, source, target, start in _moves(keys, plain, stored):
            nonce, starts[index] = index.to_bytes(_NONCE_END - _SALT_END), start
            cipher.encrypt_into(nonce, source[HEADER_BYTES:], keys[index], target[_NONCE_END:])
            target[:_NONCE_END] = salted + nonce
        return Locations(stored.memory, starts)

    def open(self, keys: Sequence[Key], plain: Locations, stored: Locations) -> NDArray[np.int64]:
        starts, cipher_of = np.full(len(keys), MISSING), cache(self._cipher)
        for index, source, target, start in _moves(keys, stored, plain):
            header = bytes(source[:_NONCE_END])
            if header[:_ID_END] in self._secrets:
                cipher = cipher_of(header[:_SALT_END])
                with suppress(InvalidTag):
                    cipher.decrypt_into(
                        header[_SALT_END:], source[_NONCE_END:], keys[index], target[HEADER_BYTES:]
                    )
                    starts[index] = start
        return starts

    def _cipher(self, salted: bytes) -> AESGCM:
        """Returns the cipher for the headers that start with these bytes, up to the salt's end."""
        return AESGCM(hmac.digest(self._secrets[salted[:_ID_END]], salted, "sha256"))


def _moves(
    keys: Sequence[Key], sources: Locations, targets: Locations
) -> Iterator[tuple[int, memoryview, memoryview, int]]:
    """Yields each object's index, the memory to read and to write with its header, and its new start.

    The cipher refuses to write where it reads. So within one memory, each object moves to the place of the
    one before it that has its size. Only the first of a size is copied out of the way.
    """
    sizes = sizes_of(keys)
    reads, writes, starts = sources.stored_views(sizes), targets.stored_views(sizes), targets.starts.tolist()
    is_in_place = sources.memory is targets.memory
    for size in set(sizes.tolist()):
        indices = places = np.flatnonzero(sizes == size).tolist()
        if is_in_place:
            reads[indices[0]] = np.array(reads[indices[0]]).data
            indices = [*indices[1:], indices[0]]
        for index, place in zip(indices, places, strict=True):
            yield index, reads[index], writes[place], starts[place]
