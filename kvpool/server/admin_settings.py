"""The `local.admin` section of the settings, and the token that guards the admin API."""

import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from kvpool.config import Count, SettingsSection
from kvpool.config.files import read_capped
from kvpool.errors import ConfigError

MIN_TOKEN_LENGTH, MAX_TOKEN_LENGTH = 16, 1024
_REMEDY = "Make one with `openssl rand -hex 32`."


class AdminSettings(SettingsSection):
    """The settings of the node server's HTTP admin API."""

    port: Annotated[Count, Field(le=65535)] | None = Field(
        None, description="Serve the admin API on this port. Unset: the API is off."
    )
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    token_file: Path | None = Field(None, description="A file with the token that every request must carry.")
    token: SecretStr | None = Field(None, description="The token itself, in place of `token_file`.")
    cert_file: Path | None = Field(
        None, description="A PEM certificate chain. With it, the API speaks HTTPS."
    )
    key_file: Path | None = Field(
        None, description="The certificate's private key, unless `cert_file` has that too."
    )

    @field_validator("token_file", "cert_file", "key_file", mode="before")
    @classmethod
    def _absolute(cls, given: object) -> Path:
        if not isinstance(given, str | Path) or not str(given).strip() or "\0" in str(given):
            raise ValueError("it must be the path of a file")
        return Path(os.path.abspath(os.path.expanduser(given)))

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        if self.port and (self.token is None) == (self.token_file is None):
            raise ValueError(f"it needs either token_file or token. {_REMEDY}")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self

    def read_token(self) -> str:
        """No engine calls this, so one that shares these settings needs no access to the file."""
        if self.token_file:
            return _read_token_file(self.token_file)
        return checked_token(self.token.get_secret_value() if self.token else "", "local.admin.token")


def _read_token_file(path: Path) -> str:
    try:
        text = read_capped(path, 2 * MAX_TOKEN_LENGTH).decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigError(f"Cannot read the admin token in {path}: {error.strerror}.") from None
    return checked_token(text, f"The token in {path}")


def checked_token(text: str, subject: str) -> str:
    token = text.strip()
    if not (token.isascii() and token.isprintable()):
        raise ConfigError(f"{subject} must be one line of ASCII, saved as UTF-8. {_REMEDY}")
    if not MIN_TOKEN_LENGTH <= len(token) <= MAX_TOKEN_LENGTH:
        raise ConfigError(
            f"{subject} must have {MIN_TOKEN_LENGTH} to {MAX_TOKEN_LENGTH:,} characters. {_REMEDY}"
        )
    return token
