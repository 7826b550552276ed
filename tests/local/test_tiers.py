"""Memory over real lower tiers: a disk, Mooncake, and a Valkey server that is frozen, paused and killed."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import valkey

from kvpool.config import load_settings
from kvpool.errors import StoreError
from kvpool.namespace.namespace import Namespace, SharingTerms, layout_facts
from kvpool.namespace.peers import PeerDirectory
from kvpool.namespace.registry import NamespaceRecord, write_record
from kvpool.remote.header import HEADER_BYTES
from kvpool.server.window import FIRST_WIDTH
from kvpool.sharing.stored_layout import StoredLayout, StoredSection
from kvpool.store import Role
from kvpool.testing import eventually, load, make_keys, save
from tests.support.disk import stored_objects
from tests.support.node_server import node_server, settled
from tests.support.servers import Master, StorageNode, Valkey, is_alive, private_network

pytestmark = pytest.mark.slow

MEMORY, DISK, VALKEY = b"\1", b"\2", b"\3"
PATIENT = {"timeout": 30, "lookup_timeout": 30}


def tier(store, name):
    return store.status()["tiers"][name]


def flushed(store):
    eventually(lambda: not any(row.get("backlog_objects") for row in store.status()["tiers"].values()))


def save_through(store, keys):
    for start in range(0, len(keys), 8):
        assert save(store, keys[start : start + 8]) == len(keys[start : start + 8])
        flushed(store)
    return keys


def push_out_of_memory(store):
    flushed(store)
    save_through(store, make_keys(1, store.info().capacity - HEADER_BYTES))


@pytest.fixture(scope="module")
def cluster():
    with Valkey() as server:
        yield server


@pytest.fixture(scope="module")
def tiered(cluster, tmp_path_factory):
    below = {"disk": {"path": tmp_path_factory.mktemp("disk")}, "valkey": {"url": cluster.url}}
    with node_server(
        "256KiB", local={"tiers": ["disk", "valkey"], "tier_wait": 30}, **below, **PATIENT
    ) as server:
        yield server


def test_a_hint_starts_the_fetch_of_a_hit_below(tiered):
    store = tiered.open()
    keys = save_through(store, make_keys(8))
    push_out_of_memory(store)
    assert store.tiers == ("memory", "disk", "valkey")
    assert store.exists(keys + make_keys(1)) == DISK * 8 + b"\0"
    store.promote_ahead("request", keys)
    eventually(lambda: store.status()["objects"] == 8)
    store.promote_ahead("request", [])
    assert store.exists(keys) == MEMORY * 8 and all(load(store, keys))
    assert store.status()["namespaces"][keys[0][:12].hex()]["hits"] == {"memory": 8, "disk": 8, "valkey": 0}


def test_concurrent_requests_fetch_an_object_once(tiered, cluster):
    store, keys = tiered.open(), make_keys(16)
    save(tiered.open(backend="valkey"), keys)  # As another machine would.
    before = tier(store, "valkey")["fetched"]
    clients = [tiered.open() for _ in range(8)]
    cluster.freeze()
    with ThreadPoolExecutor(16) as threads:
        lookups = [threads.submit(client.exists, keys) for client in clients]
        loads = [threads.submit(load, client, keys) for client in clients]
        time.sleep(0.1)
        cluster.resume()
    assert all(all(answer.result()) for answer in lookups + loads)
    assert tier(store, "valkey")["fetched"] == before + 16
    push_out_of_memory(store)
    assert store.exists(keys) == DISK * 16, "what comes from afar is kept in the nearer tier"


def test_a_prompt_larger_than_memory_streams_through_it(tiered):
    store = tiered.open()
    keys = save_through(store, make_keys(160))
    assert all(store.exists(keys))
    for start in range(0, 160, 8):
        assert all(load(store, keys[start : start + 8]))
    settled(store)


def test_clear_and_remove_reach_every_tier(tiered):
    store, direct = tiered.open(), [tiered.open(backend=name) for name in ("disk", "valkey")]
    store.release(store.reserve(make_keys(1, store.info().capacity - HEADER_BYTES)))  # It empties memory.
    cleared, kept = save_through(store, make_keys(8)), save_through(store, make_keys(8))
    waiting = make_keys(8, namespace=cleared[0][:12])
    store.take_removed()
    save(store, waiting)
    assert store.clear(cleared[0][:12]) == 16
    store.remove(kept[6:])
    flushed(store)
    for each in store, *direct:
        assert load(each, cleared + waiting + kept) == [False] * 16 + [True] * 6 + [False] * 2
    assert {*waiting, *kept[6:]} <= set(store.take_removed()) <= {*cleared, *waiting, *kept[6:]}


def test_a_damaged_object_comes_from_the_next_tier(tiered):
    store, files = tiered.open(), Path(tiered.settings["disk"]["path"])
    keys = save_through(store, make_keys(1, 12_345))
    push_out_of_memory(store)
    stored_objects(files)[keys[0]].flip(-1)
    assert load(store, keys) == [True]
    settled(store, checksum_rejections=1)
    assert [tier(store, name)["checksum_rejections"] for name in ("disk", "valkey")] == [1, 0]


def test_a_stop_flushes_and_the_disk_hits_after_any_restart(tmp_path):
    with node_server("4MiB", local={"tiers": "disk"}, disk={"path": tmp_path}, **PATIENT) as server:
        store, keys = server.open(), make_keys(100)
        save(store, keys)
        for end in server.stop, server.kill:
            end()
            server.start()
            assert eventually(lambda: store.exists(keys)) == DISK * 100
            assert all(load(store, keys))


def test_a_chunk_is_reported_removed_once_it_has_left_memory_and_the_last_tier(tmp_path):
    with node_server("256KiB", local={"tiers": "disk"}, disk={"path": tmp_path}, **PATIENT) as server:
        store, disk = server.open(), server.open(backend="disk")
        evicted, idle, used = save_through(store, make_keys(1)), make_keys(1), make_keys(1)
        push_out_of_memory(store)
        save_through(store, idle + used)
        for lost in used, evicted + idle + used:  # The first round leaves `idle` unused since an audit.
            assert store.take_removed() == []
            disk.remove(lost)
            assert store.exists(used + make_keys(1)) == MEMORY + b"\0"  # A miss makes it read the disk.
            eventually(lambda: all(disk.exists(used)))
        assert eventually(store.take_removed) == evicted and not any(disk.exists(idle))
        push_out_of_memory(store)
        assert eventually(store.take_removed) == idle


def test_a_prefix_that_only_hits_in_memory_is_on_disk_after_a_stop(tmp_path):
    disk = {"path": tmp_path, "capacity": "1MiB"}
    with node_server("512KiB", local={"tiers": "disk"}, disk=disk, **PATIENT) as server:
        store = server.open()
        hot = save_through(store, make_keys(8, shards=2))
        for _ in range(40):
            assert store.exists(hot) == MEMORY * 16 and all(load(store, hot))
            save_through(store, make_keys(8))
        server.stop()
        server.start()
        assert eventually(lambda: store.exists(hot)) == DISK * 16 and all(load(store, hot))


def test_machines_share_through_mooncake_and_outlive_its_client_and_its_master():
    with private_network(), Master() as master, StorageNode(master, "64MB") as node:
        settings = {"local": {"tiers": ["mooncake"]}, "mooncake": master.section, "staging_memory": "16MiB"}
        with (
            node_server("1MiB", **settings, **PATIENT) as here,
            node_server("1MiB", **settings, **PATIENT) as there,
        ):
            writer, reader = here.open(), there.open()
            keys = save_through(writer, make_keys(16, shards=2))
            assert eventually(lambda: reader.exists(keys) == b"\2" * 32) and all(load(reader, keys))
            assert writer.clear(keys[0][:12]) == 32 and not any(writer.exists(keys))

            for client in psutil.Process(here.pid).children():
                client.kill()
            keys = save_through(writer, make_keys(8))
            eventually(lambda: all(load(reader, keys)))

            for part in master, node:
                part.kill()
            assert all(load(reader, keys))
            with pytest.raises(StoreError, match="its tier mooncake"):
                reader.acquire(make_keys(1))
            for part in master, node:
                part.start()
            there.kill()
            there.start()
            eventually(lambda: all(writer.exists(keys)) and all(load(reader, keys)), 120)

            clients = psutil.Process(here.pid).children()
            here.stop()
            assert clients
            eventually(lambda: not any(map(is_alive, clients)))


def test_a_stalled_or_dead_tier_delays_no_memory_hit_and_catches_up():
    local = {"tiers": ["valkey"], "backlog": "64KiB", "tier_wait": 0.05}
    with (
        Valkey() as cluster,
        node_server("1MiB", local=local, valkey={"url": cluster.url}, timeout=600) as server,
    ):
        # The tier would hold a call for ten minutes, and this client would give up in half of one.
        store, keys = server.open(Role.WORKER, timeout=30, lookup_timeout=30), make_keys(64)
        cluster.freeze()
        for start in range(0, 64, 8):
            assert save(store, keys[start : start + 8]) == 8
        for _ in range(100):
            assert store.exists(keys + make_keys(1)) == MEMORY * 64 + b"\0"
        assert all(load(store, keys))
        stalled = tier(store, "valkey")
        assert not stalled["healthy"] and stalled["late"] == 100
        assert stalled["backlog"] <= 64 * 1024 and stalled["dropped"] >= 64 - 16 - 8 * FIRST_WIDTH

        cluster.kill()
        eventually(lambda: tier(store, "valkey")["dropped"] == 64)
        assert all(load(store, keys))
        with pytest.raises(StoreError, match="its tier valkey"):
            store.acquire(make_keys(1))
        with pytest.raises(StoreError, match="its tier valkey failed"):
            store.clear(bytes(12))

        cluster.start()
        with valkey.Valkey(port=cluster.port) as admin:
            eventually(lambda: admin.dbsize() == 64)
        assert all(load(server.open(backend="valkey"), keys))
        settled(store)


def test_the_tiered_config_loads():
    settings = load_settings(Path(__file__).parents[2] / "configs/tiered.yaml")
    assert settings.section("local").tiers == ("disk", "mooncake")


def test_peers_that_record_themselves_at_once_on_two_nodes_find_each_other():
    def namespace(chunk_tokens):
        layout = StoredLayout(
            2, chunk_tokens, (StoredSection(0, 0, (0,), 1, chunk_tokens, chunk_tokens, None),)
        )
        facts = {"layers": "1"} | layout_facts(layout)
        return Namespace(facts, "model", SharingTerms.of(facts, layout))

    with Valkey() as shared, ExitStack() as stack:
        below = {"valkey": {"url": shared.url}, **PATIENT}
        nodes = [
            stack.enter_context(node_server("4MiB", local={"tiers": ["valkey"]}, **below)) for _ in range(2)
        ]
        stores, namespaces = [node.open() for node in nodes], [namespace(64), namespace(128)]
        with ThreadPoolExecutor() as threads:
            assert all(threads.map(write_record, stores, map(NamespaceRecord.of, namespaces)))
        for store in stores:
            flushed(store)
        for store, own, other in zip(stores, namespaces, namespaces[::-1], strict=True):
            directory = PeerDirectory(store, own)
            directory.adopt(directory.read())
            assert [peer.id for peer in directory.peers] == [other.id]
