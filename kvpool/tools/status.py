"""What `kvpool status` shows."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.namespace.registry import TABLE
from kvpool.server import endpoint, membership
from kvpool.store import StoreContext, StoreInfo, open_store
from kvpool.tools.cluster import load_cluster, running_master
from kvpool.utils import plugins

CLUSTER_FIELDS = ("master", "nodes", "capacity", "used", "objects", "problem", "warning")


@dataclass(frozen=True)
class PoolStatus:
    """A store's description and status, and those of the cluster that it is or has as a tier."""

    backend: str
    info: StoreInfo
    facts: dict[str, Any]
    cluster: dict[str, Any] | None


def read_status(settings: Settings) -> PoolStatus:
    """Returns the store's status, or on a machine with only a master, the cluster's. It starts no server."""
    socket = settings.section("local").socket if settings.backend == "local" else None
    joined = membership.read(socket) if socket else None
    try:
        info, facts = _ask_store(settings)
    except StoreError:
        should_have_server = socket is None or joined or endpoint.is_listening(socket)
        if should_have_server or (master := running_master()) is None:
            raise
        facts = load_cluster(master.backend).status(master)
        info = StoreInfo("the master on this machine, which has no node server")
        cluster = _cluster(facts | {"healthy": "nodes" in facts})
        return PoolStatus(master.backend, info, facts, cluster)
    stores = {settings.backend: facts} | facts.get("tiers", {})
    name = next((name for name in stores if name in plugins.installed("clusters")), None)
    if name is None:
        return PoolStatus(settings.backend, info, facts, None)
    # A store that is down reports nothing, not even its master.
    known = {"master": joined.master} if joined else {}
    return PoolStatus(settings.backend, info, facts, _cluster(known | stores[name]))


def _ask_store(settings: Settings) -> tuple[StoreInfo, dict[str, Any]]:
    with closing(open_store(StoreContext(settings, start_server=False))) as store:
        status = store.status()
        info = store.info()
    for level in status, *status.get("tiers", {}).values():
        level.get("namespaces", {}).pop(TABLE.hex(), None)  # The table of records belongs to no model.
    return info, status


def _cluster(status: Mapping[str, Any]) -> dict[str, Any]:
    healthy = status.get("healthy", True) and "problem" not in status
    return {"healthy": healthy} | {name: status[name] for name in CLUSTER_FIELDS if name in status}
