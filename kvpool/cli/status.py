"""`kvpool status`."""

import json
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.config import format_size, load_settings
from kvpool.tools.status import read_status

_SIZES = {"capacity", "used", "free", "reserved", "leased", "backlog"}


def status(file: ConfigFile = None, as_json: AsJson = False) -> None:
    """Print the store's use, hits and clients, by tier and namespace."""
    settings = load_settings(file)
    info, facts = read_status(settings)
    if as_json:
        head = {"backend": settings.backend, "description": info.description, "capacity": info.capacity}
        print(json.dumps(head | facts | {"warnings": info.warnings}, indent=2))
        return
    print(f"{settings.backend}: {info.description}")
    for warning in info.warnings:
        print(f"Warning: {warning}")
    tables = {name: rows for name, rows in facts.items() if _is_table(rows)}
    plain = Table.grid(padding=(0, 2))
    for name, value in facts.items():
        if name not in tables and value != {}:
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
        text = ", ".join(f"{_label(key)} {_show(key, item, True)}" for key, item in value.items())
        return f"({text})" if nested else text
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and (name in _SIZES or name.endswith("_bytes")):
        return format_size(value)
    return str(value)
