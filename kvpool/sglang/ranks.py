"""Which objects of a chunk each rank has, and which of the ranks with the same objects writes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from kvpool.sglang.host_pool import HostPages
from kvpool.sharing.stored_layout import StoredLayout, StoredSection


@dataclass(frozen=True)
class RankPart:
    """One rank's layers and KV heads. Under DP attention, each group of ranks has whole chunks."""

    group: int
    stage: int
    rank: int
    layers: range
    heads: range
    all_heads: int
    layer_bytes: int
    pool: str | None
    """Where not every host sees the same objects: an id of those that this rank sees."""

    @classmethod
    def of(cls, config: Any, pages: HostPages, model_heads: int | None, pool: str | None) -> Self:
        """`config` is SGLang's `HiCacheStorageConfig`."""
        own, layers = pages.section.shards, pages.section.layers
        copies = replicas(config, model_heads if own == 1 else None)
        first = config.tp_rank // copies * own
        return cls(
            config.dp_rank,
            config.pp_rank,
            config.tp_rank,
            range(pages.first_layer, pages.first_layer + len(layers)),
            range(first, first + own),
            config.tp_size // copies * own,
            layers[0].block_bytes,
            pool,
        )

    def section(self, page_tokens: int) -> StoredSection:
        layers = tuple(self.layers)
        return StoredSection(self.stage, 0, layers, self.all_heads, page_tokens, self.layer_bytes, None)

    @property
    def name(self) -> str:
        """The same for ranks with the same objects."""
        return f"layers {self.layers} heads {self.heads}"

    def is_writer(self, parts: Sequence["RankPart"]) -> bool:
        """Returns whether this is the first rank of its group to have these objects and this pool."""
        place = self.group, self.name, self.pool
        return self == next(each for each in parts if (each.group, each.name, each.pool) == place)


def replicas(config: Any, model_heads: int | None) -> int:
    """Returns how many ranks hold each object. Ranks count as different unless they must be equal."""
    if config.is_rank_replicated:
        return int(config.tp_size)
    is_wider_than_model = not config.is_mla_model and model_heads and config.tp_size % model_heads == 0
    return int(config.tp_size // model_heads) if is_wider_than_model else 1


def stored_layout(parts: Sequence[RankPart], page_tokens: int, key_format: int) -> StoredLayout:
    return StoredLayout(key_format, page_tokens, tuple(dict.fromkeys(p.section(page_tokens) for p in parts)))
