"""The `local` section of the settings."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_serializer, field_validator, model_validator

from kvpool.config import Count, Name, Seconds, SettingsSection, Size
from kvpool.config.values import spell, suggest
from kvpool.keys import NAMESPACE_BYTES, tenant_id
from kvpool.server.admin_settings import AdminSettings
from kvpool.server.host_memory import memory_available
from kvpool.utils import plugins

MIN_MEMORY = 2**12
MEMORY_STEP = 2**26

Quota = Annotated[Size, Field(gt=0)]


def default_socket() -> Path:
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    if os.path.isabs(runtime) and os.path.isdir(runtime) and os.stat(runtime).st_uid == os.geteuid():
        return Path(runtime, "kvpool", "node.sock")
    temporary = os.environ.get("TMPDIR", "")
    directory = os.path.abspath(temporary) if os.path.isdir(temporary) else "/tmp"
    return Path(directory, f"kvpool-{os.geteuid()}", "node.sock")


def _default_memory() -> int:
    return max(memory_available() // 8 // MEMORY_STEP, 1) * MEMORY_STEP


class NamespaceRule(SettingsSection):
    """How the server's memory treats one namespace."""

    quota: Quota | None = Field(None, description="The most memory that it may use.")
    expiry: Seconds | None = Field(None, description="Overrides `local.expiry`.")
    pinned: bool = Field(False, description="Other namespaces never evict it, and `local.expiry` skips it.")


class TenantRule(SettingsSection):
    """How the server's memory treats one tenant."""

    quota: Quota = Field(description="The most memory that it may use.")

    @model_validator(mode="before")
    @classmethod
    def _a_size_is_a_quota(cls, given: Any) -> Any:
        return {"quota": given} if isinstance(given, str | int) else given


