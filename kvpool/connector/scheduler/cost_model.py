"""Decides from measurements whether loading a hit beats computing it again."""

import itertools
import statistics
from collections import defaultdict, deque

MARGIN = 1.25
MIN_GAIN_SECONDS = 0.1
"""A hit is declined only if loading takes `MARGIN` times as long, and this much longer: the rest is noise."""
PROBE_SECONDS = 5.0
"""While a tier's hits are declined, one is loaded this often, to notice that the tier has recovered."""


class _History:
    """The latest values for each power of two of size, so that small jobs do not push out a large one."""

    def __init__(self, keep: int) -> None:
        self._keep, self._sequence = keep, itertools.count()
        self._entries: dict[int, deque[tuple[int, int, float]]] = defaultdict(lambda: deque(maxlen=keep))

    def add(self, size: int, value: float) -> None:
        self._entries[size.bit_length()].append((next(self._sequence), size, value))

    def latest(self, size: int) -> list[float]:
        """Of jobs at least half as large: a small load is mostly latency, a short prefill attends to less."""
        entries = sorted(entry for same in self._entries.values() for entry in same if 2 * entry[1] >= size)
        return [value for _, _, value in entries[-self._keep :]]


class LoadCostModel:
    def __init__(self) -> None:
        self._seconds_per_token = _History(5)
        self._seconds_per_byte: dict[str, _History] = defaultdict(lambda: _History(2))
        self._last_tried: dict[str, _History] = defaultdict(lambda: _History(1))

    def prefilled(self, tokens: int, seconds: float) -> None:
        self._seconds_per_token.add(tokens, seconds / tokens)

    def loading(self, tier: str, size: int, now: float) -> None:
        """A load has started, so no other of its size is needed as a probe for a while."""
        self._last_tried[tier].add(size, now)

    def loaded(self, tier: str, size: int, seconds: float, now: float) -> None:
        """A load that failed counts too: it would have taken at least this long."""
        self._seconds_per_byte[tier].add(size, seconds / size)
        self.loading(tier, size, now)

    def worth_loading(self, tier: str, size: int, tokens: int, now: float) -> bool:
        loads = self._seconds_per_byte[tier].latest(size)
        if len(loads) < 2 or now >= max(self._last_tried[tier].latest(size), default=0) + PROBE_SECONDS:
            return True
        if not (prefills := self._seconds_per_token.latest(tokens)):
            return True
        compute = statistics.median(prefills) * tokens
        return min(loads) * size < max(MARGIN * compute, compute + MIN_GAIN_SECONDS)
