"""Tells the connectors of the calls by which vLLM can change a model under them.

vLLM notifies no connector of a weight update, and has many ways to make one: `reload_weights`, its weight
transfer engines, `apply_model`, and any worker extension. All of them reach the workers through the
executor's `collective_rpc`, in the scheduler's process, so this module wraps that method. A call that is not
known to be harmless counts as a write.
"""

import functools
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.executor.abstract import Executor


class CallEffect(Enum):
    """What a call may have done."""

    WRITES_WEIGHTS = auto()
    MOVES_WEIGHTS = auto()
    """It puts the weights aside or brings them back, as sleep and wake do."""
    CHANGES_ADAPTERS = auto()
    EMPTIES_ENCODER_CACHE = auto()
    EMPTIES_PREFIX_CACHE = auto()


class CallListener(Protocol):
    """Hears of each call once it has been made. It may be called on any thread."""

    def on_call(self, effect: CallEffect, cache_manager: KVCacheManager | None = None) -> None: ...


_HARMLESS = frozenset(
    {
        *("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch", "probe_forward"),
        *("check_health", "synchronize_device", "has_incomplete_weight_update", "compute_weight_checksums"),
        *("get_supported_tasks", "supports_draft_weight_updates", "get_kv_connector_handshake_metadata"),
        *("list_loras", "pin_lora", "reset_mm_cache", "set_kv_cache_reclaimable", "notify_kv_cache_ready"),
        *("profile", "get_encoder_timing_stats", "save_sharded_state", "handle_ft_command", "shutdown"),
    }
)
_EFFECTS = {
    **dict.fromkeys(("sleep", "wake_up", "discard"), CallEffect.MOVES_WEIGHTS),
    **dict.fromkeys(("checkpoint_prepare", "checkpoint_restore"), CallEffect.MOVES_WEIGHTS),
    **dict.fromkeys(("add_lora", "remove_lora"), CallEffect.CHANGES_ADAPTERS),
    "reset_encoder_cache": CallEffect.EMPTIES_ENCODER_CACHE,
}
_listeners: WeakKeyDictionary[CallListener, ModelConfig] = WeakKeyDictionary()
"""Each with the object that stands for its engine, since one process can have several.

Neither the whole config nor its `instance_id` would do. `MultiConnector` copies the one, and vLLM renews the
other once an engine process has started.
"""


def listen(config: VllmConfig, listener: CallListener) -> None:
    """Has `listener` hear of this engine's calls for as long as it lives."""
    _listeners[listener] = config.model_config
    _wrap_once(Executor.get_class(config), "collective_rpc", _report_worker_call)
    _wrap_once(KVCacheManager, "reset_prefix_cache", _report_reset)


def model_is_within_reach() -> bool:
    """Returns whether the user's own code shares this process, and so can write weights with no call."""
    return not envs.VLLM_ENABLE_V1_MULTIPROCESSING


def _wrap_once(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    if getattr(original, "kvpool_wrapper", None) is wrapper:
        return

    @functools.wraps(original)
    def wrapped(self: object, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, self, *args, **kwargs)

    vars(wrapped)["kvpool_wrapper"] = wrapper
    setattr(owner, name, wrapped)


def _report_worker_call(
    original: Callable[..., Any], executor: Executor, method: object, *args: Any, **kwargs: Any
) -> Any:
    name = method if isinstance(method, str) else ""
    if name in _HARMLESS:
        return original(executor, method, *args, **kwargs)
    try:
        return original(executor, method, *args, **kwargs)
    finally:  # A call that fails may have written part of the weights.
        for listener, model in list(_listeners.items()):
            if model is executor.vllm_config.model_config:
                listener.on_call(_EFFECTS.get(name, CallEffect.WRITES_WEIGHTS))


def _report_reset(original: Callable[..., Any], manager: KVCacheManager, *args: Any, **kwargs: Any) -> Any:
    emptied = original(manager, *args, **kwargs)
    for listener in list(_listeners):
        listener.on_call(CallEffect.EMPTIES_PREFIX_CACHE, manager if emptied else None)
    return emptied
