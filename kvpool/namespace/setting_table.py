"""Reads an engine's table of what each of its settings does to KV, and makes facts of those that matter."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources.abc import Traversable

import yaml

from kvpool.namespace.namespace import digest


@dataclass(frozen=True)
class SettingClass:
    """What the table says of one setting."""

    effect: str
    default: object = None
    """Where the table gives one: the value at which the setting has no effect."""


def read_table(file: Traversable) -> dict[str, dict[str, SettingClass]]:
    """Returns a table by section and then by setting. The file lists them by section and then by effect."""
    return {
        section: {
            name: SettingClass(effect, None if isinstance(names, str) else names[name])
            for effect, names in effects.items()
            for name in (names.split() if isinstance(names, str) else names)
        }
        for section, effects in yaml.safe_load(file.read_text()).items()
    }


def settings_facts(**by_fact: Mapping[str, object]) -> dict[str, str]:
    """Returns a fact for each group of settings that has any. It hides values, which may be secret."""
    return {fact: f"{' '.join(sorted(each))} {digest(each)[:16]}" for fact, each in by_fact.items() if each}
