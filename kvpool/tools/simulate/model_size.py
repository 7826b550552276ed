"""How many bytes of KV cache a token of a model takes, from the model's config.json."""

import json
from pathlib import Path
from typing import Any

from kvpool.config.files import read_capped
from kvpool.errors import ConfigError

_MAX_CONFIG_BYTES = 2**24
_WITHOUT_KV = {"linear_attention", "mamba", "conv", "recurrent", "mlp", "moe"}


def bytes_per_token(model: str, element_bytes: int) -> int:
    """Returns the KV bytes of one token in the attention layers. Mamba and linear states come on top."""
    path = _find_config(model)
    try:
        config = json.loads(read_capped(path, _MAX_CONFIG_BYTES))
        elements = _elements(config.get("text_config") or config)
        if not isinstance(elements, int) or not 0 < elements < 2**40:
            raise ValueError("its sizes are not positive whole numbers")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ConfigError(f"Cannot size the cache from {path}: {problem}. Give --bytes-per-token.") from None
    return elements * element_bytes


def _elements(config: dict[str, Any]) -> int:
    layers = _attention_layers(config)
    if config.get("kv_lora_rank"):
        return layers * (int(config["kv_lora_rank"]) + int(config["qk_rope_head_dim"]))
    heads = int(config.get("num_key_value_heads") or config["num_attention_heads"])
    head_size = config.get("head_dim") or config.get("attention_head_dim")
    return layers * 2 * heads * int(head_size or config["hidden_size"] // config["num_attention_heads"])


def _attention_layers(config: dict[str, Any]) -> int:
    """Returns how many layers have a KV cache. Each family of hybrids states that in its own way."""
    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        return sum(kind not in _WITHOUT_KV for kind in kinds)
    if pattern := config.get("hybrid_override_pattern"):
        return str(pattern).count("*")
    if flags := config.get("attn_type_list"):
        return list(flags).count(1)
    linear = config.get("linear_attn_config") or {}
    if (
        listed := config.get("attn_layer_indices")
        or config.get("full_attn_idxs")
        or linear.get("full_attn_layers")
    ):
        return len(listed)
    layers = range(int(config["num_hidden_layers"]))
    if period := config.get("attn_layer_period"):
        return len(layers[config["attn_layer_offset"] :: period])
    if cycle := config.get("block_types"):
        return sum(len(layers[i :: len(cycle)]) for i, kind in enumerate(cycle) if kind not in _WITHOUT_KV)
    return len(layers) // int(config.get("full_attention_interval") or 1)


def _find_config(model: str) -> Path:
    path = Path(model).expanduser()
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:
        raise ConfigError(
            f"{model!r} is not a path, and the Hugging Face hub gave no config.json for it "
            f"({type(error).__name__}). Give the model's directory, or --bytes-per-token."
        ) from None
