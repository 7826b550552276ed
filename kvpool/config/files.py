"""Reads files that a user names, with limits on their size and on what their YAML aliases expand to."""

import errno
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from kvpool.config.values import format_size, spell
from kvpool.errors import ConfigError

MAX_FILE_BYTES = 2**20
MAX_VALUES = 20_000
"""Keys count too. That is room for the rules of thousands of namespaces."""
MAX_DEPTH = 16
MAX_TEXT_LENGTH = 2**14


def read_capped(path: Path, limit: int) -> bytes:
    """Returns a file's bytes. Raises `OSError` past `limit`, so that a wrong path cannot exhaust memory."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {format_size(limit)}")
    return data


def read_yaml(path: Path, kind: str) -> dict[str, Any]:
    """Returns the mapping in a YAML or JSON file, with its scalars as text. `kind` names it in messages."""
    subject = f"The {kind} {path}"
    try:
        data = read_capped(path, MAX_FILE_BYTES)
        # YAML forbids tabs as indentation, and JSON does not.
        data = data.replace(b"\t", b" ") if data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") else data
        documents = [document for document in yaml.load_all(data, _TextLoader) if document is not None]
    except OSError as error:
        raise ConfigError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    except _TooManyValuesError:
        raise ConfigError(f"{subject} has more than {MAX_VALUES:,} values.") from None
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(
            f"{subject}{line} is not valid YAML: {error.problem}.{_remedy(data, error)}"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{subject} is not YAML in UTF-8 or UTF-16.") from None
    if len(documents) > 1:
        raise ConfigError(f"{subject} has settings on both sides of a `---` line.")
    content = documents[0] if documents else {}
    if not isinstance(content, Mapping):
        raise ConfigError(f"{subject} must hold `key: value` lines.")
    return bounded_copy(content, subject)


def _remedy(data: bytes, error: yaml.MarkedYAMLError) -> str:
    """Returns a sentence on a likely cause that the parser's message does not show, or nothing."""
    if b"${" in data and "flow" in (error.context or ""):
        return " Inside { } or [ ], put quotes around a value that has ${NAME}."
    if "\N{NO-BREAK SPACE}".encode() in data:
        return " It has no-break spaces, as text from a web page may: replace them with plain ones."
    return ""


def bounded_copy(content: Mapping[str, Any], subject: str) -> dict[str, Any]:
    """Returns a copy with aliases and YAML's `<<` written out, or refuses one that grows too large.

    A few hundred bytes of aliases can stand for a billion values, so nothing else may walk them before this.
    """
    values = characters = 0

    def copy(value: Any, path: tuple[str, ...]) -> Any:
        nonlocal values, characters
        length = len(value) if isinstance(value, str) else 0
        values, characters = values + 1, characters + length
        if length > MAX_TEXT_LENGTH:
            where = f" in {'.'.join(path)}" if path else ""
            raise ConfigError(f"{subject} has a text of more than {MAX_TEXT_LENGTH:,} characters{where}.")
        if values > MAX_VALUES or characters > 2 * MAX_FILE_BYTES or len(path) > MAX_DEPTH:
            raise ConfigError(f"{subject} is too large or too deeply nested, with its aliases written out.")
        if type(value) in (list, tuple):
            return type(value)(copy(item, (*path, str(index))) for index, item in enumerate(value))
        if not isinstance(value, Mapping):
            return value
        own = {copy(key, path): copy(item, (*path, str(key))) for key, item in value.items()}
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise ConfigError(f"{subject} has a `<<` that does not name a mapping.")
            for key, item in base.items():
                own.setdefault(key, item)
        return own

    return dict(copy(content, ()))


class _TooManyValuesError(Exception):
    """Ends the parser early, since it takes seconds for a megabyte of short values."""


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the models to read, so that `namespace: off` or `010` stays as written."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._nodes = 0
        self._by_salt: set[yaml.Node] = set()
        """The mappings whose keys are salts: secret, and different if any character is."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > MAX_VALUES:
            raise _TooManyValuesError
        return super().compose_node(parent, index)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and re.fullmatch(r"|~|null|Null|NULL", node.value) else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        has_salts, seen, mapping = node in self._by_salt, set(), {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or len(key.value) > 1024:
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            if (name := key.value if has_salts else spell(key.value)) in seen:
                shown = "a salt" if has_salts else key.value
                raise yaml.MarkedYAMLError(problem=f"{shown} is set twice", problem_mark=key.start_mark)
            seen.add(name)
            if name == "tenants" and not has_salts:
                self._by_salt.add(value)
            mapping[key.value] = self.construct_object(value, deep)
        return mapping
