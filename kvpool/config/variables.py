"""Replaces `${NAME}` in the settings' values with environment variables.

Release 0.1.0 took every `$` as written, so a password that has one, and a path that exists, still are.
"""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

from kvpool.config.values import spell
from kvpool.errors import ConfigError
from kvpool.utils.log import RateLimitedLogger

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BRACED = re.compile(rf"\$\{{(?P<name>{_NAME})(?::-(?P<default>[^{{}}]*))?\}}")
_BARE = re.compile(rf"\$(?P<bare>{_NAME})")
_IN_TEXT = re.compile(rf"(?P<escape>\$\$\{{)|{_BRACED.pattern}|\$\{{")
_IN_PATH = re.compile(f"{_IN_TEXT.pattern}|{_BARE.pattern}")
_URL_WITH_PASSWORD = re.compile(rf"([^:]*://(?:{_BRACED.pattern}|[^:@/$]|\$(?!\{{))*:)(.*)(@.*)", re.DOTALL)
_PATH_KEYS = ("path", "socket", "file", "config")
_SECRET_KEYS = ("password", "token", "secret")
_BY_SALT = "local.tenants"
"""The one section whose keys are secrets."""
_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"

log = RateLimitedLogger(__name__)


def expand(value: Any, key: str = "") -> Any:
    """Returns `value`, which stands at `key`, with variables replaced. What becomes empty is unset."""
    if isinstance(value, Mapping) and key == _BY_SALT:
        return {_expand_secret(str(salt), key): expand(item, f"{key}.SALT") for salt, item in value.items()}
    if isinstance(value, Mapping):
        return {name: expand(item, f"{key}.{spell(name)}".lstrip(".")) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(expand(item, key) for item in value)
    if not isinstance(value, str) or not value:
        return value
    if key.endswith(_PATH_KEYS):
        return _expand_path(value, key) or None
    if value[0] in _CURLY_QUOTES and value[-1] in _CURLY_QUOTES:
        log.warning_once("The curly quotes around %s are part of its value. Write straight ones.", key)
    if any(name in os.environ and len(name) > 2 for name in _BARE.findall(value)):
        log.warning_once("A $ in %s is taken as written. For a variable, write ${NAME}.", key)
    if key.endswith(_SECRET_KEYS):
        return _expand_secret(value, key) or None
    if url := _URL_WITH_PASSWORD.fullmatch(value):
        start, *_, password, end = url.groups()
        if _BRACED.fullmatch(password):
            password = quote(_expand_secret(password, key), safe="", errors="surrogateescape")
        return _expand_text(start, key) + password + _expand_text(end, key)
    return _expand_text(value, key) or None


def _expand_text(text: str, key: str) -> str:
    return _IN_TEXT.sub(partial(_replacement, key), text)


def _expand_secret(text: str, key: str) -> str:
    """Only a secret that is nothing but one variable is replaced."""
    return _replacement(key, match) if (match := _BRACED.fullmatch(text)) else text


def _expand_path(path: str, key: str) -> str:
    """Replaces `$NAME` too. Taken as written, these mistakes would make a folder in the working directory."""
    is_quoted = path[0] in _CURLY_QUOTES
    if not is_quoted and not _IN_PATH.search(path):
        return path
    if os.path.exists(os.path.expanduser(path)):
        log.warning_once("%s is taken as written, because %r exists.", key, os.path.abspath(path))
        return path
    if is_quoted:
        raise ConfigError(f"Bad kvpool setting: {key} is in curly quotes; write straight ones, or none")
    return _IN_PATH.sub(partial(_replacement, key), path)


def _replacement(key: str, match: re.Match[str]) -> str:
    found = match.groupdict()
    if found.get("escape"):
        return "${"
    if not (name := found["name"] or found.get("bare")):
        raise ConfigError(
            f"Bad kvpool setting: {key}: write a variable as ${{NAME}} or ${{NAME:-default}}, "
            "and a plain ${ as $${"
        )
    # An empty variable counts as unset, or `${CACHE}/kv` would quietly become `/kv`.
    if (text := os.environ.get(name) or found["default"]) is None:
        state = "empty" if name in os.environ else "not set"
        raise ConfigError(
            f"Bad kvpool setting: {key}: the variable {name} is {state}; "
            f"set it, or give a default as in ${{{name}:-default}}"
        )
    return text
