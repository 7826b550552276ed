"""Hit rates of a trace: tokens in the leading cached blocks of each request, over all that were looked up."""

from collections import OrderedDict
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
    cache: OrderedDict[Key, None] = OrderedDict()
    room, hits = trace.size_of_tokens(capacity_tokens), 0
    for keys, use in zip(trace.requests, trace.uses, strict=True):
        hit = len(list(takewhile(cache.__contains__, keys[: use.loadable.stop])))
        hits += use.hit_tokens(hit)
        for key in reversed(keys[: max(hit, use.saved)]):
            if key not in cache:
                cache[key], room = None, room - size_of(key)
            cache.move_to_end(key)
        while room < 0:
            room += size_of(cache.popitem(last=False)[0])
    return hits / trace.lookup_tokens


def ceiling(trace: RequestTrace) -> float:
    """Returns the hit rate of a pool without a limit."""
    return replay_lru(trace, 2**62)
