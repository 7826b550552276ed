"""`kvpool serve` and `kvpool stop`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.config import Settings, load_settings
from kvpool.server.launch import LOG_FORMAT
from kvpool.tools.node_server import run_server, stop_server

Socket = Annotated[Path | None, typer.Option(help="Overrides local.socket.")]


def serve(file: ConfigFile = None, socket: Socket = None) -> None:
    """Run the node server in the foreground. SIGTERM or Ctrl-C flushes its tiers and ends it."""
    settings = _settings(file, socket)
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT, force=True)
    run_server(settings)


def stop(file: ConfigFile = None, socket: Socket = None, as_json: AsJson = False) -> None:
    """Flush the node server's tiers and end it."""
    settings = _settings(file, socket)
    path = settings.section("local").socket
    pid = stop_server(settings)
    text = (
        f"Stopped the node server at {path} (pid {pid})." if pid else f"No node server is running at {path}."
    )
    print(json.dumps({"stopped": pid is not None, "pid": pid, "socket": str(path)}) if as_json else text)


def _settings(file: Path | None, socket: Path | None) -> Settings:
    return load_settings(file, {"local": {"socket": socket}} if socket else {})
