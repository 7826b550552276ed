"""Prints whatever fields a store's status has, for `kvpool status --internals`."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvpool.config import format_size
from kvpool.tools.status import CLUSTER_FIELDS

_SIZES = {"capacity", "used", "free", "reserved", "leased", "backlog"}


def _without_cluster(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a status without what is shown as the cluster's, whether it is that or has it as a tier."""
    rest = {
        name: value for name, value in facts.items() if not ("master" in facts and name in CLUSTER_FIELDS)
    }
    if "tiers" in rest:
        rest["tiers"] = {name: _without_cluster(tier) for name, tier in rest["tiers"].items()}
    return rest


def print_internals(console: Console, facts: Mapping[str, Any]) -> None:
    facts = _without_cluster(facts)
    tables = {name: rows for name, rows in facts.items() if _is_table(rows)}
    plain = Table.grid(padding=(0, 2))
    for name, value in facts.items():
        if name not in tables and value not in ({}, None):
            plain.add_row(_label(name), Text(_show(name, value)))
    console.print("", plain)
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
