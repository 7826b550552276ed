"""`kvpool status`."""

import json
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.config import format_size, load_settings
from kvpool.tools.status import CLUSTER_FIELDS, read_status

_SIZES = {"capacity", "used", "free", "reserved", "leased", "backlog"}


def status(file: ConfigFile = None, as_json: AsJson = False) -> None:
    """Print the store's use, hits and clients, by tier and namespace, and the cluster's nodes."""
    found = read_status(load_settings(file))
    info, facts, cluster = found.info, found.facts, found.cluster
    if as_json:
        head = {"backend": found.backend, "description": info.description, "capacity": info.capacity}
        tail = {"warnings": info.warnings} | ({"cluster": cluster} if cluster else {})
        print(json.dumps(head | facts | tail, indent=2))
        return
    print(f"{found.backend}: {info.description}")
    for warning in info.warnings:
        print(f"Warning: {warning}")
    if cluster:
        _print_cluster(cluster)
    if facts := _without_cluster(facts):
        _print_facts(facts)


def _print_cluster(cluster: Mapping[str, Any]) -> None:
    summary = ["healthy" if cluster["healthy"] else "not healthy"]
    if (nodes := cluster.get("nodes")) is not None:
        summary += [
            f"{len(nodes)} node{'' if len(nodes) == 1 else 's'}",
            f"{format_size(cluster['used'])} of {format_size(cluster['capacity'])} used",
            f"{cluster['objects']:,} objects",
        ]
    place = f" at {cluster['master']}" if "master" in cluster else ""
    print(f"\nCluster{place}: {', '.join(summary)}")
    for name in "problem", "warning":
        if name in cluster:
            print(f"{name.capitalize()}: {cluster[name]}")
    if nodes:
        table = Table("node", "capacity", "used", box=None, padding=(0, 2, 0, 0))
        for node in nodes:
            table.add_row(Text(node["address"]), format_size(node["capacity"]), format_size(node["used"]))
        Console().print(table)
    print()


def _without_cluster(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a status without what `_print_cluster` has shown of it, or of one of its tiers."""
    rest = {
        name: value for name, value in facts.items() if not ("master" in facts and name in CLUSTER_FIELDS)
    }
    if "tiers" in rest:
        rest["tiers"] = {name: _without_cluster(tier) for name, tier in rest["tiers"].items()}
    return rest


def _print_facts(facts: Mapping[str, Any]) -> None:
    tables = {name: rows for name, rows in facts.items() if _is_table(rows)}
    plain = Table.grid(padding=(0, 2))
    for name, value in facts.items():
        if name not in tables and value not in ({}, None):
            plain.add_row(_label(name), Text(_show(name, value)))
    console = Console()
    console.print(plain)
    for name, rows in tables.items():
        table = Table(_label(name), "", box=None, padding=(0, 2, 0, 0))
        for key, row in rows.items():
            table.add_row(Text(key), Text(_show(key, row)))
        console.print("", table)


def _is_table(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(v, Mapping) for v in value.values())


def _label(name: str) -> str:
    return name.removesuffix("_bytes").replace("_", " ")


def _show(name: str, value: Any, nested: bool = False) -> str:
    if isinstance(value, Mapping):
        text = ", ".join(
            f"{_label(key)} {_show(key, item, True)}" for key, item in value.items() if item is not None
        )
        return f"({text})" if nested else text
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and (name in _SIZES or name.endswith("_bytes")):
        return format_size(value)
    return str(value)
