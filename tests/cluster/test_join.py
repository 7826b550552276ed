"""`kvpool serve --join` and `kvpool status`, without engines."""

import contextlib
import os
import socket
import subprocess
from unittest import mock

import pytest

from kvpool.config import Settings, load_settings
from kvpool.server import host_memory
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually
from kvpool.testing.objects import load, make_keys, save
from kvpool.tools.cluster import join
from kvpool_backends.mooncake.cluster.figures import ClusterFigures, read_figures
from tests.cluster.status import cluster_of, has_nodes
from tests.conftest import kill, servers_in
from tests.ops.commands import config_file, kvpool
from tests.support.machines import Machine
from tests.support.servers import Host, Master, Network, StorageNode, free_port, private_network

GIB = 2**30
SMALL = {"staging_memory": "16MiB", "timeout": 30, "lookup_timeout": 30}


@pytest.fixture
def host_of_64_gib(monkeypatch):
    for name in "memory_limit", "memory_available":
        monkeypatch.setattr(host_memory, name, lambda: 64 * GIB)
    monkeypatch.setattr(host_memory, "huge_pages_free", lambda: 0)


def joined(master="node1", lend=None, **given):
    settings, _ = join(Settings.of({"local": {"memory": "8GiB"}} | given), master, lend)
    return settings.section("local"), settings.section("mooncake")


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("node1", "node1:50051"),
        (" Node1.example.com:6000 ", "node1.example.com:6000"),
        ("10.0.0.1", "10.0.0.1:50051"),
        ("http://10.0.0.1:6000/", "10.0.0.1:6000"),
        ("tcp://10.0.0.1", "10.0.0.1:50051"),
        ("fd00::1", "[fd00::1]:50051"),
        ("[fd00::1]", "[fd00::1]:50051"),
        ("[fd00::1]:6000", "[fd00::1]:6000"),
        ("etcd://10.0.0.1:2379", "etcd://10.0.0.1:2379"),
    ],
)
def test_the_master_as_people_type_it(typed, address, host_of_64_gib):
    assert joined(typed)[1].master_server_address == address


def test_joining_keeps_what_the_settings_say(host_of_64_gib):
    section = {"Protocol": "rdma", "global-segment-size": "3GiB", "preferred_segment": False}
    local, mooncake = joined(local={"memory": "1GiB", "tiers": "disk"}, mooncake=section)
    assert (local.memory, local.tiers) == (GIB, ("disk", "mooncake"))
    assert (mooncake.protocol, mooncake.global_segment_size) == ("rdma", 3 * GIB)
    assert mooncake.preferred_segment is False

    section = {"master_server_address": "other", "global_segment_size": "3GiB"}
    local, mooncake = joined(lend=0, local={"tiers": ["mooncake", "disk"]}, mooncake=section)
    assert local.tiers == ("mooncake", "disk")
    assert (mooncake.master_server_address, mooncake.global_segment_size) == ("node1:50051", 0)


