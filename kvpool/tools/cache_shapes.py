"""Describes a made-up KV cache of 16-bit values, and turns one into the sections that transfers need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeAlias

import torch

from kvpool.keys import make_shard_suffix
from kvpool.layout import Section, canonical_layer, opaque_layer
from kvpool.transfer import SectionShare

Cache: TypeAlias = torch.Tensor | Sequence[torch.Tensor]
"""Indexed by layer, and then by block."""


@dataclass(frozen=True)
class CacheShape:
    """A cache in vLLM's default layout: one allocation, with each token's K and V side by side."""

    default_block_tokens: ClassVar[int] = 64
    description: str
    groups: int
    """Cache groups. They overlay the same memory, and each takes blocks of its own."""
    layers: int
    """In each group."""
    heads: int
    width: int
    """Values per token and head."""
    canonical: bool = True

    def opaque(self) -> Self:
        """Returns this shape with pages stored as they lie in memory, which a direct store needs."""
        return replace(self, canonical=False)

    def block_bytes(self, block_tokens: int) -> int:
        return self.layers * block_tokens * self.heads * self.width * 2

    def allocate(self, num_blocks: int, block_tokens: int, device: str = "cpu") -> Cache:
        """Returns a cache in which no two rows are alike."""
        cache = self.empty(num_blocks, block_tokens, device)
        count = cache[0].numel() // 4
        for index, layer in enumerate(cache):
            torch.arange(index * count, (index + 1) * count, out=layer.view(-1).view(torch.int64))
        return cache

    def shares(self, cache: Cache, blocks_per_object: int) -> list[SectionShare]:
        build = canonical_layer if self.canonical else opaque_layer
        shares = []
        for group in range(self.groups):
            layers = (
                build(f"layers.{index * self.groups + group}", self._by_head(layer), len(layer))
                for index, layer in enumerate(cache)
            )
            section = Section(tuple(layers), blocks_per_object)
            suffixes = [
                make_shard_suffix(section.object_bytes, section=group, shard=s) for s in range(section.shards)
            ]
            shares.append(SectionShare(section, group, suffixes))
        return shares

    def empty(self, num_blocks: int, block_tokens: int, device: str) -> Cache:
        """Returns an uninitialised cache, indexed `[layer, block, token, head, value]`."""
        size = self.layers, num_blocks, block_tokens, self.heads, self.width
        return torch.empty(size, dtype=torch.int16, device=device)

    def _by_head(self, layer: torch.Tensor) -> list[torch.Tensor]:
        """Returns the layer's tensors, indexed `[block, head, token, value]`."""
        return [layer.transpose(1, 2)]
