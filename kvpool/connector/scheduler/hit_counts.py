"""Counts the tokens that requests could have loaded, those that they did, and why they missed the rest."""

from collections import deque
from typing import NamedTuple

from kvpool.connector.metrics import MissReason
from kvpool.connector.scheduler.hits import HitChooser
from kvpool.connector.scheduler.lookup import RequestLookup
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder

log = RateLimitedLogger(__name__)


class _EarlyMiss(NamedTuple):
    """A request that went ahead of its lookup, with the chunks and the tokens that it could have loaded."""

    lookup: RequestLookup
    chunks: range
    wanted_tokens: int


class HitCounter:
    """Counts each admission once. `wanted` is always the tokens in whole chunks that vLLM's cache lacked."""

    def __init__(self, stats: StatsRecorder, hits: HitChooser, chunk_tokens: int) -> None:
        self._stats, self._hits, self._chunk_tokens = stats, hits, chunk_tokens
        self._not_awaited: deque[_EarlyMiss] = deque()

    @property
    def awaits_answers(self) -> bool:
        return bool(self._not_awaited)

    def count_hit(self, wanted: int, loaded: int, tier: str, seconds: float, rest: MissReason) -> None:
        log.first(
            "kvpool has had its first hit: it loaded %d tokens from the pool (%s), so vLLM did not compute "
            "them. The metric vllm:kvpool_hit_tokens_total counts all hits.",
            loaded,
            tier,
        )
        self._stats.count("hit_tokens", loaded, tier)
        self._stats.observe("load_seconds", seconds)
        self._stats.count("lookup_tokens", loaded)
        self.count_miss(wanted - loaded, rest)

    def count_miss(self, wanted: int, reason: MissReason) -> None:
        self._stats.count("lookup_tokens", wanted)
        self._stats.count("missed_tokens", wanted, reason.value)

    def count_failed_fetch(self, reason: MissReason) -> None:
        self._stats.count("failures", int(reason is MissReason.LOAD_FAILED), "load")

    def count_when_answered(self, wanted: int, lookup: RequestLookup, chunks: range) -> None:
        """Counts a request that did not wait for its lookup, once it is known what the store had."""
        self._not_awaited.append(_EarlyMiss(lookup, chunks, wanted))

    def take_late_answers(self) -> None:
        while self._not_awaited and self._not_awaited[0].lookup.answer:
            self._on_late_answer(self._not_awaited.popleft())

    def _on_late_answer(self, miss: _EarlyMiss) -> None:
        lookup, start = miss.lookup, miss.chunks.start
        if (found := lookup.answer.found if lookup.answer else None) is None:
            return self.count_miss(miss.wanted_tokens, MissReason.STORE_ERROR)
        if (end := found.longest(start, miss.chunks.stop)) > start:
            self._hits.on_not_awaited(lookup, found.tier_names[0], start, end)
        absent = min((miss.chunks.stop - end) * self._chunk_tokens, miss.wanted_tokens)
        self.count_miss(absent, MissReason.ABSENT)
        self.count_miss(miss.wanted_tokens - absent, MissReason.DECLINED)
