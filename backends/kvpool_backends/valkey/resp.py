"""Pipelined commands whose values go straight between a socket and our buffers.

valkey-py opens the connections: URLs, TLS and authentication are its work. Its parsers copy each value, and
its pure-Python one reads at a tenth of a socket's speed, so replies are read here. A thread has a
connection to itself for one exchange; `close` may come from any thread.
"""

import select
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BufferedReader
from typing import Any

from kvpool.errors import StoreError

Command = Sequence[bytes | memoryview]

COALESCE_BYTES = 2**16
"""Smaller arguments are copied together, to save system calls."""


@dataclass(frozen=True)
class ErrorReply:
    """An error that the server sent in reply to one command."""

    message: str

    @property
    def code(self) -> str:
        return self.message.partition(" ")[0]


class RespConnection:
    """One socket to a server, over which commands are pipelined."""

    def __init__(self, connection: Any) -> None:
        connection.connect()
        self._connection = connection
        self._socket: socket.socket = connection._sock
        self._reader: BufferedReader = self._socket.makefile("rb")

    def set_timeout(self, seconds: float | None) -> None:
        if seconds != self._socket.gettimeout():
            self._socket.settimeout(seconds)

    def send(self, commands: Sequence[Command]) -> None:
        pending = bytearray()
        for command in commands:
            pending += b"*%d\r\n" % len(command)
            for argument in command:
                pending += b"$%d\r\n" % len(argument)
                if len(argument) < COALESCE_BYTES:
                    pending += argument
                else:
                    self._socket.sendall(pending)
                    self._socket.sendall(argument)
                    pending.clear()
                pending += b"\r\n"
        self._socket.sendall(pending)

    def receive(self, into: memoryview | None = None) -> Any:
        """Reads and returns one reply.

        With `into`, a string's length is returned instead, and the string is read into that buffer if it is
        exactly as long.
        """
        line = self._reader.readline(2**16)
        kind, text = line[:1], line[1:-2]
        if not line.endswith(b"\r\n") or kind not in b"+-:$*":
            raise StoreError(
                "the server's reply is not RESP2" if line else "the server closed the connection"
            )
        if kind in b"+-":
            return text if kind == b"+" else ErrorReply(text.decode(errors="replace"))
        number = int(text)
        if kind == b":" or number < 0:
            return number if kind == b":" else None
        if kind == b"*":
            return [self.receive() for _ in range(number)]
        value: bytes | int = number
        if into is None:
            value = self._reader.read(number)
        elif number == len(into):
            self._reader.readinto(into)
        else:
            for start in range(0, number, COALESCE_BYTES):
                self._reader.read(min(COALESCE_BYTES, number - start))
        if self._reader.read(2) != b"\r\n":
            raise StoreError("the server closed the connection")
        return value

    def is_stale(self) -> bool:
        """Returns whether this idle connection was closed, as the server's or a proxy's timeout does."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    def interrupt(self) -> None:
        """Makes another thread's send or receive fail at once."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # A TLS socket's own would drop the TLS.

    def close(self) -> None:
        self._reader.close()
        self._connection.disconnect()


class NodeConnections:
    """A pool of connections to one server."""

    def __init__(self, connection_class: Any, arguments: dict[str, Any]) -> None:
        self._new_connection = partial(connection_class, **arguments)
        self._timeout: float | None = arguments.get("socket_timeout")
        self._lock = threading.Lock()
        self._idle: list[RespConnection] = []
        self._busy: set[RespConnection] = set()
        self._closed = False

    @contextmanager
    def connection(self) -> Iterator[RespConnection]:
        """Yields an idle or a new connection. It is reused unless the block raises."""
        with self._lock:
            while self._idle and self._idle[-1].is_stale():
                self._idle.pop().close()
            connection = self._idle.pop() if self._idle else None
        connection = connection or RespConnection(self._new_connection())
        reusable = False
        try:
            with self._lock:
                if self._closed:
                    raise StoreError("the connection was shut")
                self._busy.add(connection)
            yield connection
            reusable = True
        finally:
            with self._lock:
                self._busy.discard(connection)
                if reusable and not self._closed:
                    self._idle.append(connection)
                else:
                    connection.close()

    def ask(self, *command: bytes) -> Any:
        with self.connection() as connection:
            connection.set_timeout(self._timeout)
            connection.send([command])
            return connection.receive()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for connection in self._busy:
                connection.interrupt()
            while self._idle:
                self._idle.pop().close()
