"""The eviction policy that the node server's memory and the disk store share."""

from kvpool.eviction.policy import EvictionPolicy

__all__ = ["EvictionPolicy"]
