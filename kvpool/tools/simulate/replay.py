"""Hit rates of a trace: tokens in the leading cached blocks of each request, over all input tokens."""

from collections import OrderedDict
from itertools import takewhile

from kvpool.eviction.policy import EvictionPolicy
from kvpool.keys import Key
from kvpool.tools.simulate.trace import RequestTrace


def replay(trace: RequestTrace, capacity_tokens: int) -> float:
    """Returns the real policy's hit rate. Like an engine, each request looks up, loads, and saves."""
    policy, hits = EvictionPolicy(capacity_tokens), 0
    for keys in trace.requests:
        hit = (policy.lookup(keys) + b"\0").index(0)
        policy.touch(keys[:hit])
        policy.insert(keys)
        hits += hit
    return hits * trace.block_tokens / trace.input_tokens


def replay_lru(trace: RequestTrace, capacity_tokens: int) -> float:
    """Returns the hit rate of LRU at its best, which evicts the tail of a request first."""
    cache: OrderedDict[Key, None] = OrderedDict()
    capacity, hits = capacity_tokens // trace.block_tokens, 0
    for keys in trace.requests:
        hits += len(list(takewhile(cache.__contains__, keys)))
        for key in reversed(keys):
            cache[key] = None
            cache.move_to_end(key)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits * trace.block_tokens / trace.input_tokens


def ceiling(trace: RequestTrace) -> float:
    """Returns the hit rate of a pool without a limit."""
    return replay_lru(trace, trace.distinct_tokens)
