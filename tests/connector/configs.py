"""vLLM's real configuration objects for a model that never runs, and the namespaces that they give."""

import numpy as np
from safetensors.numpy import save_file
from vllm.engine.arg_utils import EngineArgs

from kvpool.config import Settings
from kvpool.connector.cache_groups import CacheGroups, StoredGroup
from kvpool.connector.identity.namespace import engine_namespace

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "max_position_embeddings": 512,
}


def write_weights(directory, value, name="model.safetensors"):
    save_file({"weight": np.full(16, value, np.float32)}, directory / name)


def config_of(model, **arguments):
    defaults = {"model": str(model), "skip_tokenizer_init": True, "dtype": "bfloat16", "enforce_eager": True}
    return EngineArgs(**defaults | arguments).create_engine_config()


def namespace(model, settings=None, block=16, chunk=64, **arguments):
    geometry = CacheGroups(chunk, block, 0, {0: StoredGroup(block, chunk // block, None, False)})
    return engine_namespace(config_of(model, **arguments), Settings.of(settings or {}), geometry)


def differences(one, other):
    names = {
        name for name in one.facts.keys() | other.facts.keys() if one.facts.get(name) != other.facts.get(name)
    }
    assert bool(names) == (one.id != other.id)
    return names


def loaded(config, **settings):
    return engine_namespace(
        config, Settings.of(settings), CacheGroups(64, 16, 0, {0: StoredGroup(16, 4, None, False)})
    )
