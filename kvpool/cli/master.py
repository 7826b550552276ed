"""`kvpool master`."""

import logging
from typing import Annotated

import typer

from kvpool.cli.options import ConfigFile
from kvpool.config import load_settings
from kvpool.server.launch import LOG_FORMAT
from kvpool.tools.cluster import MasterOptions, run_master

Host = Annotated[
    str | None,
    typer.Option(
        help="The address to listen on. Default: the master's IP address in the settings, else all."
    ),
]
Port = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=65535,
        help="The port to listen on. Default: the one in the settings, else the store's usual one.",
    ),
]
Flags = Annotated[
    list[str] | None, typer.Argument(metavar="[-- FLAGS]", help="Flags for the store's own master program.")
]


def master(file: ConfigFile = None, host: Host = None, port: Port = None, flags: Flags = None) -> None:
    """Run the cluster's master in the foreground, and restart it if it dies or hangs."""
    settings = load_settings(file)
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT, force=True)
    run_master(settings, MasterOptions(host, port, flags or ()))
