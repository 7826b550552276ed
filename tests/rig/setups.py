"""From a few numbers to vLLM's own configuration of an engine and of each rank's cache."""

import atexit
import copy
import functools
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import KVCacheConfig

from tests.rig.families import Layer, layers_of

MAX_MODEL_LEN = 2**18
VOCABULARY = 1024


@dataclass(frozen=True)
class Setup:
    family: str = "dense"
    """One of `families.FAMILIES`."""
    weights: int = 0
    layers: int = 2
    heads: int = 2
    """KV heads, over all ranks."""
    head_size: int = 4
    dtype: str = "bfloat16"
    window: int = 40

    tp: int = 1
    pp: int = 1
    dcp: int = 1
    pcp: int = 1

    blocks: int = 128
    block_size: int = 16
    layout: str = "LBNHC"
    kernel_block: int | None = None
    ascend: str | None = None
    """`NHD` or `HND`: the ranks register vllm-ascend's tuples in place of vLLM's views."""
    prefix_caching: bool = True
    match_unit: int | None = None
    state_checkpoints: bool = False
    """The Mamba kernel takes a prompt's last state to keep within the step that ends the prompt."""

    batch_tokens: int = 256
    batch_requests: int = 16
    async_scheduling: bool = False
    inflight_loads: int | None = None
    policy: str = "fcfs"
    speculation: str | None = None
    """`ngram`, `eagle`, or `mtp` with one module per draft token."""

    @property
    def drafts(self):
        return 2 if self.speculation else 0

    @property
    def ranks(self):
        return self.tp * self.pp * self.pcp


@dataclass(frozen=True)
class Planned:
    """Shared between engines, which copy what they change."""

    config: VllmConfig
    scheduler_cache: KVCacheConfig
    stage_caches: list[KVCacheConfig]
    stage_layers: list[list[Layer]]
    block_tokens: int
    hash_tokens: int


def altered(config, **fields):
    """A shallow copy. It skips vLLM's validation, which would look for as many devices as ranks."""
    result = copy.copy(config)
    vars(result).update(fields)
    return result


@functools.lru_cache(maxsize=4096)
def plan(setup):
    """What `EngineCore` works out as it starts."""
    config = _configure(setup)
    layers = layers_of(setup)
    stages = [
        [layer for layer in layers if min(layer.number * setup.pp // setup.layers, setup.pp - 1) == stage]
        for stage in range(setup.pp)
    ]
    owned = [{layer.name: layer.config for layer in stage if not layer.shares} for stage in stages]
    # vLLM would insist on room for the longest possible request.
    short = altered(config, model_config=altered(config.model_config, max_model_len=setup.block_size))
    groups = planning.get_global_kv_cache_groups(short, owned)
    caches = planning.get_kv_cache_configs(short, owned, [2**40] * setup.pp, groups)
    scheduler_cache = kv_cache_utils.generate_scheduler_kv_cache_config(caches)
    config.cache_config.num_gpu_blocks = scheduler_cache.num_blocks
    config.cache_config.block_size = min(group.block_size for group in groups)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(scheduler_cache, config)
    alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(scheduler_cache, config, *sizes)
    for cache in (*caches, scheduler_cache):
        cache.kv_cache_layout, cache.hash_block_size = setup.layout, sizes[1]
        cache.cache_hit_alignment_tokens = alignment
        cache.pipeline_stages = planning.get_pipeline_stages(config, caches)
    return Planned(config, scheduler_cache, caches, stages, *sizes)


def _configure(setup):
    base = _base(setup.weights, setup.heads, setup.dtype, setup.speculation, setup.drafts)
    return altered(
        base,
        # A connector needs hashes, and so their lookahead, even with prefix caching off.
        kv_transfer_config=True,
        parallel_config=altered(
            base.parallel_config,
            tensor_parallel_size=setup.tp,
            pipeline_parallel_size=setup.pp,
            decode_context_parallel_size=setup.dcp,
            prefill_context_parallel_size=setup.pcp,
            world_size=setup.ranks,
            distributed_executor_backend="uni",  # For `Engine.reload_weights`.
        ),
        cache_config=altered(
            base.cache_config,
            block_size=setup.block_size,
            mamba_block_size=setup.block_size,
            num_gpu_blocks_override=setup.blocks,
            kv_cache_layout=setup.layout,
            enable_prefix_caching=setup.prefix_caching,
            prefix_match_unit=setup.match_unit,
        ),
        scheduler_config=altered(
            base.scheduler_config,
            max_num_batched_tokens=setup.batch_tokens,
            max_num_scheduled_tokens=None,
            max_num_seqs=setup.batch_requests,
            max_num_inflight_kv_loads=setup.inflight_loads,
            async_scheduling=setup.async_scheduling,
            policy=setup.policy,
            enable_chunked_prefill=True,
            disable_hybrid_kv_cache_manager=False,
        ),
    )


@functools.cache
def _base(weights, heads, dtype, speculation, drafts):
    path = str(checkpoint(weights, heads))
    model = ModelConfig(path, dtype=dtype, skip_tokenizer_init=True, enforce_eager=True)
    parallel, speculative = ParallelConfig(), None
    if speculation:
        method = {"method": "ngram"} if speculation == "ngram" else {"method": "eagle", "model": path}
        speculative = SpeculativeConfig(
            **method,
            num_speculative_tokens=drafts,
            target_model_config=model,
            target_parallel_config=parallel,
        )
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # The CPU platform insists, and no kernel runs.
        config = VllmConfig(
            model_config=model,
            parallel_config=parallel,
            cache_config=CacheConfig(enable_prefix_caching=True),
            device_config=DeviceConfig("cpu"),
            speculative_config=speculative,
        )
    if speculation == "mtp":  # vLLM would build it only for an architecture that has such modules.
        speculative.method, speculative.draft_model_config.hf_config.n_predict = "mtp", drafts
        config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()
    return config


@functools.cache
def checkpoint(weights, heads):
    """As much of a model as vLLM's configuration and kvpool's identity read."""
    path = Path(tempfile.mkdtemp(prefix="kvpool-rig-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": 1024,
        "num_hidden_layers": 2,
        "num_attention_heads": 32,
        "num_key_value_heads": heads,
        "max_position_embeddings": MAX_MODEL_LEN,
    }
    (path / "config.json").write_text(json.dumps(config))
    save_file({"model.norm.weight": torch.tensor([float(weights)])}, path / "model.safetensors")
    return path
