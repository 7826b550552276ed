"""Sorts an engine's SGLang settings by what they do to KV, as `sglang_settings.yaml` says.

A setting that the table does not list might change anything, so it goes into the namespace.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files

from sglang.srt.environ import EnvField, envs

from kvpool.namespace.setting_table import SettingClass, read_table

SettingsByEffect = Mapping[str, Mapping[str, object]]


@cache
def table() -> dict[str, dict[str, SettingClass]]:
    """Returns the table: the server's `arguments` by name, and the `environment` by pattern."""
    return read_table(files(__package__) / "sglang_settings.yaml")


def variables() -> list[str]:
    """Returns the names of the variables that SGLang defines. Kubernetes sets others with its prefix."""
    return [name for name, each in vars(type(envs)).items() if isinstance(each, EnvField)]


def sort_settings(arguments: Mapping[str, object]) -> SettingsByEffect:
    """Returns those of these arguments, and of this process's variables, that have an effect or may have."""
    found: dict[str, dict[str, object]] = defaultdict(dict)
    for name, value in arguments.items():
        if (kind := table()["arguments"].get(name)) is None:
            found["unknown"][name] = value
        elif value != kind.default and value != []:
            found[kind.effect][name] = value
    for name in filter(os.environ.get, variables()):
        kinds = (kind for pattern, kind in table()["environment"].items() if fnmatchcase(name, pattern))
        found[next(kinds, SettingClass("changes_kv")).effect][name] = os.environ[name]
    return defaultdict(dict, {effect: found[effect] for effect in found.keys() - {"covered", "harmless"}})
