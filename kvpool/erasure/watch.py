"""Lets an engine learn of erasures, from its node server or its store's log. One thread at a time looks."""

import math
import time
from contextlib import suppress

from kvpool.config import Settings
from kvpool.erasure.log import ErasureLog, RecordAccess, poll_seconds, taken_slots
from kvpool.erasure.scope import EVERYTHING, Erasure, widened
from kvpool.errors import StoreError, UnsupportedError
from kvpool.keys import Key
from kvpool.store import Medium, Store, capabilities_of

CLOCK_SKEW_SECONDS = 300.0
"""At the first look, an erasure counts as history if it is this much older than the watch."""


class ErasureWatch:
    """The erasures that have happened since about when it was made."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.seen: tuple[Erasure, ...] = ()
        """In the order in which they were learned."""
        self._store, self._log = store, ErasureLog()
        self._pause = poll_seconds(settings, settings.backend)
        self._asks_server = capabilities_of(settings).medium is Medium.MEMORY
        self._started = time.time()
        self._looked_at = -math.inf
        self._known: set[Erasure] | None = None
        self._version = 0
        self._taken: list[Key] | None = None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._looked_at + self._pause

    def look(self) -> int:
        """Asks for news, and returns how many erasures it then has seen. A store that is down has none."""
        self._looked_at = time.monotonic()
        with suppress(StoreError, UnsupportedError):
            self._take(self._ask())
        return len(self.seen)

    def _ask(self) -> set[Erasure]:
        if self._asks_server:
            self._version, latest = self._store.call("erasures", {"version": self._version})
            return {Erasure(*each) for each in latest}
        if not self._store.moves_objects:
            # This client sees only that the log has changed, and must assume the most.
            earlier, self._taken = self._taken, taken_slots(self._store)
            is_new = earlier is not None and not set(earlier).issuperset(self._taken)
            return {Erasure(time.time_ns(), EVERYTHING)} if is_new else set()
        if self._log.may_have_changed(self._store):
            self._log.read(RecordAccess(self._store))
        return set(self._log.entries)

    def _take(self, erasures: set[Erasure]) -> None:
        if self._known is None:
            new = {each for each in erasures if each.time > self._started - CLOCK_SKEW_SECONDS}
        else:
            new = erasures - self._known
        self._known = erasures.union(self._known or ())
        self.seen += tuple(widened(new))
