"""What a hollow engine measures of its requests."""

from dataclasses import dataclass, field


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


@dataclass
class Played:
    """What became of a series of requests."""

    seconds: float = 0.0
    """From the first arrival to the last token. Saves may go on after it."""
    first_tokens: list[float] = field(default_factory=list)
    """The seconds from each request's arrival to its first token."""
    hit_tokens: int = 0
    """Prompt tokens that came through the connector, by vLLM's own count."""
