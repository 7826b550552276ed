"""Splits a job's chunk keys across tensor-parallel ranks.

Every rank gets the same job. Ranks with different KV heads each move their own objects of every chunk, which
`SectionShare.suffixes` names. Ranks with the same bytes, as under MLA, are replicas: they divide a save's
chunks between them, and each loads all of them, from one shared fetch. Chunks move in prompt order, so that a
job which ends early has moved a prefix.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.device import Copy
from kvpool.keys import ChunkKey, Key, ShardSuffix
from kvpool.layout import Section
from kvpool.store import Lease
from kvpool.transfer.distance import ValueRange
from kvpool.transfer.finite import FiniteCheck
from kvpool.transfer.jobs import ChunkBlocks

KeysByGroup = Mapping[int, Sequence[ChunkKey]]


@dataclass(frozen=True, eq=False)
class SectionShare:
    """What one rank has of one section of the KV cache."""

    section: Section
    group: int
    suffixes: Sequence[ShardSuffix]
    """The key ending of each shard that the rank has."""
    replica: int = 0
    replicas: int = 1
    """How many ranks have these same bytes. This rank is number `replica` among them."""
    check: FiniteCheck | None = None
    """None if its values are not scanned for NaN and infinity."""
    values: Sequence[ValueRange] = ()
    """What a comparison measures. Empty if its pages are packed in a way that hides their values."""

    @property
    def chunk_bytes(self) -> int:
        return self.section.object_bytes * len(self.suffixes)

    def keys(self, chunk_keys: Sequence[ChunkKey]) -> list[Key]:
        """Returns the keys of this rank's objects of these chunks."""
        return [chunk_key + suffix for chunk_key in chunk_keys for suffix in self.suffixes]


@dataclass(frozen=True, eq=False)
class KeyBatch:
    """Some chunks of one section: those that one call to the store moves, or a rank's whole part."""

    share: SectionShare
    chunk_keys: Sequence[ChunkKey]
    """All of the job's chunk keys in this cache group, of which the batch has `rows`."""
    rows: range

    @property
    def size(self) -> int:
        return len(self.rows) * self.share.chunk_bytes

    def own_chunk_keys(self) -> Sequence[ChunkKey]:
        return self.chunk_keys[self.rows.start : self.rows.stop : self.rows.step]

    def keys(self) -> list[Key]:
        return self.share.keys(self.own_chunk_keys())

    def cut(self, chunks: int) -> tuple["KeyBatch", "KeyBatch"]:
        """Returns a batch of the first so many chunks, and one of the rest."""
        share, keys = self.share, self.chunk_keys
        return KeyBatch(share, keys, self.rows[:chunks]), KeyBatch(share, keys, self.rows[chunks:])

    def before(self, row: int) -> "KeyBatch":
        return self.cut(bisect_left(self.rows, row))[0]

    def blocks(self, chunks: Mapping[int, ChunkBlocks]) -> NDArray[np.int64]:
        rows = slice(self.rows.start, self.rows.stop, self.rows.step)
        return np.ascontiguousarray(chunks[self.share.group].blocks[rows])

    def copy(self, chunks: Mapping[int, ChunkBlocks], lease: Lease, layers: range | None = None) -> Copy:
        """Returns the copy between the batch's blocks and its leased objects, by default of all layers."""
        section = self.share.section
        offsets = lease.offsets.reshape(-1, section.shards)[: len(self.rows)]
        layers = range(len(section.layers)) if layers is None else layers
        return Copy(section, self.blocks(chunks), lease.arena, offsets, layers)

    def without(self, chunks: Sequence[int]) -> list["KeyBatch"]:
        """Returns batches of the other chunks. `chunks` are sorted, and count from the batch's first."""
        gaps = zip([-1, *chunks], [*chunks, len(self.rows)], strict=True)
        return [replace(self, rows=self.rows[low + 1 : high]) for low, high in gaps if low + 1 < high]

    def chunk_keys_at(self, chunks: Sequence[int]) -> list[ChunkKey]:
        return [self.chunk_keys[self.rows[chunk]] for chunk in chunks]


class ReplicaTurn(NamedTuple):
    """A rank's place among the replicas that save into the same pool."""

    replica: int
    replicas: int


def split_for_save(
    shares: Sequence[SectionShare],
    chunk_keys: KeysByGroup,
    job: int,
    turns: Mapping[SectionShare, ReplicaTurn],
) -> list[KeyBatch]:
    """Returns this rank's part of a save, by section. Replicas take turns, chunk by chunk.

    The first turn moves on with each job, so that jobs of one chunk do not all fall to one rank. A section
    that is not in `turns` is divided among all its replicas.
    """
    parts = []
    for share in shares:
        keys = chunk_keys.get(share.group, ())
        replica, replicas = turns.get(share, (share.replica, share.replicas))
        parts.append(KeyBatch(share, keys, range((replica + job) % replicas, len(keys), replicas)))
    return parts


def split_for_load(shares: Sequence[SectionShare], chunk_keys: KeysByGroup) -> list[KeyBatch]:
    """Returns this rank's part of a load, by section: its own objects of every chunk."""
    return [KeyBatch(share, keys := chunk_keys.get(share.group, ()), range(len(keys))) for share in shares]
