"""Decides how many batches are under way in one direction of one tier. It belongs to the event loop.

A fast device or link needs many calls at once. On a slow one they would only share it, so that each took
long, and a small load or a lookup waited behind them all. So the window starts narrow, widens by one with
each batch that is quick, and halves when one is slow.
"""

from collections.abc import Callable
from typing import NamedTuple

from kvpool.utils.pace import LinkPace

MAX_WIDTH = 32
FIRST_WIDTH = 3
BATCH_SECONDS = 0.1
"""How long a batch should take, so that the order of the waiting ones is decided anew that often."""
DISTANT_BATCH_SECONDS = 0.3
"""A distant store would spend shorter batches on round trips."""
QUICK_SECONDS = 0.4
SLOW_SECONDS = 2 * QUICK_SECONDS


class WindowLimits(NamedTuple):
    """What a store and the arena allow in one direction."""

    batches: int
    batch_bytes: int
    total_bytes: int


class TransferWindow:
    """Counts the batches under way, and says whether another may start and how large it may be."""

    def __init__(self, limits: Callable[[], WindowLimits], is_distant: bool = False) -> None:
        self.pace = LinkPace(DISTANT_BATCH_SECONDS if is_distant else BATCH_SECONDS)
        self._limits = limits
        self._earned_width = FIRST_WIDTH
        self.batches = self._bytes = 0

    @property
    def width(self) -> int:
        return max(min(self._earned_width, self._limits().batches), 1)

    @property
    def batch_bytes(self) -> int:
        limits = self._limits()
        return self.pace.batch_bytes(min(limits.batch_bytes, limits.total_bytes // self.width))

    @property
    def has_room(self) -> bool:
        return self._has_room(self.width)

    @property
    def has_spare_room(self) -> bool:
        """Whether a batch that nobody waits for may start. A third of the window stays free for others."""
        return self._has_room(self.width * 2 // 3)

    def begin(self, size: int) -> None:
        self.batches += 1
        self._bytes += size

    def end(self, size: int, seconds: float, has_moved: bool) -> None:
        if seconds > SLOW_SECONDS:
            self._earned_width = max(self.width // 2, FIRST_WIDTH)
        elif has_moved and seconds <= QUICK_SECONDS and self.batches >= self.width // 2:
            self._earned_width = min(self._earned_width + 1, MAX_WIDTH)
        self.batches -= 1
        self._bytes -= size

    def _has_room(self, width: int) -> bool:
        # A batch has at least one object, however large, so their number alone does not bound their bytes.
        most_bytes = self._limits().total_bytes * width // self.width
        return not self.batches or (self.batches < width and self._bytes < most_bytes)
