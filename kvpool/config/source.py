"""Where settings came from, so that a node server can read them again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kvpool.config.values import spell


@dataclass(frozen=True)
class SettingsSource:
    """The layers of the settings, in the YAML's shape. Any two are equal, as only their outcome matters."""

    path: str | None = field(default=None, compare=False)
    """The absolute path of the file, if there is one."""
    from_file: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    inline: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What a command line or an engine's extra config has put over the file."""
    last_tier: str | None = field(default=None, compare=False)
    """A store that ends `local.tiers` if the file does not list it, as the cluster of `--join` does."""
    default_memory: int | None = field(default=None, compare=False)
    """The size that a running server has chosen, for a `local.memory` that no layer sets."""

    def with_inline(self, inline: Mapping[str, Any]) -> Self:
        return replace(self, inline=merge(self.inline, inline))

    def with_file(self, path: str | None, content: dict[str, Any]) -> Self:
        """Replaces the file. A key that it changes is the user's latest word, and so beats an inline one."""
        inline = _without_changed(self.inline, self.from_file, content)
        return replace(self, path=path, from_file=content, inline=inline)


def merge(weak: Mapping[str, Any], strong: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Lays `strong` over `weak`, section by section. Deeper keys are names, and stay as written."""
    merged = {(spell(key) if depth < 2 else key): value for key, value in weak.items()}
    for key, value in strong.items():
        key = spell(key) if depth < 2 else key
        below = merged.get(key)
        if isinstance(value, Mapping):
            value = merge(below if isinstance(below, Mapping) else {}, value, depth + 1)
        merged[key] = value
    return merged


def _without_changed(inline: Mapping[str, Any], old: Any, new: Any) -> dict[str, Any]:
    old, new = (layer if isinstance(layer, Mapping) else {} for layer in (old, new))
    kept = {}
    for key, value in inline.items():
        if isinstance(value, Mapping):
            kept[key] = _without_changed(value, old.get(key), new.get(key))
        elif new.get(key) in (None, old.get(key)):
            kept[key] = value
    return kept
