"""Decides from measurements whether loading a hit beats computing it again."""

import itertools
import statistics
from collections import defaultdict, deque
from typing import NamedTuple

from vllm.v1.request import Request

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
        """Returns the latest values of jobs at least half as large.

        Smaller ones would mislead: a small load is mostly latency, and a short prefill attends to less.
        """
        entries = sorted(entry for same in self._entries.values() for entry in same if 2 * entry[1] >= size)
        return [value for _, _, value in entries[-self._keep :]]


class LoadCostModel:
    """Remembers how fast this engine prefills, and how fast it loads from each tier."""

    def __init__(self) -> None:
        self._seconds_per_token = _History(5)
        self._seconds_per_byte: dict[str, _History] = defaultdict(lambda: _History(2))
        self._last_tried: dict[str, _History] = defaultdict(lambda: _History(1))

    def on_prefill_ended(self, tokens: int, seconds: float) -> None:
        self._seconds_per_token.add(tokens, seconds / tokens)

    def on_load_started(self, tier: str, size: int, now: float) -> None:
        """Notes a load, after which no other of its size is needed as a probe for a while."""
        self._last_tried[tier].add(size, now)

    def on_load_ended(self, tier: str, size: int, seconds: float, now: float) -> None:
        """Notes a load's time. One that failed counts too: it would have taken at least this long."""
        self._seconds_per_byte[tier].add(size, seconds / size)
        self.on_load_started(tier, size, now)

    def is_worth_loading(self, tier: str, size: int, tokens: int, now: float) -> bool:
        """Returns False only if recent loads and prefills show that computing these tokens is much faster."""
        loads = self._seconds_per_byte[tier].latest(size)
        if len(loads) < 2 or now >= max(self._last_tried[tier].latest(size), default=0) + PROBE_SECONDS:
            return True
        if not (prefills := self._seconds_per_token.latest(tokens)):
            return True
        compute = statistics.median(prefills) * tokens
        return min(loads) * size < max(MARGIN * compute, compute + MIN_GAIN_SECONDS)


class _Prefill(NamedTuple):
    started: float
    tokens: int
    outputs_before: int


class PrefillTimer:
    """Times prefills for the cost model, from a request's first step to its next token."""

    def __init__(self, cost_model: LoadCostModel) -> None:
        self._cost_model = cost_model
        self._prefills: dict[Request, _Prefill] = {}

    def note_started(self, request: Request, tokens: int, now: float) -> None:
        self._prefills[request] = _Prefill(now, tokens, request.num_output_tokens)

    def note_ended(self, now: float) -> None:
        """Reports the prefills that have given a token since the last call."""
        for request in [each for each in self._prefills if self._has_ended(each)]:
            self.note_finished(request, now)

    def note_finished(self, request: Request, now: float) -> None:
        """Stops timing a request, and reports its prefill if that has given a token."""
        if request in self._prefills and self._has_ended(request):
            prefill = self._prefills[request]
            self._cost_model.on_prefill_ended(prefill.tokens, now - prefill.started)
        self.forget(request)

    def forget(self, request: Request) -> None:
        self._prefills.pop(request, None)

    def _has_ended(self, request: Request) -> bool:
        return bool(request.num_output_tokens > self._prefills[request].outputs_before)
