"""A tier that reads into and writes from the arena itself, many batches at once."""

import os
import threading
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.errors import StoreError
from kvpool.keys import NAMESPACE, size_of
from kvpool.remote import RemoteStore
from kvpool.remote.header import HEADER_BYTES, is_intact
from kvpool.server import cache
from kvpool.server.window import FIRST_WIDTH, SLOW_SECONDS, TransferWindow, WindowLimits
from kvpool.testing import eventually, load, make_keys, payload_of, save
from kvpool.utils.memory import PAGE, PAGED_BYTES
from kvpool_native._index import Index
from tests.local.gated_tier import OBJECT_BYTES, OBJECT_ROOM, Gate
from tests.stores.memory import Memory


class Watched(Memory):
    """Notes where its buffers lie. Its transfers wait at a gate, and then touch them."""

    concurrency, batch_bytes = 32, OBJECT_BYTES

    def __init__(self):
        super().__init__()
        self.gate, self.spans = Gate(), []

    def register(self, memory, descriptor):
        self.start, self.size = np.frombuffer(memory, np.uint8).ctypes.data, len(memory)

    def put(self, keys, buffers):
        self._arrive(keys, buffers)
        return super().put(keys, buffers)

    def get(self, keys, buffers):
        self._arrive(keys, buffers)
        return super().get(keys, buffers)

    def _arrive(self, keys, buffers):
        self.spans += [
            (np.frombuffer(each, np.uint8).ctypes.data - self.start, len(each)) for each in buffers
        ]
        self.gate.enter(keys)

    def stored(self, count, size=OBJECT_BYTES):
        """Returns the keys of a prompt that another machine has saved."""
        other, keys = Memory(), make_keys(count, size)
        other.values = self.values
        with closing(RemoteStore(other)) as store:
            for key in keys:
                save(store, [key])
        return keys


@pytest.fixture
def backend():
    return Watched()


@pytest.fixture
def start(start_node, backend):
    yield lambda **options: start_node(backend=backend, **options)
    backend.gate.open()


def test_a_backend_is_given_the_very_memory_that_clients_lease(start, backend):
    node = start(memory=1024)
    written = [key for size in (100, PAGED_BYTES, 5000, 3 * PAGED_BYTES) for key in make_keys(1, size)]
    read = backend.stored(1, 77) + backend.stored(2, PAGED_BYTES - HEADER_BYTES)
    save(node.client, written)
    assert all(load(node.client, read))
    eventually(lambda: backend.values.keys() >= set(written))
    lease = node.client.acquire(written + read)
    places = zip(lease.offsets.tolist(), map(size_of, lease.keys), strict=True)
    assert sorted(backend.spans) == sorted((at - HEADER_BYTES, size + HEADER_BYTES) for at, size in places)
    assert [at % PAGE for at, size in backend.spans if size >= PAGED_BYTES] == [0] * 4
    for key in written:
        assert is_intact(key, memoryview(backend.values[key]))
        assert backend.values[key][HEADER_BYTES:] == payload_of(key)


@pytest.mark.parametrize(("direction", "width"), [("load", 24), ("save", 16)])
def test_a_quick_tier_gets_many_calls_at_once(start, backend, direction, width, monkeypatch):
    monkeypatch.setattr("kvpool.server.window.QUICK_SECONDS", 1000)
    monkeypatch.setattr("kvpool.server.window.SLOW_SECONDS", 1000)
    node, keys = start(memory=1024), backend.stored(128) if direction == "load" else make_keys(128)
    backend.gate.shut()
    moving = node.threads.submit(load if direction == "load" else save, node.client, keys)
    for held in (*range(FIRST_WIDTH, width), width, width):
        backend.gate.holds(held)
        backend.gate.let_through()
    backend.gate.open()
    assert moving.result() and all(load(node.client, keys))
    eventually(lambda: backend.values.keys() == set(keys))


def test_a_slow_batch_halves_the_window_and_large_objects_fill_it_by_their_bytes():
    window = TransferWindow(lambda: WindowLimits(batches=24, batch_bytes=2**20, total_bytes=2**26))
    for _ in range(5):
        started = [window.begin(1) for _ in iter(lambda: window.has_room, False)]
        for _ in started:
            window.end(1, 0.01, has_moved=True)
    widths = [window.width]
    for _ in range(4):
        window.begin(2**26)
        assert not window.has_room
        window.end(2**26, 2 * SLOW_SECONDS, has_moved=True)
        widths.append(window.width)
    assert widths == [24, 12, 6, FIRST_WIDTH, FIRST_WIDTH]


def usage(node):
    return node.on_loop(lambda cache: cache.index.usage())


