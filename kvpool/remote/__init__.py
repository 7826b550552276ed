"""The adapter that makes a `kvpool.store.Store` of any `kvpool.backend.Backend`."""

from kvpool.remote.store import RemoteStore
from kvpool.remote.tier_store import TierStore

__all__ = ["RemoteStore", "TierStore"]
