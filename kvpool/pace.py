"""Decides from measurements whether loading a hit beats computing it again."""

import statistics
from collections import defaultdict, deque

MARGIN = 1.25
MIN_GAIN_SECONDS = 0.1
"""A hit is declined only if loading takes `MARGIN` times as long, and this much longer: the rest is noise."""
PROBE_SECONDS = 5.0
"""While a tier's hits are declined, one is loaded this often, to notice that the tier has recovered."""


class Pace:
    def __init__(self) -> None:
        self._prefills: deque[float] = deque(maxlen=9)
        self._loads: dict[str, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=16))
        self._next_probe: dict[str, float] = {}

    def prefilled(self, tokens: int, seconds: float) -> None:
        self._prefills.append(seconds / tokens)

    def loaded(self, tier: str, size: int, seconds: float, now: float) -> None:
        self._loads[tier].append((size, seconds))
        self._next_probe[tier] = now + PROBE_SECONDS

    def loading(self, tier: str, now: float) -> None:
        """A load has started, so no other is needed as a probe for a while."""
        self._next_probe[tier] = now + PROBE_SECONDS

    def worth_loading(self, tier: str, size: int, tokens: int, now: float) -> bool:
        # A small load is mostly latency and says nothing about a large one, so it is no evidence against it.
        rates = [seconds / moved for moved, seconds in self._loads[tier] if 2 * moved >= size][-2:]
        if len(rates) < 2 or not self._prefills or now >= self._next_probe[tier]:
            return True
        load, compute = min(rates) * size, statistics.median(self._prefills) * tokens
        return load < max(MARGIN * compute, compute + MIN_GAIN_SECONDS)
