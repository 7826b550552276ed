"""Finds the longest prefix of a prompt that the store has for every cache group on every rank."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import ChunkKey, Key, ShardSuffix
from kvpool.store import Store

ANY_TIER = 255
SLICE_KEYS = 4096
"""A lookup asks for about so many keys in each call, so that no deadline depends on a prompt's length."""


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
    also_present: Sequence[Key] = ()
    """Those that the store has of the further keys which the lookup was asked to take along."""
    stored_before: Set[tuple[int, int]] = frozenset()
    """The windows and states that the store has just before `first`, each as its group and chunk."""

    def longest(self, start: int, limit: int, tiers: int = ANY_TIER) -> int:
        """Returns the last boundary in `start..limit` that the nearest `tiers` tiers reach from `start`."""
        valid = np.ones(max(limit - start, 0), bool)
        for group, required in self.requirements.items():
            seen = self.tiers[group][start - self.first : start - self.first + len(valid)]
            present = (seen > 0) & (seen <= tiers)
            ends = np.arange(1, len(present) + 1)
            run = ends - np.maximum.accumulate(np.where(present, 0, ends))
            valid = valid[: len(present)] & (run >= np.minimum(ends, required.window or len(present)))
        return start + int(np.flatnonzero(valid)[-1]) + 1 if valid.any() else start

    def fork(self, start: int, limit: int) -> int:
        """Returns the last boundary in `start..limit` that full attention alone reaches.

        There the prompt parts from all that the store has seen. Without full attention it is `start`.
        """
        whole = {group: each for group, each in self.requirements.items() if each.window is None}
        return replace(self, requirements=whole).longest(start, limit) if whole else start

    def absent(self, group: int, chunks: range, near_from: int) -> list[int]:
        """Returns those of these chunks that the lookup did not see.

        From chunk `near_from` on, only the nearest tier counts.
        """
        seen, first, end = self.tiers[group].data, self.first, self.first + len(self.tiers[group])
        return [
            chunk
            for chunk in chunks
            if not (
                first <= chunk < end and (tier := seen[chunk - first]) and (tier == 1 or chunk < near_from)
            )
            and (group, chunk) not in self.stored_before
        ]


def look_up(
    store: Store,
    requirements: Mapping[int, GroupRequirement],
    first: int,
    chunk_keys: Sequence[ChunkKey],
    head: Sequence[ChunkKey],
    goes_on: Callable[[], bool] = lambda: True,
    also: Sequence[Key] = (),
) -> LookupResult:
    """Asks the store for the chunks from `first` on, and for `head`, a sample of those before.

    It asks in slices, and calls `goes_on` between them. It stops after a slice that ends the hit, and the
    later chunks then count as absent. The keys in `also` travel with the first slice, which saves a call.
    """
    suffixes = [suffix for required in requirements.values() for suffix in required.suffixes]
    is_whole = [required.window is None for required in requirements.values() for _ in required.suffixes]
    probes = _keys(head, [suffix for suffix, whole in zip(suffixes, is_whole, strict=True) if whole])
    table, step = np.zeros((len(chunk_keys), len(suffixes)), np.uint8), max(SLICE_KEYS // len(suffixes), 1)
    head_stored, also_present = True, []
    for start in range(0, max(len(chunk_keys), 1), step):
        own = _keys(chunk_keys[start : start + step], suffixes)
        keys = own if start else [*also, *probes, *own]
        answer = np.frombuffer(store.exists(keys) if keys else b"", np.uint8)
        table[start : start + step] = rows = answer[len(keys) - len(own) :].reshape(-1, len(suffixes))
        if not start:
            also_present = list(compress(also, answer))
            head_stored = bool(answer[len(also) : len(also) + len(probes)].all())
        if start + step >= len(chunk_keys) or not (rows[:, is_whole].all() and goes_on()):
            break
    tiers, column = {}, 0
    for group, required in requirements.items():
        seen = table[:, column : column + len(required.suffixes)]
        tiers[group] = np.where(seen.all(axis=1), seen.max(axis=1), 0).astype(np.uint8)
        column += len(required.suffixes)
    return LookupResult(requirements, first, tiers, head_stored, store.tiers, also_present)


def _keys(chunk_keys: Sequence[ChunkKey], suffixes: Sequence[ShardSuffix]) -> list[Key]:
    return [chunk_key + suffix for chunk_key in chunk_keys for suffix in suffixes]
