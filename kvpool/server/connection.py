"""The server's end of one connection: it checks each request and keeps the connection's lease.

Everything here runs on the server's event loop.
"""

import asyncio
import os
import resource
import socket
import struct
import time
from collections.abc import Container, Coroutine
from typing import Any, Protocol, cast

import msgspec

from kvpool.errors import StoreError
from kvpool.keys import KEY_BYTES, NAMESPACE_BYTES
from kvpool.server.arena import ServerArena
from kvpool.server.cache import Answer, TieredCache, TierWait
from kvpool.server.calls import Call, answer_call
from kvpool.server.lease import LeaseHandle
from kvpool.server.promotion import HintName
from kvpool.server.protocol import (
    CURSOR,
    HEADER,
    HINT_NAME_BYTES,
    MAGIC,
    MAX_BODY_BYTES,
    MAX_CONNECTIONS,
    MAX_HELLO_BYTES,
    VERSION,
    HelloMessage,
    Opcode,
    WelcomeMessage,
    frame,
)
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_CREDENTIALS = struct.Struct("iII")
_SPARE_DESCRIPTORS = 512
_SHORTEST_HEARTBEAT_SECONDS = 0.01


class BadRequestError(Exception):
    """A client has broken the protocol."""


class ConnectionOwner(Protocol):
    """What a connection needs from the server."""

    cache: TieredCache
    connections: "set[ClientConnection]"
    stopping: asyncio.Event
    arena: ServerArena
    is_paused: bool
    bad_requests: int

    @property
    def calls(self) -> dict[str, Call]: ...

    def welcome(self) -> WelcomeMessage: ...

    def note_use(self, client: str, namespace: bytes) -> None: ...

    async def status(self) -> dict[str, Any]: ...


