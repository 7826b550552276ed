"""Valkey or Redis as a kvpool store."""

from kvpool_backends.valkey.backend import ValkeyBackend

__all__ = ["ValkeyBackend"]
