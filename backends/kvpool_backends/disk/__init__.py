"""A directory, local or shared between machines, as a kvpool store."""

from kvpool_backends.disk.backend import DiskBackend

__all__ = ["DiskBackend"]
