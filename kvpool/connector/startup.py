"""What is checked as an engine starts: vLLM's version, the settings, and who is calling."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import vllm

from kvpool.config import Settings, load_settings
from kvpool.errors import KVPoolError, UnsupportedError
from kvpool.log import Log

log = Log(__name__)

TARGET = (0, 35)
_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_HOOKS = {
    _BASE: (
        "SupportsHMA",
        "KVConnectorTransferResults.failed_recving",
        "KVConnectorBase_V1.bind_kv_cache_manager",
        "KVConnectorBase_V1.build_connector_worker_meta",
        "KVConnectorBase_V1.finish_forward",
        "KVConnectorBase_V1.get_transfer_results",
        "KVConnectorBase_V1.has_pending_block_frees",
        "KVConnectorBase_V1.has_pending_push_work",
        "KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware",
    ),
    "vllm.utils.gpu_sync_debug": ("gpu_sync_allowed",),
    "vllm.v1.core.block_pool": ("BlockPool.touch", "BlockPool.free_blocks"),
    "vllm.v1.core.kv_cache_utils": ("resolve_kv_cache_block_sizes", "resolve_dcp_kv_block_size"),
    "vllm.v1.core.sched.output": ("KVConnectorBlockState.boundary_state_offloads",),
    "vllm.v1.kv_cache_interface": ("KVCacheGroup.manager_cls", "get_reusable_prefix_length"),
    "vllm.v1.request": ("Request.skip_reading_external_kv",),
}


def _release() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", vllm.__version__)[:2])


def engine_generation() -> str:
    """Engines share only within one of these: the release line that we know, or an exact version."""
    return "0.35" if _release() == TARGET else str(vllm.__version__)


@cache
def check_vllm() -> None:
    if _release() == TARGET:
        return
    with one_message():
        # A build from source may have any version, or none, so only its hooks can tell.
        if (0, 1) < _release() < TARGET:
            raise UnsupportedError(
                f"kvpool needs vLLM 0.35 or later, and this is {vllm.__version__}. Upgrade vLLM."
            )
        if lacking := [
            name for module, names in _HOOKS.items() for name in names if not _exists(module, name)
        ]:
            raise UnsupportedError(
                f"vLLM {vllm.__version__} lacks {', '.join(lacking)}, which kvpool needs. "
                "Use vLLM 0.35, or a later kvpool."
            )
    log.warning(
        "kvpool is tested with vLLM 0.35. This engine shares KV only with others on %s.", vllm.__version__
    )


def _exists(module: str, name: str) -> bool:
    try:
        found: object = import_module(module)
        for step in name.split("."):
            found = getattr(found, step)
    except (ImportError, AttributeError):
        return False
    return True


class Refusal(SystemExit, KVPoolError):
    """Uncaught, it ends the process with its message and no traceback."""


@contextmanager
def one_message() -> Iterator[None]:
    """Stops start-up with our message alone, where vLLM would bury an exception in a traceback."""
    try:
        yield
    except KVPoolError as error:
        raise Refusal(f"kvpool: {error}") from None


def settings_of(extra_config: Mapping[str, Any]) -> Settings:
    return load_settings(inline=extra_config)


def model_runner() -> Any:
    """Returns the model runner that is creating or calling a worker's connector, or None."""
    nearest = next(iter(callers(lambda caller: hasattr(type(caller), "get_model"))), None)
    return getattr(nearest, "model_runner", nearest)  # The caller may be the worker that owns it.


def callers(wanted: Callable[[object], bool]) -> list[Any]:
    """The objects whose methods are calling us, innermost first.

    vLLM tells a connector neither that it is wrapped in another nor which model it serves, and correctness
    depends on both.
    """
    found, frame = [], inspect.currentframe()
    while frame:
        if "self" in frame.f_code.co_varnames[:1] and wanted(caller := frame.f_locals.get("self")):
            found.append(caller)
        frame = frame.f_back
    return found
