"""A Mooncake Store cluster as a kvpool store."""

from kvpool_backends.mooncake.backend import MooncakeBackend

__all__ = ["MooncakeBackend"]
