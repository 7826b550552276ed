"""The server's messages: today's bytes, other versions, bad input and limits."""

import logging
import random
import resource
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress

import msgspec
import pytest

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.server.client_socket import ClientSocket
from kvpool.server.protocol import HEADER, MAX_BODY_BYTES, MAX_KEYS, HelloMessage, Opcode, frame
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import load, make_keys, save
from kvpool_backends.local import store as client
from tests.support.node_server import KVPOOL, node_server, settled

HELLO = frame(Opcode.HELLO, msgspec.msgpack.encode(HelloMessage("raw")))


def connect(server):
    raw = socket.socket(socket.AF_UNIX)
    raw.connect(str(server.socket))
    return raw


def exchange(raw, message):
    raw.sendall(message)
    _, _, op, length = HEADER.unpack(raw.recv(HEADER.size, socket.MSG_WAITALL))
    return op, raw.recv(length, socket.MSG_WAITALL) if length else b""


def test_the_bytes_of_version_1_are_still_served(server):
    """A later server must pass this unchanged, so it uses none of the protocol's own names."""
    key = b"n" * 12 + b"c" * 20 + bytes(12) + b"\0\0\0\x40"
    with connect(server) as raw:
        op, welcome = exchange(raw, b"KV\x01\x01\x12\0\0\0\x82\xa6client\xa2v1\xa5later\xc3")
        assert op == 128
        assert msgspec.msgpack.decode(welcome).keys() >= {
            "server",
            "pid",
            "capacity",
            "tiers",
            "settings",
            "cursor",
        }
        for request, answer in [
            (b"\x02\x30\0\0\0" + key, b"\0"),  # exists
            (b"\x04\x30\0\0\0" + key, struct.pack("q", -1)),  # acquire
            (b"\x06\0\0\0\0", b""),  # release
            (b"\x03\x30\0\0\0" + key, struct.pack("q", 0)),  # reserve
            (b"\x05\0\0\0\0", b""),  # commit
            (b"\x03\x30\0\0\0" + key, struct.pack("q", -2)),
            (b"\x06\0\0\0\0", b""),
            (b"\x02\x30\0\0\0" + key, b"\1"),
            (b"\x08\x0c\0\0\0" + key[:12], struct.pack("<Q", 1)),  # clear
            (b"\x07\x30\0\0\0" + key, b""),  # remove
        ]:
            assert exchange(raw, b"KV\x01" + request) == (128, answer)


