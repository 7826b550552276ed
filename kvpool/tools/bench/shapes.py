"""KV caches shaped like one rank of well-known models, in 16 bits, as vLLM and vllm-ascend lay them out."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from kvpool.tools.cache_shapes import Cache, CacheShape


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
