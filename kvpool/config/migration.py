"""The settings of vLLM's and vllm-ascend's other connectors: honoured, reported, or refused."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kvpool.config.files import read_capped
from kvpool.config.values import spell, suggest
from kvpool.errors import ConfigError
from kvpool.utils import plugins
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

MAX_FILE_BYTES = 2**20

HONOURED = {
    "block_size": "chunk_tokens",
    "cache_prefix": "namespace",
    "consumer_is_to_load": "load",
    "consumer_is_to_put": "save_decode",
    "cpu_bytes_to_use": "local.memory",
    "enable_lookup": "load",
    "lookup_timeout_s": "lookup_timeout",
    "preferred_segment": "mooncake.preferred_segment",
    "save_decode_cache": "save_decode",
    "store_chunk_size": "chunk_tokens",
    "use_layerwise": "layerwise",
}
"""Where two name one setting, the later is the newer spelling, and wins."""

_NO_EFFECT = {
    "loads and lookups never block the engine": ("load_async", "lookup_async"),
    "the scheduler has its own client of the store": (
        "lmcache_rpc_port",
        "lookup_rpc_port",
        "mooncake_rpc_port",
        "use_scheduler_lookup",
    ),
    "every lookup is one batch that starts when the request arrives": (
        "lookup_prefetch_limit",
        "lookup_prefetch_ttl_s",
        "parallel_prefix_group_lookup",
    ),
    "only whole chunks are stored": ("discard_partial_chunks",),
    "canonical objects are the same at every TP size": (
        "store_tp_size",
        "enable_store_tp_lcm",
        "prefill_tp_size",
        "prefill_tp_sizes",
        "decode_tp_size",
    ),
    "engines share only with the same pipeline and context-parallel split": (
        "prefill_pp_size",
        "prefill_pp_layer_partition",
        "prefill_dcp_size",
        "prefill_pcp_size",
        "decode_dcp_size",
        "decode_pcp_size",
    ),
    "an object always holds all layers of a chunk": ("enable_cross_layers_blocks",),
    "a layer-wise load starts from bytes already in host memory": (
        "layerwise_prefetch_layers",
        "layerwise_max_transfer_blocks",
        "layerwise_max_transfer_bytes",
        "h2d_stagger_us",
        "layerwise_independent_layers",
    ),
    "it tunes MemCache": (
        "store_lease_ttl_ms",
        "coalesce_prefix_reads",
        "shared_pool_prefetch",
        "memcache_dp_init_barrier",
    ),
    "reads from a storage node's SSD need no switch": ("enable_offload",),
    "kvpool's policy decides what to keep": ("eviction_policy", "store_threshold", "lazy_offload"),
    "it chooses a variant of another connector": ("spec_name", "use_native", "kv_offload_backend"),
    "kvpool's events always describe their blocks": ("self_describing_kv_events",),
    "kvpool registers its own memory": ("register_buffer", "custom_mem_pool"),
    "kvpool does not use this feature of Mooncake": (
        "enable_group_semantics",
        "qos_priority",
        "reuse_pd_transfer_engine",
    ),
}
NO_EFFECT = {key: reason for reason, keys in _NO_EFFECT.items() for key in keys}

_REPLACED = {
    "give the node's memory, as in `local: {memory: 64GiB}`": ("num_cpu_blocks", "cpu_bytes_to_use_per_rank"),
    "give the tokens of a chunk in `chunk_tokens`": ("blocks_per_chunk",),
    "write `save_decode: false` to save only prompts": ("offload_prompt_only",),
    "write `backend: disk` and `disk: {path: DIR}`": ("shared_storage_path",),
    "write `local: {tiers: [disk]}` and `disk: {path: DIR, capacity: SIZE}`": (
        "secondary_tiers",
        "disk_path",
        "disk_capacity_bytes",
    ),
}
REPLACED = {key: remedy for remedy, keys in _REPLACED.items() for key in keys}
"""Keys whose values do not carry over as they are, and what to write instead."""

_LMCACHE_KEYS = ("local_cpu", "max_local_cpu_size", "local_disk", "remote_url")
_LMCACHE_SERVER_PREFIX = "lmcache.mp."

REFUSED = {"layerwise_num_shared_buffers": "layers that share device buffers need vllm-ascend's own schedule"}
REFUSED_BACKENDS = {
    "memcache": "MemCache holds no data without an Ascend NPU, so no client for it could be tested",
    "mooncake_memfabric": "nothing here speaks that store's protocol",
}

ENGINE_KEYS = ("ascend_local_comm_res_path", "dspark_aux_hidden_state_layer_ids")
"""vllm-ascend itself reads these from any connector's extra config."""

