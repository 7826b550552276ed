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
from dataclasses import asdict, replace

from kvpool.config import Settings, format_size
from kvpool.config.loading import read_again, settings_from
from kvpool.config.mistakes import warn_of_unused_cluster
from kvpool.config.source import SettingsSource, merge
from kvpool.errors import ConfigError, KVPoolError, StoreError
from kvpool.server import arena, endpoint, host_memory, membership
from kvpool.server.settings import LocalSettings, default_socket
from kvpool.store import check_store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

START_SECONDS = 60.0
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
_SOURCE = "source"
"""The one key of what a server reads at its start. Release 0.1.0 sends plain settings instead."""


def stop_command(local: LocalSettings) -> str:
    return f"kvpool stop{socket_option(local)}"


def socket_option(local: LocalSettings) -> str:
    return "" if local.socket == default_socket() else f" --socket {shlex.quote(str(local.socket))}"


def as_they_are_now(settings: Settings) -> Settings:
    """Returns the settings with their file read again, or unchanged if that can no longer be used."""
    socket = {"local": {"socket": str(settings.section("local").socket)}}
    try:
        return settings_from(read_again(settings.source).with_inline(socket))
    except ConfigError as error:
        log.warning_once("%s kvpool keeps the settings that it read at its start.", error)
        return settings_from(settings.source.with_inline(socket))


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
    settings = as_they_are_now(settings)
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
    source = settings.source
    if by_tool:  # As if the file said so, which makes it last until the first reload.
        source = replace(source, from_file=merge(source.from_file, {"local": {"shrink_tiers": False}}))
    given = {_SOURCE: asdict(source)}
    try:
        answer, _ = process.communicate(json.dumps(given, default=str).encode(), START_SECONDS)
        outcome = json.loads(answer)
    except (subprocess.TimeoutExpired, ValueError):
        raise StoreError(f"The node server did not start. Its log is {log_path}.") from None
    if "error" in outcome:
        raise (ConfigError if outcome["bad_settings"] else StoreError)(outcome["error"])
    log.info(
        "Started a kvpool node server (pid %d), which keeps this machine's pool in %s of shared memory. It "
        "outlives this process%s. To stop it, run `%s`. Its log is %s.",
        outcome["pid"],
        format_size(outcome["memory"]),
        f", and exits after {idle:g} s without a client"
        if (idle := settings.section("local").idle_timeout)
        else "",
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
        given = json.load(sys.stdin)
        settings = settings_from(SettingsSource(**given[_SOURCE])) if _SOURCE in given else Settings.of(given)
        memory = settings.section("local").memory
        run(settings, lock, autostarted=True, ready=lambda: report(pid=os.getpid(), memory=memory))
    except KVPoolError as error:
        log.error("%s", error)
        report(error=str(error), bad_settings=isinstance(error, ConfigError))
        os._exit(1)
