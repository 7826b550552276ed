"""Keeps Mooncake's master running. Everything here runs on the main thread."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kvpool.errors import ConfigError, KVPoolError, StoreError
from kvpool.remote.child_process import NO_GPUS
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.memory import libc
from kvpool.utils.threads import Backoff
from kvpool_backends.mooncake.cluster.figures import read_page
from kvpool_backends.mooncake.cluster.master_command import MasterCommand

PROBE_SECONDS = 1.0
HUNG_PROBES = 10
"""A restart empties the cluster, so only a master that fails so many probes in a row is taken for hung."""
START_SECONDS = 60.0
STOP_SECONDS = 5.0
_POLL_SECONDS = 0.05
_STEADY_SECONDS = 60.0
_PR_SET_PDEATHSIG = 1
_NO_LIBRARY = 127

log = RateLimitedLogger(__name__)


class MasterSupervisor:
    """Starts the master, starts it again when it dies or hangs, and takes it along when this process ends."""

    def __init__(self, command: MasterCommand) -> None:
        self._command = command
        self._stopping = False
        self._nodes: set[str] = set()

    def run(self, ready: Callable[[], None]) -> None:
        """Returns after SIGTERM or SIGINT. Raises if the first start fails, and retries any later one."""
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, self._request_stop)
        backoff, has_served = Backoff(0.1, 10.0), False
        while not self._stopping:
            started, process = time.monotonic(), None
            try:
                process = self._spawn()
                self._await_start(process)
                if not self._stopping:
                    self._announce()
                    if not has_served:
                        ready()
                    has_served = True
                    self._watch(process)
            except KVPoolError as error:
                if not has_served:
                    raise
                log.error("%s It is started again, and the cluster starts empty.", error)
            finally:
                if process:
                    self._end(process)
            if time.monotonic() - started > _STEADY_SECONDS:
                backoff.reset()
            self._pause(backoff.next_pause())
        log.info("The master has stopped.")

    def _request_stop(self, *_: object) -> None:
        self._stopping = True

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._command.check_ports()
        self._nodes = set()
        try:
            return subprocess.Popen(
                self._command.arguments,
                env=os.environ | NO_GPUS,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Or Ctrl-C would reach it first, and look like a crash.
                preexec_fn=partial(_die_with, os.getpid()),
            )
        except OSError as error:
            raise ConfigError(f"Cannot run {self._command.arguments[0]}: {error.strerror}.") from None

    def _await_start(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._stopping and not self._answers():
            if process.poll() == _NO_LIBRARY:
                raise ConfigError(
                    "Mooncake's master lacks the library named above. On Debian and Ubuntu: apt-get install "
                    "libibverbs1 libcurl4 libnuma1. Without a GPU, use mooncake-transfer-engine-non-cuda."
                )
            if process.returncode is not None:
                raise StoreError(f"The master {_ending(process)} as it started; its own message is above.")
            if time.monotonic() > deadline:
                raise StoreError(f"The master has not started within {START_SECONDS:g} s.")
            self._pause(_POLL_SECONDS)

    def _announce(self) -> None:
        command = self._command
        place = "every interface" if command.on_all_interfaces else command.host
        log.info(
            "The master listens on %s, on port %d, with metrics on %d. "
            "On each node, run `kvpool serve --join %s`.",
            place,
            command.port,
            command.metrics_port,
            f"{socket.gethostname()}:{command.port}" if command.on_all_interfaces else command.address,
        )

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        """Returns when told to stop, and raises when the master has died or hangs."""
        failures = 0
        while not self._stopping:
            if process.poll() is not None:
                raise StoreError(f"The master {_ending(process)}.")
            due = time.monotonic() + PROBE_SECONDS
            failures = 0 if self._answers() else failures + 1
            if failures == HUNG_PROBES:
                raise StoreError(f"The master has not answered for {failures * PROBE_SECONDS:g} s.")
            self._pause(due - time.monotonic(), lambda: process.poll() is not None)

    def _answers(self) -> bool:
        """Probes both ports, and logs the nodes that came or went. Their list needs the master's lock."""
        host = self._command.local_host
        try:
            nodes = set(
                read_page(host, self._command.metrics_port, "/get_all_segments", PROBE_SECONDS).split()
            )
            socket.create_connection((host, self._command.port), PROBE_SECONDS).close()
        except OSError:
            return False
        for node in sorted(nodes ^ self._nodes):
            log.info("The node %s has %s.", node, "joined" if node in nodes else "left")
        self._nodes = nodes
        return True

    def _pause(self, seconds: float, is_over: Callable[[], bool] = lambda: False) -> None:
        end = time.monotonic() + seconds
        while not (self._stopping or is_over()) and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        if self._stopping:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
        process.kill()
        process.wait()


def _die_with(parent: int) -> None:
    """Runs in the child. A master that outlived its supervisor would keep the ports from the next."""
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _ending(process: subprocess.Popen[bytes]) -> str:
    code = process.returncode
    return (
        f"was ended by signal {-code} ({signal.strsignal(-code)})"
        if code < 0
        else f"exited with status {code}"
    )
