"""What Mooncake's `ascend` protocol asks of its client. The rules are vllm-ascend's."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kvpool.errors import UnsupportedError

ALIGNMENT = 2 * 2**20
"""HCCS registers only memory that starts on such a boundary. vllm-ascend allocates the KV cache so."""
MAX_REGIONS = 256
"""HCCL's limit. The staging memory takes one."""
GIVE_UP_SECONDS = 55.0
"""A transfer that fails sooner was ended by the link, which drops that peer. After 60 s Mooncake only stops
waiting for it."""
ENGINE_MODULE = "vllm_ascend.distributed.kv_transfer.utils.mooncake_transfer_engine"

Span = tuple[int, int]


def uses_fabric_memory() -> bool:
    """Returns whether the device's memory is reachable without registration."""
    return os.environ.get("ASCEND_ENABLE_USE_FABRIC_MEM") == "1"


def device_for_commands() -> str:
    """Returns the device on which a command reads the pool. The link needs an NPU's context to move bytes."""
    return "npu:0" if find_spec("torch_npu") else "cpu"


def process_engine() -> Any:
    """Returns vllm-ascend's holder of the shared transfer engine, or None if the store needs its own."""
    if (
        "vllm_ascend" not in sys.modules
        or uses_fabric_memory()
        or os.environ.get("ASCEND_GLOBAL_RESOURCE_CONFIG")
    ):
        return None
    return import_module(ENGINE_MODULE).global_te


def shared_engine_arguments(holder: Any, address: str) -> dict[str, Any]:
    """Returns the arguments of Mooncake's `setup` that make a store client use the shared engine."""
    engine = holder.get_transfer_engine(address, device_name=None)
    # Another connector may have made the engine on another address, which only newer holders record.
    host = getattr(holder, "initialization_args", [address])[0]
    return {"engine": engine.get_engine(), "local_hostname": f"{host}:{engine.get_rpc_port()}"}


def can_disconnect(holder: Any) -> bool:
    """Returns whether the shared engine can drop its peers. Mooncake 0.3.13's Ascend build cannot."""
    return all(hasattr(each, "disconnect_all_peers") for each in (holder, holder.transfer_engine))


def regions(spans: Sequence[Span]) -> list[Span]:
    """Returns the aligned regions to register so that `spans`, each an address and a length, are covered."""
    merged = merge([(address - address % ALIGNMENT, size + address % ALIGNMENT) for address, size in spans])
    if len(merged) >= MAX_REGIONS:
        raise UnsupportedError(
            f"The KV cache lies in {len(merged)} allocations, and an Ascend link can register "
            f"{MAX_REGIONS - 1} beside the staging memory. Set mooncake.transfer to staged."
        )
    return merged


def merge(spans: Sequence[Span]) -> list[Span]:
    """Joins spans that overlap, since Mooncake refuses those, and drops empty ones."""
    merged: list[Span] = []
    for address, size in sorted(spans):
        if merged and address < sum(merged[-1]):
            start, length = merged[-1]
            merged[-1] = start, max(length, address + size - start)
        elif size:
            merged.append((address, size))
    return merged
