"""Sorts an engine's vLLM settings by what they do to KV, as `vllm_settings.yaml` says.

A setting that the table does not list might change anything, so it goes into the namespace.
"""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.resources import files
from typing import Any

from vllm.config import VllmConfig

from kvpool.namespace.setting_table import SettingClass, read_table

ENVIRONMENT, ADDITIONAL = "environment", "additional_config"
_VARIABLE_MODULES = ("vllm.envs", "vllm_ascend.envs")


@dataclass
class SortedSettings:
    """The values of those of an engine's settings that matter and have no fact of their own, by name."""

    changes_kv: dict[str, object] = field(default_factory=dict)
    changes_media: dict[str, object] = field(default_factory=dict)
    simulates: dict[str, object] = field(default_factory=dict)
    adapter: dict[str, object] = field(default_factory=dict)
    unknown: dict[str, object] = field(default_factory=dict)


@cache
def table() -> dict[str, dict[str, SettingClass]]:
    """Returns the table, by section and then by setting."""
    return read_table(files(__package__) / "vllm_settings.yaml")


def sort_settings(config: VllmConfig) -> SortedSettings:
    """Walks the engine's config objects and the `VLLM_*` variables of this process."""
    found = SortedSettings()
    for name, kind, read in (*_walk(config, ""), *_variables()):
        if kind is None:
            found.unknown[name] = read()
        elif kind.effect == "adapter":
            found.adapter[name] = read()
        elif (
            kind.effect in ("changes_kv", "changes_media", "simulates") and (value := read()) != kind.default
        ):
            getattr(found, kind.effect)[name] = value
    return found


_Setting = tuple[str, SettingClass | None, Callable[[], object]]
"""A setting's full name, what the table says of it, and a call that reads it."""


def _walk(config: Any, path: str) -> Iterator[_Setting]:
    if isinstance(config, Mapping):
        known, names, read = table()[ADDITIONAL], list(config), config.__getitem__
    elif dataclasses.is_dataclass(config):
        # A platform's subclass inherits what is known of vLLM's class.
        sections = (table().get(ancestor.__name__, {}) for ancestor in type(config).__mro__)
        known = {name: kind for section in sections for name, kind in section.items()}
        names, read = (
            [each.name for each in dataclasses.fields(config)],
            lambda name: getattr(config, name, None),
        )
    else:
        yield path.rstrip("."), None, lambda: config
        return
    for name in names:
        kind = known.get(name)
        if kind is None or kind.effect != "nested":
            yield f"{path}{name}", kind, partial(read, name)
        elif (nested := read(name)) is not None:
            yield from _walk(nested, f"{path}{name}.")


def _variables() -> Iterator[_Setting]:
    """Yields the variables that vLLM defines. Kubernetes sets others with that prefix."""
    known = table()[ENVIRONMENT]
    for module in filter(None, map(sys.modules.get, _VARIABLE_MODULES)):
        for name in dir(module):
            if name in known:
                yield name, known[name], partial(getattr, module, name)
            elif name.startswith("VLLM_") and name in os.environ:
                yield name, None, partial(os.environ.get, name)
