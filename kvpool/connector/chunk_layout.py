"""The objects that make up one chunk over all ranks, which the scheduler learns from the handshake."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.metadata import KVPoolHandshakeMetadata
from kvpool.keys import size_of
from kvpool.transfer.prefix import GroupRequirement


@dataclass(frozen=True)
class ChunkLayout:
    """Which objects each cache group needs of a chunk, and how many bytes each rank moves for it."""

    requirements: Mapping[int, GroupRequirement]
    """By cache group."""
    rank_bytes: Sequence[Mapping[int, int]]
    """By rank and cache group."""

    @classmethod
    def of(cls, cache_groups: CacheGroups, workers: Sequence[KVPoolHandshakeMetadata]) -> Self:
        sections = [section for worker in workers for section in worker.sections]
        requirements = {}
        for number, group in cache_groups.by_id.items():
            suffixes = {suffix for each in sections if each.group == number for suffix in each.suffixes}
            requirements[number] = GroupRequirement(sorted(suffixes), group.window_chunks)
        rank_bytes = [
            {group: sum(s.rank_bytes for s in worker.sections if s.group == group) for group in requirements}
            for worker in workers
        ]
        return cls(requirements, rank_bytes)

    @property
    def chunk_bytes(self) -> int:
        """What one chunk takes in the store."""
        return sum(size_of(suffix) for each in self.requirements.values() for suffix in each.suffixes)

    def load_bytes(self, start: int, end: int) -> int:
        """Returns the most that any rank moves for a hit from chunk `start` to `end`."""
        return max(
            sum(size * len(self.requirements[group].chunks(start, end)) for group, size in sizes.items())
            for sizes in self.rank_bytes
        )
