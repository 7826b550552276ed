"""The objects that make up one chunk over all ranks, which the scheduler learns from the handshake."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.metadata import KVPoolHandshakeMetadata, SectionFacts
from kvpool.keys import KEY_FORMAT, size_of
from kvpool.sharing.stored_layout import StoredLayout, StoredSection
from kvpool.transfer.prefix import GroupRequirement


@dataclass(frozen=True)
class ChunkLayout:
    """Which objects each cache group needs of a chunk, and how many bytes each rank moves for it."""

    requirements: Mapping[int, GroupRequirement]
    """By cache group."""
    rank_bytes: Sequence[Mapping[int, int]]
    """By rank and cache group."""
    stored: StoredLayout
    is_comparable: bool
    """Every section's values can be compared with another engine's."""
    tail_unit: int = 0
    """A hit may end in a partial tail, at a multiple of so many tokens. It is 0 if hits end with a chunk."""

    @classmethod
    def of(
        cls, cache_groups: CacheGroups, workers: Sequence[KVPoolHandshakeMetadata], partial_hits: bool = False
    ) -> Self:
        """`partial_hits` says that vLLM can resume inside a block."""
        sections = [section for worker in workers for section in worker.sections]
        stored = stored_sections(cache_groups, sections)
        layout = stored_layout(cache_groups, sections, KEY_FORMAT)
        requirements = {}
        for number, group in cache_groups.by_id.items():
            own = {stored[each.stage, each.number] for each in sections if each.group == number}
            suffixes = sorted(suffix for each in own for suffix in layout.suffixes(each))
            requirements[number] = GroupRequirement(suffixes, group.window_chunks)
        rank_bytes = [dict.fromkeys(requirements, 0) for _ in workers]
        for sizes, worker in zip(rank_bytes, workers, strict=True):
            for each in worker.sections:
                sizes[each.group] += (
                    each.own_shards * len(each.layers) * stored[each.stage, each.number].layer_bytes
                )
        tail_unit = cache_groups.hash_tokens if partial_hits and cache_groups.can_have_tails else 0
        return cls(requirements, rank_bytes, layout, all(each.is_comparable for each in sections), tail_unit)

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


def model_order(layer: str) -> str:
    """Returns a key that sorts the names of layers as the model has them."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), layer)


def layer_places(sections: Sequence[SectionFacts]) -> dict[str, int]:
    """Numbers the layers of all stages. Unlike their names, the numbers do not depend on the model's code."""
    names = sorted({name for each in sections for name in each.layers}, key=model_order)
    return {name: place for place, name in enumerate(names)}


def stored_sections(
    cache_groups: CacheGroups, sections: Sequence[SectionFacts]
) -> dict[tuple[int, int], StoredSection]:
    """Returns the ranks' sections as they are stored in these groups' chunks, by stage and number."""
    places, stored = layer_places(sections), {}
    for each in sections:
        group = cache_groups.by_id[each.group]
        stored[each.stage, each.number] = StoredSection(
            each.stage,
            each.number,
            tuple(places[name] for name in each.layers),
            each.shards,
            group.blocks_per_object * group.block_tokens,
            group.blocks_per_object * each.block_bytes,
            group.window_tokens,
        )
    return stored


def stored_layout(
    cache_groups: CacheGroups, sections: Sequence[SectionFacts], key_format: int
) -> StoredLayout:
    stored = stored_sections(cache_groups, sections)
    return StoredLayout(
        key_format, cache_groups.chunk_tokens, tuple(stored[place] for place in sorted(stored))
    )
