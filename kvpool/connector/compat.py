"""All that differs between the releases of vLLM and vllm-ascend that kvpool supports.

The rest of kvpool is written for the newest release, and asks here for whatever an older one lacks or does in
another way. A name is probed where that settles the matter, because a build from source lies between two
releases. The looks at the call stack are here too, since vLLM's private structure is what they depend on.

Importing this module does not import vLLM, so `kvpool doctor` can use it and any vLLM can be refused.
"""

from __future__ import annotations

import inspect
import re
import sys
import time
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum, auto
from functools import cache, cached_property
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kvpool.errors import UnsupportedError
from kvpool.store import Medium
from kvpool.utils.log import RateLimitedLogger

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.distributed.kv_events import BlockStored
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
    from vllm.v1.request import Request

log = RateLimitedLogger(__name__)

OLDEST, NEWEST = (0, 30), (0, 35)
RANGE = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
_ASCEND_LINES = (0, 30), (0, 35)

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_CACHE_UTILS = "vllm.v1.core.kv_cache_utils"
_SPECS = "vllm.v1.kv_cache_interface"


# Which release this is.


class ReleaseSupport(Enum):
    """How kvpool stands to a version of vLLM."""

    TOO_OLD = auto()
    TESTED = auto()
    UNTESTED = auto()
    """It is newer than any that kvpool knows, or a build from source with no tag to name it after."""


def support_of(version: str) -> ReleaseSupport:
    release = _release_of(version)
    if OLDEST <= release <= NEWEST:
        return ReleaseSupport.TESTED
    return ReleaseSupport.TOO_OLD if (0, 1) < release < OLDEST else ReleaseSupport.UNTESTED


def vllm_version() -> str:
    return str(import_module("vllm").__version__)


def engine_generation() -> str:
    """Returns what counts as the same vLLM: a tested release line, or else the exact version."""
    version = vllm_version()
    return "{}.{}".format(*_release_of(version)) if support_of(version) is ReleaseSupport.TESTED else version


def device_generation(device: str) -> str:
    """Returns the type of a device, with the release line of the plug-in that runs vLLM on it."""
    if device != "npu":
        return device
    line = _release_of(version := ascend_version())
    return "npu, vllm-ascend " + ("{}.{}".format(*line) if line in _ASCEND_LINES else version)


@cache
def ascend_version() -> str:
    """Returns vllm-ascend's version, or an empty text without it."""
    try:
        return metadata.version("vllm-ascend")
    except metadata.PackageNotFoundError:
        return ""


_NEEDED_OF_AN_UNTESTED_RELEASE = {
    _BASE: (
        "SupportsHMA",
        "KVConnectorTransferResults.failed_recving",
        "KVConnectorBase_V1.bind_kv_cache_manager",
        "KVConnectorBase_V1.build_connector_worker_meta",
        "KVConnectorBase_V1.finish_forward",
        "KVConnectorBase_V1.get_block_ids_with_load_errors",
        "KVConnectorBase_V1.get_transfer_results",
        "KVConnectorBase_V1.has_pending_block_frees",
        "KVConnectorBase_V1.has_pending_push_work",
        "KVConnectorBase_V1.on_new_request",
        "KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware",
        "KVConnectorBase_V1.unregister_kv_caches",
        "KVConnectorBase_V1.wait_for_save",
    ),
    "vllm.config": ("VllmConfig.num_hash_lookahead_tokens", "VllmConfig.max_concurrent_batches"),
    "vllm.lora.worker_manager": ("WorkerLoRAManager._load_adapter",),
    "vllm.multimodal.inputs": ("MultiModalFeatureSpec.is_metadata_only",),
    "vllm.utils.gpu_sync_debug": ("gpu_sync_allowed",),
    "vllm.v1.core.block_pool": ("BlockPool.touch", "BlockPool.free_blocks"),
    "vllm.v1.core.kv_cache_manager": (
        "KVCacheManager.allocate_slots",
        "KVCacheManager.prefix_cache_lookup_enabled",
    ),
    _CACHE_UTILS: (
        "generate_block_hash_extra_keys",
        "resolve_kv_cache_block_sizes",
        "resolve_dcp_kv_block_size",
    ),
    "vllm.v1.core.sched.output": ("KVConnectorBlockState.boundary_state_offloads",),
    "vllm.v1.executor.abstract": ("Executor.collective_rpc", "Executor.get_class"),
    _SPECS: ("KVCacheGroup.manager_cls", "KVCacheSpec.dcp_sharded", "AttentionSpec.max_tp_shards"),
    "vllm.v1.request": (
        "Request.get_max_cache_hit_length",
        "Request.skip_reading_external_kv",
    ),
}
"""By module. A release that lacks one of these has changed, and must not be taken for an old one."""


