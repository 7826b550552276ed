"""Namespaces: the facts that decide which engines share KV, and their records in the pool."""

from kvpool.namespace.namespace import Namespace, digest

__all__ = ["Namespace", "digest"]
