"""Decides when the index may decline a save. Everything here runs on the event loop.

The index learns what is worth keeping from the traffic alone. This adds what only the server knows: that a
reader counts on a save, that a tier has yet to take it, or that the traffic has paused.
"""

import math
import time
from collections.abc import Sequence

from kvpool.keys import sizes_of
from kvpool.server.calls import Call, NoArguments
from kvpool.server.writeback import WritebackQueue
from kvpool_native._index import Index

HANDOVER_SECONDS = 300.0
"""How long an announcement lasts. It is made when a request arrives, which may then wait in a queue."""
MIN_IDLE_SECONDS = 1.0


class SaveAdmission:
    """Sets the index up for each save."""

    def __init__(self, index: Index, writebacks: Sequence[WritebackQueue]) -> None:
        self._index, self._writebacks = index, writebacks
        self._pauses = _PauseDetector(index.usage()["capacity"])
        self._handover_ends = -math.inf
        self.calls = {
            "expect_retain": Call(NoArguments, self._expect_retain),
            "expect_handover": Call(NoArguments, self._expect_handover),
        }

    def tick(self) -> None:
        """A tier that is behind is a reader too: the newest objects must stay until their turn."""
        is_behind = not all(writeback.keeps_up for writeback in self._writebacks)
        self._index.set_handing_over(is_behind or time.monotonic() < self._handover_ends)

    def may_decline(self, keys: bytes) -> bool:
        """Notes a save, and returns whether it may be declined. Tiers get theirs through memory."""
        self.tick()
        return not (self._writebacks or self._pauses.follows_pause(int(sizes_of([keys]).sum())))

    def _expect_retain(self, _: NoArguments) -> None:
        """A retain counts on memory alone, so the tiers go on evicting by their own policy."""
        self._handover_ends = time.monotonic() + HANDOVER_SECONDS
        self.tick()

    def _expect_handover(self, arguments: NoArguments) -> None:
        self._expect_retain(arguments)
        for writeback in self._writebacks:
            writeback.expect_handover()


class _PauseDetector:
    """Tells the saves that follow a pause in the traffic, during which the index's clock stands still.

    A pause is a time without saves that is longer than the last turnover: the time in which saves added up to
    the capacity. LRU would have replaced the whole pool by then.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._last_save = self._turnover_began = time.monotonic()
        self._turnover_bytes, self._last_turnover_seconds = 0, 0.0
        self._began_with_pause = True

    def follows_pause(self, size: int) -> bool:
        """Notes a save, and returns whether it is part of the first turnover after a pause."""
        now = time.monotonic()
        if now - self._last_save > max(self._last_turnover_seconds, MIN_IDLE_SECONDS):
            self._turnover_began, self._turnover_bytes, self._began_with_pause = now, 0, True
        elif self._turnover_bytes >= self._capacity:
            self._last_turnover_seconds = now - self._turnover_began
            self._turnover_began, self._turnover_bytes, self._began_with_pause = now, 0, False
        self._last_save = now
        self._turnover_bytes += size
        return self._began_with_pause
