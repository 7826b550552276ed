"""What `kvpool serve`, `kvpool reload` and `kvpool stop` do."""

import json
import time
from contextlib import closing
from enum import Enum, auto
from pathlib import Path
from typing import Any, NoReturn

from kvpool.config import Settings
from kvpool.config.mistakes import warn_of_unused_cluster
from kvpool.errors import StoreError, UnsupportedError
from kvpool.server import arena, endpoint, host_memory, launch, membership
from kvpool.server.calls import decode_answer, encode_call
from kvpool.server.client_socket import ClientSocket, NoServerError, ServerGoneError
from kvpool.server.membership import Membership
from kvpool.server.protocol import HEARTBEATS_PER_TIMEOUT, HelloMessage, Opcode
from kvpool.server.settings import LocalSettings
from kvpool.store import check_store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_EXIT_SECONDS = 30.0
_RELOAD_SILENCE_SECONDS = 60.0


class _ServerState(Enum):
    ABSENT = auto()
    """There is none, or it is starting or ending."""
    AUTOSTARTED = auto()
    SERVING = auto()
    """Somebody ran it, or it is frozen."""


def run_server(settings: Settings, joining: Membership | None = None) -> NoReturn:
    """Runs a node server in this process, once any earlier one has ended.

    Raises if one is serving, except that a server which joins a cluster replaces one that an engine started.
    """
    from kvpool.server.server import run

    local: LocalSettings = settings.section("local")
    if settings.backend != "local":
        log.warning("The backend is %s, so engines with these settings bypass this server.", settings.backend)
    if joining:  # Settings that can never work must not cost the engines the pool that they have.
        arena.check(local, host_memory.huge_pages_free())
        for name in local.tiers:
            check_store(settings, name)
    else:
        warn_of_unused_cluster(settings)
    # A server keeps its lock while it flushes, and while the kernel takes its memory back.
    give_up = time.monotonic() + local.flush_timeout + _EXIT_SECONDS
    while (lock := endpoint.take_lock(local)) is None:
        state, is_late = _state_of_server(local.socket, settings.timeout), time.monotonic() > give_up
        if joining and state is _ServerState.AUTOSTARTED and not is_late:
            log.info("An engine has started a node server outside the cluster. This one takes its place.")
            membership.write(local.socket, joining)  # First, or the engine would start another.
            stop_server(settings)
        elif state is not _ServerState.ABSENT or is_late:
            raise StoreError(
                f"A node server is running at {local.socket} already. `{launch.stop_command(local)}` ends it."
            )
        time.sleep(0.05)
    if not joining and (earlier := membership.read(local.socket)):
        log.warning("Without --join, this node leaves the cluster at %s.", earlier.master)
    membership.write(local.socket, joining)
    run(settings, lock)


def reload_server(
    socket: Path, path: str | None = None, content: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Has the node server apply the keys of the settings file at `path`, or else read its own file again."""
    hello = HelloMessage("reload", heartbeat=_RELOAD_SILENCE_SECONDS / HEARTBEATS_PER_TIMEOUT)
    deadline = time.monotonic() + _RELOAD_SILENCE_SECONDS
    with closing(ClientSocket(socket, hello, deadline)) as connection:
        if "reload" not in connection.welcome.calls:
            raise UnsupportedError(f"The node server at {socket} is too old to reload. Restart it instead.")
        request = encode_call("reload", {"path": path, "content": content})
        return dict(decode_answer(connection.call(Opcode.CALL, request, deadline)))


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


def _state_of_server(path: Path, timeout: float) -> _ServerState:
    deadline = time.monotonic() + timeout
    try:
        with closing(ClientSocket(path, HelloMessage("serve"), deadline)) as connection:
            status = json.loads(connection.call(Opcode.STATUS, b"", deadline))
    except (NoServerError, ServerGoneError):
        return _ServerState.ABSENT
    except StoreError:
        return _ServerState.SERVING
    return _ServerState.AUTOSTARTED if status["autostarted"] else _ServerState.SERVING
