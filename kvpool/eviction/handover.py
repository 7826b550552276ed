"""Tells a node server that the coming saves are for a reader who counts on them."""

from contextlib import suppress

from kvpool.errors import StoreError, UnsupportedError
from kvpool.store import Store

EXPECT_HANDOVER = "expect_handover"


def announce_handover(store: Store) -> None:
    """Has a node server admit every save for a while. No other store declines any, so it needs no word."""
    with suppress(UnsupportedError, StoreError):
        store.call(EXPECT_HANDOVER)
