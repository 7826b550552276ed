"""A Mooncake cluster whose storage nodes are absent, out of reach, frozen or dead."""

import json
import subprocess
import sys

import pytest

from kvpool.errors import StoreError
from kvpool.testing import eventually, load, make_keys, save
from tests.stores.conftest import works
from tests.stores.test_mooncake import connect, ports_of, replicas  # noqa: F401
from tests.support.node_server import kvpool, node_server
from tests.support.servers import Master, Network, StorageNode, free_port

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("isolated")]

READER = """
from kvpool.config import Settings
from kvpool.store import StoreContext, open_store
from kvpool.testing import eventually, load
store = open_store(StoreContext(Settings.of({settings})))
assert all(store.exists({keys}))
eventually(lambda: load(store, {keys}) == [False] * 32)
assert not any(store.exists({keys}))
"""


def test_a_reader_with_a_routing_fault_removes_nothing(connect):  # noqa: F811
    with Network() as network:
        assert network.real
        holder, cut_off = network.add_host(), network.add_host()
        with Master(host=network.add_host()) as master, StorageNode(master, "32MB", host=holder):
            healthy, keys = connect(master), make_keys(32, 65536)
            save(healthy, keys)
            subprocess.run(cut_off.command("ip", "route", "add", "unreachable", holder.address), check=True)
            settings = {"backend": "mooncake", "mooncake": master.section, "timeout": 30}
            script = READER.format(settings=settings, keys=keys)
            subprocess.run(cut_off.command(sys.executable, "-c", script), check=True)
            assert sum(load(healthy, keys)) == 32
            healthy.close()


@pytest.mark.parametrize(
    ("fault", "first_call", "has_figures"),
    [("freeze", "get", True), ("freeze", "put", True), ("kill", "put", True), ("freeze", "get", False)],
)
def test_one_bad_node_does_not_shut_out_the_other(connect, fault, first_call, has_figures):  # noqa: F811
    with (
        Master("--client_ttl=120") as master,
        StorageNode(master, "64MB") as bad,
        StorageNode(master, "64MB"),
    ):
        port = master.metrics_port if has_figures else free_port()
        store, keys = connect(master, timeout=3, master_metrics_port=port), make_keys(64)
        eventually(lambda: save(store, keys) == 0)
        bad_ports = ports_of(bad.process.pid)
        is_lost = [int(place.rpartition(":")[2]) in bad_ports for [place] in replicas(master, keys)]
        assert 0 < sum(is_lost) < 64
        store.stats.take()
        getattr(bad, fault)()
        with pytest.raises(StoreError, match="storage node"):
            load(store, keys) if first_call == "get" else save(store, make_keys(64))
        # The failed call has its client replaced, and a killed node fails it before any probe has ended.
        eventually(lambda: store.supervisor.up and store.backend._nodes.down)
        for _ in range(5):
            assert load(store, keys) == [not lost for lost in is_lost]
            if has_figures:
                assert save(store, new := make_keys(32)) == 32 and all(load(store, new))
        if fault == "freeze":
            bad.resume()
            eventually(lambda: all(load(store, keys)))


def test_a_cluster_without_storage_says_so_in_a_refusal_in_its_status_and_to_the_doctor(connect, tmp_path):  # noqa: F811
    with Master() as master:
        stores = [connect(master, master_metrics_port=port) for port in (master.metrics_port, free_port())]
        for store in stores:
            with pytest.raises(StoreError, match="has no storage") as refusal:
                save(store, make_keys(4))
            assert "full" not in str(refusal.value) and "has no storage" in store.status()["problem"]
        (config := tmp_path / "pool.yaml").write_text(
            json.dumps({"backend": "mooncake", "mooncake": master.section})
        )
        doctor = kvpool("doctor", "-c", config, "--device", "cpu")
        assert doctor.returncode and "has no storage" in doctor.stdout and "full" not in doctor.stdout
        with node_server(local={"tiers": ["mooncake"]}, mooncake=master.section) as node:
            eventually(lambda: "has no storage" in node.status()["tiers"]["mooncake"]["problem"])
            assert node.status()["tiers"]["mooncake"]["healthy"] is False
        with StorageNode(master, "32MB"):
            eventually(lambda: all(works(store) and "problem" not in store.status() for store in stores))


def test_a_node_server_lends_unaided_to_a_master_that_starts_late_and_to_one_that_restarts(connect):  # noqa: F811
    with Master(start=False) as master:
        section = master.section | {"global_segment_size": "32MB"}
        with node_server(local={"tiers": ["mooncake"]}, mooncake=section):
            for _ in range(2):
                master.start()
                store = connect(master)
                eventually(lambda: works(store))  # noqa: B023
                store.close()
                master.kill()