@pytest.mark.parametrize(("memory", "lent"), [(8, 8), (32, 16), (60, 2)])
def test_by_default_a_node_lends_as_much_again_if_that_leaves_room(memory, lent, host_of_64_gib):
    assert joined(local={"memory": memory * GIB})[1].global_segment_size == lent * GIB


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(
            (["--join", typed], "Write HOST or HOST:PORT")
            for typed in ("", "50051", "a b", "a:x", "a:99999", "a,b")
        ),
        (["--lend", "1GiB"], "--lend needs --join"),
        (["--join", "localhost", "--lend", "much"], "--lend: 'much' is not a size"),
        (["--join", "localhost", "--lend", "64"], "as in 64GiB"),
        (["--join", "localhost", "--memory", "40GiB", "--lend", "40GiB"], "has 64 GiB in all"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(arguments, cause, host_of_64_gib, runtime_dir):
    assert cause in kvpool("serve", *arguments, code=2).err
    assert not list(runtime_dir.rglob("node.sock*"))


@contextlib.contextmanager
def client_on(machine):
    """A client with an engine's settings, which may start a server."""
    with mock.patch.dict(os.environ, machine.env):
        store = open_store(StoreContext(load_settings(), Role.WORKER))
    with contextlib.closing(store):
        yield store


@pytest.mark.slow
def test_a_joined_node_stays_joined_until_it_is_told_to_leave(tmp_path):
    local, disk = {"memory": "16MiB", "tiers": ["disk"]}, {"path": tmp_path, "capacity": "64MiB"}
    settings = {"local": local, "disk": disk, "mooncake": {"protocol": "tcp"}} | SMALL
    with private_network(), Master() as master, Machine(**settings) as machine:
        machine.callback(lambda: [kill(pid) for pid in servers_in(machine.directory)])
        with client_on(machine) as store:
            (autostarted,) = servers_in(machine.directory)
            machine.run("serve", "--join", "no such host", code=2)
            assert servers_in(machine.directory) == {autostarted}

            server = machine.start("serve", "--join", master.address, "--lend", "64MiB")
            cluster_of(machine, has_nodes(1))
            eventually(lambda: store.status()["pid"] == server.process.pid)
            assert (store.tiers, store.info().warnings) == (("memory", "disk", "mooncake"), ())
            with mock.patch.dict(os.environ, machine.env):
                assert "ok      mooncake:" in kvpool("doctor", "--device", "cpu").out
            assert "already" in machine.run("serve", "--join", "127.0.0.1:1", code=1)
            assert "is not used" in machine.run("serve", code=1) and "is not used" not in server.log

            command = f"`kvpool serve --join {master.address}`"
            assert command in machine.run("stop")
        with client_on(machine) as store:  # A new engine starts no server either.
            assert command in store.info().warnings[0]
            assert command in machine.run("status", code=1)
            assert not servers_in(machine.directory)
        assert "has left the cluster" in machine.run("stop", "--leave")
        with client_on(machine) as store:
            assert store.status()["autostarted"]


@pytest.mark.slow
def test_nodes_share_over_ipv6():
    with Network() as network, contextlib.ExitStack() as stack:
        assert network.real, "This test needs the right to make network namespaces."
        machines = []
        for number in 1, 2:
            host = network.add_host()
            for change in "flush dev eth0", f"add fd00::{number}/64 dev eth0 nodad":
                subprocess.run(host.command("ip", "address", *change.split()), check=True)
            machines.append(stack.enter_context(Machine(host, local={"memory": "16MiB"}, **SMALL)))
        first, second = machines
        first.start("master", "--port", 6000)
        for machine in machines:
            machine.start("serve", "--join", "[fd00::1]:6000")
        for machine in machines:
            nodes = cluster_of(machine, has_nodes(2))["nodes"]
            assert [node["address"].rpartition(":")[0] for node in nodes] == ["[fd00::1]", "[fd00::2]"]
        keys = make_keys(8, 2**16)
        with client_on(first) as writer, client_on(second) as reader:
            save(writer, keys)
            nodes = cluster_of(second, lambda cluster: cluster.get("objects") == 8)["nodes"]
            assert [bool(node["used"]) for node in nodes] == [True, False]  # A prompt stays on one node.
            assert eventually(lambda: all(load(reader, keys)))


@pytest.mark.slow
def test_status_of_engines_that_use_mooncakes_own_programs(tmp_path):
    with private_network(), Master() as master, StorageNode(master, "32MB", start=False) as node:
        file = config_file(tmp_path, backend="mooncake", mooncake=master.section, staging_memory="16MiB")
        cluster = kvpool("status", "-c", file, "--json").json["cluster"]
        assert (cluster["healthy"], cluster["nodes"]) == (False, []) and "no storage" in cluster["problem"]
        node.start()
        text = kvpool("status", "-c", file).out
        assert f"Cluster at {master.address}: healthy, 1 node, 0 B of 32 MiB used, 0 objects" in text


def test_figures_that_cannot_be_read_are_a_warning_and_stall_nobody():
    port = free_port()
    section = Settings.of({"mooncake": {"master_server_address": f"127.0.0.1:{port}"}}).section("mooncake")
    status = ClusterFigures(section).status(30)
    assert status.keys() == {"master", "warning"} and f"port {port + 1} of its master" in status["warning"]
    with socket.create_server(("127.0.0.1", port + 1)):  # It never answers.
        assert "has not answered yet" in ClusterFigures(section).status(0.01)["warning"]


@pytest.mark.slow
def test_nodes_on_both_ipv4_and_ipv6_are_not_healthy():
    with (
        private_network(),
        Master() as master,
        StorageNode(master, "16MB"),
        StorageNode(master, "16MB", host=Host("::1"), env={"MC_USE_IPV6": "1"}),
    ):
        figures = read_figures("127.0.0.1", master.metrics_port, 30)
    assert len(figures["nodes"]) == 2 and "IPv4 addresses and others IPv6" in figures["problem"]
