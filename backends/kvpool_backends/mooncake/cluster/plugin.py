"""Mooncake behind `kvpool master`, `kvpool serve --join` and `kvpool status`."""

import ipaddress
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from kvpool.backend import hide_secrets
from kvpool.config import Settings
from kvpool.errors import ConfigError
from kvpool.tools.cluster import Cluster, MasterOptions, NodeRole
from kvpool_backends.mooncake.cluster.figures import ClusterFigures
from kvpool_backends.mooncake.cluster.master_command import master_command, mooncake_directory
from kvpool_backends.mooncake.cluster.supervisor import MasterSupervisor
from kvpool_backends.mooncake.settings import MooncakeSettings

MIN_LENT = 2**20


class MooncakeCluster(Cluster):
    """A Mooncake master, and node servers whose Mooncake clients each lend it a segment."""

    def run_master(
        self, settings: Settings, options: MasterOptions, ready: Callable[[Mapping[str, Any]], None]
    ) -> None:
        command = master_command(settings.section("mooncake"), options)
        section = {"master_server_address": command.address, "master_metrics_port": command.metrics_port}
        MasterSupervisor(command).run(lambda: ready(section))

    def node_role(self, settings: Settings, master: str, lend: int | None, default_lend: int) -> NodeRole:
        given: MooncakeSettings = settings.section("mooncake")
        address = _master_address(master)
        mooncake_directory()
        if given.protocol == "ascend":
            raise ConfigError(
                "A node server has no NPU, so it cannot join with mooncake.protocol: ascend. "
                "Set tcp or rdma, or give the engines `backend: mooncake`."
            )
        if lend is None:
            is_given = "global_segment_size" in given.model_fields_set or given.mode == "standalone-store"
            lend = given.global_segment_size if is_given else default_lend
        if 0 < lend < MIN_LENT:
            raise ConfigError(f"{lend} bytes are too few to lend. Give the size a unit, as in {lend}GiB.")
        section: dict[str, Any] = {"master_server_address": address, "global_segment_size": lend}
        if "preferred_segment" not in given.model_fields_set:
            # A hit ends at its first gap. Spread over all nodes, every prompt would be cut if one went.
            section["preferred_segment"] = True
        return NodeRole(section, hide_secrets(address), lend)

    def status(self, settings: Settings) -> dict[str, Any]:
        return ClusterFigures(settings.section("mooncake")).status(settings.timeout)


def _master_address(typed: str) -> str:
    """Returns the address that follows `--join` as Mooncake takes it."""
    text = re.sub(r"(?i)^(tcp|http)://", "", typed.strip())
    with suppress(ValueError):
        text = f"[{ipaddress.IPv6Address(text)}]"
    with suppress(ConfigError):
        if text and not text.isdecimal():
            return MooncakeSettings.parse({"master_server_address": text}).master_server_address
    raise ConfigError(
        f"--join {hide_secrets(typed)!r} is not the master's address. "
        "Write HOST or HOST:PORT, such as 10.0.0.1, node1:50051 or [fd00::1]:50051."
    )