@pytest.mark.parametrize(
    ("greeted", "message", "reason"),
    [
        (False, b"GET / HTTP/1.1\r\n\r\n", "not kvpool's"),
        (False, HEADER.pack(b"KV", 2, Opcode.HELLO, 0), "speaks protocol 2 and the server 1"),
        (False, frame(Opcode.STATUS), "must be a hello"),
        (False, frame(Opcode.HELLO, b"\xc1"), "malformed"),
        (False, frame(Opcode.HELLO, b"\x82\xa6client\xa1a\xa1x" + b"\x91" * 4000), "malformed"),
        (False, HEADER.pack(b"KV", 1, Opcode.HELLO, 4097), "over the limit of 4,096"),
        (True, HEADER.pack(b"KV", 1, Opcode.EXISTS, MAX_BODY_BYTES + 1), "over the limit of 12,582,912"),
        (True, frame(Opcode.RESERVE, bytes(47)), "whole number of keys"),
        (True, frame(Opcode.COMMIT), "not a request"),
        (True, frame(Opcode.CLEAR, b"short"), "not a request"),
        (True, frame(Opcode.PROMOTE, b"short"), "not a request"),
        (True, frame(Opcode.PROMOTE, bytes(50)), "whole number of keys"),
        (True, frame(Opcode.STATUS) * 2, "before the last was answered"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_refused_with_its_reason(server, greeted, message, reason):
    store = server.open()
    before = store.status()["bad_requests"]
    with connect(server) as raw:
        if greeted:
            exchange(raw, HELLO)
        op, text = exchange(raw, message)
        assert op == Opcode.ERROR and reason in text.decode()
        assert raw.recv(1) == b""
    assert store.status()["bad_requests"] == before + 1


def test_a_client_that_errs_keeps_its_lease_until_it_lets_go(server):
    store = server.open()
    with connect(server) as raw:
        exchange(raw, HELLO)
        exchange(raw, frame(Opcode.RESERVE, make_keys(1)[0]))
        assert exchange(raw, b"nonsense")[0] == Opcode.ERROR
        assert store.status()["reserved"] == 4096
    settled(store)


def test_random_messages_leave_the_server_serving(server):
    rng, store, kept = random.Random(0), server.open(), make_keys(4)
    save(store, kept)
    lease = store.acquire(kept)
    keys = make_keys(12, 1000) + make_keys(4, 9000, shards=3)
    ops = [op for op in Opcode if op != Opcode.STOP]

    def mutated(message):
        message = bytearray(message)
        for _ in range(rng.choice([0, 0, 0, 1, 4])):
            message[rng.randrange(len(message))] = rng.choice([0, 1, 255, rng.randrange(256)])
        return b"" if message[3] == Opcode.STOP else message

    answers = []
    for _ in range(1500):
        with connect(server) as raw, suppress(OSError, struct.error):
            message = mutated(HELLO)
            while (
                len(message) >= HEADER.size and HEADER.unpack_from(message)[3] <= len(message) - HEADER.size
            ):
                answers.append(exchange(raw, message)[0])
                if answers[-1] == Opcode.ERROR:
                    break
                body = rng.choice([b"", rng.randbytes(rng.choice([8, 12, 48, 50])), *[None] * 3])
                op = rng.choice(ops[1:6] if rng.random() < 0.8 else ops)
                message = mutated(frame(op, b"".join(rng.choices(keys, k=5)) if body is None else body))
            raw.sendall(message)
    assert answers.count(Opcode.OK) > 1000 < answers.count(Opcode.ERROR)
    assert all(load(store, kept))
    store.release(lease)
    assert settled(store)["objects"] > 4


def test_registering_twice_is_harmless(server):
    hello, deadline = HelloMessage("twice", "worker", attach=True), time.monotonic() + 60
    store = server.open()
    with (
        closing(ClientSocket(server.socket, hello, deadline)),
        closing(ClientSocket(server.socket, hello, deadline)),
    ):
        settled(store, clients=2)
    with connect(server) as raw:
        assert exchange(raw, HELLO) == exchange(raw, HELLO)
        assert exchange(raw, frame(Opcode.EXISTS, bytes(48))) == (Opcode.OK, b"\0")
    settled(store, clients=1)


def test_a_lookup_of_any_length_is_answered_and_a_lease_past_the_limit_is_refused(server):
    store, keys = server.open(), make_keys(1)
    save(store, keys)
    many = [bytes(48)] * MAX_KEYS + keys
    assert store.exists(many) == bytes(MAX_KEYS) + b"\1"
    with pytest.raises(StoreError, match="over the limit of 262,144"):
        store.acquire(many)


def test_connections_past_the_limit_are_refused(server):
    store = server.open()
    limits = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.prlimit, server.pid, resource.RLIMIT_NOFILE, limits)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (64, limits[1]))
        with pytest.raises(StoreError, match="limit of 32 connections"):
            for _ in range(40):
                stack.callback(store.release, store.reserve(make_keys(1)))
    settled(store)


MANY_LEASES = """
import sys
from kvpool.config import load_settings
from kvpool.store import Role, StoreContext, open_store

store, keys = open_store(StoreContext(load_settings(sys.argv[1]), Role.WORKER)), [bytes.fromhex(sys.argv[2])]
leases = [store.acquire(keys) for _ in range(3000)]
print(sum(lease.complete for lease in leases), store.status()["leases"])
"""


@pytest.mark.slow
@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096, reason="The hard limit is lower.")
def test_thousands_of_leases_fit_under_the_usual_limits_on_open_files():
    limited = ["prlimit", "--nofile=1024:4096"]
    with node_server("256KiB", command=[*limited, *KVPOOL], timeout=30) as server:
        (key,) = make_keys(1)
        save(server.open(), [key])
        command = [*limited, sys.executable, "-c", MANY_LEASES, server.config, key.hex()]
        assert subprocess.check_output(command, text=True).split() == ["3000", "3000"]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (HEADER.pack(b"KV", 2, Opcode.OK, 0), "speaks protocol 2, not 1"),
        (HEADER.pack(b"KV", 2, Opcode.ERROR, 7) + b"too old", "refused: too old"),
        (b"HTTP/1.1 400 Bad Request\r\n", "not a kvpool node server"),
        (frame(Opcode.OK, b"\x01"), "not a kvpool node server"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_server_of_another_kind_is_a_logged_miss(runtime_dir, caplog, monkeypatch, answer, reason):
    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(4096)
                    connection.sendall(answer)

    monkeypatch.setattr(client.log, "_last", {})
    monkeypatch.setattr(client.log, "logger", logging.getLogger(__name__))
    settings = Settings.of({"timeout": 30, "local": {"socket": runtime_dir / "other.sock"}})
    with socket.create_server(str(runtime_dir / "other.sock"), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, daemon=True).start()
        with closing(open_store(StoreContext(settings, Role.LOOKUP))) as store:
            with pytest.raises(StoreError, match=reason):
                store.exists(make_keys(1))
            assert caplog.text.count("every lookup misses") == 1 and reason in caplog.text
        listener.shutdown(socket.SHUT_RDWR)
