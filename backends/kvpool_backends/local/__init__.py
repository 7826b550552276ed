"""The `local` store: a node server that owns shared memory, and its client."""

from kvpool_backends.local.store import LocalStore

__all__ = ["LocalStore"]
