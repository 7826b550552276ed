"""`kvpool master`, with Mooncake's real master, in a private network."""

import signal
import socket
import sys

import psutil
import pytest

from kvpool.config import Settings
from kvpool.testing import eventually
from kvpool.tools.cluster import MasterOptions
from kvpool_backends.mooncake.cluster import master_command as command_module
from kvpool_backends.mooncake.cluster.master_command import master_command
from tests.cluster.status import cluster_of
from tests.ops.commands import config_file, kvpool
from tests.support.machines import Machine
from tests.support.servers import free_port, is_alive, private_network

IMPATIENT = [
    sys.executable,
    "-P",
    "-c",
    "from kvpool_backends.mooncake.cluster import supervisor; from kvpool.cli import main; "
    "supervisor.HUNG_PROBES, supervisor.STOP_SECONDS = 2, 1; main()",
]
LISTENS = "The master listens"


@pytest.fixture(autouse=True)
def network():
    with private_network():
        yield


def mooncake_of(command):
    (child,) = psutil.Process(command.process.pid).children()
    return child


@pytest.mark.slow
def test_it_restarts_a_master_that_dies_or_hangs_and_takes_it_along_at_any_end():
    address = f"127.0.0.1:{free_port()}"
    with Machine(command=IMPATIENT, mooncake={"master_server_address": address}) as machine:
        command = machine.start("master", "--", "--client_ttl=7").wait_for(LISTENS)
        first = mooncake_of(command)
        assert [flag for flag in first.cmdline() if "client_ttl=" in flag][-1] == "--client_ttl=7"
        assert {each.laddr.ip for each in first.net_connections()} == {"127.0.0.1"}

        # The machine has no node server, and the cluster has no storage.
        cluster_of(machine, lambda cluster: "nodes" in cluster)
        text = machine.run("status")
        assert f"Cluster at {address}: not healthy, 0 nodes" in text and "has no storage" in text
        assert "is in use. Is a master running already?" in machine.run("master", code=1)

        first.kill()
        command.wait_for("ended by signal 9").wait_for(LISTENS, 2)
        (second := mooncake_of(command)).suspend()
        command.wait_for("has not answered").wait_for(LISTENS, 3)
        (third := mooncake_of(command)).suspend()
        command.stop()
        assert not is_alive(second) and not is_alive(third)

        command = machine.start("master").wait_for(LISTENS)
        last = mooncake_of(command)
        command.process.send_signal(signal.SIGKILL)
        eventually(lambda: not is_alive(last))
        assert "node server" in machine.run("status", "--json", code=1)


@pytest.mark.slow
def test_a_flag_that_mooncake_refuses_ends_the_command_with_its_message():
    with Machine() as machine:
        text = machine.run("master", "--host", "localhost", "--port", free_port(), "--", "--nope", code=1)
    assert "unknown command line flag 'nope'" in text and "exited with status 1 as it started" in text


@pytest.mark.parametrize(
    ("section", "options", "expected"),
    [
        ({}, {}, (None, 50051, 9003)),
        ({}, {"port": 6000}, (None, 6000, 6001)),
        ({"master_server_address": "localhost"}, {}, ("127.0.0.1", 50051, 9003)),
        ({"master_server_address": "127.0.0.2:7000", "master_metrics_port": 80}, {}, ("127.0.0.2", 7000, 80)),
        ({"master_server_address": "kvpool-master:7000"}, {}, (None, 7000, 7001)),
        ({"master_server_address": "192.0.2.1"}, {}, (None, 50051, 9003)),
        (
            {"master_server_address": "192.0.2.1:1"},
            {"host": "127.0.0.3", "port": 50051},
            ("127.0.0.3", 50051, 9003),
        ),
    ],
)
def test_where_it_listens(section, options, expected):
    command = master_command(Settings.of({"mooncake": section}).section("mooncake"), MasterOptions(**options))
    assert (
        None if command.on_all_interfaces else command.host,
        command.port,
        command.metrics_port,
    ) == expected


@pytest.mark.parametrize(
    ("arguments", "section", "cause"),
    [
        (["--host", "192.0.2.1"], {}, "not an address of this machine"),
        (["10.0.0.1"], {}, "An address goes after --host"),
        (["--", "--rpc_port=1"], {}, "Use --port instead"),
        ([], {"master_server_address": "etcd://127.0.0.1"}, "names a coordinator"),
        ([], {"master_metrics_port": 50051}, "must differ"),
    ],
)
def test_a_mistake_is_named(arguments, section, cause, tmp_path):
    assert cause in kvpool("master", "-c", config_file(tmp_path, mooncake=section), *arguments, code=2).err


def test_a_busy_metrics_port_is_named():
    port = free_port()
    with socket.create_server(("127.0.0.1", port + 1)), Machine() as machine:
        text = machine.run("master", "--host", "127.0.0.1", "--port", port, code=1)
    assert f"Port {port + 1}, for the master's metrics, is in use" in text


@pytest.mark.parametrize("arguments", [["master"], ["serve", "--join", "127.0.0.1"]])
def test_a_missing_mooncake_is_named(arguments, monkeypatch):
    monkeypatch.setattr(command_module, "find_spec", lambda name: None)
    assert "pip install mooncake-transfer-engine" in kvpool(*arguments, code=2).err
