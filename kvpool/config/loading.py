"""Reads settings, weakest first: the defaults, the YAML file, the keys written inline."""

import os
import shlex
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from kvpool.config.files import MAX_FILE_BYTES as MAX_FILE_BYTES  # Release 0.1.0 had it here.
from kvpool.config.files import bounded_copy, read_yaml
from kvpool.config.migration import is_lmcache_key, translate
from kvpool.config.mistakes import warn_of_mistakes
from kvpool.config.settings import Settings
from kvpool.config.source import SettingsSource, merge
from kvpool.config.values import spell
from kvpool.config.variables import expand
from kvpool.errors import ConfigError


def load_settings(path: str | Path | None = None, inline: Mapping[str, Any] | None = None) -> Settings:
    """Returns the settings. The file is `path`, else the inline key `config`, else `KVPOOL_CONFIG`."""
    given = expand(bounded_copy(inline or {}, "kvpool's inline config"))
    keys = {spell(key): value for key, value in given.items()}
    named = keys.pop("config", None)
    path = path or named or os.environ.get("KVPOOL_CONFIG")
    path = os.path.abspath(os.path.expanduser(str(path))) if path else None
    settings = settings_from(SettingsSource(path, read_file(path) if path else {}, _own_keys(keys)))
    warn_of_mistakes(settings)
    return settings


def settings_from(source: SettingsSource) -> Settings:
    given = merge(source.from_file, source.inline)
    settings = Settings.of(given)
    local: dict[str, Any] = {}
    if source.last_tier and source.last_tier not in settings.section("local").tiers:
        local["tiers"] = (*settings.section("local").tiers, source.last_tier)
    if source.default_memory and "memory" not in settings.section("local").model_fields_set:
        local["memory"] = source.default_memory
    settings = Settings.of(merge(given, {"local": local})) if local else settings
    settings._source = source
    return settings


def read_again(source: SettingsSource) -> SettingsSource:
    """Returns the source with its file as that is now."""
    return source.with_file(source.path, read_file(source.path)) if source.path else source


def read_file(path: str) -> dict[str, Any]:
    """Returns the keys of a settings file, with its variables replaced."""
    content = read_yaml(Path(path), "kvpool settings file")
    if foreign := sorted(filter(is_lmcache_key, map(spell, content))):
        raise ConfigError(
            f"Bad kvpool setting: {foreign[0]} is LMCache's. "
            f"`kvpool migrate {shlex.quote(path)}` prints kvpool's settings for an LMCache file."
        )
    return _own_keys(expand(content))


def _own_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    return reduce(merge, translate(keys), {})
