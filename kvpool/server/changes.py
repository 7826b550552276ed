"""What differs between a server's settings and new ones, and what it takes to apply each difference."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from kvpool.config import Settings, format_size

_CORE_KEYS_OF_TIERS = ("timeout", "staging_memory", "encryption", "max_age")
_CLIENT_KEYS = ("local.autostart", "local.socket")
_AT_ONCE = (
    "expiry",
    "namespaces",
    "tenant_quota",
    "tenants",
    "tenant_idle",
    "idle_timeout",
    "flush_timeout",
    "admin",
)
_WITH_NEW_ARENA = ("memory", "huge_pages", "numa")
_AT_START = ("socket_mode", "socket_group", "metrics_port", "metrics_host")


class Effort(Enum):
    """What the server does to apply a setting."""

    AT_ONCE = auto()
    REOPEN = auto()
    """It pauses, and opens its tiers again."""
    NEW_ARENA = auto()
    """It also copies its objects into new memory."""
    RESTART = auto()
    """Only its next start applies it."""


_EFFORTS = {
    f"local.{key}": effort
    for keys, effort in (
        (_AT_ONCE, Effort.AT_ONCE),
        (_WITH_NEW_ARENA, Effort.NEW_ARENA),
        (_AT_START, Effort.RESTART),
    )
    for key in keys
} | {"job_timeout": Effort.AT_ONCE}


def changes_between(old: Settings, new: Settings) -> dict[str, Effort]:
    """Returns the names of the server's settings that differ, each with what applying it takes."""
    before, after = _values(old), _values(new)
    changed = [name for name, value in after.items() if before.get(name, value) != value]
    efforts = {name: _EFFORTS.get(name, Effort.REOPEN) for name in changed if name not in _CLIENT_KEYS}
    if bool(old.section("local").tiers) != bool(new.section("local").tiers):
        efforts["local.tiers"] = Effort.NEW_ARENA  # Objects have room for a header only if there are tiers.
    return efforts


def _values(settings: Settings) -> dict[str, Any]:
    values = {key: value for key, value in settings if key in (*_CORE_KEYS_OF_TIERS, "job_timeout")}
    for name in ("local", *settings.section("local").tiers):
        values |= {f"{name}.{key}": value for key, value in settings.section(name)}
    return values


@dataclass
class ReloadReport:
    """What a reload did. Its fields are the JSON of `kvpool reload`."""

    file: str | None
    applied: list[str]
    """The names of the settings that changed."""
    need_restart: list[str]
    memory: int
    tiers: list[str]
    kept: int
    """The objects in memory afterwards."""
    evicted: int
    warnings: list[str] = field(default_factory=list)

    def sentences(self) -> Iterator[str]:
        if self.applied:
            below = f", over {' and '.join(self.tiers)}" if self.tiers else ""
            yield f"Applied {', '.join(self.applied)}."
            yield f"The node server has {format_size(self.memory)} of memory{below}."
            yield f"It kept {self.kept:,} objects in memory, and evicted {self.evicted:,}."
        elif not self.need_restart:
            yield f"{self.file or 'The reload'} changes none of the node server's settings."
        if self.need_restart:
            yield f"Only a restart of the node server applies {', '.join(self.need_restart)}."
        yield from self.warnings
