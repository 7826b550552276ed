"""Keeps whole in the store the prefixes that vLLM serves from its own cache.

Nobody loads such a prefix, so a store that evicts by last use would lose the most popular ones first. Asking
for an object counts as a use, and shows any gap, which the next save fills. No request waits for a check.

The scheduler's thread owns all state here. The checks run on a lookup thread, one after another.
"""

import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kvpool.connector.scheduler.pool_search import PoolSearch
from kvpool.errors import StoreError
from kvpool.keys import ChunkKey
from kvpool.utils.threads import CompletionQueue, PriorityThreadPool, completed

ROUND_SECONDS = 1.0
"""A chunk is checked at most once in a round."""
KEYS_PER_SECOND = 2**14
BURST_SECONDS = 4.0
"""All checks together ask for `KEYS_PER_SECOND`, and may save up that allowance for this long."""
MIN_KEYS_PER_CHECK = 256
"""What a smaller check counts as, since each is a call."""
MAX_WAITING_CHECKS = 16
"""A store may answer more slowly than requests come, and each check that waits keeps a whole prompt."""
MAX_GAPS = 64


class _Gap(NamedTuple):
    """The first chunk of a prefix that the store lacks."""

    chunk: int
    key: ChunkKey


class CachedPrefixChecker:
    """Asks the store for every object of the prefixes in use, at a limited rate, and remembers the gaps."""

    def __init__(self, threads: PriorityThreadPool) -> None:
        self._threads = threads
        self._checked: set[ChunkKey] = set()
        """In this round. With each chunk it has all that come before."""
        self._round_ends = self._allowed_from = -math.inf
        self._waiting: deque[Future[_Gap | None]] = deque()
        """The checks that have not ended, oldest first."""
        self._results: CompletionQueue[_Gap | None] = CompletionQueue()
        self._gaps: deque[_Gap] = deque(maxlen=MAX_GAPS)

    def check(self, search: PoolSearch, chunk_keys: Sequence[ChunkKey]) -> None:
        """Starts to check a prefix, unless that was done a moment ago or the allowance is used up."""
        while self._waiting and self._waiting[0].done():
            self._waiting.popleft()
        if (now := time.monotonic()) < self._allowed_from or len(self._waiting) >= MAX_WAITING_CHECKS:
            return
        if now >= self._round_ends:
            self._checked, self._round_ends = set(), now + ROUND_SECONDS
        start = bisect_left(chunk_keys, True, key=lambda key: key not in self._checked)
        if start == len(chunk_keys):
            return
        self._checked.update(chunk_keys[start:])
        objects = sum(len(each.suffixes) for each in search.layout.requirements.values())
        cost = max((len(chunk_keys) - start) * objects, MIN_KEYS_PER_CHECK) / KEYS_PER_SECOND
        self._allowed_from = max(self._allowed_from, now - BURST_SECONDS) + cost
        before: Future[_Gap | None] = self._waiting[-1] if self._waiting else completed(None)
        self._waiting.append(
            self._threads.submit_after(before, lambda _: _find_gap(search, start, chunk_keys))
        )
        self._results.watch(self._waiting[-1])

    def take_gap(self, chunk_keys: Sequence[ChunkKey], end: int) -> int | None:
        """Returns the first chunk before `end` that a check found missing. The caller must save from it."""
        self._gaps.extend(filter(None, self._results.take()))
        taken = [gap for gap in self._gaps if gap.chunk < end and chunk_keys[gap.chunk] == gap.key]
        for gap in taken:
            self._gaps.remove(gap)
        return min(taken).chunk if taken else None


def _find_gap(search: PoolSearch, start: int, chunk_keys: Sequence[ChunkKey]) -> _Gap | None:
    """Only groups that need every chunk can have a gap: the engine no longer has the others' old chunks."""
    with suppress(StoreError):  # The store has counted and logged it.
        found = search.run(start, chunk_keys, lambda: True)[0].in_format_2()
        rows = [found.tiers[group] for group, each in found.requirements.items() if each.window is None]
        if rows and len(missing := np.flatnonzero(~np.all(rows, axis=0))):
            chunk = start + int(missing[0])
            return _Gap(chunk, chunk_keys[chunk])
    return None
