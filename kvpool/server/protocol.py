"""What a client and the node server say to each other.

A connection carries one request at a time, starting with `HELLO`, and at most one lease. The server ends a
lease when the client says so or closes the connection, and never otherwise. While a request waits for a tier,
the server sends heartbeats, so that the client can tell a slow tier from a frozen server.

Every frame states its version and the header never changes, so a later server can answer each client in the
client's own version. Unknown fields in a structure are ignored: adding one needs no new version.
"""

import struct
from enum import IntEnum
from typing import Annotated, Any

import msgspec

from kvpool.keys import KEY_BYTES

VERSION = 1
MAGIC = b"KV"
HEADER = struct.Struct("<2sBBI")
"""Magic, version, operation, and the length of the body."""
CURSOR = struct.Struct("<Q")

MAX_KEYS = 2**18
MAX_BODY_BYTES = MAX_KEYS * KEY_BYTES
MAX_HELLO_BYTES = 4096
MAX_CONNECTIONS = 2**14
HINT_NAME_BYTES = KEY_BYTES
HEARTBEATS_PER_TIMEOUT = 4


class Opcode(IntEnum):
    """The kind of a frame: a request, an answer or a notification."""

    # Requests, with their body and that of the answer. Keys are joined, and offsets are native int64.
    HELLO = 1  # Hello -> Welcome
    EXISTS = 2  # keys -> a byte per key
    RESERVE = 3  # keys -> offsets
    ACQUIRE = 4  # keys -> offsets
    COMMIT = 5
    RELEASE = 6
    REMOVE = 7  # keys
    CLEAR = 8  # namespace -> count
    STATUS = 9  # -> a mapping
    REMOVED = 10  # cursor -> cursor, keys
    STOP = 11
    PROMOTE = 12  # a hint's name, keys. Only if the welcome has `takes_hints`.
    CALL = 13  # CallMessage -> msgpack. Only for a name in the welcome's `calls`.
    # Answers.
    OK = 128
    ERROR = 129  # text
    # Notifications, on a control connection: one whose hello had `attach` set.
    WARM = 130
    STOPPING = 131
    # Ahead of an answer, if the hello asked for it.
    HEARTBEAT = 132
    # A notification, after which the server closes the connection and soon takes a new one.
    RELOADING = 133


_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Word = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-z]{1,32}\Z")]


class HelloMessage(msgspec.Struct):
    """The first request of a connection. Its field names are part of the protocol."""

    client: _Word
    """The client's id, which is the same on all its connections."""
    role: _Word = "tool"
    attach: bool = False
    """Asks for the arena's file descriptor with the answer, and for notifications from then on."""
    lookup_wait: _Seconds = 0.5
    """How long the server may wait for its tiers in a lookup."""
    wait: _Seconds = 2.0
    """How long it may wait for them in an `ACQUIRE` or a `REMOVE`."""
    heartbeat: _Seconds = 0.0
    """Asks for a `HEARTBEAT` this often while an answer is due. The waits of a lookup and of an `ACQUIRE`
    then count from a tier's last progress. 0, as from release 0.1.0, asks for none."""
    engine: Annotated[str, msgspec.Meta(max_length=32)] = ""
    engine_cache_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**56)] = 0
    """See `StoreContext`. The pool's default size follows from them."""


class WelcomeMessage(msgspec.Struct):
    """The server's answer to a hello. Its field names are part of the protocol."""

    server: str
    """The server's id, which is new at each start."""
    pid: int
    capacity: int
    tiers: list[str]
    settings: dict[str, Any]
    """The `local` section and those of the tiers, with secrets hidden."""
    cursor: int
    """The present end of the log of removed chunks."""
    takes_hints: bool = False
    """Whether it knows `PROMOTE`. A server of release 0.1.0 does not, and promotes what is looked up."""
    warnings: list[str] = []
    """What its clients should show, since few people read a server's log."""
    calls: list[str] = []
    """The names that `CALL` takes. A server of release 0.1.0 has none."""
    max_age: float | None = None


class CallMessage(msgspec.Struct):
    """A request by name, for all that is not on the data path. Its field names are part of the protocol."""

    name: str
    arguments: msgspec.Raw


def frame(op: Opcode, body: bytes = b"") -> bytes:
    return HEADER.pack(MAGIC, VERSION, op, len(body)) + body
