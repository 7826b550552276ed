"""Measures how fast bytes move over one link, and sizes batches to suit that speed.

Any thread may use a `LinkPace`. Its lock guards all of its numbers.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SMALLEST_BATCH_BYTES = 2**18
"""The size of the first batch, and the least to which batches shrink."""
MOST_GROWTH = 4
"""A batch is at most so many times as large as the largest that has proved quick."""


@dataclass(frozen=True, slots=True)
class PaceReading:
    """A link's totals at one moment. Two readings give its speed between them."""

    busy_seconds: float
    """How long it has had at least one batch under way."""
    bytes_moved: int
    bytes_under_way: int


class LinkPace:
    """Times the batches that go one way over one link. They start small, and grow while they are quick."""

    def __init__(self, batch_seconds: float) -> None:
        """`batch_seconds` is how long a batch should take."""
        self._batch_seconds = batch_seconds
        self._batch_bytes = SMALLEST_BATCH_BYTES
        self._latency = 0.0
        """How long the latest of the smallest batches took."""
        self._busy_seconds = self._busy_since = 0.0
        self._batches_under_way = self._bytes_under_way = self._bytes_moved = 0
        self.last_moved = -math.inf
        """When a batch last arrived."""
        self._lock = threading.Lock()

    def batch_bytes(self, largest: int) -> int:
        """Returns the size for the next batch, which is at most `largest`."""
        return min(self._batch_bytes, largest)

    def read(self) -> PaceReading:
        with self._lock:
            open_seconds = time.monotonic() - self._busy_since if self._batches_under_way else 0.0
            return PaceReading(self._busy_seconds + open_seconds, self._bytes_moved, self._bytes_under_way)

    @contextmanager
    def moving(self, size: int) -> Iterator[None]:
        """Times a batch of `size` bytes. If the block raises, no bytes count and batches start small."""
        started, has_moved = time.monotonic(), False
        with self._lock:
            if not self._batches_under_way:
                self._busy_since = started
            self._batches_under_way += 1
            self._bytes_under_way += size
        try:
            yield
            has_moved = True
        finally:
            ended = time.monotonic()
            with self._lock:
                self._batches_under_way -= 1
                self._bytes_under_way -= size
                if not self._batches_under_way:
                    self._busy_seconds += ended - self._busy_since
                if has_moved:
                    self._bytes_moved, self.last_moved = self._bytes_moved + size, ended
                    self._resize(size, ended - started)
                else:
                    self._batch_bytes = SMALLEST_BATCH_BYTES

    def _resize(self, size: int, seconds: float) -> None:
        if size <= SMALLEST_BATCH_BYTES:
            self._latency = seconds
        # A distant store gets longer batches, or it would spend most of its time on round trips.
        target = min(max(self._batch_seconds, 3 * self._latency), 4 * self._batch_seconds)
        if seconds > target:
            self._batch_bytes = max(int(size * target / seconds), SMALLEST_BATCH_BYTES)
        else:
            growth = MOST_GROWTH if seconds * MOST_GROWTH <= target else target / seconds
            self._batch_bytes = max(self._batch_bytes, int(size * growth))
