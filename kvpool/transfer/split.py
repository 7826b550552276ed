"""One rank's share of the objects, and how it cuts a job into batches of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kvpool.device import Copy, Device
from kvpool.errors import StoreError
from kvpool.keys import ChunkKey, Key, ShardSuffix
from kvpool.layout import Section
from kvpool.store import Lease, Store
from kvpool.transfer.finite import FiniteCheck, PageScanner
from kvpool.transfer.jobs import ChunkBlocks
from kvpool.utils.stats import StatsRecorder


@dataclass(frozen=True, eq=False)
class SectionShare:
    """What a rank holds of one section."""

    section: Section
    group: int
    parts: Sequence[ShardSuffix]
    """The key ending of each shard that it holds."""
    replica: int = 0
    replicas: int = 1
    """How many ranks hold these same bytes."""
    check: FiniteCheck | None = None
    """None if its values are not scanned for NaN and infinity."""

    @property
    def chunk_bytes(self) -> int:
        return self.section.object_bytes * len(self.parts)


@dataclass(frozen=True, eq=False)
class KeyBatch:
    """The objects that one call to the store moves."""

    share: SectionShare
    chunk_keys: Sequence[ChunkKey]
    """All of the job's chunk keys in this cache group, of which the batch has `rows`."""
    rows: range

    def keys(self) -> list[Key]:
        return [self.chunk_keys[row] + part for row in self.rows for part in self.share.parts]

    def blocks(self, chunks: Mapping[int, ChunkBlocks]) -> NDArray[np.int64]:
        return np.ascontiguousarray(
            chunks[self.share.group].blocks[self.rows.start : self.rows.stop : self.rows.step]
        )

    def copy(self, chunks: Mapping[int, ChunkBlocks], lease: Lease, layers: range | None = None) -> Copy:
        section = self.share.section
        offsets = lease.offsets.reshape(len(self.rows), section.shards)
        layers = range(len(section.layers)) if layers is None else layers
        return Copy(section, self.blocks(chunks), lease.arena, offsets, layers)

    def without(self, chunks: Sequence[int]) -> list["KeyBatch"]:
        """Returns batches of the other chunks. `chunks` are sorted, and count from the batch's first."""
        gaps = zip([-1, *chunks], [*chunks, len(self.rows)], strict=True)
        return [replace(self, rows=self.rows[low + 1 : high]) for low, high in gaps if low + 1 < high]

    def chunk_keys_at(self, chunks: Sequence[int]) -> list[ChunkKey]:
        return [self.chunk_keys[self.rows[chunk]] for chunk in chunks]


@dataclass(frozen=True, eq=False)
class Rank:
    store: Store
    device: Device
    shares: Sequence[SectionShare]
    stats: StatsRecorder
    scanner: PageScanner | None = None
    """For a direct store, whose objects never pass through host memory."""

    def not_finite(self, batch: KeyBatch, source: Lease | NDArray[np.int64]) -> list[int]:
        """Returns the batch's chunks with a NaN or an infinity, in a lease or else in these blocks."""
        if (check := batch.share.check) is None:
            return []
        if isinstance(source, Lease):
            return check.bad_chunks(source.arena, source.offsets)
        assert self.scanner is not None
        return self.scanner.bad_chunks(check, source)

    def reject_non_finite(self, batch: KeyBatch, source: Lease | NDArray[np.int64]) -> None:
        """Raises if what was fetched holds a NaN or an infinity, and removes those chunks from the store."""
        if bad := self.not_finite(batch, source):
            keys = [chunk_key + part for chunk_key in batch.chunk_keys_at(bad) for part in batch.share.parts]
            self.stats.count("checksum_rejections", len(keys))
            self.store.remove(keys)
            raise StoreError("the pool had KV with NaN or infinity, which has now been removed")

    def to_save(self, chunk_keys: Mapping[int, Sequence[ChunkKey]], turn: int, limit: int) -> list[KeyBatch]:
        """Ranks that hold the same bytes take turns, chunk by chunk. `turn` moves on with each job."""
        batches = []
        for share in self.shares:
            own = chunk_keys.get(share.group, ())
            batches += _cut(
                share, own, range((share.replica + turn) % share.replicas, len(own), share.replicas), limit
            )
        return batches

    def to_load(self, chunk_keys: Mapping[int, Sequence[ChunkKey]]) -> list[KeyBatch]:
        """Ranks that read the same objects start at different ones, so that they spread over the store."""
        batches = []
        for share in self.shares:
            own = chunk_keys.get(share.group, ())
            cut = _cut(share, own, range(len(own)), self.store.batch_bytes)
            start = len(cut) * share.replica // share.replicas
            batches += cut[start:] + cut[:start]
        return batches

    def load_bytes(self, chunk_keys: Mapping[int, Sequence[ChunkKey]]) -> int:
        return sum(share.chunk_bytes * len(chunk_keys.get(share.group, ())) for share in self.shares)


def chunk_keys_of(chunks: Mapping[int, ChunkBlocks]) -> dict[int, Sequence[ChunkKey]]:
    return {group: each.chunk_keys for group, each in chunks.items()}


def _cut(share: SectionShare, chunk_keys: Sequence[ChunkKey], rows: range, limit: int) -> list[KeyBatch]:
    size = max(1, limit // share.chunk_bytes)
    return [KeyBatch(share, chunk_keys, rows[start : start + size]) for start in range(0, len(rows), size)]
