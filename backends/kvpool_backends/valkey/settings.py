"""The `valkey` section."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator

from kvpool.backend import Url
from kvpool.config import Seconds, SettingsSection

SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")


class ValkeySettings(SettingsSection):
    """The settings of the valkey store."""

    url: Url = Field(
        "",
        description="`valkey://[[user]:password@]host[:port][/db]`; `valkeys://` for TLS, `unix://` for a "
        "socket, and `redis://` and `rediss://` alike. In a cluster, any one node. Required.",
    )
    password: SecretStr | None = Field(None, description="The password, where the URL has none.")
    expiry: Annotated[Seconds, Field(ge=0.001)] | None = Field(
        None, description="An object goes this long after it was last written or read. Unset: never."
    )

    @field_validator("url")
    @classmethod
    def _well_formed(cls, url: str) -> str:
        """Checks the URL. The messages quote nothing, since any part of a bad URL may be the password."""
        scheme, found, rest = url.strip().partition("://")
        if not found or scheme.lower() not in SCHEMES:
            raise ValueError(f"it must start with {', '.join(f'{name}://' for name in SCHEMES)}")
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
