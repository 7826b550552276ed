"""How this engine uses the pool, decided once from its configuration. Both sides decide alike."""

from dataclasses import dataclass

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvpool.config import Settings
from kvpool.connector import compat
from kvpool.connector.cache_groups import CacheGroups, default_chunk_tokens, describe_cache_groups
from kvpool.connector.startup import settings_of
from kvpool.errors import ConfigError
from kvpool.store import capabilities_of
from kvpool.transfer.distance import TOLERANCES


@dataclass(frozen=True)
class ConnectorConfig:
    """kvpool's settings, with what follows from them for this engine."""

    settings: Settings
    cache_groups: CacheGroups
    format_1_groups: CacheGroups
    """The same in the chunks of format 1, whose size did not follow the model."""
    direct: bool
    """The store moves the pages itself."""
    wrapped: bool
    """The connector is one child of another, such as `MultiConnector`."""
    switches_policy: bool
    """The connector sets vLLM's `kv_load_failure_policy` to `recompute`."""
    requires_prefetch: bool
    """A failed load would fail its request, so only prefetched bytes are promised."""
    has_prefix_cache: bool
    keeps_partial_loads: bool
    """vLLM can go on from the first blocks of a load that ends early."""
    loads_layerwise: bool
    saves_prompts: bool
    saves_decode: bool
    may_decline: bool
    """A hit that is slower than computing it is not loaded."""
    confirms_steps: bool
    """A step can be found to have failed after its forward pass, so a save waits for the step's output."""
    tolerance: float
    """The largest distance between two computations of one chunk that rounding explains."""

    @property
    def uses_prefetch(self) -> bool:
        return self.requires_prefetch or self.loads_layerwise


def make_connector_config(
    config: VllmConfig, cache: KVCacheConfig, outer: KVTransferConfig | None
) -> ConnectorConfig:
    """Decides how the engine uses the pool, or raises if it cannot.

    `outer` is the configuration of the outermost connector that wraps ours, if one does.
    """
    own, parallel = config.kv_transfer_config, config.parallel_config
    settings = settings_of(own.kv_connector_extra_config)
    groups = format_1_groups = describe_cache_groups(config, cache, settings.chunk_tokens)
    direct = capabilities_of(settings).direct
    # A direct store cannot put objects together, so with longer chunks it could not read format 1.
    if not (direct or "chunk_tokens" in settings.model_fields_set):
        groups = describe_cache_groups(
            config, cache, default_chunk_tokens(config, cache, settings.chunk_tokens)
        )
    # vllm-ascend does not recover the failed loads of hybrid models.
    can_recompute = current_platform.device_type != "npu" or len(cache.kv_cache_groups) == 1
    recomputes = (outer or own).kv_load_failure_policy == "recompute"
    switches = not recomputes and can_recompute and outer is None and settings.switch_failure_policy
    is_consumer = own.kv_role == "kv_consumer"
    decided = ConnectorConfig(
        settings,
        groups,
        format_1_groups,
        direct=direct,
        wrapped=outer is not None,
        switches_policy=switches,
        requires_prefetch=settings.load and not (recomputes or switches),
        has_prefix_cache=bool(config.cache_config.enable_prefix_caching),
        # vLLM takes a list of failed blocks only where there is one cache group.
        keeps_partial_loads=(recomputes or switches) and len(cache.kv_cache_groups) == 1 and groups.are_whole,
        # vLLM copies Mamba state into its running slot before a synchronous load can start. It also cuts
        # hits short for auxiliary outputs, after which the prefetched chunks could be the wrong ones.
        loads_layerwise=settings.layerwise and not groups.has_state and not compat.has_aux_outputs(config),
        saves_prompts=not is_consumer,
        saves_decode=own.kv_role == "kv_both" if settings.save_decode is None else settings.save_decode,
        may_decline=settings.decline_slow_hits and not is_consumer,
        # When an expert-parallel peer dies, the pass completes without its experts, and vLLM raises later.
        confirms_steps=parallel.enable_fault_tolerance
        or (parallel.data_parallel_size > 1 and config.model_config.is_moe),
        tolerance=settings.compare_tolerance or _default_tolerance(config),
    )
    compat.check_kv_connector(
        config, direct=decided.direct, layerwise=settings.layerwise, has_state=groups.has_state
    )
    if decided.direct and settings.layerwise:
        raise ConfigError(
            "layerwise: true needs transfer: staged, because a direct transfer cannot prefetch."
        )
    if decided.direct and settings.audit_fraction:
        raise ConfigError("audit_fraction needs transfer: staged, because a direct transfer shows no bytes.")
    if decided.direct and decided.requires_prefetch:
        raise ConfigError(
            "transfer: direct cannot promise that a load succeeds, and this engine would fail the request. "
            'Set "kv_load_failure_policy": "recompute" at the top level, or use transfer: staged.'
        )
    return decided


def _default_tolerance(config: VllmConfig) -> float:
    """Returns the tolerance of the coarsest type that the model computes or caches in."""
    cache, model = config.cache_config, config.model_config
    if model.quantization or "8" in str(cache.cache_dtype):
        return TOLERANCES[torch.float8_e4m3fn]
    named = (cache.cache_dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype)
    dtypes = [model.dtype, *(getattr(torch, name, None) for name in named)]
    return max(TOLERANCES[dtype] for dtype in dtypes if dtype in TOLERANCES)
