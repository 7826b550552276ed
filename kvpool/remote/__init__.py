"""The adapter that makes a `kvpool.store.Store` of any `kvpool.backend.Backend`."""

from kvpool.remote.store import RemoteStore

__all__ = ["RemoteStore"]
