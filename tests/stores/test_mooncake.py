"""The staged Mooncake store against a real cluster, hazard by hazard."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvpool.backend import GetResult, name_of
from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.keys import make_chunk_key, make_shard_suffix, tenant_id
from kvpool.store import NodeMemory, Role, StoreContext
from kvpool.testing import eventually, load, make_keys, payload_of, save
from kvpool.utils.memory import create_memory_file, map_file
from kvpool_backends.mooncake import MooncakeBackend, options
from kvpool_backends.mooncake.child_process import ChildProcessClient
from tests.stores.conftest import counted, works
from tests.support.servers import Master, Network, StorageNode, free_port, is_alive

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("isolated")]

MIB = 2**20


@pytest.fixture
def connect(opened):
    def connect(master, role=Role.WORKER, timeout=30, client=None, **section):
        return opened(role, client, backend="mooncake", mooncake=master.section | section, timeout=timeout)

    return connect


@pytest.fixture(scope="module")
def cluster(isolated):
    with Master() as master, StorageNode(master, "64MB"):
        yield master


def stranger(master, code):
    """Runs `code` with `client`, a plain Mooncake client, and returns what it prints."""
    setup = f"client.setup('127.0.0.1', 'P2PHANDSHAKE', 0, 2**24, 'tcp', '', {master.address!r})"
    script = (
        f"import os, mooncake.store as m\nclient = m.MooncakeDistributedStore()\n{setup}\n{code}\nos._exit(0)"
    )
    return subprocess.check_output([sys.executable, "-uc", script], text=True, stderr=subprocess.DEVNULL)


def replicas(master, keys):
    """Per key, the endpoints of its copies."""
    where = "r.get_memory_descriptor().buffer_descriptor.transport_endpoint"
    code = f"for name in {list(map(name_of, keys))}: print(*[{where} for r in client.get_replica_desc(name)])"
    return [line.split() for line in stranger(master, code).splitlines()]


def ports_of(pid):
    return {each.laddr.port for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"}


def test_an_absent_or_silent_master_never_holds_the_gil_and_is_found_later(connect):
    gaps, done = [0.0], threading.Event()

    def watch():
        while (start := time.monotonic()) and not done.wait(0.01):
            gaps.append(time.monotonic() - start)

    with Master(start=False) as master, ThreadPoolExecutor(1) as thread:
        thread.submit(watch)
        try:
            store = connect(master, timeout=1, global_segment_size="32MB")
            assert "no master answers" in store.info().warnings[0]
            master.start()
            eventually(lambda: works(store))
            master.freeze()
            with pytest.raises(StoreError):
                store.exists(make_keys(1))
            eventually(lambda: "setup failed" in store.supervisor.problem)
        finally:
            done.set()
        master.resume()
        eventually(lambda: works(store))
    assert max(gaps) < 3 < sum(gaps)


def test_a_failed_setup_names_its_cause_and_no_password(connect, cluster, monkeypatch, capfd):
    assert "unsupported_protocol" in connect(cluster, protocol="tpc").info().warnings[0]
    monkeypatch.setenv("MC_LOG_LEVEL", "INFO")
    address = f"127.0.0.1:{free_port()}"
    (warning,) = connect(cluster, metadata_server=f"http://user:hunter2@{address}/metadata").info().warnings
    logged = capfd.readouterr().err
    assert address in warning and address in logged and "hunter2" not in warning + logged


def test_rdma_without_a_device_is_reported(connect, cluster, monkeypatch, tmp_path):
    monkeypatch.setattr("kvpool_backends.mooncake.backend.RDMA_DEVICES", f"{tmp_path}/uverbs*")
    backend = connect(cluster, protocol="rdma").backend
    assert "falls back to TCP" in backend.info().warnings[0]
    (tmp_path / "uverbs0").touch()
    assert not backend.info().warnings


def test_a_frozen_master_costs_misses_and_no_object(connect):
    with Master() as master:
        store, keys = connect(master, timeout=1, global_segment_size="32MB"), make_keys(4)
        eventually(lambda: save(store, keys) == 0)
        master.freeze()
        with pytest.raises(StoreError):
            load(store, keys)
        master.resume()
        eventually(lambda: all(load(store, keys)))


def test_a_master_that_is_killed_and_restarted_has_lost_its_keys_and_takes_new_ones(connect):
    with Master() as master:
        store, keys = connect(master, timeout=2, global_segment_size="32MB"), make_keys(4)
        eventually(lambda: save(store, keys) == 0)
        master.kill()
        with pytest.raises(StoreError):
            store.exists(keys)
        master.start()
        eventually(lambda: works(store))
        assert load(store, keys) == [False] * 4


def test_a_reader_stops_promising_the_objects_of_a_dead_node_after_one_load(connect):
    with Master("--client_ttl=120") as master, StorageNode(master, "32MB") as node:
        store, keys = connect(master), make_keys(4)
        save(store, keys)
        node.kill()
        assert all(store.exists(keys))
        assert eventually(lambda: load(store, keys) == [False] * 4)
        assert counted(store.stats, "store_errors") and not any(store.exists(keys))


def test_a_second_replica_outlives_the_death_of_a_node(connect):
    with Master("--client_ttl=4") as master, StorageNode(master, "32MB") as node, StorageNode(master, "32MB"):
        store, keys = connect(master, replica_num=2), make_keys(32)
        save(store, keys)
        assert {len(set(copies)) for copies in replicas(master, keys)} == {2}
        node.kill()
        eventually(lambda: all(load(store, keys)))


@pytest.mark.parametrize("copies", [1, 2])
def test_the_placement_for_ascend_stores_every_copy(connect, monkeypatch, copies):
    placement = options.placement
    monkeypatch.setattr(
        options,
        "placement",
        lambda given, own: placement(given.model_copy(update={"protocol": "ascend"}), own),
    )
    with Master() as master, StorageNode(master, "32MB"), StorageNode(master, "32MB"):
        store, keys = connect(master, replica_num=copies), make_keys(8)
        assert save(store, keys) == 8 and all(load(store, keys))
        assert {len(set(places)) for places in replicas(master, keys)} == {copies}


def test_a_put_that_is_refused_for_its_arguments_says_so(connect, cluster, monkeypatch):
    monkeypatch.setattr(
        options, "placement", lambda *_: {"replica_num": 2, "prefer_alloc_in_same_node": True}
    )
    with pytest.raises(StoreError, match=r"refused 4 of 4 .* rejects the arguments.*\(code -600\)\.$"):
        save(connect(cluster), make_keys(4))


def test_a_get_that_is_refused_for_its_arguments_removes_nothing(connect, cluster):
    store, keys = connect(cluster), make_keys(2)
    save(store, keys)
    client = store.backend._transfer_client
    call = client.call
    client.call = lambda method, *given, **more: (
        call(method, *given[:-1], [*given[-1], 1]) if method == "get" else call(method, *given, **more)
    )
    assert load(store, keys) == [False, False] and not counted(store.stats, "checksum_rejections")
    del client.call
    assert all(load(store, keys))


def test_clear_tenant_removes_that_tenants_objects_in_every_namespace(connect, cluster):
    def keys_of(salt, key_format=2):
        chunks = [make_chunk_key(os.urandom(12), os.urandom(14) + tenant_id(salt)) for _ in range(3)]
        return [each + make_shard_suffix(100, stage=0x88, key_format=key_format) for each in chunks]

    store, gone, kept = connect(cluster), keys_of("a"), keys_of("b") + keys_of(None) + keys_of("a", 1)
    save(store, gone + kept)
    assert all(store.exists(gone)) and store.clear_tenant(tenant_id("a")) == 3
    assert not any(store.exists(gone)) and all(load(store, kept))


def test_a_clear_may_take_the_master_longer_than_timeout(connect, cluster, monkeypatch):
    store, keys = connect(cluster, timeout=1), make_keys(3, namespace=(namespace := os.urandom(12)))
    eventually(lambda: save(store, keys) == 0)
    call = ChildProcessClient.call

    def keep_the_master_busy(client, method, *arguments, **options):
        if method == "clear":
            cluster.freeze()
            threading.Timer(1.5, cluster.resume).start()
        return call(client, method, *arguments, **options)

    monkeypatch.setattr(ChildProcessClient, "call", keep_the_master_busy)
    assert store.clear(namespace) == 3


def test_a_get_never_goes_on_with_a_later_connection(connect, cluster, monkeypatch):
    """Its buffers are reused once its own connection has ended, and the later one could still fill them."""
    store, keys = connect(cluster, global_segment_size="16MB"), make_keys(1)
    backend = store.backend

    def reconnect(*_):
        backend.disconnect()
        backend.connect()
        return {}

    monkeypatch.setattr(backend._segment_client, "call", reconnect)
    with pytest.raises(StoreError, match="client ended"):
        backend.get(keys, [store.staging.memory[:4160]])


def test_children_see_no_gpu(connect, cluster, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    backend = connect(cluster, global_segment_size="16MB").backend
    for client in backend._transfer_client, backend._segment_client:
        assert psutil.Process(client._process.pid).environ()["CUDA_VISIBLE_DEVICES"] == ""


def test_a_node_servers_client_takes_32_calls_at_once_in_an_arena_of_600_gib(monkeypatch):
    monkeypatch.setenv("MC_MS_AUTO_DISC", "1")  # The arena is then registered, as it is for RDMA.
    # The node stays frozen until all calls have begun, and must not be taken for dead meanwhile.
    monkeypatch.setattr("kvpool_backends.mooncake.nodes.LONGEST_SILENCE_SECONDS", 60)
    descriptor = create_memory_file("arena", 600 * 2**30)
    memory, size, count = map_file(descriptor, False), 512, 128
    with (
        Master("--client_ttl=120") as master,
        StorageNode(master, "64MB") as node,
        contextlib.ExitStack() as stack,
    ):
        settings = Settings.of({"mooncake": master.section, "timeout": 60})
        backend = MooncakeBackend(
            StoreContext(settings, Role.WORKER, node_memory=NodeMemory(memory, descriptor))
        )
        backend.register(memory.data, descriptor)
        for end in lambda: os.close(descriptor), backend.close, backend.disconnect:
            stack.callback(end)
        backend.connect()
        keys = [make_keys(count, size) for _ in range(backend.concurrency)]
        rows = [memory[call * 18 * 2**30 :][: count * size].reshape(count, size) for call in range(32)]
        for call, row in enumerate(rows):
            row[:] = call + 1
        buffers = [[each.data for each in row] for row in rows]
        child = psutil.Process(backend._transfer_client._process.pid)
        with ThreadPoolExecutor(32) as threads:
            node.freeze()
            try:
                puts = threads.map(backend.put, keys, buffers)
                eventually(
                    lambda: (
                        sum(os.getpriority(os.PRIO_PROCESS, t.id) > child.nice() for t in child.threads())
                        >= 32
                    )
                )
                assert not any(backend.exists(keys[0]))
            finally:
                node.resume()
            assert list(puts) == [[True] * count] * 32
            for row in rows:
                row[:] = 0
            assert list(threads.map(backend.get, keys, buffers)) == [[GetResult.FILLED] * count] * 32
        assert all((row == call + 1).all() for call, row in enumerate(rows))


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_transfer_to_a_frozen_node_is_ended_and_writes_nothing_later(connect, call):
    with Master("--client_ttl=120") as master, StorageNode(master, "64MB") as node:
        store, keys = connect(master, timeout=1), make_keys(6, MIB)
        eventually(lambda: save(store, keys) == 0)
        transfer_client = store.backend._transfer_client
        node.freeze()
        with pytest.raises(StoreError, match=r"no answer within 1 s|storage node .* does not answer"):
            load(store, keys) if call == "get" else save(store, make_keys(6, MIB))
        eventually(lambda: store.staging.free_bytes == store.staging.size)
        assert not transfer_client.alive
        # Released staging memory is zeroed in the background, which would look like a late write.
        eventually(lambda: not store.staging._is_wiping)
        store.staging.arena.memory.fill(7)
        node.resume()
        other, fresh = connect(master), make_keys(6, MIB)
        save(other, fresh)
        assert all(load(other, fresh)) and all(load(other, keys))
        assert (store.staging.arena.memory == 7).all()
        eventually(lambda: works(store))


def test_bytes_that_a_stranger_left_under_our_name_are_replaced_despite_their_lease(connect, cluster):
    store, keys = connect(cluster), make_keys(5)
    save(store, keys[4:])
    overwritten, short, long, unwritten, good = map(name_of, keys)
    stranger(
        cluster,
        f"client.put({overwritten!r}, client.get({good!r}))\n"
        f"client.put({short!r}, bytes(100)), client.put({long!r}, bytes(9000))\n"
        f"client.batch_put_session_start([{unwritten!r}], [4096 + 64])\n"
        f"client.batch_put_session_end([{unwritten!r}])",
    )
    assert all(store.exists(keys))
    assert load(store, keys) == [False] * 4 + [True]
    assert counted(store.stats, "checksum_rejections") == 4
    assert save(store, keys) == 4 and all(load(store, keys))


def test_an_object_that_a_dead_writer_never_finished_is_a_miss_until_the_master_drops_it(connect):
    with Master("--put_start_discard_timeout_sec=2") as master:
        store, keys = connect(master, global_segment_size="32MB"), make_keys(1)
        stranger(master, f"assert client.batch_put_session_start([{name_of(keys[0])!r}], [4160]) == [0]")
        assert store.exists(keys) == b"\0" and load(store, keys) == [False]
        eventually(lambda: save(store, keys) == 0)
        assert load(store, keys) == [True] and not counted(store.stats, "checksum_rejections")


def test_a_key_that_is_named_twice_is_never_delivered_unfilled(connect, cluster):
    store, [key] = connect(cluster), make_keys(1)
    save(store, [key])
    store.staging.arena.memory.fill(0)
    assert any(load(store, [key, key]))


def test_more_objects_than_mooncake_queues_for_a_peer_move_in_one_lease(connect, cluster, monkeypatch):
    monkeypatch.setenv("MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", "1024")
    store, keys = connect(cluster), make_keys(5000, 500)
    assert save(store, keys) == 5000 and all(load(store, keys))


def test_a_full_cluster_refuses_what_cannot_fit_and_evicts_for_the_rest(connect):
    with Master("--default_kv_lease_ttl=1000") as master, StorageNode(master, "16MB"):
        store, first = connect(master), make_keys(6, MIB)
        save(store, first)
        with pytest.raises(StoreError, match="may be full"):
            for _ in range(20):
                assert save(store, keys := make_keys(6, MIB)) and store.exists(first + keys)
        assert store.supervisor.up
        for _ in range(3):
            eventually(lambda: works(store, MIB // 4))


def test_lent_memory_is_the_workers_alone_and_outlives_the_client_that_moves_bytes(connect):
    with Master() as master:
        scheduler = connect(master, Role.LOOKUP, global_segment_size="32MB")
        with pytest.raises(StoreError, match="no storage"):
            save(scheduler, make_keys(1))
        worker, keys = connect(master, client={"ranks": 4}, global_segment_size="32MB"), make_keys(4)
        assert "lends 32 MiB per rank, 128 MiB in all" in worker.info().description
        save(worker, keys)
        worker.backend._transfer_client.kill()
        assert eventually(lambda: all(load(worker, keys)) and all(worker.exists(keys)))
        assert all(load(scheduler, keys))
        clients = worker.backend._transfer_client, worker.backend._segment_client
        worker.close()
        eventually(lambda: not any(client.alive for client in clients) and not any(scheduler.exists(keys)))


def test_a_client_that_has_gathered_sockets_to_dead_nodes_is_replaced(connect, monkeypatch):
    monkeypatch.setenv("MC_TCP_LANES_PER_PEER", "16")
    with Master() as master, contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(StorageNode(master, "16MB")) for _ in range(5)]
        store = connect(master)
        transfer_client = store.backend._transfer_client
        process = psutil.Process(transfer_client._process.pid)
        eventually(lambda: save(store, make_keys(500, 100)) and len(process.net_connections()) > 5 * 16)
        assert transfer_client.alive
        for node in nodes:
            node.kill()
        eventually(lambda: not transfer_client.alive)
        eventually(lambda: store.exists(make_keys(1)))


def test_replaced_clients_leave_no_descriptor_behind(connect, cluster):
    store = connect(cluster)
    replaced = []  # Kept from the collector, as the tracebacks of their failed calls keep them.

    def replace():
        replaced.append(store.backend._transfer_client)
        replaced[-1]._process.kill()
        eventually(lambda: works(store) and store.backend._transfer_client is not replaced[-1])

    replace()
    before = psutil.Process().num_fds()
    for _ in range(3):
        replace()
    eventually(lambda: psutil.Process().num_fds() <= before)


def test_a_segment_client_that_dies_is_started_again(connect):
    with Master("--client_ttl=3") as master:
        store = connect(master, global_segment_size="32MB")
        store.backend._segment_client.kill()
        eventually(lambda: works(store))


def test_the_clients_of_an_engine_that_is_killed_end_with_it(cluster):
    given = {
        "backend": "mooncake",
        "mooncake": cluster.section | {"global_segment_size": "16MB"},
        "timeout": 30,
    }
    script = "from kvpool.store import *\n"
    script += f"open_store(Client(Settings.of({given}), Role.WORKER)), print(flush=True), input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as engine:
        engine.stdout.readline()
        clients = psutil.Process(engine.pid).children()
        engine.kill()
    assert len(clients) == 2
    eventually(lambda: not any(map(is_alive, clients)))


def test_a_preferred_segment_takes_the_writes(connect):
    with Master() as master, StorageNode(master, "64MB"):
        own = connect(master, global_segment_size="32MB", preferred_segment=True)
        named, keys = connect(master, preferred_segment=own.backend._segment_client.name), make_keys(16)
        save(own, keys[:8]), save(named, keys[8:])
        ports = {int(place.rpartition(":")[2]) for [place] in replicas(master, keys)}
        assert ports <= ports_of(own.backend._segment_client._process.pid)


def test_tenants_are_kept_apart_by_a_master_that_knows_them(connect, tmp_path):
    policy = tmp_path / "tenants.yaml"
    policy.write_text("version: 1\ntenants:\n  - {name: a, quota: 16MB}\n  - {name: b, quota: 16MB}\n")
    flags = "--enable_multi_tenants=true", "--tenant_quota_connector_type=file"
    with Master(*flags, f"--tenant_quota_connector_uri={policy}") as master:
        ours, keys = connect(master, tenant_id="a", global_segment_size="32MB"), make_keys(2)
        eventually(lambda: save(ours, keys) == 0)
        assert all(load(ours, keys)) and not any(connect(master, tenant_id="b").exists(keys))
        with pytest.raises(StoreError, match="no quota for the tenant"):
            save(connect(master, tenant_id="c"), keys)


def test_lent_memory_spills_to_the_ssd_directory(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES", str(32 * MIB))
    monkeypatch.setenv("MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS", "1")
    with Master("--enable_offload=true", "--default_kv_lease_ttl=1000") as master:
        section = {"global_segment_size": "16MB", "enable_ssd_offload": True, "ssd_offload_path": tmp_path}
        store, keys = connect(master, **section), make_keys(4, MIB - 64)  # One bucket.
        save(store, keys)
        eventually(
            lambda: any(payload_of(keys[0]) in path.read_bytes() for path in tmp_path.glob("rank_0/*"))
        )
        in_memory = (
            f"print(any(r.is_memory_replica() for r in client.get_replica_desc({name_of(keys[0])!r})))"
        )

        def pushed_out():
            for _ in range(4):
                eventually(lambda: save(store, make_keys(4, MIB)))
            return stranger(master, in_memory) == "False\n"

        eventually(pushed_out)
        assert all(load(store, keys)) and all(load(reader := connect(master), keys))
        connect(master, **section)
        assert (tmp_path / "rank_1").is_dir()
        store.close()
        assert load(reader, keys) == [False] * 4 and not counted(reader.stats, "store_errors")


def test_the_port_range_that_the_manual_gives_holds_every_port_of_a_client(connect, cluster):
    ports = ports_of(connect(cluster).backend._transfer_client._process.pid)
    assert ports and all(15000 <= port <= 17000 for port in ports)


@pytest.mark.parametrize(
    ("metadata", "hostname"), [("p2p", "localhost"), ("p2p", "10.213.0.1"), ("http", "")]
)
def test_a_segment_client_is_reached_from_another_host_whatever_name_a_copied_file_gives_it(
    connect, metadata, hostname
):
    with Network() as network:
        far, port = network.add_host(), free_port()
        flags = [f"--http_metadata_server_host={far.address}", f"--http_metadata_server_port={port}"]
        url = f"http://{far.address}:{port}/metadata" if metadata == "http" else "P2PHANDSHAKE"
        with Master("--enable_http_metadata_server=true", *flags, host=far) as master:
            name = hostname if network.real else ""
            lender = connect(master, global_segment_size="32MB", local_hostname=name, metadata_server=url)
            given = {
                "backend": "mooncake",
                "mooncake": master.section | {"metadata_server": url},
                "timeout": 30,
            }
            eventually(lambda: works(lender))
            save(lender, keys := make_keys(2))
            script = "from kvpool.store import *\n"
            script += f"assert open_store(Client(Settings.of({given}))).acquire({keys}).complete"
            subprocess.run(far.command(sys.executable, "-c", script), check=True)
            lender.close()
