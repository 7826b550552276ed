"""A client's session with one run of the node server: the mapped arena, and the connections.

The client's watcher thread owns the control connection. Any thread may call the rest. The lock guards only
the bookkeeping, so calls run side by side, each on a connection of its own.

After a call times out, an empty lookup is sent on the control connection. Until the server answers it, calls
fail almost at once, so a frozen server does not cost every request a whole timeout.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

import msgspec
import numpy as np

from kvpool.errors import StoreError
from kvpool.keys import Key
from kvpool.server.client_socket import ClientSocket, ServerTimeoutError
from kvpool.server.protocol import HelloMessage, Opcode
from kvpool.store import Arena, Lease
from kvpool.utils.memory import map_file, populate
from kvpool.utils.stats import StatsRecorder

_MAX_IDLE_SOCKETS = 16
_STALLED_WAIT_SECONDS = 0.1


class SessionEnd(Enum):
    """Why a session ended."""

    STOPPED = auto()
    """The server announced that it is stopping."""
    RELOADED = auto()
    """The server is applying new settings, and will take a new session."""
    DISCONNECTED = auto()
    """The server died or was replaced, or the client was closed."""


_ENDS: dict[int, SessionEnd] = {Opcode.STOPPING: SessionEnd.STOPPED, Opcode.RELOADING: SessionEnd.RELOADED}


class ServerSession:
    """Maps one server's arena and calls that server. The arena stays mapped until the last lease ends."""

    def __init__(self, path: Path, hello: HelloMessage, timeout: float, stats: StatsRecorder) -> None:
        self._path, self._hello, self._stats = path, hello, stats
        self._control = ClientSocket(
            path, msgspec.structs.replace(hello, attach=True), time.monotonic() + timeout
        )
        self.welcome = self._control.welcome
        self.cursor = self.welcome.cursor
        try:
            if self._control.arena_fd is None:
                raise OSError("no descriptor came with its answer")
            huge = self.welcome.settings.get("local", {}).get("huge_pages") == "auto"
            self.arena = Arena(map_file(self._control.arena_fd, huge)[: self.welcome.capacity])
        except (OSError, ValueError) as error:
            self._control.close()
            raise StoreError(f"Cannot map the memory of the node server at {path}: {error}.") from None
        self._control.drop_arena_fd()
        self.warm = threading.Event()
        self._answering = threading.Event()
        self._answering.set()
        self._lock = threading.Lock()
        self._idle: list[ClientSocket] = []
        self._users = 1  # the watcher, and each connection in use
        self._ended = False

    def watch(self, prefault: bool) -> SessionEnd:
        """Handles the server's notifications until the session ends, and returns why it did."""
        try:
            with suppress(StoreError, OSError):
                while True:
                    self._control.poll(None)
                    notification = self._receive_notification()
                    if notification == Opcode.WARM:
                        notification = self._prefault(prefault)
                    if notification in _ENDS:
                        return _ENDS[notification]
            return SessionEnd.DISCONNECTED
        finally:
            with self._lock:
                self._ended = True
                idle, self._idle = self._idle, []
            for connection in (*idle, self._control):
                connection.close()
            self._drop_user()

    def _receive_notification(self) -> int:
        notification, _ = self._control.receive(time.monotonic() + 1)
        if notification == Opcode.OK:
            with self._lock:
                self._stats.set("breaker_open", 0)
                self._answering.set()
        return notification

    def _prefault(self, prefault: bool) -> int:
        for _ in populate(self.arena.memory, allocate=False) if prefault else ():
            if self._control.poll() and (notification := self._receive_notification()) in _ENDS:
                return notification
        self.warm.set()
        return Opcode.WARM

    def _note_failure(self, timed_out: bool) -> None:
        """Ends a failed call's use of the session, and opens the breaker if the call timed out."""
        with self._lock:
            if timed_out and self._answering.is_set() and not self._ended:
                self._stats.set("breaker_open", 1)
                self._answering.clear()
                with suppress(OSError, StoreError):  # The watcher sees the server's end too.
                    self._control.send(Opcode.EXISTS, b"", 0)
        self._drop_user()

    def interrupt(self) -> None:
        """Ends the session from any thread, which makes `watch` return."""
        self._control.interrupt()

    def call(self, op: Opcode, body: bytes, deadline: float) -> bytearray:
        with self._take_socket(deadline) as connection:
            answer = connection.call(op, body, deadline)
        self._return_socket(connection)
        return answer

    def begin_lease(
        self, op: Opcode, keys: Sequence[Key], joined: bytes, deadline: float
    ) -> tuple[Lease, ClientSocket]:
        """Returns a lease, and the connection that must stay open until `end_lease`."""
        with self._take_socket(deadline) as connection:
            offsets = np.frombuffer(connection.call(op, joined, deadline), np.int64)
        return Lease(keys, self.arena, offsets), connection

    def end_lease(self, op: Opcode, connection: ClientSocket, deadline: float) -> None:
        try:
            connection.call(op, b"", deadline)
        except BaseException as error:
            # A release has a short deadline, which a busy server may miss.
            self._note_failure(timed_out=isinstance(error, ServerTimeoutError) and op != Opcode.RELEASE)
            raise
        self._return_socket(connection)

    @contextmanager
    def _take_socket(self, deadline: float) -> Iterator[ClientSocket]:
        """Yields an idle or a new connection. It stays in use afterwards, unless the block raises."""
        if not self._answering.wait(_STALLED_WAIT_SECONDS):
            raise StoreError(f"The node server at {self._path} did not answer in time, and is still silent.")
        with self._lock:
            if self._ended:
                raise StoreError(f"The node server at {self._path} has gone.")
            self._users += 1
            connection = self._idle.pop() if self._idle else None
        try:
            connection = connection or ClientSocket(self._path, self._hello, deadline)
            if connection.welcome.server != self.welcome.server:
                # The old server may live on without its socket, so the watcher has to be told.
                self.interrupt()
                raise StoreError(f"The node server at {self._path} was replaced.")
            yield connection
        except BaseException as error:
            if connection:
                connection.close()
            self._note_failure(timed_out=isinstance(error, ServerTimeoutError))
            raise

    def _return_socket(self, connection: ClientSocket) -> None:
        with self._lock:
            if self._ended or len(self._idle) >= _MAX_IDLE_SOCKETS:
                connection.close()
            else:
                self._idle.append(connection)
        self._drop_user()

    def _drop_user(self) -> None:
        with self._lock:
            self._users -= 1
            last = not self._users
        if last:
            self.arena.close()
