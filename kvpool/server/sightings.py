"""Remembers in which tier the latest lookups found each object. It belongs to the event loop.

A load nearly always follows a lookup of the same objects, and so need not ask the tiers again. An object that
has gone since then costs a fetch that finds nothing.
"""

from collections.abc import Iterable, Sequence

from kvpool.keys import Key

GENERATION_KEYS = 2**16


class Sightings:
    """Keeps two generations, and drops the older as a whole when the newer is full."""

    def __init__(self) -> None:
        self._newer: dict[Key, int] = {}
        self._older: dict[Key, int] = {}

    def add(self, keys: Iterable[Key], place: int) -> None:
        if len(self._newer) >= GENERATION_KEYS:
            self._newer, self._older = {}, self._newer
        self._newer.update(dict.fromkeys(keys, place))

    def take(self, keys: Sequence[Key]) -> bytearray:
        """Returns each object's place, or 0. A sighting serves one fetch, so a wrong one is not repeated."""
        places = ((self._newer.pop(key, 0), self._older.pop(key, 0)) for key in keys)
        return bytearray(newer or older for newer, older in places)
