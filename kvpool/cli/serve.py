"""`kvpool serve` and `kvpool stop`."""

import json
import logging
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.config import Settings, load_settings
from kvpool.errors import StoreError
from kvpool.server import endpoint, launch
from kvpool.server.client_socket import ClientSocket, NoServerError, ServerGoneError
from kvpool.server.protocol import HelloMessage, Opcode
from kvpool.server.settings import LocalSettings
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

Socket = Annotated[Path | None, typer.Option(help="Overrides local.socket.")]

_EXIT_SECONDS = 30.0


def serve(file: ConfigFile = None, socket: Socket = None) -> None:
    """Run the node server in the foreground. SIGTERM or Ctrl-C flushes its tiers and ends it."""
    from kvpool.server.server import run

    settings = _settings(file, socket)
    local: LocalSettings = settings.section("local")
    logging.basicConfig(level=logging.INFO, format=launch.LOG_FORMAT, force=True)
    if settings.backend != "local":
        log.warning("The backend is %s, so engines with these settings bypass this server.", settings.backend)
    # A server keeps its lock while it flushes, and while the kernel takes its memory back.
    give_up = time.monotonic() + local.flush_timeout + _EXIT_SECONDS
    while (lock := endpoint.take_lock(local)) is None:
        if _is_serving(local.socket, settings.timeout) or time.monotonic() > give_up:
            raise StoreError(
                f"A node server is running at {local.socket} already. `{launch.stop_command(local)}` ends it."
            )
        time.sleep(0.05)
    run(settings, lock)


def stop(file: ConfigFile = None, socket: Socket = None, as_json: AsJson = False) -> None:
    """Flush the node server's tiers and end it."""
    settings = _settings(file, socket)
    path = settings.section("local").socket
    pid = None
    with suppress(NoServerError):
        deadline = time.monotonic() + settings.timeout
        with closing(ClientSocket(path, HelloMessage("stop"), deadline)) as connection:
            pid = connection.welcome.pid
            connection.call(Opcode.STOP, b"", deadline)
            # This connection closes with the server's process.
            if not connection.poll(connection.welcome.settings["local"]["flush_timeout"] + _EXIT_SECONDS):
                raise StoreError(f"The node server at {path} (pid {pid}) has not ended yet.")
    text = (
        f"Stopped the node server at {path} (pid {pid})." if pid else f"No node server is running at {path}."
    )
    print(json.dumps({"stopped": pid is not None, "pid": pid, "socket": str(path)}) if as_json else text)


def _is_serving(path: Path, timeout: float) -> bool:
    """A frozen server counts, and one that is starting or ending does not."""
    try:
        ClientSocket(path, HelloMessage("serve"), time.monotonic() + timeout).close()
    except StoreError as error:
        return not isinstance(error, NoServerError | ServerGoneError)
    return True


def _settings(file: Path | None, socket: Path | None) -> Settings:
    return load_settings(file, {"local": {"socket": socket}} if socket else {})
