"""Reads settings, weakest first: the defaults, the YAML file, the keys written inline."""

import os
import shlex
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from kvpool.config.files import MAX_FILE_BYTES as MAX_FILE_BYTES  # Release 0.1.0 had it here.
from kvpool.config.files import bounded_copy, read_yaml
from kvpool.config.migration import translate
from kvpool.config.mistakes import warn_of_mistakes
from kvpool.config.settings import Settings
from kvpool.config.values import spell
from kvpool.config.variables import expand
from kvpool.errors import ConfigError

_LMCACHE_KEYS = {"local_cpu", "max_local_cpu_size", "local_disk", "remote_url"}


def load_settings(path: str | Path | None = None, inline: Mapping[str, Any] | None = None) -> Settings:
    """Returns the settings. The file is `path`, else the inline key `config`, else `KVPOOL_CONFIG`."""
    given = expand(bounded_copy(inline or {}, "kvpool's inline config"))
    keys = {spell(key): value for key, value in given.items()}
    named = keys.pop("config", None)
    path = path or named or os.environ.get("KVPOOL_CONFIG")
    layers = [*translate(_read(Path(os.path.expanduser(str(path)))) if path else {}), *translate(keys)]
    settings = Settings.of(reduce(_merge, layers))
    warn_of_mistakes(settings)
    return settings


def _read(path: Path) -> Any:
    content = read_yaml(path, "kvpool settings file")
    if foreign := sorted(_LMCACHE_KEYS.intersection(map(spell, content))):
        raise ConfigError(
            f"Bad kvpool setting: {foreign[0]} is LMCache's. "
            f"`kvpool migrate {shlex.quote(str(path))}` prints kvpool's settings for an LMCache file."
        )
    return expand(content)


def _merge(weak: Mapping[str, Any], strong: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    merged = {(spell(key) if depth < 2 else key): value for key, value in weak.items()}
    for key, value in strong.items():
        key = spell(key) if depth < 2 else key
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge(merged[key], value, depth + 1) if both else value
    return merged
