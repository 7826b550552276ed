"""Every store of ours passes the suite that a stranger's would run, against real servers."""

import contextlib
import subprocess
import sys

import pytest
import valkey

from kvpool.testing import StoreConformance, eventually
from tests.stores.servers import Master, StorageNode, Valkey, free_port


class TestLocal(StoreConformance):
    settings = {"backend": "local", "local": {"memory": "128MiB"}}  # noqa: RUF012


class TestDisk(StoreConformance):
    @pytest.fixture
    def settings(self, tmp_path):
        return {"backend": "disk", "disk": {"path": str(tmp_path), "capacity": "128MiB"}}


class TestValkey(StoreConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def settings():
        with Valkey() as server:
            yield {"backend": "valkey", "valkey": {"url": server.url}}


@contextlib.contextmanager
def valkey_cluster():
    with contextlib.ExitStack() as stack:
        buses = [free_port(), free_port()]
        servers = [
            stack.enter_context(Valkey("--cluster-enabled", "yes", "--cluster-port", bus)) for bus in buses
        ]
        admins = [stack.enter_context(valkey.Valkey(port=server.port)) for server in servers]
        for number, admin in enumerate(admins):
            admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192 * number, 8192 * number + 8191)
        admins[0].execute_command("CLUSTER", "MEET", "127.0.0.1", servers[1].port, buses[1])
        eventually(lambda: all(b"state:ok" in admin.execute_command("CLUSTER", "INFO") for admin in admins))
        yield servers, admins


@pytest.mark.slow
class TestValkeyCluster(StoreConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def settings():
        with valkey_cluster() as (servers, _):
            yield {"backend": "valkey", "valkey": {"url": servers[0].url, "expiry": "10min"}}


@pytest.mark.slow
@pytest.mark.usefixtures("isolated")
class TestMooncake(StoreConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def settings(isolated):
        with Master() as master, StorageNode(master):
            yield {"backend": "mooncake", "mooncake": master.section}


@pytest.mark.slow
def test_the_suite_runs_on_a_store_that_is_named_on_the_command_line(tmp_path):
    (tmp_path / "pool.yaml").write_text(f"disk: {{path: {tmp_path}/pool}}")
    command = [sys.executable, "-m", "kvpool.testing", "disk", "-c", "pool.yaml", "-k", "clear or removed"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "2 passed" in result.stdout, result.stdout + result.stderr
    assert (tmp_path / "pool/kvpool-1/journal").stat().st_size > 49
