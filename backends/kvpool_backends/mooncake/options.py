"""Turns the settings into what Mooncake takes: arguments, placement and environment variables."""

import fcntl
import itertools
import os
from pathlib import Path
from typing import Any

from kvpool.errors import ConfigError
from kvpool.remote.child_process import NO_GPUS
from kvpool.store import Role, StoreContext
from kvpool_backends.mooncake.settings import MooncakeSettings

TUNING = {
    "MC_TCP_SLICE_SIZE": str(4 * 2**20),
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_STORE_CLIENT_SETUP_RETRIES": "3",
}
"""Defaults for variables that Mooncake reads. The user's own values win."""
HOST_PROTOCOLS = ("tcp", "rdma", "efa", "rpc_only")
"""These move host memory without the help of a device."""
SSD_BUCKET_BYTES = 2**28
"""Mooncake writes to an SSD only once it has gathered so much."""


def tuning(timeout: float) -> dict[str, str]:
    """Returns the defaults for Mooncake's environment variables."""
    milliseconds = str(int(1000 * max(timeout, 1)))
    return {**TUNING, "MC_RPC_TIMEOUT_MS": milliseconds, "MC_RPC_CONNECT_TIMEOUT_MS": milliseconds}


def child_environment(setup: dict[str, Any], timeout: float) -> dict[str, str]:
    """Returns the environment of a child process whose client is set up with these arguments."""
    defaults, host = tuning(timeout), setup["local_hostname"]
    if host.count(":") > 1:  # Or the client listens on IPv4 alone.
        defaults["MC_USE_IPV6"] = "1"
    if setup["metadata_server"] != "P2PHANDSHAKE" and ":" not in host:
        defaults["MC_TCP_BIND_ADDRESS"] = host
    if setup.get("enable_ssd_offload"):  # A small segment would evict what it has gathered.
        bucket = min(SSD_BUCKET_BYTES, setup["global_segment_size"] // 4)
        defaults["MOONCAKE_OFFLOAD_BUCKET_SIZE_LIMIT_BYTES"] = str(bucket)
    return defaults | dict(os.environ) | (NO_GPUS if setup["protocol"] in HOST_PROTOCOLS else {})


def setup_arguments(settings: MooncakeSettings, context: StoreContext) -> dict[str, Any]:
    """Returns the arguments of Mooncake's `setup` for a client with no segment, except `local_hostname`."""
    # An Ascend transfer engine would take a context and streams on a device that the scheduler does not own.
    only_asks = settings.protocol == "ascend" and context.role is Role.LOOKUP
    return {
        "metadata_server": settings.metadata_server,
        "global_segment_size": 0,
        "local_buffer_size": 0,
        "protocol": "rpc_only" if only_asks else settings.protocol,
        "rdma_devices": "" if only_asks else _rdma_devices(settings, context.device),
        "master_server_addr": settings.master_server_address,
        **({} if settings.tenant_id == "default" else {"tenant_id": settings.tenant_id}),
    }


def placement(settings: MooncakeSettings, own_segment: str | bool) -> dict[str, Any]:
    """Returns the fields of Mooncake's `ReplicateConfig`.

    `own_segment` is the name of this rank's segment, True if the client itself holds it, or False if there is
    none.
    """
    preferred = own_segment if settings.preferred_segment is True else settings.preferred_segment
    same_node = settings.prefer_alloc_in_same_node
    if same_node is None:  # Mooncake refuses every put that has both this and a second copy.
        same_node = settings.protocol == "ascend" and settings.replica_num == 1
    return {
        "replica_num": settings.replica_num,
        "preferred_segment": preferred or "",
        "prefer_alloc_in_same_node": same_node,
    }


def claim_ssd_directory(root: str) -> tuple[str, int]:
    """Locks the first `rank_N` directory that no process uses. Returns it and the lock's descriptor."""
    try:
        for number in itertools.count():
            path = Path(root, f"rank_{number}")
            path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(descriptor)
    except OSError as error:
        raise ConfigError(f"Cannot use mooncake.ssd_offload_path {root}: {error.strerror}.") from None
    return str(path), descriptor


def _rdma_devices(settings: MooncakeSettings, device: str) -> str:
    names = settings.device_name_per_gpu
    kind, _, number = device.partition(":")
    if not names or kind == "cpu":
        return settings.device_name or "".join(names[:1])
    index = int(number or 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("HIP_VISIBLE_DEVICES")
    physical = "".join(visible.split(",")[index : index + 1]).strip() if visible else str(index)
    if not physical.isdecimal() or int(physical) >= len(names):
        raise ConfigError(f"mooncake.device_name_per_gpu has no entry for GPU {physical or index}.")
    return names[int(physical)]
