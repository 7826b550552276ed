"""Hit rates of a trace: tokens in the leading cached blocks of each request, over all that were looked up."""

from collections import OrderedDict
from collections.abc import Iterator
from copy import copy
from itertools import takewhile

from kvpool.eviction.replay import replay_request
from kvpool.keys import Key, size_of
from kvpool.tools.simulate.trace import RequestTrace
from kvpool_native._index import Index


def replay(trace: RequestTrace, capacity_tokens: int) -> float:
    """Returns the real policy's hit rate. Like an engine, each request looks up, loads, and saves."""
    index, hits = Index(trace.size_of_tokens(capacity_tokens)), 0
    for keys, use in zip(trace.requests, trace.uses, strict=True):
        hits += use.hit_tokens(replay_request(index, b"".join(keys), use.seconds, use.loadable, use.saved))
    return hits / trace.lookup_tokens


def replay_lru(trace: RequestTrace, capacity_tokens: int) -> float:
    """Returns the hit rate of LRU at its best, which evicts the tail of a request first."""
    hits = zip(trace.uses, _lru_hits(trace, capacity_tokens), strict=True)
    return sum(use.hit_tokens(hit) for use, hit in hits) / trace.lookup_tokens


def behind_engine(trace: RequestTrace, engine_tokens: int) -> RequestTrace:
    """Returns the trace as a pool sees it behind one engine, whose own cache is LRU as vLLM's is.

    This replaces any hits of an engine that the trace states.
    """
    hidden = copy(trace)
    hidden.uses = [
        use._replace(loadable=range(hit, use.loadable.stop), engine_hit_tokens=hit * use.block_tokens)
        for use, hit in zip(trace.uses, _lru_hits(trace, engine_tokens, keeps_all=True), strict=True)
    ]
    hidden.lookup_tokens = trace.input_tokens - sum(use.engine_hit_tokens for use in hidden.uses)
    return hidden


def ceiling(trace: RequestTrace) -> float:
    """Returns the hit rate of a pool without a limit."""
    return replay_lru(trace, 2**62)


def _lru_hits(trace: RequestTrace, capacity_tokens: int, keeps_all: bool = False) -> Iterator[int]:
    """Yields each request's leading cached blocks. An engine `keeps_all` blocks, whatever it may save."""
    cache: OrderedDict[Key, None] = OrderedDict()
    room = trace.size_of_tokens(capacity_tokens)
    for keys, use in zip(trace.requests, trace.uses, strict=True):
        yield (hit := len(list(takewhile(cache.__contains__, keys[: use.loadable.stop]))))
        for key in reversed(keys if keeps_all else keys[: max(hit, use.saved)]):
            if key not in cache:
                cache[key], room = None, room - size_of(key)
            cache.move_to_end(key)
        while room < 0:
            room += size_of(cache.popitem(last=False)[0])
