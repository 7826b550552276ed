"""Real Yuanrong workers for tests.

with YuanrongWorker() as first, YuanrongWorker(joins=first) as second:
    settings = {"backend": "yuanrong", "yuanrong": second.section}
"""

import os
import time
from importlib.util import find_spec
from pathlib import Path

from tests.support.servers import LOOPBACK, PATIENCE, Server, free_port


class YuanrongWorker(Server):
    """A `datasystem_worker`. The first of a cluster also keeps its metadata, in place of etcd."""

    def __init__(self, *flags, megabytes=256, joins=None, host=LOOPBACK, start=True):
        home = Path(find_spec("yr").submodule_search_locations[0], "datasystem")
        if not os.access(program := home / "datasystem_worker", os.X_OK):
            program.chmod(0o755)
        super().__init__([program], host, free_port(), {"LD_LIBRARY_PATH": str(home / "lib")}, start)
        self.metastore = joins.metastore if joins else f"{host.address}:{free_port()}"
        paths = {
            "rocksdb_store_dir": "db",
            "log_dir": "logs",
            "unix_domain_socket_dir": "uds",
            "ready_check_path": "ready",
            "health_check_path": "healthy",
        }
        self._arguments += [
            f"--worker_address={self.address}",
            f"--metastore_address={self.metastore}",
            f"--start_metastore_service={'false' if joins else 'true'}",
            f"--shared_memory_size_mb={megabytes}",
            "--arena_per_tenant=1",
            "--add_node_wait_time_s=1",
            "--io_thread_nice=0",
            *(f"--{flag}={self.directory / name}" for flag, name in paths.items()),
            *flags,
        ]

    @property
    def section(self):
        """The `yuanrong` section of the settings."""
        return {"worker_addr": self.address}

    def start(self):
        (ready := self.directory / "ready").unlink(missing_ok=True)
        super().start()
        deadline = time.monotonic() + PATIENCE
        while not ready.exists():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-3000:]
            time.sleep(0.05)
