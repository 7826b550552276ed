"""What `max_age` means for each tier."""

import time
from dataclasses import dataclass

SWEEPS_PER_MAX_AGE = 32


@dataclass(frozen=True)
class Retention:
    """An object is dropped one sweep before `max_age`, so that it is gone by then."""

    max_age: float

    @property
    def sweep_seconds(self) -> float:
        return min(max(self.max_age / SWEEPS_PER_MAX_AGE, 0.1), 3600.0)

    @property
    def lifetime(self) -> float:
        """For how many seconds after its first writing an object is served."""
        return self.max_age - self.sweep_seconds

    def cutoff(self) -> float:
        """Returns the time, in seconds since 1970, up to which whatever was written is too old now."""
        return time.time() - self.lifetime
