"""The `valkey` section."""

import re
from contextlib import suppress
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from kvpool.backend import Url
from kvpool.config import Seconds, SettingsSection

SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")
SENTINEL_PORT = 26379


def parse_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of a Sentinel. The message quotes nothing, as it may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(f"//{address.strip()}")
        if parts.hostname and parts.netloc == address.strip() and not re.search(r"[@\s]", parts.netloc):
            return parts.hostname, parts.port or SENTINEL_PORT
    raise ValueError("write each as host:port. TLS and its options come from valkey.url")


class SentinelSettings(SettingsSection):
    """How to ask the Sentinel that `valkey.url` names for the primary."""

    primary: str = Field(min_length=1, description="The name under which the Sentinels watch the primary.")
    others: tuple[str, ...] = Field(
        (), description="More Sentinels as `host:port`, for when the first is down."
    )
    username: str | None = Field(None, description="The Sentinels' ACL user, with `password`.")
    password: SecretStr | None = Field(
        None, description="The Sentinels' password. Unset: none, or the primary's if they ask for one."
    )

    @field_validator("others", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        return [item for item in value.split(",") if item.strip()] if isinstance(value, str) else value

    @field_validator("others")
    @classmethod
    def _addresses(cls, addresses: tuple[str, ...]) -> tuple[str, ...]:
        for address in addresses:
            parse_address(address)
        return addresses


class ValkeySettings(SettingsSection):
    """The settings of the valkey store."""

    url: Url = Field(
        "",
        description="`valkey://[[user]:password@]host[:port][/db]`; `valkeys://` for TLS, `unix://` for a "
        "socket, and `redis://` and `rediss://` alike. In a cluster, any one node; with `sentinel`, a "
        "Sentinel. Required.",
    )
    password: SecretStr | None = Field(None, description="The password, where the URL has none.")
    expiry: Annotated[Seconds, Field(ge=0.001)] | None = Field(
        None,
        description="Valkey removes an object this long after it was last written or read. Unset: never.",
    )
    sentinel: SentinelSettings | None = Field(
        None,
        description="The keys `primary`, `others`, `username` and `password`, for when `url` names a "
        "Sentinel.",
    )

    @model_validator(mode="after")
    def _sentinel_is_on_the_network(self) -> Self:
        if self.sentinel and self.url.startswith("unix:"):
            raise ValueError("with sentinel, url must name a host and not a socket")
        return self

    @field_validator("url")
    @classmethod
    def _well_formed(cls, url: str) -> str:
        """Checks the URL. The messages quote nothing, since any part of a bad URL may be the password."""
        scheme, found, rest = url.strip().partition("://")
        if not found or scheme.lower() not in SCHEMES:
            hint = "; for Sentinel, also set valkey.sentinel.primary" * ("sentinel" in scheme.lower())
            raise ValueError(f"it must start with {', '.join(f'{name}://' for name in SCHEMES)}{hint}")
        url = f"{scheme.lower()}://{rest}"
        try:
            parts = urlsplit(url)
            if scheme.lower() == "unix":
                sound = bool(parts.path)
            else:
                sound = bool(parts.hostname and parts.port != 0 and re.fullmatch(r"(/\d*)?", parts.path))
        except ValueError:
            sound = False
        if not sound or "#" in url or "@" in parts.query.partition("=")[0]:
            raise ValueError(
                "write it as valkey://host:port/db. "
                "Percent-encode / ? and # in a password, or set valkey.password"
            )
        return url
