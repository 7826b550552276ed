"""Real servers behind a throttled link, on which one lease takes longer than `timeout`."""

import os
import shutil
from contextlib import ExitStack

import pytest

from kvpool.errors import StoreError
from kvpool.testing import eventually, load, make_keys, save
from tests.stores.conftest import counted
from tests.stores.test_direct import Pages
from tests.support.servers import Master, StorageNode, Valkey, private_network, throttle

pytestmark = pytest.mark.slow

MEGABITS = 16
OBJECTS, OBJECT_BYTES = 24, 2**17
"""They take 1.6 s on the link, and `timeout` is 1 s."""


@pytest.fixture
def connect(opened, monkeypatch):
    """Starts the backend's servers in a private network, and returns a client of them."""
    monkeypatch.setattr("os.environ", dict(os.environ))  # Keeps a direct client's tuning from others.
    with ExitStack() as stack:
        if not (shutil.which("tc") and stack.enter_context(private_network())):
            pytest.skip("Throttling needs tc and a network namespace.")

        def connect(backend, *flags, **section):
            if backend == "valkey":
                section["url"] = stack.enter_context(Valkey()).url
            else:
                master = stack.enter_context(Master(*flags))
                stack.enter_context(StorageNode(master, "64MB"))
                section |= master.section
            store = opened(backend=backend, timeout=1, **{backend: section})
            stack.callback(store.close)
            eventually(lambda: store.supervisor.up)
            store.stats.take()
            store.trips = []
            breaker, trip = store.supervisor._breaker, store.supervisor._breaker.trip
            breaker.trip = lambda problem: (store.trips.append(problem), trip(problem))
            return store

        yield connect


@pytest.mark.parametrize("backend", ["valkey", "mooncake"])
def test_the_first_save_and_the_first_load_pass(connect, backend):
    store, keys = connect(backend), make_keys(OBJECTS, OBJECT_BYTES)
    throttle(MEGABITS)
    assert save(store, keys) == OBJECTS and all(load(store, keys))
    assert not store.trips and not counted(store.stats, "store_errors")


@pytest.mark.parametrize("backend", ["valkey", "mooncake"])
def test_a_link_that_turns_slow_costs_no_load_and_one_save(connect, backend):
    # The load also outlasts Mooncake's lease on its objects.
    store, keys = connect(backend, "--default_kv_lease_ttl=1000"), make_keys(OBJECTS, OBJECT_BYTES)
    save(store, keys)
    for name in ("get", "put"):  # As after a fast link, which a busy machine may not offer.
        sizer = store._sizers[name]
        sizer.pace._batch_bytes = sizer._ceiling = store.batch_bytes
    throttle(MEGABITS)
    assert all(load(store, keys))
    lost = make_keys(OBJECTS, OBJECT_BYTES)
    with pytest.raises(StoreError, match="no answer within 1 s"):
        save(store, lost)
    eventually(lambda: store.supervisor.up)
    assert save(store, lost) and all(store.exists(keys + lost)) and all(load(store, lost[-2:]))
    assert not store.trips and not store._bad_keys


def test_direct_pages_pass(connect):
    store, pages = connect("mooncake", transfer="direct"), Pages(OBJECTS, 2, OBJECT_BYTES // 2)
    store.register([pages.span])
    throttle(MEGABITS)
    assert pages.come_back(store) and not store.trips


def test_a_lookup_of_very_many_keys_passes(connect):
    store, keys = connect("valkey"), make_keys(2**17, 8)
    save(store, keys[-1:])
    throttle(80)  # The names alone take 1.6 s.
    assert store.exists(keys) == bytes(len(keys) - 1) + b"\1" and not store.trips
