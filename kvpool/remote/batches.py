"""Cuts the work on many keys into backend calls that suit the link's measured speed.

A call thread runs each batch while its caller watches. `LinkPace` has its own lock, and the rest is single
assignments, of which the last one wins.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from kvpool.errors import StoreError
from kvpool.keys import Key
from kvpool.utils.pace import MOST_GROWTH, SMALLEST_BATCH_BYTES, LinkPace

T = TypeVar("T")

BATCHES_PER_TIMEOUT = 16
"""A batch is sized to take this fraction of `timeout`, so the link may slow down as many times under it."""
LEAST_BYTES_PER_TIMEOUT = 2**19
"""The least speed that is expected of a single object whose progress cannot be seen."""


class BatchSizer:
    """Chooses the size of one kind of call."""

    def __init__(self, timeout: float, largest: int) -> None:
        self._timeout = timeout
        self._largest = largest
        self.start_small()

    def start_small(self) -> None:
        """Forgets the measured speed. Batches that are still under way report to the old pace."""
        self.pace = LinkPace(self._timeout / BATCHES_PER_TIMEOUT)
        self._ceiling = SMALLEST_BATCH_BYTES
        """Rises only with bytes that moved. A miss or a refusal is quick, and says nothing of the link."""

    @property
    def batch_bytes(self) -> int:
        return self.pace.batch_bytes(min(self._ceiling, self._largest))

    def count_moved(self, batch_bytes: int, moved_bytes: int) -> None:
        """Takes note of what a batch really moved, which was cut for a size of `batch_bytes`."""
        self._ceiling = max(batch_bytes, MOST_GROWTH * moved_bytes)


class BatchedWork(Generic[T]):
    """Work that gives a result for each key. Each call of this object does the next batch.

    A batch is cut only when its turn has come, so it follows the latest speed.
    """

    def __init__(
        self,
        sizer: BatchSizer,
        keys: Sequence[Key],
        ends: Sequence[int],
        run: Callable[[slice], Sequence[T]],
        has_moved: Callable[[T], bool] = lambda _: True,
        progress: Callable[[], int] | None = None,
    ) -> None:
        """`ends` has the running total of the keys' bytes, from 0, and `run` calls the backend for a batch.

        `has_moved` tells from a result whether its bytes crossed the link. `progress` returns a number that
        changes while they do, where that can be seen.
        """
        self._sizer = sizer
        self._keys = keys
        self._ends = ends
        self._run = run
        self._has_moved = has_moved
        self._progress = progress
        self._batch = slice(0, 0)
        self.results: list[T] = []
        """The caller adds what each call returns, so a call that it has given up on adds nothing."""

    def __call__(self) -> Sequence[T]:
        start, batch_bytes = len(self.results), self._sizer.batch_bytes
        stop = max(bisect_right(self._ends, self._ends[start] + batch_bytes) - 1, start + 1)
        self._batch = slice(start, stop)
        with self._sizer.pace.moving(self._bytes):
            results = self._run(self._batch)
            if len(results) != stop - start:
                raise StoreError(f"it gave {len(results)} results for {stop - start} keys")
        self._sizer.count_moved(batch_bytes, self._bytes * sum(map(self._has_moved, results)) // len(results))
        return results

    @property
    def is_done(self) -> bool:
        return len(self.results) == len(self._keys)

    @property
    def batch_keys(self) -> Sequence[Key]:
        """The keys of the latest batch."""
        return self._keys[self._batch]

    @property
    def can_shrink(self) -> bool:
        """Whether the latest batch is larger than a first one would be."""
        return self._batch.stop - self._batch.start > 1 and self._bytes > SMALLEST_BATCH_BYTES

    @property
    def timeouts_allowed(self) -> int:
        """How many times `timeout` the latest batch may stay silent, on a store that answers lookups."""
        return 1 if self._progress or self.can_shrink else max(self._bytes // LEAST_BYTES_PER_TIMEOUT, 1)

    def progress(self) -> int:
        return self._progress() if self._progress else 0

    def start_small(self) -> None:
        self._sizer.start_small()

    @property
    def _bytes(self) -> int:
        stop: int = self._batch.stop
        start: int = self._batch.start
        return self._ends[stop] - self._ends[start]
