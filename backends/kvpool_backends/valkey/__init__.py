"""Valkey or Redis, one server or a cluster, as a kvpool store."""

from kvpool_backends.valkey.backend import ValkeyBackend

__all__ = ["ValkeyBackend"]