def test_a_late_read_lands_in_memory_that_nobody_else_has(start, backend):
    node, late = start(memory=8, timeout=0.5), backend.stored(1)
    client = node.open(timeout=100)
    backend.gate.shut()
    with pytest.raises(StoreError, match="no answer within"):
        client.acquire(late)
    assert usage(node)["reserved"] == OBJECT_ROOM
    others = client.reserve(late + make_keys(7))
    assert (others.offsets >= 0).tolist() == [True] * 7 + [False]
    for index in range(7):
        others.view(index)[:] = 7
    backend.gate.open()
    eventually(lambda: usage(node)["reserved"] == 7 * OBJECT_ROOM)
    assert all((others.view(index) == 7).all() for index in range(7))


def test_a_late_write_stores_its_own_bytes_and_not_those_of_a_later_object(start, backend):
    node, late = start(memory=8, timeout=0.5), make_keys(1)
    client = node.open(timeout=100)
    backend.gate.shut()
    save(client, late)
    eventually(lambda: node.on_loop(lambda cache: cache._tiers[0].counts["dropped"]))
    others = client.reserve(make_keys(8))
    assert sum(others.offsets >= 0) == 7
    for index in np.flatnonzero(others.offsets >= 0):
        others.view(index)[:] = 7
    backend.gate.open()
    assert eventually(lambda: backend.values.get(late[0]))[HEADER_BYTES:] == payload_of(late[0])
    eventually(lambda: usage(node)["leased"] == 0)


def test_a_clear_overtakes_none_of_the_writes_under_way(start, backend):
    backend.clear = lambda _: backend.values.clear() or 0
    node, keys = start(), make_keys(16)
    backend.gate.shut()
    save(node.client, keys)
    backend.gate.holds(FIRST_WIDTH)
    clearing = node.threads.submit(node.client.clear, keys[0][NAMESPACE])
    eventually(lambda: not node.in_memory(keys))
    assert not clearing.done()
    backend.gate.open()
    assert clearing.result() == 16
    node.has_leased(0)
    assert not backend.values and len(backend.gate.calls) == FIRST_WIDTH


def test_requests_are_answered_between_the_steps_of_a_clear(start_node, monkeypatch):
    monkeypatch.setattr(cache, "_CLEAR_STEP", 8)
    node, cleared, kept = start_node(local={"tiers": []}), make_keys(200), make_keys(4)
    save(node.client, cleared + kept)
    left, finished = set(), threading.Event()

    def look():
        left.add(node._server.cache.index.usage()["objects"])
        finished.is_set() or node.loop.call_soon(look)

    node.loop.call_soon_threadsafe(look)
    assert node.client.clear(cleared[0][NAMESPACE]) == 200
    finished.set()
    assert len(left) >= 200 // 8 and load(node.client, cleared + kept) == [False] * 200 + [True] * 4


def test_an_encrypting_tier_keeps_plain_text_in_memory_alone(start, backend, tmp_path):
    (key_file := tmp_path / "key").write_text(os.urandom(32).hex())
    node, keys = start(memory=128, encryption={"key_file": key_file}), make_keys(4, 100_000)
    save(node.client, keys)
    node.has_leased(0)
    assert all(load(node.client, keys))
    assert not any(payload_of(key)[:16] in value for key in keys for value in backend.values.values())
    node.client.release(node.client.reserve(make_keys(1, 127 * OBJECT_BYTES)))
    assert not node.in_memory(keys) and all(load(node.client, keys))


SIZES = st.sampled_from(
    [1, 1000, PAGED_BYTES - HEADER_BYTES - 1, PAGED_BYTES, PAGED_BYTES + PAGE - HEADER_BYTES]
)


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.lists(st.tuples(SIZES | st.integers(1, 4 * PAGED_BYTES), st.booleans()), min_size=20, max_size=80))
def test_objects_keep_their_header_room_and_their_pages_through_evictions_and_moves(steps):
    memory = np.zeros(16 * PAGED_BYTES, np.uint8)
    index, keys = Index.over(memory, HEADER_BYTES, PAGED_BYTES), []

    def room(key, offsets):
        start, size = int.from_bytes(offsets, "little") - HEADER_BYTES, HEADER_BYTES + size_of(key)
        assert start >= 0 and (size < PAGED_BYTES or start % PAGE == 0)
        return memory[start : start + size + (-size % PAGE if size >= PAGED_BYTES else 0)]

    for size, removes in steps:
        if removes and keys:
            index.remove(keys[len(keys) // 2])
        keys += make_keys(1, size)
        offsets, ticket = index.reserve(keys[-1])
        room(keys[-1], offsets)[:] = len(keys)
        index.commit(ticket)
        index.check()
    for number, key in enumerate(keys, 1):
        offsets, ticket = index.acquire(key)
        assert not ticket or (room(key, offsets) == number).all()
