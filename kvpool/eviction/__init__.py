"""The eviction policy that the node server's memory and the disk store share."""

from kvpool.eviction.policy import Policy

__all__ = ["Policy"]
