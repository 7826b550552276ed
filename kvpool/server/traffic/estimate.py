"""Estimates the hit rate that other sizes of memory would give.

Each size is a shadow cache: an index of the real policy that holds no bytes, and through which requests are
replayed as `kvpool simulate` does it.

A large pool's shadows see only a sample of the chunks, chosen by their ids, and each stands for all that
were left out. The misses are scaled up, not the hits: a few chunks, such as a system prompt's, may have most
of the hits, and chance decides whether they are in the sample.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvpool.eviction.replay import replay_request
from kvpool.keys import (
    CHUNK,
    KEY_BYTES,
    KEY_FORMAT,
    MAX_OBJECT_BYTES,
    PARENT,
    TENANT,
    make_chunk_key,
    make_shard_suffix,
)
from kvpool.traffic.report import CHUNK_ID, RequestReport
from kvpool.utils.rounding import cdiv
from kvpool_native._index import Index

FACTORS = (0.5, 1, 2, 4)
MAX_SHADOW_CHUNKS = 2**15
"""What the largest shadow holds at most, whatever the pool's size."""
MAX_EXACT_CHUNKS = 2**17
"""A sample of little traffic is noise, so new chunks are counted exactly until there have been so many."""
_CLEAR_STEP = 2**11


@dataclass
class ShadowCache:
    """The real policy at `factor` times the server's memory, and the tokens that it has missed."""

    factor: float
    capacity: int
    index: Index
    missed_tokens: int = 0


class _Sample:
    """Those of a request's chunks that the shadows see: about one in `stride`."""

    def __init__(self, report: RequestReport, stride: int) -> None:
        self._report, self._stride = report, stride
        self.ids = np.frombuffer(report.chunks, CHUNK_ID)
        self._places = np.flatnonzero(self.ids % stride == 0)
        size = report.model.chunk_tokens
        reach = report.prompt_tokens if report.max_hit_tokens is None else report.max_hit_tokens
        self.end = min(min(reach, report.prompt_tokens) // size, len(self.ids))
        """The chunk at which the request's hit ends at the latest."""
        self.saved = len(self.ids) if report.saved_chunks is None else report.saved_chunks
        self._loadable = range(*map(self.count_before, (report.engine_hit_tokens // size, self.end)))
        self._keys = self._make_keys(self.ids[self._places])

    def count_before(self, chunk: int) -> int:
        return int(self._places.searchsorted(chunk))

    def replay(self, index: Index, now: float) -> int:
        """Returns how many of the sampled chunks hit."""
        return replay_request(index, self._keys, now, self._loadable, self.count_before(self.saved))

    def missed_tokens(self, hits: int) -> int:
        """Returns how many tokens the sampled chunks after the first `hits` stand for."""
        first, size = max(hits, self._loadable.start), self._report.model.chunk_tokens
        if first >= self._loadable.stop:
            return 0
        in_engine = max(self._report.engine_hit_tokens - int(self._places[first]) * size, 0)
        return ((self._loadable.stop - first) * size - in_engine) * self._stride

    def _make_keys(self, ids: NDArray[np.uint64]) -> bytes:
        """Makes one key for each chunk. Its parent is the sampled chunk before it."""
        model = self._report.model
        size = min(model.chunk_bytes * self._stride, MAX_OBJECT_BYTES)
        blank = make_chunk_key(model.namespace, b"") + make_shard_suffix(size, key_format=KEY_FORMAT)
        keys = np.frombuffer(bytearray(blank) * len(ids), np.uint8).reshape(-1, KEY_BYTES)
        names = ids.view(np.uint8).reshape(-1, CHUNK_ID.itemsize)
        keys[:, CHUNK][:, : CHUNK_ID.itemsize], keys[1:, PARENT] = names, names[:-1]
        keys[:, TENANT] = np.frombuffer(self._report.tenant, np.uint8)
        return keys.tobytes()


class HitRateEstimator:
    """Replays requests through a shadow cache for each of `FACTORS`, in bounded memory."""

    def __init__(self, capacity: int) -> None:
        sizes = {factor: int(capacity * factor) for factor in FACTORS}
        self.shadows = [ShadowCache(factor, size, Index(size)) for factor, size in sizes.items()]
        self.lookup_tokens = 0
        self._seen: set[int] | None = set()
        """Every chunk that has been saved, until there are too many."""

    def hit_rate(self, shadow: ShadowCache) -> float:
        return max(1 - shadow.missed_tokens / self.lookup_tokens, 0.0) if self.lookup_tokens else 0.0

    def replay(self, report: RequestReport, now: float) -> Iterator[None]:
        """Replays a request that came at `now`, in seconds. It yields after each shadow."""
        stride = cdiv(self.shadows[-1].capacity, MAX_SHADOW_CHUNKS * report.model.chunk_bytes)
        sample = _Sample(report, stride)
        # What even a pool without a limit would miss is known exactly, and the sample adds the rest.
        best = self._hit_without_limit(sample)
        best_tokens = max(best * report.model.chunk_tokens - report.engine_hit_tokens, 0)
        common = report.lookup_tokens - best_tokens - sample.missed_tokens(sample.count_before(best))
        missed = []
        for shadow in self.shadows:
            missed.append(common + sample.missed_tokens(sample.replay(shadow.index, now)))
            yield
        self.lookup_tokens += report.lookup_tokens
        for shadow, tokens in zip(self.shadows, missed, strict=True):
            shadow.missed_tokens += tokens

    def forget(self, scope: bytes) -> Iterator[None]:
        """Drops the chunks of a namespace or a tenant, or with an empty `scope` all, in steps."""
        self._seen = None if scope else set()
        for shadow in self.shadows:
            position = 1
            while position:
                _, position = shadow.index.clear_some(scope, position, _CLEAR_STEP)
                shadow.index.take_evicted()
                yield

    def _hit_without_limit(self, sample: _Sample) -> int:
        """Returns how many of the request's chunks were saved before. Once that is unknown, it is all."""
        if (seen := self._seen) is None:
            return sample.end
        ids = sample.ids.tolist()
        hit = len(seen.intersection(ids[: sample.end]))
        seen.update(ids[: sample.saved])
        if len(seen) > MAX_EXACT_CHUNKS:
            self._seen = None
        return hit
