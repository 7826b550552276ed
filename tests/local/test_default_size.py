"""The size of a pool whose settings give none."""

import sys

import pytest

from kvpool.config import Settings
from kvpool.server import default_size, host_memory
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually, make_keys
from kvpool.transfer.pool_size import wait_for_pool_size
from tests.support.node_server import node_server

MIB, GIB = 2**20, 2**30
ON_A_SMALL_HOST = [
    sys.executable,
    "-P",
    "-c",
    "from kvpool.server import host_memory; host_memory.memory_available = lambda: 2**29;"
    "from kvpool.cli import main; main()",
]


def attach(server, engine, cache_bytes):
    settings = Settings.of({"timeout": 30} | server.settings)
    store = open_store(StoreContext(settings, Role.WORKER, engine=engine, engine_cache_bytes=cache_bytes))
    server._stores.append(store)
    wait_for_pool_size(store, logs=False)
    return store


@pytest.mark.parametrize(
    ("caches", "limit", "free", "size", "reason"),
    [
        (60, 2048, 1600, 240, "about 4 times the 60 GiB"),
        (480, 2048, 1600, 850, "at most half"),
        (480, 512, 1600, 256, "at most half"),
        (480, 2048, 10, 100, "at most half"),
        (28, 2048, 1600, 100, "about 4 times"),
        (1, 2048, 1600, 100, "more than 4 times"),
    ],
)
def test_it_follows_the_engines_within_half_of_the_host(monkeypatch, caches, limit, free, size, reason):
    monkeypatch.setattr(host_memory, "memory_limit", lambda: limit * GIB)
    monkeypatch.setattr(host_memory, "memory_available", lambda: free * GIB)
    chosen, why = default_size.choose_size(caches * GIB, 100 * GIB, 100 * GIB)
    assert chosen == size * GIB and reason in why


@pytest.mark.slow
def test_it_grows_for_each_further_engine_keeps_its_objects_and_does_so_again_after_a_restart():
    with node_server(None, command=ON_A_SMALL_HOST) as server:
        keys, first = make_keys(4, 64), attach(server, "a", 16 * MIB)
        first.commit(first.reserve(keys))
        attach(server, "a", 16 * MIB)  # another rank
        first.close()
        assert attach(server, "a", 16 * MIB).info().capacity == 64 * MIB
        second = attach(server, "b", 16 * MIB)
        assert second.info().capacity == 128 * MIB and all(second.exists(keys))
        assert "the pool has 128 MiB. That is about 4 times the 32 MiB" in server.log.read_text()

        server.kill()
        server.start()
        eventually(lambda: second.info().capacity == 128 * MIB)
        eventually(lambda: server.log.read_text().count("the pool has 128 MiB") == 2)


def test_a_size_that_is_set_stays():
    with node_server("1MiB") as server:
        assert attach(server, "a", GIB).info().capacity == MIB
