"""What `kvpool serve` and `kvpool stop` do."""

import time
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.server import endpoint, launch
from kvpool.server.client_socket import ClientSocket, NoServerError, ServerGoneError
from kvpool.server.protocol import HelloMessage, Opcode
from kvpool.server.settings import LocalSettings
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_EXIT_SECONDS = 30.0


def run_server(settings: Settings) -> NoReturn:
    """Runs a node server in this process, once any earlier one has ended. Raises if one is serving."""
    from kvpool.server.server import run

    local: LocalSettings = settings.section("local")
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


def stop_server(settings: Settings) -> int | None:
    """Stops the node server and waits for its exit. Returns its process id, or None if none was running."""
    path, deadline = settings.section("local").socket, time.monotonic() + settings.timeout
    try:
        connection = ClientSocket(path, HelloMessage("stop"), deadline)
    except NoServerError:
        return None
    with closing(connection):
        welcome = connection.welcome
        connection.call(Opcode.STOP, b"", deadline)
        # This connection closes with the server's process.
        if not connection.poll(welcome.settings["local"]["flush_timeout"] + _EXIT_SECONDS):
            raise StoreError(f"The node server at {path} (pid {welcome.pid}) has not ended yet.")
    return welcome.pid


def _is_serving(path: Path, timeout: float) -> bool:
    """Returns True for a server that answers or is frozen, and False for one that is starting or ending."""
    try:
        ClientSocket(path, HelloMessage("serve"), time.monotonic() + timeout).close()
    except StoreError as error:
        return not isinstance(error, NoServerError | ServerGoneError)
    return True
