"""Pipelined commands whose values go straight between a socket and our buffers.

valkey-py opens the connections: URLs, TLS and authentication are its work. Its parsers copy each value, and
its pure-Python one reads at a tenth of a socket's speed, so replies are read here. A thread has a
connection to itself for one exchange; `close` may come from any thread.
"""

import select
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from io import BufferedReader
from typing import Any

from kvpool.errors import StoreError

Command = Sequence[bytes | memoryview] | bytes
"""The arguments, or the whole command as it is sent."""

COALESCE_BYTES = 2**16
"""Smaller arguments are copied together, to save system calls."""


@dataclass(frozen=True)
class ErrorReply:
    """An error that the server sent in reply to one command."""

    message: str

    @property
    def code(self) -> str:
        return self.message.partition(" ")[0]


class ValueTooLongError(StoreError):
    """The server closed the connection at an argument over its `proto-max-bulk-len`."""


def encode(*arguments: bytes) -> bytes:
    """Returns a command as it is sent. For names alone, this is much faster than `send`'s own encoding."""
    return _template(tuple(map(len, arguments))) % arguments


@lru_cache(maxsize=256)
def _template(lengths: tuple[int, ...]) -> bytes:
    return b"*%d\r\n" % len(lengths) + b"".join(b"$%d\r\n%%b\r\n" % length for length in lengths)


def checked(reply: Any, *tolerated: str) -> Any:
    """Returns the reply, and raises if it is an error whose code is not tolerated."""
    if isinstance(reply, ErrorReply) and reply.code not in tolerated:
        raise StoreError(f"the server says: {reply.message}")
    return reply


def info_fields(reply: Any) -> dict[str, str]:
    """Returns the fields in a reply to INFO, or none if the user may not run it."""
    lines = reply.decode(errors="replace").splitlines() if isinstance(reply, bytes) else []
    return dict(line.partition(":")[::2] for line in lines)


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
        pending: list[bytes] = []
        for command in commands:
            if isinstance(command, bytes):
                pending.append(command)
                continue
            pending.append(b"*%d\r\n" % len(command))
            for argument in command:
                if (length := len(argument)) < COALESCE_BYTES:
                    pending.append(b"$%d\r\n%b\r\n" % (length, argument))  # type: ignore[str-format]
                else:
                    self._send(b"".join(pending) + b"$%d\r\n" % length)
                    self._send(argument)
                    pending = [b"\r\n"]
        self._send(b"".join(pending))

    def receive(self, into: memoryview | Sequence[memoryview] | None = None) -> Any:
        """Reads and returns one reply.

        With `into`, each string's length is returned instead, and the string is read into the buffer that
        is exactly as long, if there is one.
        """
        line = self._reader.readline(2**16)
        kind, text = line[:1], line[1:-2]
        if not line.endswith(b"\r\n") or kind not in b"+-:$*":
            raise StoreError(
                "the server's reply is not RESP2" if line else "the server closed the connection"
            )
        if kind == b":":
            return int(text)
        if kind == b"+":
            return text
        if kind == b"-":
            if b"invalid bulk length" in text:
                raise ValueTooLongError("a value is over the server's proto-max-bulk-len")
            return ErrorReply(text.decode(errors="replace"))
        if (number := int(text)) < 0:
            return None
        if kind == b"*":
            return [self.receive(into) for _ in range(number)]
        value = self._read_into(into, number) if into else self._reader.read(number)
        if self._reader.read(2) != b"\r\n":
            raise StoreError("the server closed the connection")
        return value

    def _read_into(self, into: memoryview | Sequence[memoryview], length: int) -> int:
        for buffer in (into,) if isinstance(into, memoryview) else into:
            if len(buffer) == length:
                self._reader.readinto(buffer)
                return length
        for start in range(0, length, COALESCE_BYTES):
            self._reader.read(min(COALESCE_BYTES, length - start))
        return length

    def _send(self, data: bytes | memoryview) -> None:
        try:
            self._socket.sendall(data)
        except (ConnectionError, ssl.SSLError):
            # A server that hangs up may have said why, after its replies to the earlier commands.
            try:
                while True:
                    self.receive()
            except ValueTooLongError:
                raise
            except (OSError, StoreError):
                pass
            raise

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
    """A pool of connections to one server. `check` may refuse a new connection, by raising."""

    def __init__(
        self,
        connection_class: Any,
        arguments: dict[str, Any],
        check: Callable[[RespConnection], None] | None = None,
    ) -> None:
        self._check = check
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
        is_new = connection is None
        connection = connection or RespConnection(self._new_connection())
        reusable = False
        try:
            with self._lock:
                if self._closed:
                    raise StoreError("the connection was shut")
                self._busy.add(connection)
            if is_new and self._check:
                self._check(connection)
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
        return self.ask_all([command])[0]

    def ask_all(self, commands: Sequence[Command]) -> list[Any]:
        with self.connection() as connection:
            connection.set_timeout(self._timeout)
            connection.send(commands)
            return [connection.receive() for _ in commands]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for connection in self._busy:
                connection.interrupt()
            while self._idle:
                self._idle.pop().close()
