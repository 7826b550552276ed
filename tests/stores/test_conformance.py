"""Every store of ours passes the suite that a stranger's would run, against real servers."""

import subprocess
import sys

import pytest

from kvpool.testing import StoreConformance
from tests.support.servers import Master, StorageNode, Valkey, valkey_cluster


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
    assert (tmp_path / "pool/kvpool-2/journal").stat().st_size > 72
