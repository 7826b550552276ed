"""Remembers the objects that one client could not read. Any thread may call; a lock guards each change."""

import threading
import time
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from kvpool.keys import Key

MAX_BAD_KEYS = 2**16
UNREADABLE_SECONDS = 10.0
"""How long lookups pass over an object that could not be read. A cluster forgets a dead node in this time."""


class ReadFault(Enum):
    """Why an object was not delivered."""

    DAMAGED = auto()
    """It has the wrong length or checksum. Only this fault proves that the object is of no use to anybody."""
    UNREADABLE = auto()
    """The store has it and could not deliver it, perhaps to this client alone."""
    SUSPECT = auto()
    """It was in a call that raised."""


class BadObjects:
    """The latest objects with a read fault. The next save writes them again, although they exist."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._faults: dict[Key, tuple[ReadFault, float]] = {}
        """Each object's fault and when it was seen, oldest first."""

    def __bool__(self) -> bool:
        return bool(self._faults)

    def __contains__(self, key: Key) -> bool:
        return key in self._faults

    def add(self, keys: Iterable[Key], fault: ReadFault) -> None:
        with self._lock:
            self._faults.update(dict.fromkeys(keys, (fault, time.monotonic())))
            if len(self._faults) > MAX_BAD_KEYS:
                self._faults = dict(list(self._faults.items())[-MAX_BAD_KEYS // 2 :])

    def discard(self, keys: Iterable[Key]) -> None:
        with self._lock:
            for key in keys if self._faults else ():
                self._faults.pop(key, None)

    def damaged(self, keys: Sequence[Key]) -> list[Key]:
        """Returns those of these objects that must be removed before they can be written again."""
        faults = ((key, self._faults.get(key)) for key in keys) if self._faults else ()
        return [key for key, seen in faults if seen and seen[0] is ReadFault.DAMAGED]

    def hide_unreadable(self, keys: Sequence[Key], found: bytes) -> bytes:
        """Returns a lookup's answer, less the objects that could not be read a moment ago."""
        if not self._faults:
            return found
        since = time.monotonic() - UNREADABLE_SECONDS
        return bytes(
            0 if seen and seen[0] is ReadFault.UNREADABLE and seen[1] > since else hit
            for hit, seen in zip(found, map(self._faults.get, keys), strict=True)
        )