class LocalSettings(SettingsSection):
    """The settings of the node server and of its clients."""

    socket: Path = Field(
        default_factory=default_socket,
        description="The server's socket. Unset: under `$XDG_RUNTIME_DIR`, else `$TMPDIR` or `/tmp`.",
    )
    autostart: bool = Field(
        True, description="Start a server when none answers. Unset: yes, unless `socket` is set."
    )
    memory: Annotated[Size, Field(ge=MIN_MEMORY)] = Field(
        default_factory=_default_memory,
        description="The pool's size, per node. Unset: an eighth of what the host or container has free, "
        "growing to four times the engines' own caches, up to half.",
    )
    tiers: tuple[Annotated[str, Name], ...] = Field((), description="Stores below memory, nearest first.")
    tier_wait: Seconds = Field(
        0.25, description="How long a lookup with hits in memory waits for a tier. Unset: longer for `s3`."
    )
    backlog: Size | None = Field(
        None, description="Bytes that may wait to be written to each tier. Unset: as much as `memory`."
    )
    shrink_tiers: bool = Field(
        True,
        description="Evict what a tier holds beyond its capacity. Off in a server that a command starts.",
    )
    flush_timeout: Seconds = Field(30.0, description="How long a stopping server writes to its tiers.")
    idle_timeout: Seconds = Field(
        1800.0, description="An autostarted server exits after this long without a client. 0: never."
    )
    expiry: Seconds = Field(0.0, description="Drop from memory what was not used for this long. 0: never.")
    namespaces: dict[str, NamespaceRule] = Field(
        {}, description="`quota`, `expiry` and `pinned`, by the namespace ids that `kvpool status` shows."
    )
    tenant_quota: Quota | None = Field(
        None,
        description="The most memory that each tenant may use, unless `tenants` names it. Unset: no limit.",
    )
    tenants: dict[str, TenantRule] = Field(
        {}, description="A `quota` for each of some tenants, by `cache_salt`."
    )
    tenant_idle: Seconds = Field(
        3600.0, description="A tenant's share is protected until it has been idle this long. 0: no shares."
    )
    pin_memory: Size | None = Field(
        None, description="The most memory that pins may keep, up to 3/4 of `memory`. Unset: a quarter."
    )
    refill: bool = Field(True, description="A server that starts fetches what its predecessor used last.")
    state_dir: Path | None = Field(
        None,
        description="Where pins outlast a reboot. Unset: in a disk tier, or with other tiers under "
        "`$XDG_STATE_HOME`.",
    )
    huge_pages: Annotated[Literal["auto", "off"], Name] = Field(
        "auto", description="`auto` takes reserved huge pages if there are enough, else transparent ones."
    )
    numa: tuple[Annotated[int, Field(ge=0, lt=1024)], ...] | Annotated[Literal["interleave"], Name] = Field(
        (), description="NUMA nodes to spread the memory over, or `interleave` for all. Unset: any."
    )
    socket_mode: str = Field("600", description="The socket's permissions. Any client can read the pool.")
    socket_group: str | None = Field(None, description="The socket's group, by name or number.")
    metrics_port: Annotated[Count, Field(le=65535)] | None = Field(
        None, description="Serve `/metrics` and `/health` on this port. Unset: off."
    )
    metrics_host: str = Field("127.0.0.1", min_length=1, description="The address of `metrics_port`.")
    admin: AdminSettings = AdminSettings.parse({})

    @model_validator(mode="before")
    @classmethod
    def _autostart_follows_socket(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        given = {spell(key): value for key, value in given.items() if value is not None}
        return {"autostart": "socket" not in given} | given

    @property
    def stores_below(self) -> tuple[str, ...]:
        return self.tiers

    @field_validator("socket", mode="before")
    @classmethod
    def _absolute(cls, given: object) -> Path:
        text = re.sub(r"^unix:(//)?", "", str(given)) if isinstance(given, str | Path) else ""
        if "\0" in text or not 0 < len(os.fsencode(Path(text).name)) <= 80:
            raise ValueError("it must be the path of a file whose name has at most 80 bytes")
        return Path(os.path.abspath(os.path.expanduser(text)))

    @field_validator("state_dir", mode="before")
    @classmethod
    def _directory(cls, given: object) -> Path:
        if not isinstance(given, str | Path) or not str(given).strip() or "\0" in str(given):
            raise ValueError("it must be the path of a directory")
        return Path(os.path.abspath(os.path.expanduser(given)))

    @field_validator("tiers", "numa", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        single = isinstance(value, str | int) and spell(value) != "interleave"
        return [item for item in str(value).split(",") if item.strip()] if single else value

    @field_validator("numa", mode="wrap")
    @classmethod
    def _nodes_or_all(cls, value: object, parse: Callable[[object], object]) -> object:
        try:
            return parse(() if spell(value) in ("off", "false", "no") else value)
        except ValueError:
            raise ValueError("it must be node numbers, such as [0, 1], or interleave") from None

    @field_validator("huge_pages", mode="before")
    @classmethod
    def _switch(cls, value: object) -> object:
        return {"false": "off", "no": "off", "true": "auto", "yes": "auto", "on": "auto"}.get(
            spell(value), value
        )

    @field_validator("tiers")
    @classmethod
    def _installed(cls, tiers: tuple[str, ...]) -> tuple[str, ...]:
        stores = plugins.installed("stores").keys() - {"local"}
        for name in tiers:
            if name not in stores:
                raise ValueError(f"{name!r} cannot be a tier; {suggest(name, stores)}")
            if tiers.count(name) > 1:
                raise ValueError(f"{name} is listed twice")
        return tiers

    @field_validator("namespaces")
    @classmethod
    def _ids(cls, rules: dict[str, NamespaceRule]) -> dict[str, NamespaceRule]:
        for name in rules:
            if not re.fullmatch(f"[0-9a-f]{{{2 * NAMESPACE_BYTES}}}", spell(name)):
                raise ValueError(f"{name!r} is not a namespace id; `kvpool status` lists them")
        return {spell(name): rule for name, rule in rules.items()}

    @field_validator("tenants", mode="wrap")
    @classmethod
    def _rules_by_salt(cls, given: object, parse: Callable[[object], Any]) -> dict[str, TenantRule]:
        """A message names a rule by its place, since its salt is a secret."""
        if not isinstance(given, Mapping):
            raise ValueError("it must give a quota for each cache_salt, as in `{acme: {quota: 64GiB}}`")
        rules = parse({f"<entry {number}>": rule for number, rule in enumerate(given.values(), 1)})
        return dict(zip(map(str, given), rules.values(), strict=True))

    @field_serializer("tenants", when_used="json")
    def _hide_salts(self, tenants: dict[str, TenantRule]) -> dict[str, TenantRule]:
        """Whoever knows a salt can hit on that tenant's prompts, so only its id is shown."""
        return {tenant_id(salt).hex(): rule for salt, rule in tenants.items()}

    @field_validator("socket_mode")
    @classmethod
    def _octal(cls, mode: str) -> str:
        match = re.fullmatch(r"(?:0o?)?([67][0-7]{2})", mode.strip())
        if not match:
            raise ValueError(f"{mode!r} is not a mode; write octal digits, such as 660")
        return match[1]
