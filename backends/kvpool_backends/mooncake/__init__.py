"""A Mooncake Store cluster as a kvpool store."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvpool_backends.mooncake.backend import MooncakeBackend

__all__ = ["MooncakeBackend"]


def __getattr__(name: str) -> Any:
    # Each child process imports this package, so it imports nothing until asked.
    if name != "MooncakeBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvpool_backends.mooncake.backend import MooncakeBackend

    return MooncakeBackend
