"""What `kvpool status` shows."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from kvpool.config import Settings
from kvpool.errors import ConfigError, StoreError, UnsupportedError
from kvpool.keys import PROBE_PREFIX, TABLE, tenant_id
from kvpool.namespace.registry import read_records
from kvpool.server import endpoint, membership
from kvpool.store import Store, StoreContext, StoreInfo, open_store
from kvpool.tools.cluster import load_cluster, running_master
from kvpool.utils import plugins

_TRAFFIC_FIELDS = ("token_hit_rate", "traffic", "models", "tenants", "estimate", "eviction")
CLUSTER_FIELDS = ("master", "nodes", "capacity", "used", "objects", "problem", "warning")


@dataclass(frozen=True)
class PoolStatus:
    """A store's description and status, and those of the cluster that it is or has as a tier."""

    backend: str
    info: StoreInfo
    facts: dict[str, Any]
    cluster: dict[str, Any] | None
    traffic: dict[str, Any] = field(default_factory=dict)
    """What a node server has counted of requests. No other store counts them."""
    model_names: dict[str, str] = field(default_factory=dict)
    """By namespace id."""

    def as_json(self) -> dict[str, Any]:
        head = {
            "backend": self.backend,
            "description": self.info.description,
            "capacity": self.info.capacity,
            "token_hit_rate": None,
        }
        tail = {"model_names": self.model_names, "warnings": list(self.info.warnings)}
        return head | self.traffic | self.facts | tail | ({"cluster": self.cluster} if self.cluster else {})

    @classmethod
    def from_json(cls, report: Mapping[str, Any]) -> Self:
        facts = dict(report)
        backend, cluster, names = facts.pop("backend"), facts.pop("cluster", None), facts.pop("model_names")
        info = StoreInfo(facts.pop("description"), facts["capacity"], warnings=tuple(facts.pop("warnings")))
        traffic = {name: facts.pop(name) for name in _TRAFFIC_FIELDS if name in facts}
        facts = {name: value for name, value in facts.items() if value is not None}
        return cls(backend, info, facts, cluster, traffic if "traffic" in traffic else {}, names)


def read_status(settings: Settings, tenant: str | None = None) -> PoolStatus:
    """Returns the store's status, or on a machine with only a master, the cluster's. It starts no server."""
    socket = settings.section("local").socket if settings.backend == "local" else None
    joined = membership.read(socket) if socket else None
    try:
        with closing(open_store(StoreContext(settings, start_server=False))) as store:
            facts, traffic = _without_own_namespaces(store.status()), _ask_traffic(store, tenant)
            info, names = store.info(), _model_names(store, facts, traffic)
    except StoreError:
        should_have_server = socket is None or joined or endpoint.is_listening(socket)
        if should_have_server or tenant is not None or (master := running_master()) is None:
            raise
        facts = load_cluster(master.backend).status(master)
        info = StoreInfo("the master on this machine, which has no node server")
        cluster = _cluster(facts | {"healthy": "nodes" in facts})
        return PoolStatus(master.backend, info, facts, cluster)
    stores = {settings.backend: facts} | facts.get("tiers", {})
    name = next((name for name in stores if name in plugins.installed("clusters")), None)
    # A store that is down reports nothing, not even its master.
    known = {"master": joined.master} if joined else {}
    return PoolStatus(
        settings.backend, info, facts, _cluster(known | stores[name]) if name else None, traffic, names
    )


def _without_own_namespaces(status: dict[str, Any]) -> dict[str, Any]:
    """Drops the rows of the table of records and of the commands' probes, which belong to no model."""
    for level in status, *status.get("tiers", {}).values():
        for name in list(level.get("namespaces", ())):
            if name.startswith((TABLE.hex(), PROBE_PREFIX.hex())):
                del level["namespaces"][name]
    return status


def _ask_traffic(store: Store, tenant: str | None) -> dict[str, Any]:
    try:
        return dict(store.call("traffic", {"tenant": None if tenant is None else tenant_id(tenant)}))
    except UnsupportedError as error:
        if tenant is not None:
            raise ConfigError(f"Cannot show a tenant. {error}") from None
        return {}


def _model_names(store: Store, facts: Mapping[str, Any], traffic: Mapping[str, Any]) -> dict[str, str]:
    """Takes the names from the engines' reports, and any that those lack from the pool's records."""
    models, tiers = traffic.get("models", {}), facts.get("tiers", {}).values()
    names = {namespace: name for name, model in models.items() for namespace in model["namespaces"]}
    lacks_names = "namespaces" not in facts or facts["namespaces"].keys() - names.keys()
    # To read the records would wait for a store that is down.
    if lacks_names and all(each.get("healthy", True) and "problem" not in each for each in (facts, *tiers)):
        with suppress(StoreError):
            return {record.id: record.model for record in read_records(store)} | names
    return names


def _cluster(status: Mapping[str, Any]) -> dict[str, Any]:
    healthy = status.get("healthy", True) and "problem" not in status
    return {"healthy": healthy} | {name: status[name] for name in CLUSTER_FIELDS if name in status}