IDLE_VARIABLES = (
    "LMCACHE_CONFIG_FILE",
    "MF_DEVICE_UB_QOS",
    "MMC_LOCAL_CONFIG_PATH",
    "VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO",
    "VLLM_MOONCAKE_LOAD_RECV_THREADS",
    "VLLM_MOONCAKE_STORE_SELECTIVE_LEASE",
    "VLLM_MOONCAKE_STORE_TIER_LOG",
)


def translate(given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Splits keys into layers of our own settings, weakest first: our spelling wins over theirs."""
    for variable in IDLE_VARIABLES:
        if os.environ.get(variable):
            _report(variable, "it belongs to another connector")
    own: dict[str, Any] = {}
    layers = {}
    for key, value in ((spell(key), value) for key, value in given.items()):
        if key in REFUSED and str(value) not in ("0", "None"):
            raise ConfigError(f"kvpool cannot honour {key}: {REFUSED[key]}. Remove it.")
        if remedy := _remedy(key):
            raise ConfigError(f"Bad kvpool setting: {key} is another connector's. Remove it, and {remedy}.")
        if (
            key == "backend"
            and spell(value) in REFUSED_BACKENDS
            and spell(value) not in plugins.installed("stores")
        ):
            raise ConfigError(
                f"kvpool has no {spell(value)} backend: {REFUSED_BACKENDS[spell(value)]}. "
                "Use backend: mooncake or yuanrong, or keep AscendStoreConnector."
            )
        if key == "cache_prefix" and value == "auto":
            _report("cache_prefix: auto", "the namespace always follows the weights and the settings")
        elif key in HONOURED:
            section, _, name = HONOURED[key].rpartition(".")
            layers[key] = {section: {name: value}} if section else {name: value}
        elif key in NO_EFFECT:
            _report(key, NO_EFFECT[key])
        elif key not in REFUSED and key not in ENGINE_KEYS:
            own[key] = value
    return [*(layers[key] for key in HONOURED if key in layers), own]


def is_lmcache_key(key: str) -> bool:
    return key in _LMCACHE_KEYS or key.startswith("lmcache.")


def _remedy(key: str) -> str | None:
    if key.startswith(_LMCACHE_SERVER_PREFIX):
        return "stop LMCache's server: the engine starts kvpool's node server by itself"
    if is_lmcache_key(key):
        return "save LMCache's settings in a file, for which `kvpool migrate FILE` prints kvpool's"
    return REPLACED.get(key)


def read_json_settings(variable: str, known: Collection[str]) -> dict[str, Any]:
    """Returns the `known` keys of the JSON file that a variable names, if any. Raises `ValueError`."""
    if not os.environ.get(variable):
        return {}
    path = Path(os.environ[variable]).expanduser()
    where = f"{path} ({variable})"
    try:
        content = json.loads(read_capped(path, MAX_FILE_BYTES))
    except OSError as error:
        raise ValueError(f"cannot read {where}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{where}, line {error.lineno}, is not valid JSON: {error.msg}. "
            "JSON allows no comments and no comma before a closing bracket"
        ) from None
    except (UnicodeError, RecursionError):
        raise ValueError(f"{where} is not JSON in UTF-8 or UTF-16") from None
    if not isinstance(content, dict):
        raise ValueError(f"{where} must hold a JSON object")
    content = {spell(key): value for key, value in content.items() if value is not None}
    for key in sorted(content.keys() - set(known)):
        log.warning_once(f"{key!r} in {path} is not a setting and has no effect; {suggest(key, known)}")
        del content[key]
    return content


def _report(name: str, reason: str) -> None:
    """Warns that a setting has no effect, once per process."""
    log.warning_once("%s has no effect in kvpool: %s.", name, reason)
