"""Encrypts objects with AES-256-GCM, which also takes the checksum's place.

    magic 6 | format version 2 | secret's id 8 | salt 32 | tag 16 | ciphertext

Each object has an AES key of its own, the HMAC-SHA256 of its random salt under the secret. Random nonces
under one key would be safe for only 2^32 objects, which a busy cluster writes in a day. The tag also covers
the header before it and the object's key, so an object cannot pass for another.
"""

import hmac
import os
from collections.abc import Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

from kvpool.keys import FORMAT_VERSION, Key, size_of
from kvpool.remote.envelope import HEADER_BYTES, Envelope, Locations

MAGIC = b"KVPENC" + FORMAT_VERSION.to_bytes(2)
_ID_END, _SALT_END = 16, 48
_NONCE = bytes(12)
_STEP_BYTES = 2**18
"""The cipher may not write where it reads, so bytes pass through a buffer that stays in the CPU's cache."""
_AES_BLOCK_BYTES = 16


class EncryptedEnvelope(Envelope):
    """Seals with the first of its secrets, and opens with any."""

    changes_payloads = True

    def __init__(self, secrets: Sequence[bytes]) -> None:
        self._secrets = {MAGIC + hmac.digest(secret, b"id", "sha256")[:8]: secret for secret in secrets}
        """By the start of the headers that each one makes."""

    def seal(self, keys: Sequence[Key], plain: Locations, stored: Locations) -> None:
        opening, secret = next(iter(self._secrets.items()))
        step = _step_buffer()
        for key, source, target in zip(keys, plain.starts.tolist(), stored.starts.tolist(), strict=True):
            header, size = opening + os.urandom(_SALT_END - _ID_END), size_of(key)
            cipher = _cipher(secret, header).encryptor()
            cipher.authenticate_additional_data(header + key)
            _transform(cipher, plain.memory[source : source + size], stored.memory[target:], step)
            cipher.finalize()
            stored.memory.data[target - HEADER_BYTES : target] = header + cipher.tag

    def open(self, keys: Sequence[Key], plain: Locations, stored: Locations) -> bytes:
        intact, step = bytearray(len(keys)), _step_buffer()
        starts = zip(keys, stored.starts.tolist(), plain.starts.tolist(), strict=True)
        for index, (key, source, target) in enumerate(starts):
            header = stored.memory[source - HEADER_BYTES : source].tobytes()
            if secret := self._secrets.get(header[:_ID_END]):
                cipher = _cipher(secret, header).decryptor()
                cipher.authenticate_additional_data(header[:_SALT_END] + key)
                _transform(cipher, stored.memory[source : source + size_of(key)], plain.memory[target:], step)
                try:
                    cipher.finalize_with_tag(header[_SALT_END:])
                except InvalidTag:
                    continue
                intact[index] = 1
        return bytes(intact)


def _cipher(secret: bytes, header: bytes) -> Cipher[modes.GCM]:
    return Cipher(algorithms.AES(hmac.digest(secret, header[:_SALT_END], "sha256")), modes.GCM(_NONCE))


def _step_buffer() -> NDArray[np.uint8]:
    return np.empty(_STEP_BYTES + _AES_BLOCK_BYTES, np.uint8)


def _transform(
    cipher: CipherContext, source: NDArray[np.uint8], target: NDArray[np.uint8], step: NDArray[np.uint8]
) -> None:
    for start in range(0, len(source), _STEP_BYTES):
        count = cipher.update_into(source[start : start + _STEP_BYTES].data, step.data)
        target[start : start + count] = step[:count]
