"""Finds the longest prefix of a prompt that the store has for every cache group on every rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import ChunkKey, ShardSuffix
from kvpool.store import Store


@dataclass(frozen=True)
class GroupRequirement:
    """What one cache group needs before a prompt can resume at a chunk boundary."""

    suffixes: Sequence[ShardSuffix]
    """The key endings of one chunk's objects, over all ranks."""
    window: int | None = None
    """How many chunks before the boundary; None for all of them."""

    def chunks(self, start: int, end: int) -> range:
        """Returns the chunks to load in order to resume at `end`, if the engine could resume at `start`."""
        return range(start if self.window is None else max(start, end - self.window), end)


@dataclass(frozen=True)
class LookupResult:
    """What a lookup saw of consecutive chunks, from chunk `first` of a prompt."""

    requirements: Mapping[int, GroupRequirement]
    first: int
    tiers: Mapping[int, NDArray[np.uint8]]
    """By group and chunk: 0 if any of its objects is absent, else the farthest tier of one, plus 1."""
    head_stored: bool
    """Whether the chunks before `first` appear to be in the store too."""
    tier_names: Sequence[str]
    """As they were at the lookup: a node server can come back with other tiers."""

    def longest(self, start: int, limit: int) -> int:
        """Returns the last boundary in `start..limit` that can be reached from `start`."""
        valid = np.ones(max(limit - start, 0), bool)
        for group, required in self.requirements.items():
            present = self.tiers[group][start - self.first : start - self.first + len(valid)] > 0
            ends = np.arange(1, len(present) + 1)
            run = ends - np.maximum.accumulate(np.where(present, 0, ends))
            valid = valid[: len(present)] & (run >= np.minimum(ends, required.window or len(present)))
        return start + int(np.flatnonzero(valid)[-1]) + 1 if valid.any() else start

    def tier(self, start: int, end: int) -> str:
        """Returns the farthest tier that a load from `start` to `end` reads."""
        spans = ((group, required.chunks(start, end)) for group, required in self.requirements.items())
        farthest = max(self.tiers[g][s.start - self.first : s.stop - self.first].max() for g, s in spans)
        return self.tier_names[:farthest][-1]

    def absent(self, group: int, chunks: range) -> list[int]:
        """Returns those of these chunks that the lookup did not see."""
        seen, first, end = self.tiers[group].data, self.first, self.first + len(self.tiers[group])
        return [chunk for chunk in chunks if not (first <= chunk < end and seen[chunk - first])]


def look_up(
    store: Store,
    requirements: Mapping[int, GroupRequirement],
    first: int,
    chunk_keys: Sequence[ChunkKey],
    head: Sequence[ChunkKey],
) -> LookupResult:
    """Asks the store once for the chunks from `first` on, and for `head`, a sample of those before."""
    suffixes = [suffix for required in requirements.values() for suffix in required.suffixes]
    whole = [
        suffix
        for required in requirements.values()
        if required.window is None
        for suffix in required.suffixes
    ]
    probes = [chunk_key + suffix for chunk_key in head for suffix in whole]
    keys = probes + [chunk_key + suffix for chunk_key in chunk_keys for suffix in suffixes]
    answer = np.frombuffer(store.exists(keys) if keys else b"", np.uint8)
    table, tiers, column = answer[len(probes) :].reshape(len(chunk_keys), len(suffixes)), {}, 0
    for group, required in requirements.items():
        own = table[:, column : column + len(required.suffixes)]
        tiers[group] = np.where(own.all(axis=1), own.max(axis=1), 0).astype(np.uint8)
        column += len(required.suffixes)
    return LookupResult(requirements, first, tiers, bool(answer[: len(probes)].all()), store.tiers)
