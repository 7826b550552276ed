"""Runs a store's client library in a process of its own, which shares the staging memory.

A library may hold the GIL while it waits, crash, or go on writing after a call has failed. In another process
none of that reaches the engine, and a kill ends it. `child_server.py` is that process's end.

Any thread may call; each call has one socket to itself. A thread of this module reads the process's log.
"""

import ctypes
import os
import queue
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from kvpool.backend import hide_secrets
from kvpool.errors import StoreError
from kvpool.remote import child_server

SPARE_CHANNELS = 8
"""Beyond the transfers that run at once, so that a lookup finds one free."""
SIGN_OFF_SECONDS = 3.0
WATCH_SECONDS = 0.05
MAX_ERRORS = 2
"""The first errors in a library's log name a cause. The rest follow from it."""
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
"""For the environment of a child that needs no GPU. A library that sees one may take memory on it."""


class ChildProcess:
    """Starts a child process, and forwards calls to the `SERVER` that a script defines."""

    def __init__(
        self,
        library: str,
        script: str,
        environment: Mapping[str, str],
        descriptors: Sequence[int],
        transfers: int,
        shows_log: bool = False,
    ) -> None:
        """The process inherits `descriptors`, and takes so many `transfers` at once."""
        self._library, self._shows_log = library, shows_log
        pairs = [socket.socketpair() for _ in range(transfers + SPARE_CHANNELS)]
        theirs = [pair[1].fileno() for pair in pairs]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", child_server.__file__, script, *map(str, (os.getpid(), *theirs))],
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
        self._abandoned: list[Connection] = []
        """The channels of calls that were given up on, whose answers may still come."""
        self._errors: list[str] = []
        self._reader = threading.Thread(
            target=self._read_log, name=f"kvpool-{library.lower()}-log", daemon=True
        )
        self._reader.start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self,
        method: str,
        *arguments: Any,
        timeout: float | None = None,
        watch: Callable[[], None] | None = None,
    ) -> Any:
        """Returns the method's result, or raises `StoreError`. After `timeout` the process is killed.

        `watch` is called now and then during the wait, and may raise to give up. The method then goes on, so
        the caller must have the process closed before it uses the call's buffers again.
        """
        channel, is_answered = self._channels.get(), False
        try:
            channel.send((method, arguments))
            self._await_answer(channel, method, timeout, watch)
            result, problem, tainted = channel.recv()
            is_answered = True
        except (EOFError, OSError):
            self.kill()
            raise StoreError(
                f"{self._library}'s client ended with status {self._process.returncode}"
            ) from None
        finally:
            (self._channels.put if is_answered else self._abandoned.append)(channel)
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

    def close(self) -> None:
        """Ends the process, after letting its client sign off from the store."""
        if self._close_channels():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SIGN_OFF_SECONDS)
        self.kill()

    def errors(self) -> list[str]:
        """Returns the first errors that the process logged in glog's format. It must have ended."""
        self._reader.join(1)
        return self._errors

    def _await_answer(
        self, channel: Connection, method: str, timeout: float | None, watch: Callable[[], None] | None
    ) -> None:
        started = time.monotonic()
        while (watch or timeout) and not channel.poll(WATCH_SECONDS):
            if timeout and time.monotonic() - started > timeout:
                self.kill()
                raise StoreError(f"{self._library}'s client did not {method} within {timeout:g} s")
            if watch:
                watch()

    def _close_channels(self) -> bool:
        """Closes the channels that no call is using, and returns whether there were any.

        A call on a closed channel fails at once. Garbage collection would close them late, because the
        tracebacks of failed calls refer to this object.
        """
        idle = []
        with suppress(IndexError):
            while True:
                idle.append(self._abandoned.pop())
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
                if self._shows_log:
                    sys.stderr.write(line)
                if re.match(r"[EF]\d{4} ", line) and len(self._errors) < MAX_ERRORS:
                    self._errors.append(line.partition("] ")[2].strip())


def address_of(buffer: memoryview) -> int:
    """Returns where a buffer lies in this process."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
