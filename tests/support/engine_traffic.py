"""Sends prompts to a store as engines do: in batches, from several ranks, and several requests at a time."""

import random
from collections import deque

from kvpool.keys import CHUNK_KEY, KEY_FORMAT, make_shard_suffix
from kvpool.store import DECLINED, MISSING


class EngineTraffic:
    """Each block of a trace becomes a chunk of one object for each rank."""

    RANKS, OBJECT_BYTES = 2, 64
    CHUNK_BYTES = RANKS * OBJECT_BYTES

    def __init__(self, store, batch_chunks=16, concurrency=3):
        self.store, self.batch_chunks, self.concurrency = store, batch_chunks, concurrency
        self.suffixes = [
            make_shard_suffix(self.OBJECT_BYTES, shard=rank, key_format=KEY_FORMAT)
            for rank in range(self.RANKS)
        ]
        self.hit_tokens = self.failed_loads = self.declined = 0
        self._random = random.Random(0)

    def play(self, trace):
        """Returns the hit rate, as `kvpool simulate` counts it."""
        self.hit_tokens = 0
        waiting, running = deque(zip(trace.requests, trace.uses, strict=True)), []
        while waiting or running:
            if waiting and len(running) < self.concurrency:
                running.append(self._request(*waiting.popleft()))
                next(running[-1])
            elif next(request := self._random.choice(running), True):
                running.remove(request)
        return self.hit_tokens / trace.lookup_tokens

    def cached_chunks(self, keys):
        found = self.store.exists([key[CHUNK_KEY] + suffix for key in keys for suffix in self.suffixes])
        return (bytes(found) + b"\0").index(0) // len(self.suffixes)

    def _request(self, keys, use):
        hit = self.cached_chunks(keys)
        yield
        for batch in self._batches(keys[use.loadable.start : hit]):
            self.store.release(lease := self.store.acquire(batch))
            if not lease.complete:
                self.failed_loads += 1
                hit = min(hit, use.loadable.start)
                break
            yield
        self.hit_tokens += use.hit_tokens(hit)
        for batch in self._batches(keys[hit:]):
            self.store.commit(lease := self.store.reserve(batch))
            assert MISSING not in lease.offsets, "an engine would count that as a fault"
            self.declined += int((lease.offsets == DECLINED).sum())
            yield

    def _batches(self, keys):
        """Each rank keeps its own order, and they run ahead of one another."""
        starts = range(0, len(keys), self.batch_chunks)
        left = {suffix: deque(starts) for suffix in self.suffixes}
        turns = self.suffixes * len(starts)
        self._random.shuffle(turns)
        for suffix in turns:
            start = left[suffix].popleft()
            yield [key[CHUNK_KEY] + suffix for key in keys[start : start + self.batch_chunks]]
