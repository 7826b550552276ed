"""Starts a detached node server for a client that found none.

The client takes the server's lock and hands it down, so of many clients only one starts a process. Settings
go in through a pipe, since they may hold passwords, and the outcome comes back through another.
"""

import json
import logging
import os
import shlex
import subprocess
import sys
from contextlib import suppress

from kvpool.config import Settings, format_size
from kvpool.config.mistakes import warn_of_unused_cluster
from kvpool.errors import ConfigError, KVPoolError, StoreError
from kvpool.server import arena, endpoint, host_memory, membership
from kvpool.server.settings import LocalSettings, default_socket
from kvpool.store import check_store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

START_SECONDS = 60.0
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def stop_command(local: LocalSettings) -> str:
    if local.socket == default_socket():
        return "kvpool stop"
    return f"kvpool stop --socket {shlex.quote(str(local.socket))}"


def check(settings: Settings) -> None:
    """Raises what `start` would for settings that cannot work. They do not matter if a server is running."""
    local: LocalSettings = settings.section("local")
    if not local.autostart or membership.read(local.socket) or endpoint.is_listening(local.socket):
        return
    endpoint.prepare(local)
    arena.check(local, host_memory.huge_pages_free())
    for name in local.tiers:
        check_store(settings, name)


def start(settings: Settings, by_tool: bool = False) -> bool:
    """Starts a server, and returns True once it listens. Returns False at once if another has the lock."""
    local: LocalSettings = settings.section("local")
    if joined := membership.read(local.socket):
        raise StoreError(
            f"This node has joined a cluster, and its server at {local.socket} is not running. Start it with "
            f"`{joined.command}`, or run `{stop_command(local)} --leave` to let engines start their own."
        )
    lock = endpoint.take_lock(local)
    if lock is None:
        return False
    warn_of_unused_cluster(settings)
    log_path = endpoint.with_suffix_added(local.socket, ".log")
    with os.fdopen(lock):
        with suppress(FileNotFoundError):
            log_path.replace(endpoint.with_suffix_added(log_path, ".old"))
        with os.fdopen(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)) as file:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvpool.server", str(lock)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                pass_fds=[lock],
                start_new_session=True,
                # A thread pool per core for linear algebra would be started and never used.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
    given = {
        **settings.given,
        "local": local.model_dump(mode="json", exclude={"tier_wait"} - local.model_fields_set)
        | {"tenants": {salt: rule.quota for salt, rule in local.tenants.items()}}
        | ({"shrink_tiers": False} if by_tool else {}),
    }
    try:
        answer, _ = process.communicate(json.dumps(given, default=str).encode(), START_SECONDS)
        outcome = json.loads(answer)
    except (subprocess.TimeoutExpired, ValueError):
        raise StoreError(f"The node server did not start. Its log is {log_path}.") from None
    if "error" in outcome:
        raise (ConfigError if outcome["bad_settings"] else StoreError)(outcome["error"])
    log.info(
        "Started a kvpool node server (pid %d) with %s of memory. It outlives this process%s. "
        "To stop it, run `%s`. Its log is %s.",
        outcome["pid"],
        format_size(local.memory),
        f", and exits after {local.idle_timeout:g} s without a client" if local.idle_timeout else "",
        stop_command(local),
        log_path,
    )
    return True


def run_detached(lock: int) -> None:
    """Runs the server in the process that `start` made, and reports the outcome of its start on stdout."""
    from kvpool.server.server import run

    os.set_inheritable(lock, False)
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    # Whatever a tier's library prints goes to the log.
    outcome = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def report(**fields: object) -> None:
        with suppress(OSError, ValueError), outcome:
            json.dump(fields, outcome)

    try:
        run(Settings.of(json.load(sys.stdin)), lock, autostarted=True, ready=lambda: report(pid=os.getpid()))
    except KVPoolError as error:
        log.error("%s", error)
        report(error=str(error), bad_settings=isinstance(error, ConfigError))
        os._exit(1)
