"""How this engine uses the pool, decided once from its configuration. Both sides decide alike."""

from dataclasses import dataclass

from vllm.config import KVTransferConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvpool.config import Settings
from kvpool.connector import compat
from kvpool.connector.cache_groups import CacheGroups, describe_cache_groups
from kvpool.connector.startup import settings_of
from kvpool.errors import ConfigError


@dataclass(frozen=True)
class ConnectorConfig:
    settings: Settings
    geometry: CacheGroups
    direct: bool
    wrapped: bool
    """We are one child of a `MultiConnector`."""
    switches_policy: bool
    must_hold: bool
    """A failed load would fail its request, so only held bytes are promised."""
    loads_layerwise: bool
    saves_prompts: bool
    saves_decode: bool
    may_decline: bool
    confirms_steps: bool
    """A step can be found to have failed after its forward pass, so a save waits for the step's output."""

    @property
    def holds(self) -> bool:
        return self.must_hold or self.loads_layerwise


def is_direct(settings: Settings) -> bool:
    return getattr(settings.section(settings.backend), "transfer", None) == "direct"


def make_connector_config(
    config: VllmConfig, cache: KVCacheConfig, outer: KVTransferConfig | None
) -> ConnectorConfig:
    """`outer` is the configuration of the outermost connector that wraps ours, if one does."""
    own, parallel = config.kv_transfer_config, config.parallel_config
    settings = settings_of(own.kv_connector_extra_config)
    geometry = describe_cache_groups(config, cache, settings.chunk_tokens)
    # vllm-ascend does not recover the failed loads of hybrid models.
    recoverable = current_platform.device_type != "npu" or len(cache.kv_cache_groups) == 1
    recomputes = (outer or own).kv_load_failure_policy == "recompute"
    switches = not recomputes and recoverable and outer is None and settings.switch_failure_policy
    consumer = own.kv_role == "kv_consumer"
    plan = ConnectorConfig(
        settings,
        geometry,
        direct=is_direct(settings),
        wrapped=outer is not None,
        switches_policy=switches,
        must_hold=settings.load and not (recomputes or switches),
        # vLLM copies Mamba state into its running slot before a synchronous load can start, and it cuts
        # hits short for auxiliary outputs, after which the held chunks could be the wrong ones.
        loads_layerwise=settings.layerwise and not geometry.has_state and not compat.has_aux_outputs(config),
        saves_prompts=not consumer,
        saves_decode=own.kv_role == "kv_both" if settings.save_decode is None else settings.save_decode,
        may_decline=settings.decline_slow_hits and not consumer,
        # When an expert-parallel peer dies, the pass completes without its experts, and vLLM raises later.
        confirms_steps=parallel.enable_fault_tolerance
        or (parallel.data_parallel_size > 1 and config.model_config.is_moe),
    )
    compat.check_kv_connector(
        config, direct=plan.direct, layerwise=settings.layerwise, has_state=geometry.has_state
    )
    if plan.direct and settings.layerwise:
        raise ConfigError("layerwise: true needs transfer: staged, because a direct transfer holds no bytes.")
    if plan.direct and plan.must_hold:
        raise ConfigError(
            "transfer: direct cannot promise that a load succeeds, and this engine would fail the request. "
            'Set "kv_load_failure_policy": "recompute" at the top level, or use transfer: staged.'
        )
    return plan
