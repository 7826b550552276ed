"""Model configurations whose caches have the shapes of well-known ones."""

from dataclasses import dataclass, replace
from typing import Any

DEFAULT_BLOCK_TOKENS = 64
"""vLLM's block size on a GPU."""

_NARROW = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 2**18}
"""Everything that does not shape the cache is as small as can be."""


@dataclass(frozen=True)
class Model:
    name: str
    token_bytes: int
    config: dict[str, Any]
    layout: str = "LBNHC"
    """vLLM's default, in which a block is one piece of memory per layer."""

    def in_whole_blocks(self) -> "Model":
        """In the layout that suits the peer best: each block, over all layers, is one piece of memory."""
        return replace(self, name=f"{self.name} as BLHNC", layout="BLHNC")


def _gqa(name: str, layers: int, heads: int, width: int, **more: Any) -> Model:
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": width}
    return Model(name, layers * heads * width * 4, _NARROW | config | more)


LLAMA = _gqa("Llama TP 1", 32, 8, 128)
LLAMA_TP8 = _gqa("Llama TP 8", 32, 1, 128)
THIN = _gqa("thin", 32, 8, 2)
"""As many layers, blocks and keys as Llama-3.1-8B, with a 64th of the bytes. It needs `chunk_tokens: 64`."""
SHALLOW = _gqa("shallow", 2, 8, 16)
"""As many blocks and keys. With 32 layers, the peer's load of 128 K in 16-token blocks overflows Mooncake."""
WINDOW = _gqa(
    "window hybrid",
    24,
    8,
    64,
    model_type="gemma3_text",
    architectures=["Gemma3ForCausalLM"],
    sliding_window=128,
    layer_types=["sliding_attention", "full_attention"] * 12,
)
MOSTLY_WINDOWS = replace(
    WINDOW,
    name="5-to-1 window hybrid",
    config=WINDOW.config
    | {"sliding_window": 1024, "layer_types": [*["sliding_attention"] * 5, "full_attention"] * 4},
)
"""The pattern of Gemma 3, as `WINDOW` has that of gpt-oss."""
DEEPSEEK = Model(
    "DeepSeek-V3",
    61 * 576 * 2,
    _NARROW
    | {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "num_hidden_layers": 61,
        "first_k_dense_replace": 61,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "num_experts_per_tok": 2,
    },
)
