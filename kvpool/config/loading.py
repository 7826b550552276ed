"""Reads settings, weakest first: the defaults, the YAML file, the keys written inline."""

import os
import re
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from kvpool.config.files import read_capped
from kvpool.config.migration import translate
from kvpool.config.settings import Settings
from kvpool.config.values import spell
from kvpool.errors import ConfigError

MAX_FILE_BYTES = 2**20


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the models to read, so that `namespace: off` or `010` stays as written."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and re.fullmatch(r"|~|null|Null|NULL", node.value) else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if spell(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(spell(key.value))
        return super().construct_mapping(node, deep)


def load_settings(path: str | Path | None = None, inline: Mapping[str, Any] | None = None) -> Settings:
    """Returns the settings. The file is `path`, else the inline key `config`, else `KVPOOL_CONFIG`."""
    keys = {spell(key): value for key, value in (inline or {}).items()}
    named = keys.pop("config", None)
    path = path or named or os.environ.get("KVPOOL_CONFIG")
    layers = [*translate(_read(Path(str(path)).expanduser()) if path else {}), *translate(keys)]
    return Settings.of(reduce(_merge, layers))


def _read(path: Path) -> Mapping[str, Any]:
    try:
        data = read_capped(path, MAX_FILE_BYTES)
        # YAML forbids tabs as indentation, and JSON does not.
        data = data.replace(b"\t", b" ") if data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") else data
        documents = [document for document in yaml.load_all(data, _TextLoader) if document is not None]
    except OSError as error:
        raise ConfigError(f"Cannot read the kvpool settings file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(
            f"The kvpool settings file {path}{line} is not valid YAML: {error.problem}."
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"The kvpool settings file {path} is not YAML in UTF-8 or UTF-16.") from None
    if len(documents) > 1:
        raise ConfigError(f"The kvpool settings file {path} has settings on both sides of a `---` line.")
    content = documents[0] if documents else {}
    if not isinstance(content, Mapping):
        raise ConfigError(f"The kvpool settings file {path} must hold `key: value` lines.")
    return content


def _merge(weak: Mapping[str, Any], strong: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    merged = {(spell(key) if depth < 2 else key): value for key, value in weak.items()}
    for key, value in strong.items():
        key = spell(key) if depth < 2 else key
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge(merged[key], value, depth + 1) if both else value
    return merged
