"""A Mooncake client in a process of its own, which shares the staging memory.

Mooncake holds the GIL while it connects and closes, spins for a minute on a node that does not answer, and
lets a failed transfer go on writing. In another process none of that reaches the engine, and a kill ends it.

Any thread may call; each call has one socket to itself. A thread of this module reads the process's log.
"""

import os
import queue
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from kvpool.backend import hide_secrets
from kvpool.errors import StoreError
from kvpool_backends.mooncake import session
from kvpool_backends.mooncake.clients import MooncakeClient

CHANNELS = 8
"""More than the transfers that run at once, so that a lookup finds one free."""
SIGN_OFF_SECONDS = 3.0
MAX_ERRORS = 2
"""The first errors in Mooncake's log name a cause. The rest follow from it."""


class ChildProcessClient(MooncakeClient):
    """Starts a child process that runs a `MooncakeSession`, and forwards calls to it."""

    def __init__(self, environment: Mapping[str, str], descriptors: Sequence[int]) -> None:
        """Starts the process, which inherits `descriptors`.

        A call to its `start` then sets the session up.
        """
        pairs = [socket.socketpair() for _ in range(CHANNELS)]
        theirs = [pair[1].fileno() for pair in pairs]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", session.__file__, *map(str, (os.getpid(), *theirs))],
                env={**environment, "OPENBLAS_NUM_THREADS": "1"},  # Or NumPy starts a thread per core.
                pass_fds=(*theirs, *descriptors),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,  # An interrupt at the terminal is the engine's to handle.
            )
        finally:
            for pair in pairs:
                pair[1].close()
        self._channels: queue.LifoQueue[Connection] = queue.LifoQueue()
        for pair in pairs:
            self._channels.put(Connection(pair[0].detach()))
        self._errors: list[str] = []
        self.name = ""
        self._reader = threading.Thread(target=self._read_log, name="kvpool-mooncake-log", daemon=True)
        self._reader.start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        channel = self._channels.get()
        try:
            channel.send((method, arguments))
            if timeout is not None and not channel.poll(timeout):
                self.kill()
                raise StoreError(f"Mooncake's client did not {method} within {timeout:g} s")
            result, problem, tainted = channel.recv()
        except (EOFError, OSError):
            self.kill()
            raise StoreError(f"Mooncake's client ended with status {self._process.returncode}") from None
        finally:
            self._channels.put(channel)
            if self._process.returncode is not None:
                self._close_channels()
        if tainted:
            self.kill()
        if problem:
            raise StoreError(problem)
        return result

    def kill(self) -> None:
        """Kills the process and waits for it, so that it touches no memory and sends nothing afterwards."""
        self._process.kill()
        self._process.wait()
        self._close_channels()

    def disconnect(self) -> None:
        self.close()

    def close(self) -> None:
        """Ends the process, after letting its session sign off from the cluster."""
        if self._close_channels():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SIGN_OFF_SECONDS)
        self.kill()

    def errors(self) -> list[str]:
        """Returns the first errors that the process logged. The process must have ended."""
        self._reader.join(1)
        return self._errors

    def _close_channels(self) -> bool:
        """Closes the channels that no call is using, and returns whether there were any.

        A call on a closed channel fails at once. Garbage collection would close them late, because the
        tracebacks of failed calls refer to this object.
        """
        idle = []
        with suppress(queue.Empty):
            while True:
                idle.append(self._channels.get_nowait())
        for channel in idle:
            channel.close()
            self._channels.put(channel)
        return bool(idle)

    def _read_log(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for raw in lines:
                line = re.sub(r"\w+://\S+", lambda url: hide_secrets(url[0]), raw.decode(errors="replace"))
                if "MC_LOG_LEVEL" in os.environ:
                    sys.stderr.write(line)
                if re.match(r"[EF]\d{4} ", line) and len(self._errors) < MAX_ERRORS:
                    self._errors.append(line.partition("] ")[2].strip())
