"""A client or the server is killed or frozen at each stage of a write and of a read."""

import multiprocessing
import os
import signal
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import patch

import numpy as np
import pytest

from kvpool.errors import StoreError
from kvpool.server.client_socket import ClientSocket
from kvpool.server.protocol import Opcode, frame
from kvpool.testing import eventually, load, make_keys, payload_of, save
from tests.support.node_server import arenas, node_server, settled

STAGES = ["half asked", "asked", "leased", "half copied", "copied", "half returned", "returned"]
every_stage = pytest.mark.parametrize("stage", STAGES)
both_ways = pytest.mark.parametrize("writing", [True, False], ids=["write", "read"])


def transfer(store, keys, writing, stage, strike):
    """Writes or reads `keys`, and calls `strike` at `stage`. What is read must be right."""
    whole_send = ClientSocket.send
    reached = []

    def reach(name):
        if name == stage and not reached:
            reached.append(name)
            strike()

    def send(connection, op, body, deadline):
        if op in (Opcode.HELLO, Opcode.EXISTS, Opcode.STATUS):
            return whole_send(connection, op, body, deadline)
        verb, message = "asked" if body else "returned", frame(op, body)
        connection._socket.sendall(message[: len(message) // 2])
        reach(f"half {verb}")
        connection._socket.sendall(message[len(message) // 2 :])
        reach(verb)

    with patch.object(ClientSocket, "send", send):
        lease = (store.reserve if writing else store.acquire)(keys)
        reach("leased")
        for index in np.flatnonzero(lease.offsets >= 0):
            right = np.frombuffer(payload_of(keys[index]), np.uint8)
            for half in slice(2048), slice(2048, None):
                if writing:
                    lease.view(index)[half] = right[half]
                assert (lease.view(index)[half] == right[half]).all()
                reach("half copied")
        reach("copied")
        (store.commit if writing else store.release)(lease)


@contextmanager
def frozen_client(store, keys, writing, stage):
    def work():
        transfer(store, keys, writing, stage, lambda: os.kill(os.getpid(), signal.SIGSTOP))

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    try:
        assert os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED).si_code == os.CLD_STOPPED
        yield process
    finally:
        process.kill()
        process.join()


def churn(store):
    """Turns the memory over four times, and returns the keys that it wrote."""
    written = []
    for _ in range(32):
        keys = make_keys(8, namespace=b"churn-churn-")
        assert save(store, keys) == 8 and all(load(store, keys))
        written += keys
    return written


def audit(store, keys):
    """Every hit is right, the hits are all that uses memory, and the whole arena can be leased again."""
    status = settled(store)
    assert sum(load(store, keys)) * 4096 == status["used"]
    settled(store)
    assert save(store, make_keys(1, status["capacity"])) == 1


@every_stage
@both_ways
def test_a_killed_clients_leases_are_freed(server, writing, stage):
    store, keys = server.open(), make_keys(8)
    if not writing:
        save(store, keys)
    with frozen_client(store, keys, writing, stage) as client:
        if stage in STAGES[1:-1]:
            eventually(lambda: store.status()["reserved" if writing else "leased"] == 8 * 4096)
        client.kill()
    settled(store, clients=1)
    assert load(store, keys) == [not writing or stage == "returned"] * 8
    save(store, keys)
    assert all(load(store, keys))
    audit(store, keys)


@every_stage
@both_ways
def test_a_frozen_clients_memory_goes_to_nobody_else(server, writing, stage):
    store, keys = server.open(), make_keys(8)
    if not writing:
        save(store, keys)
    with frozen_client(store, keys, writing, stage) as client:
        others = churn(store)
        store.clear(keys[0][:12])
        others += churn(store)
        os.kill(client.pid, signal.SIGCONT)
        client.join(60)
        assert client.exitcode == 0
    assert any(load(store, keys)) == (writing and stage == "half asked")
    audit(store, keys + others)


@every_stage
@both_ways
def test_a_frozen_server_costs_a_timeout_and_leaks_nothing(server, writing, stage):
    store, keys = server.open(), make_keys(8)
    if not writing:
        save(store, keys)
    with ExitStack() as frozen, suppress(StoreError):

        def strike():
            server.freeze()
            frozen.callback(server.thaw)
            # Deadlines pass only from here on, so that a busy machine cannot end the call early.
            wait = ClientSocket._wait
            frozen.enter_context(
                patch.object(ClientSocket, "_wait", lambda self, event, _: wait(self, event, 0))
            )

        transfer(store, keys, writing, stage, strike)
    settled(store)
    save(store, keys)
    assert all(load(store, keys))
    audit(store, keys)


@pytest.mark.slow
@every_stage
def test_a_killed_server_leaves_leases_valid_and_its_arena_is_let_go(server, stage):
    writer, reader, written, read = server.open(), server.open(), make_keys(8), make_keys(8)
    save(reader, read)
    old = arenas(server.pid)
    assert old <= arenas("self")

    def replace_server():
        server.kill()
        server.start()
        churn(server.open())

    def read_and_strike():
        with suppress(StoreError):
            transfer(reader, read, False, stage, replace_server)

    with suppress(StoreError):
        transfer(writer, written, True, stage, read_and_strike)
    eventually(lambda: not old & arenas("self"))
    assert eventually(lambda: load(reader, read + written) == [False] * 16)
    assert eventually(lambda: save(writer, written)) == 8 and all(load(reader, written))


def test_a_silent_server_opens_the_breaker_until_it_answers(server):
    store, keys = server.open(), make_keys(2)
    save(store, keys)
    server.freeze()
    with patch.object(store, "_timeout", 0.1), pytest.raises(StoreError, match="did not answer in time"):
        store.exists(keys)
    with pytest.raises(StoreError, match="still silent"):
        store.exists(keys)
    assert store._context.stats.take()["gauges"]["breaker_open"] == {"": 1}
    server.thaw()
    assert eventually(lambda: store.exists(keys)) == b"\1\1"
    assert store._context.stats.take()["gauges"]["breaker_open"] == {"": 0}


def test_others_may_write_the_keys_of_a_writer_that_stays_frozen():
    with node_server("256KiB", job_timeout=0.1) as server:
        store, keys = server.open(), make_keys(4)
        late = store.reserve(keys)
        eventually(lambda: save(store, keys) and all(load(store, keys)))
        for index in range(4):
            late.view(index)[:] = 0
        store.commit(late)
        assert all(load(store, keys))
        audit(store, keys)


def test_a_forked_child_keeps_neither_leases_nor_the_arena(server):
    store, context = server.open(), multiprocessing.get_context("fork")
    lease, started = store.reserve(make_keys(4)), context.Event()
    child = context.Process(target=lambda: (started.set(), signal.pause()))
    child.start()
    try:
        assert started.wait(60) and not arenas(child.pid) & arenas(server.pid)
        store._leases[lease][1].close()  # As the parent's death would.
        settled(store)
    finally:
        child.kill()
        child.join()
