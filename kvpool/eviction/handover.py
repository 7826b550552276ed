"""Tells a store's eviction policy that the coming saves are for a reader who counts on them.

A node server is told by a call. A disk has no server, and each of its processes learns it from the journal:
a prefill instance's trial write has a key that the policy recognises.
"""

import secrets
from contextlib import suppress

from kvpool.errors import StoreError, UnsupportedError
from kvpool.keys import CHUNK_BYTES, TABLE, ChunkKey, make_chunk_key
from kvpool.store import Store

EXPECT_HANDOVER = "expect_handover"
_TRIAL_PREFIX = b"trial"


def announce_handover(store: Store) -> None:
    """Has a node server admit every save for a while. No other store declines any, so it needs no word."""
    with suppress(UnsupportedError, StoreError):
        store.call(EXPECT_HANDOVER)


def make_trial_key() -> ChunkKey:
    return make_chunk_key(TABLE, _TRIAL_PREFIX + secrets.token_bytes(CHUNK_BYTES))


def has_trial_key(joined_keys: bytes) -> bool:
    return TABLE + _TRIAL_PREFIX in joined_keys
