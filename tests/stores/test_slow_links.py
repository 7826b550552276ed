"""Real servers behind a throttled link, on which one lease takes longer than `timeout`."""

import shutil
from contextlib import ExitStack, closing

import pytest

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.store import StoreContext, open_store
from kvpool.testing import eventually, load, make_keys, save
from tests.stores.conftest import counted
from tests.stores.test_direct import Pages
from tests.support.process import Process
from tests.support.servers import Master, StorageNode, Valkey, private_network, throttle

pytestmark = pytest.mark.slow

MEGABITS = 16
OBJECTS, OBJECT_BYTES = 24, 2**17
"""They take 1.6 s on the link, and `timeout` is 1 s."""


@pytest.fixture
def connect(opened):
    """Starts the backend's servers in a private network, and returns a client of them."""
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
    assert not store.trips and not store._bad_objects


def test_direct_pages_pass():
    def run(section):
        store = open_store(
            StoreContext(Settings.of({"backend": "mooncake", "timeout": 1, "mooncake": section}))
        )
        with closing(store):
            eventually(lambda: store.supervisor.up)
            trips, pages = [], Pages(OBJECTS, 2, OBJECT_BYTES // 2)
            store.supervisor._breaker.trip = trips.append
            store.register([pages.span])
            return pages.come_back(store), trips

    # Mooncake's threads stay in the network namespace of their first client, so this takes its own process.
    with (
        private_network() as is_private,
        Master() as master,
        StorageNode(master, "64MB"),
        Process() as process,
    ):
        if not (shutil.which("tc") and is_private):
            pytest.skip("Throttling needs tc and a network namespace.")
        throttle(MEGABITS)
        section = master.section | {"transfer": "direct"}
        assert process.execute(lambda child: run(section)) == (True, [])


def test_a_lookup_of_very_many_keys_passes(connect):
    store, keys = connect("valkey"), make_keys(2**17, 8)
    save(store, keys[-1:])
    throttle(80)  # The names alone take 1.6 s.
    assert store.exists(keys) == bytes(len(keys) - 1) + b"\1" and not store.trips
