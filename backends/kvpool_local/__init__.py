"""The `local` store: a node server that owns shared memory, and its client."""

from kvpool_local.client import LocalStore

__all__ = ["LocalStore"]
