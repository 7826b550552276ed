"""Gives the objects of each encryption secret keys of their own in a store.

A client with a wrong secret, or with none, then misses at its lookup. It never takes another's objects for
damaged ones, and those never stand in the way of its own saves. A mask is XORed onto the start of a chunk's
id and onto its parent, so the namespace, the tenant and the tree of prefixes stay as a store expects them.

So that a wrong secret does not miss in silence, writers keep two markers in the store: one under a fixed key,
and one under their mask. A store that has the first and not the second was filled under another secret.
"""

import hmac
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from kvpool.backend import Backend, GetResult
from kvpool.keys import (
    CHUNK,
    KEY_BYTES,
    PARENT,
    PARENT_BYTES,
    PROBE_PREFIX,
    TABLE,
    Key,
    make_chunk_key,
    make_shard_suffix,
    split_keys,
)
from kvpool.remote.envelope import HEADER_BYTES
from kvpool.remote.max_age import YoungObjects
from kvpool.store import Role
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

T = TypeVar("T")

_LINK = slice(CHUNK.start, CHUNK.start + PARENT_BYTES)
"""The part of a chunk's id that its children have as their parent."""
_MARKER = make_chunk_key(TABLE, b"encrypted") + make_shard_suffix(1)
_RENEW_SECONDS = 600.0
"""How often the markers are written, since a store may evict them as it does any object."""


class MaskedKeys:
    """A backend's calls that take keys. It writes under the first secret's mask, and reads under each."""

    def __init__(self, backend: Backend, secrets: Sequence[bytes], objects: Backend | YoungObjects) -> None:
        self._backend, self._objects = backend, objects
        self._masks = [hmac.digest(secret, b"mask", "sha256")[:PARENT_BYTES] for secret in secrets]
        self._has_checked = False
        self._marked_at = -math.inf
        self.warnings: tuple[str, ...] = ()

    def exists(self, keys: Sequence[Key]) -> Sequence[bool]:
        found = self._under_each_mask(keys, False, lambda masked, _: self._objects.exists(masked))
        if not (self._has_checked or all(found)):
            self._check_markers()
        return found

    def written_at(self, keys: Sequence[Key]) -> Sequence[float | None]:
        return self._under_each_mask(
            keys, 0.0, lambda masked, _: [date or 0.0 for date in self._objects.written_at(masked)]
        )

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> Sequence[bool]:
        self._renew_markers(keys[0], buffers[0])
        return self._objects.put(_masked(keys, self._masks[0]), buffers)

    def put_dated(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float]
    ) -> Sequence[bool]:
        self._renew_markers(keys[0], buffers[0])
        return self._objects.put_dated(_masked(keys, self._masks[0]), buffers, written)

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> Sequence[GetResult]:
        return self._under_each_mask(
            keys, GetResult.ABSENT, lambda masked, at: self._objects.get(masked, [buffers[i] for i in at])
        )

    def remove(self, keys: Sequence[Key]) -> None:
        for mask in self._masks:
            self._backend.remove(_masked(keys, mask))

    def take_removed(self) -> list[Key]:
        """A removed key does not tell its mask. Under a wrong one it names no chunk, which does no harm."""
        removed = self._backend.take_removed()
        return [key for mask in self._masks for key in _masked(removed, mask)]

    def list_keys(self, namespace: bytes) -> bytes:
        """As for removed keys, it returns each under every mask."""
        listed = self._backend.list_keys(namespace)
        return b"".join(key for mask in self._masks for key in _masked([listed], mask))

    def _renew_markers(self, key: Key, buffer: memoryview) -> None:
        # A command that tries a wrong secret must leave the warning for the engines, also through a tier.
        is_trial = self._backend.client.role is Role.TOOL or key.startswith(PROBE_PREFIX)
        if time.monotonic() - self._marked_at > _RENEW_SECONDS and not is_trial:
            # Nobody reads a marker, so any bytes do that lie in the backend's memory and give nothing away.
            value = buffer[: HEADER_BYTES + 1]
            if all(self._backend.put([*_masked([_MARKER], self._masks[0]), _MARKER], [value, value])):
                self._marked_at = time.monotonic()

    def _check_markers(self) -> None:
        ours = [_masked([_MARKER], mask)[0] for mask in self._masks]
        is_encrypted, *has_ours = self._backend.exists([_MARKER, *ours])
        self._has_checked = True
        if is_encrypted and not any(has_ours):
            name = self._backend.name
            self.warnings = (
                f"The {name} store has objects that were encrypted with a key that is not in "
                "encryption.key_file, so they are misses here. To read them, add that key to the file.",
            )
            log.fault("%s", *self.warnings, subject=name)

    def _under_each_mask(
        self, keys: Sequence[Key], absent: T, call: Callable[[list[Key], list[int]], Sequence[T]]
    ) -> list[T]:
        """Makes a call for the keys that are still absent, which it is given with their indices.

        A store may search only up to a prompt's first absent chunk, so a find has the other masks asked
        again.
        """
        results, turns = [absent] * len(keys), deque(self._masks)
        while turns and (lacking := [index for index, result in enumerate(results) if result == absent]):
            mask = turns.popleft()
            answers = call(_masked([keys[index] for index in lacking], mask), lacking)
            for index, answer in zip(lacking, answers, strict=True):
                results[index] = answer
            if any(answer != absent for answer in answers):
                turns = deque(other for other in self._masks if other != mask)
        return results


def _masked(keys: Sequence[Key], mask: bytes) -> list[Key]:
    """Masks keys, or unmasks them. The head of a prompt keeps its parent of zeros."""
    rows = np.frombuffer(bytearray().join(keys), np.uint8).reshape(-1, KEY_BYTES)
    bits = np.frombuffer(mask, np.uint8)
    rows[:, _LINK] ^= bits
    rows[rows[:, PARENT].any(axis=1), PARENT] ^= bits
    return split_keys(rows.tobytes())