def _connection_limit() -> int:
    """Returns the most connections to serve. Some descriptors stay for tiers and refusals."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(MAX_CONNECTIONS, descriptors - min(descriptors // 2, _SPARE_DESCRIPTORS))


class ClientConnection(asyncio.Protocol):
    """Serves one connection: one request at a time, and at most one lease."""

    def __init__(self, server: ConnectionOwner) -> None:
        self._server = server
        self._cache = server.cache
        self._input = bytearray()
        self._task: asyncio.Task[None] | None = None
        self._heartbeat: asyncio.TimerHandle | None = None
        self._refused = self.is_detached = False
        self._sends_arena_fd = False
        self._lease: LeaseHandle | None = None
        self._reserved_at: float | None = None
        self.hello: HelloMessage | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")
        self.pid, uid, _ = _CREDENTIALS.unpack(
            self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        self._is_owner = uid in (0, os.geteuid())
        self.is_detached = self._server.is_paused
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        if self._task:
            self._task.cancel()
        self._end_lease(commit=False)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._input += data
        try:
            if request := self._take_request():
                answer = self._answer(*request)
                if isinstance(answer, bytes):
                    self._send(answer)
                else:
                    self._task = asyncio.create_task(self._send_later(answer))
                    self._task.add_done_callback(lambda _: answer.close())
        except Exception as error:
            self._refuse(error)

    def notify(self, notification: Opcode) -> None:
        """Sends a notification, if this is a client's control connection."""
        if self.hello and self.hello.attach and not self._transport.is_closing():
            self._transport.write(frame(notification))

    @property
    def has_lease(self) -> bool:
        return self._lease is not None

    def detach(self, waiting: Container["asyncio.Task[Any]"]) -> None:
        """Ends the connection for a reload, unless it is `waiting` for that or may still use the memory."""
        self.is_detached = True
        self.notify(Opcode.RELOADING)
        if self._task not in waiting and (self._task or not self._lease):
            self._transport.close()

    def disown_if_older(self, moment: float) -> None:
        """Lets others write the keys of a reservation made before `moment`. Its memory stays leased."""
        if self._lease and self._reserved_at is not None and self._reserved_at < moment:
            self._reserved_at = None
            self._cache.index.disown(self._lease.ticket)

    def _take_request(self) -> tuple[int, bytes] | None:
        """Returns the opcode and the body of the request, or None until all of it has arrived."""
        if self._task or self._transport.get_write_buffer_size():
            raise BadRequestError("a request came before the last was answered")
        if len(self._input) < HEADER.size:
            return None
        magic, version, op, length = HEADER.unpack_from(self._input)
        if magic != MAGIC:
            raise BadRequestError("the message is not kvpool's")
        if version != VERSION:
            raise BadRequestError(
                f"the client speaks protocol {version} and the server {VERSION}; upgrade the older one"
            )
        limit = MAX_BODY_BYTES if self.hello and op != Opcode.HELLO else MAX_HELLO_BYTES
        if length > limit:
            raise BadRequestError(f"a message of {length:,} bytes is over the limit of {limit:,}")
        if len(self._input) < HEADER.size + length:
            return None
        if len(self._input) > HEADER.size + length:
            raise BadRequestError("a request came before the last was answered")
        whole, self._input = self._input, bytearray()
        return op, bytes(memoryview(whole)[HEADER.size :])

    def _answer(self, op: int, body: bytes) -> Answer:
        if self._lease:
            if op not in (Opcode.COMMIT, Opcode.RELEASE):
                raise BadRequestError("the connection's lease has not ended")
            self._end_lease(commit=op == Opcode.COMMIT and not self._cache.is_closed)
            return b""
        if self.is_detached:
            raise StoreError("it is applying new settings")
        if self._server.stopping.is_set() and op not in (Opcode.STOP, Opcode.HELLO):
            raise StoreError("it is stopping")
        if op == Opcode.HELLO:
            return self._answer_hello(body)
        if self.hello is None:
            raise BadRequestError("the first request must be a hello")
        match op:
            case Opcode.EXISTS:
                return self._cache.exists(self._checked_keys(body), self._wait(self.hello.lookup_wait))
            case Opcode.RESERVE:
                keys = self._checked_keys(body)
                self._lease, self._reserved_at = LeaseHandle(), time.monotonic()
                return self._cache.reserve(keys, self._lease)
            case Opcode.ACQUIRE:
                keys = self._checked_keys(body)
                self._lease = LeaseHandle()
                return self._cache.acquire(keys, self._lease, self._wait(self.hello.wait))
            case Opcode.PROMOTE if len(body) >= HINT_NAME_BYTES:
                name = HintName(self.hello.client, body[:HINT_NAME_BYTES])
                self._cache.promote_ahead(name, self._checked_keys(body[HINT_NAME_BYTES:]))
                return b""
            case Opcode.REMOVE:
                return self._cache.remove(self._checked_keys(body), self.hello.wait)
            case Opcode.CLEAR if len(body) == NAMESPACE_BYTES:
                return self._cache.clear(body)
            case Opcode.REMOVED if len(body) == CURSOR.size:
                return self._cache.removed.since(CURSOR.unpack(body)[0])
            case Opcode.STATUS:
                return self._status()
            case Opcode.CALL:
                return answer_call(self._server.calls, body, self._is_owner)
            case Opcode.STOP:
                if not self._is_owner:
                    raise StoreError("only its own user may stop it")
                self._server.stopping.set()
                return b""
        raise BadRequestError(f"operation {op} with a body of {len(body)} bytes is not a request")

    def _answer_hello(self, body: bytes) -> bytes:
        try:
            self.hello = msgspec.msgpack.decode(body, type=HelloMessage)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise BadRequestError("the hello is malformed") from None
        if len(self._server.connections) > (limit := _connection_limit()):
            raise BadRequestError(f"the server has reached its limit of {limit:,} connections")
        if self.hello.attach and self._server.stopping.is_set():
            raise StoreError("it is stopping")
        self._sends_arena_fd = self.hello.attach
        return msgspec.msgpack.encode(self._server.welcome())

    def _wait(self, seconds: float) -> TierWait:
        if self.hello and self.hello.heartbeat:
            return TierWait(seconds)
        # A silent tier must leave a moment to ask the next one.
        return TierWait(0.9 * seconds, total=seconds)

    async def _status(self) -> bytes:
        return msgspec.json.encode(await self._server.status())

    def _checked_keys(self, body: bytes) -> bytes:
        if len(body) % KEY_BYTES:
            raise BadRequestError(f"{len(body)} bytes are not a whole number of keys")
        if body and self.hello:
            self._server.note_use(self.hello.client, body[:NAMESPACE_BYTES])
        return body

    def _end_lease(self, commit: bool) -> None:
        lease, self._lease, self._reserved_at = self._lease, None, None
        if lease:
            self._cache.end_lease(lease, commit)

    def _send(self, body: bytes) -> None:
        answer = frame(Opcode.OK, body)
        if not self._sends_arena_fd:
            return self._transport.write(answer)
        self._sends_arena_fd = False
        with self._socket.dup() as raw:
            sent = socket.send_fds(raw, [answer], [self._server.arena.fd])
        self._transport.write(answer[sent:])
        if self._server.arena.is_warm:
            self.notify(Opcode.WARM)

    async def _send_later(self, answer: Coroutine[Any, Any, bytes]) -> None:
        self._schedule_heartbeat()
        try:
            self._send(await answer)
        except Exception as error:
            self._refuse(error)
        finally:
            self._task = None
            if self._heartbeat:
                self._heartbeat.cancel()

    def _schedule_heartbeat(self) -> None:
        if self.hello and self.hello.heartbeat:
            pause = max(self.hello.heartbeat, _SHORTEST_HEARTBEAT_SECONDS)
            self._heartbeat = asyncio.get_running_loop().call_later(pause, self._send_heartbeat)

    def _send_heartbeat(self) -> None:
        # They must not pile up for a frozen client.
        if not (self._transport.is_closing() or self._transport.get_write_buffer_size()):
            self._transport.write(frame(Opcode.HEARTBEAT))
        self._schedule_heartbeat()

    def _refuse(self, error: Exception) -> None:
        """Answers with the error, and ignores further input.

        A connection with a lease stays open, because its client may still be using the memory.
        """
        if isinstance(error, BadRequestError):
            self._server.bad_requests += 1
            log.fault("Refused a request of process %d: %s.", self.pid, error)
        elif not isinstance(error, StoreError | ConnectionError):
            log.fault("A request of process %d failed.", self.pid, exc_info=True)
        self._refused = True
        self._input = bytearray()
        self._transport.write(frame(Opcode.ERROR, str(error).encode(errors="replace")))
        if not self._lease:
            self._transport.close()
