"""KV caches shaped like one rank of well-known models, in 16 bits and vLLM's default token-major layout."""

from dataclasses import dataclass

import torch

from kvpool.keys import make_part
from kvpool.layout import Section, canonical_layer, opaque_layer
from kvpool.transfer import Share


@dataclass(frozen=True)
class Shape:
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

    def allocate(self, num_blocks: int, block_tokens: int, device: str = "cpu") -> torch.Tensor:
        """`[layer, block, token, head, value]`, in which no two rows are alike."""
        size = (self.layers, num_blocks, block_tokens, self.heads, self.width)
        cache = torch.empty(size, dtype=torch.int16, device=device)
        count = cache[0].numel() // 4
        for index, layer in enumerate(cache):
            torch.arange(index * count, (index + 1) * count, out=layer.view(-1).view(torch.int64))
        return cache

    def shares(self, cache: torch.Tensor, blocks_per_object: int) -> list[Share]:
        build = canonical_layer if self.canonical else opaque_layer
        shares = []
        for group in range(self.groups):
            layers = (
                build(f"layers.{index * self.groups + group}", [layer.transpose(1, 2)], len(layer))
                for index, layer in enumerate(cache)
            )
            section = Section(tuple(layers), blocks_per_object)
            parts = [make_part(section.object_bytes, section=group, shard=s) for s in range(section.shards)]
            shares.append(Share(section, group, parts))
        return shares


SHAPES = {
    "llama-8b": Shape("Llama-3.1-8B at TP 1", groups=1, layers=32, heads=8, width=256),
    "llama-8b-tp8": Shape("Llama-3.1-8B, one rank of TP 8", groups=1, layers=32, heads=1, width=256),
    "deepseek-v3": Shape("DeepSeek-V3 (MLA)", groups=1, layers=61, heads=1, width=576, canonical=False),
    "window-hybrid": Shape("gpt-oss-20b (full and window layers)", groups=2, layers=12, heads=8, width=128),
}
