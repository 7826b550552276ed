"""Dates objects by their names, for a store that can keep nothing beside an object.

Under `max_age`, a name ends with the start of the period in which the object was first written. A whole
period grows old at once, so an object lasts between three quarters of its lifetime and all of it.
"""

import time
from collections.abc import Callable, Sequence

from kvpool.backend import name_of
from kvpool.config.retention import Retention
from kvpool.keys import TABLE, Key

PERIODS = 4
"""So many are young at a time. A miss asks for a name in each."""


class PeriodNames:
    """Makes the names of objects. Without a `retention` those are the plain ones, as a record's always is."""

    def __init__(self, retention: Retention | None, exists: Callable[[list[str]], Sequence[bool]]) -> None:
        self._retention, self._exists = retention, exists
        self._period_ms = int(1000 * retention.lifetime / PERIODS) if retention else 0

    def start_of(self, written: float) -> int:
        """Returns the start of the period that has this time, in milliseconds since 1970."""
        return int(1000 * written) // self._period_ms * self._period_ms

    def young_periods(self, ahead: int = 0) -> list[int]:
        """Returns their starts, the latest first. `ahead` adds so many that have yet to begin."""
        if self._retention is None:
            return []
        latest = self.start_of(time.time()) + ahead * self._period_ms
        return list(range(latest, int(1000 * self._retention.cutoff()), -self._period_ms))

    def written_at(self, keys: Sequence[Key]) -> list[float | None]:
        return [start and start / 1000 for start in self._find(keys)]

    def to_write(self, keys: Sequence[Key], written: Sequence[float] | None = None) -> list[str]:
        if self._retention is None:
            return list(map(name_of, keys))
        times = [time.time()] * len(keys) if written is None else written
        return [_name(key, self.start_of(at)) for key, at in zip(keys, times, strict=True)]

    def to_read(self, keys: Sequence[Key]) -> list[str]:
        if self._retention is None:
            return list(map(name_of, keys))
        return [_name(key, start or 0) for key, start in zip(keys, self._find(keys), strict=True)]

    def to_remove(self, keys: Sequence[Key]) -> list[str]:
        dated = (_name(key, start) for start in self.young_periods(ahead=1) for key in keys)
        return list(dict.fromkeys([*map(name_of, keys), *dated]))

    def _find(self, keys: Sequence[Key]) -> list[int | None]:
        """Returns the latest period that has each object."""
        starts: list[int | None] = [None] * len(keys)
        lacking = [index for index, key in enumerate(keys) if not key.startswith(TABLE)]
        for start in self.young_periods():
            if lacking:
                found = self._exists([_name(keys[index], start) for index in lacking])
                for index, is_there in zip(lacking, found, strict=True):
                    starts[index] = start if is_there else None
                lacking = [index for index in lacking if starts[index] is None]
        return starts


def ending_of(start: int) -> str:
    return f"-{start:x}"


def _name(key: Key, start: int) -> str:
    return name_of(key) if key.startswith(TABLE) else name_of(key) + ending_of(start)
