"""The connection between a scheduler and the rank that answers for each other host. It carries no KV.

The scheduler listens and the ranks connect, over ZeroMQ with CURVE encryption. The scheduler's key and a
secret name for each host travel only with vLLM's own messages. Without the key a stranger completes no
handshake, and the scheduler speaks only to those names.

One thread owns each socket. Any thread may send.
"""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum

import msgspec
import zmq
from vllm.utils.network_utils import get_ip

from kvpool.connector.metadata import HostInvitation
from kvpool.errors import UnsupportedError

GREETING_SECONDS = 0.5
"""A rank sends an empty message this often, by which the scheduler knows that it can be reached."""
_MAX_MESSAGE_BYTES = 2**26
_DEAD_LINK_MILLISECONDS = 10_000


class HostCall(Enum):
    """What a scheduler asks of another host's store."""

    EXISTS = "exists"
    EXPECT_HANDOVER = "expect_handover"
    PROMOTE_AHEAD = "promote_ahead"
    TAKE_REMOVED = "take_removed"


class HostQuestion(msgspec.Struct, array_like=True):
    """One call of a host's store."""

    id: int
    call: HostCall
    keys: Sequence[bytes]
    hit: bytes = b""


class HostAnswer(msgspec.Struct, array_like=True):
    """What that call has returned, or why it has failed."""

    id: int
    result: bytes
    tiers: Sequence[str]
    problem: str | None = None


class HostChannel:
    """Runs one socket on a thread of its own, and calls `on_message` there with each message's frames."""

    def __init__(
        self, link: zmq.Socket[bytes], on_message: Callable[[list[bytes]], object], greets: bool
    ) -> None:
        self._link, self._on_message, self._greets = link, on_message, greets
        self._outbox: deque[list[bytes]] = deque()
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        threading.Thread(target=self._run, name="kvpool-hosts", daemon=True).start()

    def send(self, *frames: bytes) -> None:
        """Sends a message without waiting. It is lost if the other side is not connected."""
        self._outbox.append(list(frames))
        with suppress(OSError):  # The thread has been woken already, or the channel is closed.
            self._wake.send(b"!")

    def close(self) -> None:
        self._wake.close()

    def _run(self) -> None:
        poller, next_greeting = zmq.Poller(), 0.0
        poller.register(self._link, zmq.POLLIN)
        poller.register(self._woken.fileno(), zmq.POLLIN)
        with self._link.context, self._link, self._woken:
            while True:
                if self._greets and time.monotonic() >= next_greeting:
                    next_greeting = time.monotonic() + GREETING_SECONDS
                    self._outbox.append([b""])
                while self._outbox:
                    with suppress(zmq.Again):
                        self._link.send_multipart(self._outbox.popleft(), zmq.NOBLOCK)
                ready = dict(poller.poll(round(1000 * GREETING_SECONDS) if self._greets else None))
                if self._link in ready:
                    self._on_message(self._link.recv_multipart())
                if self._woken.fileno() in ready and not self._woken.recv(4096):
                    return


def listen(on_message: Callable[[list[bytes]], object]) -> tuple[HostChannel, str, bytes]:
    """Listens on a free port of the address that vLLM uses. Returns the channel, its address and its key."""
    host, link = get_ip(), _new_socket(zmq.ROUTER)
    key, link.curve_secretkey = zmq.curve_keypair()
    link.curve_server, link.router_handover, link.ipv6 = True, True, ":" in host
    try:
        link.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
    except zmq.ZMQError as error:
        link.context.destroy()
        raise UnsupportedError(
            f"This engine spans hosts, and its scheduler cannot listen on {host}: {error}. "
            "Set VLLM_HOST_IP to an address of this host that the others can reach."
        ) from None
    address = link.getsockopt_string(zmq.LAST_ENDPOINT)
    return HostChannel(link, on_message, greets=False), address, key


def connect(invitation: HostInvitation, on_message: Callable[[list[bytes]], object]) -> HostChannel:
    """Connects to the scheduler in the background, and again whenever the connection breaks."""
    link = _new_socket(zmq.DEALER)
    link.curve_publickey, link.curve_secretkey = zmq.curve_keypair()
    link.curve_serverkey, link.routing_id = invitation.key, invitation.name
    link.ipv6 = "[" in invitation.address
    link.connect(invitation.address)
    return HostChannel(link, on_message, greets=True)


def _new_socket(kind: int) -> zmq.Socket[bytes]:
    if not zmq.has("curve"):
        raise UnsupportedError(
            "This engine spans hosts, and its pyzmq was built without encryption. Install pyzmq's own wheel, "
            "or use a backend that all hosts share."
        )
    link = zmq.Context().socket(kind)
    link.linger, link.maxmsgsize, link.heartbeat_ivl = 0, _MAX_MESSAGE_BYTES, _DEAD_LINK_MILLISECONDS
    return link