def check_vllm() -> None:
    """Raises if kvpool cannot run on this vLLM."""
    support = support_of(vllm_version())
    if support is ReleaseSupport.TOO_OLD:
        raise UnsupportedError(f"kvpool needs vLLM {RANGE}, and this is {vllm_version()}. Upgrade vLLM.")
    if support is ReleaseSupport.UNTESTED:
        needed = _NEEDED_OF_AN_UNTESTED_RELEASE.items()
        if lacking := [name for module, names in needed for name in names if not _exists(module, name)]:
            raise lacks(", ".join(lacking))


def lacks(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"vLLM {vllm_version()} lacks {what}, which kvpool needs. Use vLLM {RANGE}, or a later kvpool."
    )


@cache
def warn_if_untested() -> None:
    """Only the schedulers call this, so that an engine of many processes warns once."""
    if support_of(version := vllm_version()) is ReleaseSupport.UNTESTED:
        log.warning(
            "kvpool is tested with vLLM %s. This engine shares KV with others on %s, and with those on "
            "another release only once their KV has been compared.",
            RANGE,
            version,
        )


def _release_of(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _is_before(*release: int) -> bool:
    version = vllm_version()
    return support_of(version) is ReleaseSupport.TESTED and _release_of(version) < release


def _exists(module: str, name: str) -> bool:
    """Returns whether the module has this dotted name, which may end in a field of a dataclass."""
    *owners, last = name.split(".")
    try:
        found: Any = import_module(module)
        for owner in owners:
            found = getattr(found, owner)
    except (ImportError, AttributeError):
        return False
    return hasattr(found, last) or (is_dataclass(found) and any(f.name == last for f in fields(found)))


# What a release cannot do safely.


def check_kv_connector(config: VllmConfig, *, direct: bool, layerwise: bool, has_state: bool) -> None:
    """Raises if the engine asks for something that its release cannot do safely with a pool."""
    drafts = bool(config.speculative_config) and _uses_runner_v1(config)
    _refuse_if(
        direct
        and config.model_config.enable_sleep_mode
        and not _exists(_BASE, "KVConnectorBase_V1.unregister_kv_caches"),
        "transfer: direct with --enable-sleep-mode",
        "it frees the registered cache without telling the connector",
        "Use transfer: staged, or vLLM 0.33 or later",
    )
    _refuse_if(
        has_state and getattr(config.cache_config, "mamba_cache_mode", None) == "all",
        "--mamba-cache-mode all",
        "it tells a connector where Mamba state lies only in the mode align",
        "Use --mamba-cache-mode align",
    )
    _refuse_if(
        drafts and layerwise,
        "layerwise: true with speculative decoding on model runner V1",
        "that runner does not say where the model's pass ends and the drafter's begins",
        "Set layerwise: false",
    )
    _refuse_if(
        drafts and config.parallel_config.pipeline_parallel_size > 1 and not ascend_version(),
        "speculative decoding over a pipeline on model runner V1",
        "that runner ends a step only on the last stage",
        "Leave out --speculative-config, or set VLLM_USE_V2_MODEL_RUNNER=1 if that runner has your method",
    )


def check_encoder_connector(config: VllmConfig) -> None:
    _refuse_if(
        _uses_runner_v1(config),
        "the encoder cache on model runner V1",
        "that runner calls the connector only in steps that compute, so a load would never end",
        "Set VLLM_USE_V2_MODEL_RUNNER=1, or else leave out --ec-transfer-config",
    )


def _refuse_if(applies: object, feature: str, reason: str, remedy: str) -> None:
    if applies:
        raise UnsupportedError(f"On vLLM {vllm_version()}, kvpool cannot use {feature}: {reason}. {remedy}.")


def _uses_runner_v1(config: VllmConfig) -> bool:
    """V1 is gone in 0.34, and is the default of vllm-ascend 0.30."""
    return not getattr(config, "use_v2_model_runner", True)


# The engine's configuration.


def prefill_lookahead_tokens(config: VllmConfig) -> int:
    """Returns how far past the end of a step's tokens a drafter reads."""
    if hasattr(config, "num_prefill_lookahead_tokens"):
        return int(config.num_prefill_lookahead_tokens)
    speculation = config.speculative_config
    if not (speculation and speculation.use_eagle()):
        return 0
    return int(config.num_speculative_tokens) if speculation.use_multi_module_mtp() else 1


def hashed_lookahead_tokens(config: VllmConfig) -> int:
    """Returns how many tokens after a block vLLM puts in its hash. With a connector, none until 0.34."""
    return int(getattr(config, "num_hash_lookahead_tokens", 0))


def unhashed_lookahead_tokens(config: VllmConfig) -> int:
    """Returns how many tokens after a block decide a drafter's KV in it, if vLLM's hashes leave them out."""
    speculation = config.speculative_config
    if hashed_lookahead_tokens(config) or not hasattr(speculation, "use_eagle_block_drop"):
        return 0
    return prefill_lookahead_tokens(config) if speculation.use_eagle_block_drop() else 0


def speculator_options(config: VllmConfig) -> object:
    return getattr(config.speculative_config, "speculator_options", None)


def has_aux_outputs(config: VllmConfig) -> bool:
    return hasattr(config, "aux_output_config") and bool(config.aux_output_config.enabled)


def kv_cache_access(registers: bool) -> object:
    """Returns the answer to the hook of that name, which only 0.34 and later call."""
    access = import_module("vllm.config.kv_transfer").KVCacheAccess
    return access.REGISTERS if registers else access.IN_PROCESS


def cache_hit_source(medium: Medium) -> object:
    """Returns vLLM's name for a medium, which only 0.32 and later ask for."""
    source = import_module("vllm.v1.metrics.cache_hit_source").CacheHitSource
    return {Medium.MEMORY: source.HOST, Medium.DISK: source.DISK}.get(medium, source.EXTERNAL_UNSPECIFIED)


_ASCEND_PAGE_SETTINGS = (
    "enable_kv_nz",
    "enable_mlapo",
    "enable_sparse_li_c4",
    "enable_sparse_li_c8",
    "enable_sparse_sfa_c8",
    "enable_sparse_sfa_turboquant",
    "fp8_mode",
    "sfa_dcp_force_tmajor_restore",
)


def page_settings(additional_config: object) -> object:
    """Returns the part of `additional_config` that may change a page's bytes and not its shape.

    That is known for the tested lines of vllm-ascend. Anywhere else, all of it may.
    """
    if _release_of(ascend_version()) in _ASCEND_LINES and isinstance(additional_config, dict):
        return {setting: additional_config.get(setting) for setting in _ASCEND_PAGE_SETTINGS}
    return additional_config


# Cache groups and layers.


@dataclass(frozen=True)
class EngineCacheGroup:
    """One of vLLM's KV cache groups."""

    specs: Mapping[str, KVCacheSpec]
    """By layer."""
    manager: type
    block_tokens: int
    """The tokens that one block stands for, over all context-parallel ranks."""
    policy: Any
    """Has the manager's parameters, such as `sliding_window`, as attributes."""


def cache_group(config: VllmConfig, cache: KVCacheConfig, number: int) -> EngineCacheGroup:
    group, ranks = cache.kv_cache_groups[number], config.parallel_config.decode_context_parallel_size
    block_tokens = import_module(_CACHE_UTILS).resolve_dcp_kv_block_size
    if hasattr(group, "manager_cls"):
        policy = group.manager_config.params
        return EngineCacheGroup(group.kv_cache_specs, group.manager_cls, block_tokens(group, ranks), policy)
    # Until 0.35 a group has one spec, whose class chooses the manager. It may wrap a spec for each layer.
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    spec = next(iter(by_layer.values()), group.kv_cache_spec)
    registry = import_module("vllm.v1.kv_cache_spec_registry").KVCacheSpecRegistry
    specs = {name: by_layer.get(name, spec) for name in group.layer_names}
    return EngineCacheGroup(
        specs, registry.get_manager_class(spec, group.role), block_tokens(spec, ranks), spec
    )


PLAIN_GQA_SPECS = {
    f"{_SPECS}.AttentionSpec",
    # Until 0.35, and in vllm-ascend still, the class of a spec also names its manager.
    f"{_SPECS}.FullAttentionSpec",
    f"{_SPECS}.SlidingWindowSpec",
    f"{_SPECS}.ChunkedLocalAttentionSpec",
    "vllm_ascend.core.kv_cache_compat.FullAttentionSpec",
    "vllm_ascend.core.kv_cache_compat.SlidingWindowSpec",
}
PLAIN_MLA_SPECS = {f"{_SPECS}.MLAAttentionSpec"}
"""The classes of spec whose pages hold plain K and V, or a plain latent. A subclass may mean anything."""


def is_dcp_sharded(spec: KVCacheSpec) -> bool:
    return bool(getattr(spec, "dcp_sharded", isinstance(spec, import_module(_SPECS).AttentionSpec)))


def max_tp_shards(config: VllmConfig, spec: KVCacheSpec) -> int | None:
    """Returns how many different slices of an attention layer there can be, or None if vLLM does not say."""
    if hasattr(spec, "max_tp_shards"):
        return spec.max_tp_shards  # type: ignore[no-any-return]
    specs = import_module(_SPECS)
    is_latent = isinstance(spec, specs.MLAAttentionSpec | specs.SlidingWindowMLASpec)
    is_latent &= not isinstance(spec, specs.HiddenStateCacheSpec)
    return 1 if is_latent and config.model_config.use_mla else None


def has_sparse_role(spec: KVCacheSpec) -> bool:
    """Returns whether an attention layer's pages serve sparse attention, and so may be packed."""
    role = getattr(spec, "cache_role", None)
    if hasattr(import_module(_SPECS).AttentionSpec, "cache_role"):
        return role is not None
    # Until 0.35 only latents have a role, and a dense one has the role `SPARSE` too.
    is_packed = "ds_mla" in str(getattr(spec, "cache_dtype_str", "")) or getattr(spec, "model_version", None)
    return bool(is_packed or (role and role.name != "SPARSE"))


def is_marked_non_causal(spec: KVCacheSpec) -> bool:
    return bool(getattr(spec, "non_causal", False))


def state_alignment(spec: KVCacheSpec) -> int:
    return int(getattr(spec, "state_alignment", 1))


# Requests and steps.


def skips_external_kv(request: Request) -> bool:
    """Returns whether the request must compute its prompt, as one that wants prompt logprobs does."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def token_ids(request: Request, start: int, end: int) -> NDArray[np.int32]:
    """Returns a copy of some of a request's tokens. Newer releases keep them in an array."""
    tokens = request._all_token_ids
    if isinstance(tokens, array):
        return np.frombuffer(array.__getitem__(tokens, slice(start, end)), np.int32)
    return np.array(tokens[start:end], np.int32)


_KNOWN_HASH_INPUTS = {"lora": 3, "mm": 3, "cache_salt": 2, "prompt_embeds": 2}
"""What vLLM hashes beside the tokens: each tag, and the length of its tuple."""


def has_unknown_inputs(request: Request) -> bool:
    """Returns whether vLLM tells this request's KV apart by something that kvpool's keys do not cover."""
    utils = import_module(_CACHE_UTILS)
    inputs = utils.generate_block_hash_extra_keys(request, 0, request.num_prompt_tokens, 0)[0] or ()
    if _is_before(0, 31):  # Its inputs have no tags yet.
        known = request.lora_request, request.cache_salt, request.prompt_embeds is not None
        return len(inputs) > len(request.mm_features) + sum(map(bool, known))
    return not all(
        isinstance(each, tuple) and _KNOWN_HASH_INPUTS.get(each[0]) == len(each) for each in inputs
    )


def local_hit_tokens(manager: KVCacheManager, request: Request) -> int:
    """Returns how much of a request vLLM's own prefix cache has now. It changes nothing."""
    if not manager.prefix_cache_lookup_enabled(request):
        return 0
    has_limit = hasattr(request, "get_max_cache_hit_length")
    arguments = [request.get_max_cache_hit_length() if has_limit else request.num_tokens - 1]
    find = manager.coordinator.find_longest_cache_hit
    if _takes(type(manager.coordinator).find_longest_cache_hit, "num_request_tokens"):
        arguments.append(request.num_tokens)
    return int(find(request.block_hashes, *arguments)[1])


@cache
def _takes(function: Callable[..., object], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def has_partial_hits(manager: KVCacheManager) -> bool:
    """Returns whether vLLM keeps Mamba state inside a block, as `--prefix-match-unit` makes it."""
    return bool(getattr(manager.coordinator, "enable_partial_hash_hits", False))


def cache_answer_state(manager: KVCacheManager, request: Request, group: int) -> None:
    """Has vLLM hash the last Mamba state of an ending request's answer now, and not only as it frees it.

    Until 0.35 it keeps no such state.
    """
    if cache := getattr(manager.coordinator.single_type_managers[group], "cache_blocks_on_free", None):
        cache(request)


def correct_prefill_stats(request: Request, external_tokens: int) -> None:
    """Has a response report what was really loaded. vLLM would report all of a load that ended early."""
    if (
        stats := getattr(request, "prefill_stats", None)
    ) and stats.num_external_cached_tokens > external_tokens:
        stats.set(stats.num_prompt_tokens, stats.num_local_cached_tokens, external_tokens)


def adapter_name_in_hashes(name: str, path: str) -> tuple[str, ...]:
    """Returns what vLLM's own prefix cache tells adapters apart by."""
    return (name,) if _is_before(0, 31) else (name, path)


def admitted_requests(output: SchedulerOutput) -> list[str]:
    """Returns the ids of the requests that a step is the first to compute since their admission."""
    resumed = getattr(output.scheduled_cached_reqs, "resumed_req_ids", ())  # Runner V1 lists them apart.
    return [*(new.req_id for new in output.scheduled_new_reqs), *sorted(resumed)]


def keeps_waiting_order() -> bool:
    """Returns whether a waiting request that finds no room also stops those behind it that have theirs."""
    return _is_before(0, 31)


class StepWatch:
    """Tells whether a step has raised, for runner V1, which ends even a failed step with `wait_for_save`."""

    def __init__(self) -> None:
        self._handled_before = id(sys.exception())

    @property
    def has_raised(self) -> bool:
        return sys.exception() is not None and id(sys.exception()) != self._handled_before


def event_extra_keys(extra_keys: Sequence[object]) -> list[Any]:
    """Returns blocks' extra keys as events have them, which from 0.31 is not as vLLM hashes them."""
    return list(getattr(import_module(_CACHE_UTILS), "to_event_extra_keys", list)(extra_keys))


def stored_event(lookahead_token_ids: list[list[int]], **rest: object) -> BlockStored:
    """Returns the event. It has a field for lookahead tokens only in the releases that hash them."""
    if lookahead_token_ids:
        rest["lookahead_token_ids"] = lookahead_token_ids
    return import_module("vllm.distributed.kv_events").BlockStored(**rest)


def kv_hints(request: Request) -> object:
    """Returns a request's envelope of hints, or None. There are none before 0.31."""
    return getattr(request, "kv_hints", None)


# Media.


class MediaInspector:
    """Tells what a request's media item carries."""

    def __init__(self, config: VllmConfig) -> None:
        self._model = config.model_config

    @cached_property
    def resolver(self) -> Any:
        utils = import_module("vllm.distributed.ec_transfer.ec_connector.utils")
        return utils.PlaceholderMetadataResolver(self._model)

    def is_metadata_only(self, feature: MultiModalFeatureSpec) -> bool:
        """Returns whether the item has only its shape, since another instance is to encode it."""
        if hasattr(feature, "is_metadata_only"):
            return bool(feature.is_metadata_only)
        may_be = feature.data and self._model.multimodal_config.allow_missing_mm_embeddings
        return bool(may_be) and not self.has_encoder_input(feature)

    def has_encoder_input(self, feature: MultiModalFeatureSpec) -> bool:
        if hasattr(self.resolver, "has_encoder_input"):
            return bool(self.resolver.has_encoder_input(feature))
        shape_fields = self.resolver.fields_for(feature.modality)
        given = (name for name, value in (feature.data or {}).items() if value.data is not None)
        return any(name not in shape_fields for name in given)

    def would_end_the_engine(self, feature: MultiModalFeatureSpec) -> bool:
        """Returns whether vLLM would run its encoder on this item and raise. 0.35 fails only the request."""
        return not hasattr(feature, "is_metadata_only") and self.is_metadata_only(feature)


# Looks at the call stack. vLLM hands a connector none of these, and right KV depends on each.


def outer_transfer_config(connector: KVConnectorBase_V1) -> KVTransferConfig | None:
    """Returns the configuration of the outermost connector that wraps this new one, or None if none does."""
    base = import_module(_BASE).KVConnectorBase_V1
    factory = import_module("vllm.distributed.kv_transfer.kv_connector.factory").KVConnectorFactory
    if wrappers := [each for each in _callers() if isinstance(each, base) and each is not connector]:
        return wrappers[-1]._kv_transfer_config
    if any(each is factory for each in _callers()):
        return None
    log.warning(
        "kvpool cannot tell whether another connector wraps it, and assumes so. It leaves "
        "kv_load_failure_policy alone, and hands no request over to a decode instance."
    )
    return connector._kv_transfer_config


def model_runner() -> Any:
    """Returns the model runner that is calling a worker's connector, or None."""
    for caller in _callers():
        if hasattr(type(caller), "get_model"):
            return getattr(caller, "model_runner", caller)  # The caller may be the worker that owns it.
    log.warning(
        "kvpool cannot find the engine's model. Requests with an adapter bypass the pool, and after any call "
        "that may change the weights, this engine shares with no other."
    )
    return None


def ask_workers(question: Callable[[Any], Any]) -> list[Any]:
    """Returns `question(worker)` of each rank of the engine that is creating a scheduler's connector."""
    for caller in _callers():
        if executor := getattr(caller, "model_executor", None):
            return list(executor.collective_rpc(question))
    log.warning("kvpool cannot reach the engine's workers, so it cannot tell which weights they have read.")
    return []


def encoder_cache_query() -> Callable[[Request, int], int | None] | None:
    """Returns a call that gives the rows that vLLM's encoder cache has of an item, or None if it has none.

    From 0.35 on vLLM binds such a call itself, and this returns None.
    """
    if _exists("vllm.distributed.ec_transfer.ec_connector.base", "ECConnectorBase.bind_encoder_cache_query"):
        return None
    scheduler = _calling_scheduler()
    _refuse_if(
        scheduler is None,
        "the encoder cache here",
        "it cannot find the scheduler, to see what that has cached",
        "Leave out --ec-transfer-config",
    )

    def cached_rows(request: Request, index: int) -> int | None:
        is_cached = request.mm_features[index].identifier in scheduler.encoder_cache_manager.cached
        return request.get_num_encoder_embeds(index) if is_cached else None

    return cached_rows


def reservation_release() -> Callable[[Request], None] | None:
    """Returns a call that has vLLM forget the blocks that it reserves for a request whose load has failed.

    vLLM counts them against that request's own next load, which would thus need twice its room.
    """
    if (scheduler := _calling_scheduler()) is None:
        log.warning("kvpool cannot find the scheduler, so a request whose load fails tries no shorter one.")
        return None

    def release(request: Request) -> None:
        getattr(scheduler, "_inflight_prefills", set()).discard(request)
        if hasattr(scheduler, "_unreserve_parked"):
            scheduler._unreserve_parked(request)

    return release


def event_publisher() -> Callable[[list[Any]], None] | None:
    """Returns a call with which any thread can publish KV events. vLLM asks for them only in a step."""
    if (scheduler := _calling_scheduler()) is None:
        log.warning("kvpool cannot find the scheduler, so an idle engine publishes no KV events.")
        return None
    batch = import_module("vllm.distributed.kv_events").KVEventBatch
    return lambda events: scheduler.kv_event_publisher.publish(batch(ts=time.time(), events=events))


def configs_being_built() -> list[VllmConfig]:
    """Returns the engine configurations whose constructors are calling. There are none in most calls."""
    config_class = import_module("vllm.config").VllmConfig
    return [each for each in _callers() if isinstance(each, config_class)]


def time_built_ns(config: VllmConfig) -> int:
    """Returns when an engine's configuration was built, or 0 if that is not known."""
    stamp = re.match(r"\d{18,}", config.instance_id)  # Data parallelism under Ray adds a suffix.
    return int(stamp[0]) if stamp else 0


def _calling_scheduler() -> Any:
    interface = import_module("vllm.v1.core.sched.interface").SchedulerInterface
    return next((each for each in _callers() if isinstance(each, interface)), None)


def _callers() -> Iterator[Any]:
    """Yields the objects and classes whose methods are on the stack, innermost first."""
    frame = inspect.currentframe()
    while frame:
        if (first := frame.f_code.co_varnames[:1]) in (("self",), ("cls",)):
            yield frame.f_locals.get(first[0])
        frame = frame.f_back
