"""The value types that every section of the settings shares, so that each has one grammar."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from kvpool.errors import ConfigError
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.released_paths import keep_released_names

_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*(?:([kmgtp])i?)?b?", re.IGNORECASE | re.ASCII)
_TIME_PART = re.compile(
    r"([+-]?[\d_.]+(?:e[+-]?\d+)?) ?([a-z]+)(?:,? (?:and )?|,)?", re.IGNORECASE | re.ASCII
)
_UNIT_SECONDS = {
    name: seconds
    for names, seconds in {
        "ms msec millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w wk wks week weeks": 7 * 86400,
        "mo month months": 30 * 86400,
        "y yr yrs year years": 365 * 86400,
    }.items()
    for name in names.split()
}
_PLAINER = {
    "model_type": "it must be a mapping of keys to values",
    "tuple_type": "it must be a list",
    "bool_parsing": "it must be true or false",
    "int_parsing": "it must be a whole number",
}
_LONGEST_NUMBER = 100
_FEW_BYTES = 2**16
"""A smaller size without a unit was probably meant as GiB or MiB."""
_OTHER_WORDS = {
    "redis": "valkey",
    **dict.fromkeys(("memory", "cpu", "ram", "dram"), "local"),
    **dict.fromkeys(("fs", "file", "filesystem", "ssd", "nvme"), "disk"),
    **dict.fromkeys(("minio", "aws"), "s3"),
}
"""What people call a store, where the spelling gives no hint."""

log = RateLimitedLogger(__name__)


def _number_text(value: object) -> str:
    """Returns a value as one line for a parser, or nothing if it is too long or too nested for a number."""
    is_huge = isinstance(value, Mapping | list | tuple) or (
        isinstance(value, int) and value.bit_length() > 256
    )
    text = "" if is_huge else " ".join(str(value).split())
    return text if len(text) <= _LONGEST_NUMBER else ""


def _quoted(value: object) -> str:
    return "a list or a mapping" if isinstance(value, Mapping | list | tuple) else reprlib.repr(value)


def parse_size(value: object) -> int:
    """Returns the bytes of a number with or without a unit. GB, GiB, Gi and G are 2^30, as in Mooncake."""
    match = _SIZE.fullmatch(_number_text(value))
    size = Decimal(match[1]) * 1024 ** " kmgtp".index((match[2] or " ").lower()) if match else None
    if match is None or size is None or size >= 2**63 or (not match[2] and size % 1):
        raise ValueError(
            f"{_quoted(value)} is not a size; write whole bytes or a number with a unit, such as 4GiB"
        )
    return int(size)


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"{value!r} is not a number")
    return value


def _size(value: object, info: ValidationInfo) -> int:
    """Parses a size. One that seems to lack its unit leaves a hint for `SettingsSection.parse`."""
    size = parse_size(value)
    if 0 < size < _FEW_BYTES and _number_text(value)[-1].isdigit() and isinstance(info.context, _UnitHints):
        meant = f"{size}GiB" if size < 4096 else f"{size}MiB or {size}GiB"
        info.context[info.field_name] = f"{size} is a number of bytes; did you mean {meant}?"
    return size


def _seconds(value: object) -> object:
    text = _number_text(_number(value))
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError, KeyError):
        if text and not _TIME_PART.sub("", text):
            parts = _TIME_PART.findall(text)
            if "-" not in "".join(number[0] for number, _ in parts[1:]):
                return sum(float(number) * _UNIT_SECONDS[unit.lower()] for number, unit in parts)
    raise ValueError(
        f"{_quoted(value)} is not a time; write seconds or a number with a unit, such as 500ms or 30d"
    )


def _name(value: object) -> object:
    if isinstance(value, str) and re.search("://.", value):  # Not quoted, since it may hold a password.
        raise ValueError("it takes a name; a store's URL goes in its section, as in `valkey: {url: ...}`")
    return value.strip().lower() if isinstance(value, str) else value


class _UnitHints(dict[str | None, str]):
    """For the key of each size that seems to lack its unit, what to tell the user."""


Size = Annotated[int, BeforeValidator(_size)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0, le=1e9, allow_inf_nan=False)]
Count = Annotated[int, BeforeValidator(_number), Field(ge=1, lt=2**31)]
Name = BeforeValidator(_name)
"""Annotates a choice among names, which is read in any letter case."""


def spell(key: object) -> str:
    """Returns a key as the models spell it: in lower case, with underscores."""
    return str(key).strip().lower().replace("-", "_")


def suggest(word: str, known: Iterable[str], others: bool = False) -> str:
    """Returns a hint that names the nearest of `known`. It lists all if none is near, or for `others`."""
    known = sorted(known)
    choices = f"choices are {', '.join(known)}"
    nearest = [name for name in known if name == _OTHER_WORDS.get(word)]
    if nearest := nearest or difflib.get_close_matches(word, known, n=1):
        return f"did you mean {nearest[0]}?" + (f" The {choices}" if others else "")
    return f"the {choices}"


class SettingsSection(BaseModel):
    """A mapping in the settings. Its keys are read in any letter case, and a null leaves the default."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True
    )

    @property
    def stores_below(self) -> tuple[str, ...]:
        """For the section of a store: the other stores that it uses, whose settings are in effect too."""
        return ()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        given = {spell(key): value for key, value in given.items()}
        for key in given.keys() - cls.model_fields.keys():
            raise ValueError(f"{key} is not a setting; {suggest(key, cls.model_fields)}")
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def parse(cls, given: object, path: str = "") -> Self:
        """Validates `given`, which stands at `path` in the settings, or raises a `ConfigError`."""
        hints = _UnitHints()
        try:
            section = cls.model_validate(given, context=hints)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                where = ".".join(str(step) for step in (path, *problem["loc"]) if step != "")
                message = problem["msg"].removeprefix("Value error, ")
                message = _PLAINER.get(problem["type"], message)
                if problem["type"] == "greater_than_equal":
                    message = hints.get(str(problem["loc"][-1]), message)
                problems.append(f"{where}: {message}" if where else message)
            raise ConfigError(f"Bad kvpool setting: {'; '.join(problems)}") from None
        for key, hint in hints.items():
            log.warning_once("%s%s: %s", f"{path}." if path else "", key, hint)
        return section


keep_released_names(__name__)
