"""What the node server makes of the engines' reports: hit counts, an estimate for other sizes, and a log."""

from kvpool.server.traffic.monitor import TrafficMonitor

__all__ = ["TrafficMonitor"]
