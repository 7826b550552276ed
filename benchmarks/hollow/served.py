"""What a hollow engine measures of one request."""

from dataclasses import dataclass


@dataclass
class Served:
    """What became of one request. Times are in seconds from its arrival."""

    hit: int
    tables: list[list[int]]
    ready: float
    """Until its first step reached the model."""
    done: float
    """Until the engine had nothing left to do, saves included."""
    in_scheduler: float
    in_model: float
    """What the connector took of these two threads meanwhile."""
