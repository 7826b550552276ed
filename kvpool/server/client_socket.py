"""A client's connection to the node server. One thread uses it at a time."""

import os
import resource
import select
import socket
import time
import weakref
from contextlib import suppress
from pathlib import Path

import msgspec

from kvpool.errors import StoreError
from kvpool.server import endpoint, membership
from kvpool.server.protocol import (
    HEADER,
    HEARTBEATS_PER_TIMEOUT,
    MAGIC,
    MAX_BODY_BYTES,
    MAX_CONNECTIONS,
    VERSION,
    HelloMessage,
    Opcode,
    WelcomeMessage,
    frame,
)


class NoServerError(StoreError):
    """Nothing listens at the socket."""


class ServerGoneError(StoreError):
    """The connection has ended."""


class ServerTimeoutError(StoreError):
    """The server did not answer in time."""


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    # The server frees a dead client's leases as its connections close, so no child may keep them open.
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)


def _keep_descriptors_spare(newest: int) -> None:
    """Raises this process's soft limit on open files once half of it is used, since each lease takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 2 * newest and soft != hard:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + MAX_CONNECTIONS, hard), hard))


class ClientSocket:
    """One connection to the node server. Deadlines are on `time.monotonic`.

    A call that fails closes the socket, which ends its lease.
    """

    def __init__(self, path: Path, hello: HelloMessage, deadline: float) -> None:
        self._path = path
        self.arena_fd: int | None = None
        try:
            self._socket = endpoint.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            command = joined.command if (joined := membership.read(path)) else "kvpool serve"
            raise NoServerError(f"No node server is running at {path}. `{command}` starts one.") from None
        except PermissionError:
            raise StoreError(
                f"This user may not use the node server at {path}. "
                "Set local.socket_mode and local.socket_group for the server."
            ) from None
        except OSError as error:
            raise StoreError(f"Cannot reach the node server at {path}: {error.strerror}.") from None
        _sockets.add(self._socket)
        _keep_descriptors_spare(self._socket.fileno())
        self._wants_fd = hello.attach
        self._timeout = hello.heartbeat * HEARTBEATS_PER_TIMEOUT
        try:
            answer = self.call(Opcode.HELLO, msgspec.msgpack.encode(hello), deadline)
            self.welcome = msgspec.msgpack.decode(answer, type=WelcomeMessage)
        except (msgspec.DecodeError, UnicodeError):
            self.close()
            raise self._error("is not a kvpool node server") from None

    def call(self, op: Opcode, body: bytes, deadline: float) -> bytearray:
        """Sends a request, and returns the body of its answer. Each heartbeat puts the deadline off."""
        try:
            self.send(op, body, deadline)
            kind, answer = self.receive(deadline)
            while kind == Opcode.HEARTBEAT:
                kind, answer = self.receive(max(deadline, time.monotonic() + self._timeout))
            if kind != Opcode.OK:
                raise self._error(f"refused: {answer.decode(errors='replace')}")
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise self._error("has gone", ServerGoneError) from None
            raise
        return answer

    def send(self, op: Opcode, body: bytes, deadline: float) -> None:
        unsent = memoryview(frame(op, body))
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                self._wait(select.POLLOUT, deadline)

    def receive(self, deadline: float) -> tuple[int, bytearray]:
        """Returns the opcode and the body of the next frame."""
        magic, version, kind, length = HEADER.unpack(self._read(HEADER.size, deadline))
        if magic != MAGIC or length > MAX_BODY_BYTES:
            raise self._error("is not a kvpool node server")
        if version != VERSION and kind != Opcode.ERROR:
            raise self._error(f"speaks protocol {version}, not {VERSION}; restart it with this kvpool")
        return kind, self._read(length, deadline)

    def poll(self, timeout: float | None = 0, event: int = select.POLLIN) -> bool:
        """Returns whether the socket becomes ready within `timeout`. None waits without a limit."""
        poller = select.poll()
        poller.register(self._socket, event)
        return bool(poller.poll(None if timeout is None else min(max(timeout * 1000, 0), 2**31 - 1)))

    def interrupt(self) -> None:
        """Ends the connection from any thread, which wakes the thread that waits in `poll`."""
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return

    def close(self) -> None:
        self._socket.close()
        self.drop_arena_fd()

    def drop_arena_fd(self) -> None:
        if self.arena_fd is not None:
            fd, self.arena_fd = self.arena_fd, None
            os.close(fd)

    def _read(self, size: int, deadline: float) -> bytearray:
        data = bytearray()
        while len(data) < size:
            self._wait(select.POLLIN, deadline)
            if self._wants_fd:
                piece, fds, _, _ = socket.recv_fds(self._socket, size - len(data), 1)
                self._wants_fd = False
                for self.arena_fd in fds:
                    os.set_inheritable(self.arena_fd, False)
            else:
                piece = self._socket.recv(size - len(data))
            if not piece:
                raise self._error("has gone", ServerGoneError)
            data += piece
        return data

    def _wait(self, event: int, deadline: float) -> None:
        if not self.poll(deadline - time.monotonic(), event):
            raise ServerTimeoutError(f"The node server at {self._path} did not answer in time.")

    def _error(self, what: str, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"The node server at {self._path} {what.rstrip('.')}.")
