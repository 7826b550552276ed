"""KV caches shaped like one rank of well-known models, in 16 bits, as vLLM and vllm-ascend lay them out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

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


@dataclass(frozen=True)
class AscendShape(CacheShape):
    """A cache as vllm-ascend makes it: an allocation per layer, and in each page K and then V."""

    default_block_tokens: ClassVar[int] = 128
    key_width: int = 128
    """The part of `width` that comes first: K, or the latent of MLA."""

    def empty(self, num_blocks: int, block_tokens: int, device: str) -> Cache:
        size = num_blocks, block_tokens, self.heads, self.width
        return [torch.empty(size, dtype=torch.int16, device=device) for _ in range(self.layers)]

    def _by_head(self, layer: torch.Tensor) -> list[torch.Tensor]:
        blocks, tokens, heads, _ = layer.shape
        sides = layer.view(blocks, -1).tensor_split([tokens * heads * self.key_width], dim=1)
        return [side.view(blocks, tokens, heads, -1).transpose(1, 2) for side in sides]


SHAPES = {
    "llama-8b": CacheShape("Llama-3.1-8B at TP 1", groups=1, layers=32, heads=8, width=256),
    "llama-8b-tp8": CacheShape("Llama-3.1-8B, one rank of TP 8", groups=1, layers=32, heads=1, width=256),
    "deepseek-v3": CacheShape("DeepSeek-V3 (MLA)", groups=1, layers=61, heads=1, width=576, canonical=False),
    "window-hybrid": CacheShape(
        "gpt-oss-20b (full and window layers)", groups=2, layers=12, heads=8, width=128
    ),
}
ASCEND_SHAPES = {
    "ascend-llama-8b": AscendShape("Llama-3.1-8B at TP 1 on Ascend", groups=1, layers=32, heads=8, width=256),
    "ascend-qwen3-32b-tp8": AscendShape(
        "Qwen3-32B on Ascend, one rank of TP 8", groups=1, layers=64, heads=1, width=256
    ),
    "ascend-deepseek-v3": AscendShape(
        "DeepSeek-V3 (MLA) on Ascend", groups=1, layers=61, heads=1, width=576, canonical=False, key_width=512
    ),
}
