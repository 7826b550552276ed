"""A Mooncake Store cluster as a kvpool store."""

from kvpool_mooncake.backend import MooncakeBackend

__all__ = ["MooncakeBackend"]
