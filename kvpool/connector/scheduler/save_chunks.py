"""Chunks that wait to be saved, with the blocks in which they lie."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Protocol

import numpy as np
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvpool.connector.metadata import AdapterUse
from kvpool.keys import ChunkKey
from kvpool.transfer import ChunkBlocks, CompareJob, JobResult
from kvpool.utils.rounding import cdiv

BlocksByChunk = dict[ChunkKey, Sequence[KVCacheBlock]]
"""In prompt order."""


@dataclass(eq=False, slots=True)
class SaveRecord:
    """What has become of the chunks that were picked from one request."""

    kept: dict[int, set[ChunkKey]] = field(default_factory=lambda: defaultdict(set))
    """By cache group, those that are stored or on their way."""
    counted: set[ChunkKey] = field(default_factory=set)
    called_back: set[ChunkKey] = field(default_factory=set)
    """Those of a cancelled job. Its last write may still arrive, and the next job then finds them stored."""
    tails: dict[int, ChunkKey] = field(default_factory=dict)
    """The partial tails among them, by the token at which each ends."""

    def add_tail(self, tokens: int, key: ChunkKey) -> None:
        self.tails[tokens] = key
        self.counted.add(key)  # The counters go by whole chunks.

    def count_once(self, keys: set[ChunkKey]) -> int:
        """Returns how many of these chunks are new to the counters. A hybrid's groups end one by one."""
        before = len(self.counted)
        self.counted |= keys
        return len(self.counted) - before


class ChunkComparer(Protocol):
    """Takes chunks that are held in order to be compared, and not to be saved."""

    def job(self, job: int, chunks: "RequestChunks") -> CompareJob: ...
    def on_job_ended(self, chunks: "RequestChunks", result: JobResult) -> None: ...


@dataclass(eq=False)
class RequestChunks:
    """Chunks that one step has completed of one request."""

    request: Request
    record: SaveRecord
    blocks_by_group: dict[int, BlocksByChunk]
    by_number: Mapping[int, ChunkKey]
    """Those to announce once they are saved, or to compare."""
    tokens: int
    """How far the request must have been computed."""
    preemptions: int
    adapter: AdapterUse | None
    since_step: int
    """The first step that may have computed any of their KV."""
    is_shared: bool
    """A save and a comparison may both hold their blocks."""
    comparison: ChunkComparer | None = None

    def blocks(self) -> list[KVCacheBlock]:
        return list(chain.from_iterable(chain.from_iterable(map(dict.values, self.blocks_by_group.values()))))

    def block_count(self) -> int:
        return sum(len(rows) * len(next(iter(rows.values()), ())) for rows in self.blocks_by_group.values())

    def keys(self) -> set[ChunkKey]:
        return set().union(*self.blocks_by_group.values())

    def give_up(self) -> int:
        """Records that these chunks will not be saved, and returns how many of them to count."""
        if self.comparison:
            return 0
        for group, rows in self.blocks_by_group.items():
            self.record.kept[group].difference_update(rows)
        return self.record.count_once(self.keys())

    def take(self, keys: Collection[ChunkKey]) -> "RequestChunks":
        """Removes these chunks, and returns them."""
        taken = {
            group: {key: rows.pop(key) for key in list(rows) if key in keys}
            for group, rows in self.blocks_by_group.items()
        }
        return replace(self, blocks_by_group=taken)

    def take_first(self, blocks: int) -> "RequestChunks":
        """Removes and returns the first chunks, with about so many blocks and at least one."""
        longest = max(self.blocks_by_group.values(), key=len)
        return self.take(set(islice(longest, max(cdiv(len(longest) * blocks, self.block_count()), 1))))


def keys_of(saved: Iterable[RequestChunks]) -> set[ChunkKey]:
    return set().union(*(rows for each in saved for rows in each.blocks_by_group.values()))


def block_ids(saved: Iterable[RequestChunks]) -> dict[int, ChunkBlocks]:
    """Returns distinct chunks by cache group, as the ranks take them."""
    merged: dict[int, BlocksByChunk] = {}
    for each in saved:
        for group, rows in each.blocks_by_group.items():
            merged.setdefault(group, {}).update(rows)
    by_group = {}
    for group, rows in merged.items():
        if rows:
            ids = np.array([block.block_id for row in rows.values() for block in row], np.int64)
            by_group[group] = ChunkBlocks(list(rows), ids.reshape(len(rows), -1))
    return by_group
