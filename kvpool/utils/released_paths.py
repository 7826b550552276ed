"""Keeps the import paths and names of kvpool 0.1.0 working. Nothing in kvpool itself uses them.

`released_paths.json` says where each name now lives. An import of a module that has moved gives a stand-in,
which fetches each name from there. A module that is still in its place calls `keep_released_names`.
"""

import json
import sys
from functools import cache, partial
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.resources import files
from types import ModuleType
from typing import Any


@cache
def _table() -> dict[str, dict[str, str]]:
    """Returns the new homes by old module and name. The name `*` has the module for all others."""
    table: dict[str, dict[str, str]] = json.loads(
        files(__package__).joinpath("released_paths.json").read_bytes()
    )
    return table


def keep_released_names(module: str) -> None:
    """Has a module answer to the names that it had in 0.1.0, and has no longer."""
    vars(sys.modules[module])["__getattr__"] = partial(_released_name, module)


def _released_name(module: str, name: str) -> Any:
    homes = _table()[module]
    if name == "__all__" and "*" in homes:
        return _names_for_star_import(homes)
    if name not in homes and f"{module}.{name}" in _table():
        return import_module(f"{module}.{name}")
    if name.startswith("__") or not (home := homes.get(name) or homes.get("*")):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    new_module, _, new_name = home.partition(":")
    return getattr(import_module(new_module), new_name or name)


def _names_for_star_import(homes: dict[str, str]) -> list[str]:
    moved = import_module(homes["*"])
    names = [*getattr(moved, "__all__", vars(moved)), *homes]
    return [name for name in names if name[0] not in "_*"]


class _MovedModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        keep_released_names(module.__name__)


def find_moved_module(name: str) -> ModuleSpec | None:
    """Returns the spec of the stand-in for a module that has moved, or None if there never was one."""
    if name not in _table():
        return None
    is_package = any(other.startswith(f"{name}.") for other in _table())
    return ModuleSpec(name, _MovedModuleLoader(), is_package=is_package)
