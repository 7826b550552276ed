"""The options that subcommands share."""

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvpool.config import load_settings
from kvpool.errors import ConfigError
from kvpool.server.admin_settings import checked_token

if TYPE_CHECKING:
    from kvpool.admin.operations import PoolAccess

TOKEN_VARIABLE = "KVPOOL_ADMIN_TOKEN"

ConfigFile = Annotated[
    Path | None, typer.Option("--config", "-c", help="The YAML settings file. Default: $KVPOOL_CONFIG.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help=f"Act through a node server's admin API, with ${TOKEN_VARIABLE} or the settings' token.",
    ),
]


def reach_pool(file: Path | None, server: str | None, may_start: bool = False) -> "closing[PoolAccess]":
    """Returns the pool that the options name.

    With `may_start`, it starts a node server that has tiers. Any other would have nothing to act on.
    """
    from kvpool.admin.operations import OwnPool  # Commands that act on no pool start faster without it.

    if server is None:
        settings = load_settings(file)
        return closing(OwnPool(settings, may_start and bool(settings.tiers_below)))
    from kvpool.admin.client import RemotePool  # Only this needs an HTTP library.

    if not server.strip():  # As from a variable that is not set. It must not mean this machine.
        raise ConfigError("--server is empty. Leave it out to act on this machine's pool.")
    if token := os.environ.get(TOKEN_VARIABLE):
        return closing(RemotePool(server, checked_token(token, TOKEN_VARIABLE)))
    admin = load_settings(file).section("local").admin
    if not (admin.token or admin.token_file):
        raise ConfigError(f"--server needs a token. Set {TOKEN_VARIABLE}, or local.admin.token_file.")
    return closing(RemotePool(server, admin.read_token()))
