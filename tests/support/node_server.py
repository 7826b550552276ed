"""A real node server on a socket of its own, for tests."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.server.arena import NAME as ARENA_NAME
from kvpool.server.client_socket import ClientSocket
from kvpool.server.protocol import HelloMessage
from kvpool.store import Role, StoreContext, open_store

KVPOOL = [sys.executable, "-P", "-c", "from kvpool.cli import main; main()"]


class NodeServerProcess:
    """`settings` is in the YAML's shape and `config` is a file of it, for clients of this server."""

    def __init__(self, directory, memory, extra):
        local = {"socket": str(directory / "node.sock"), "memory": memory} | extra.pop("local", {})
        self.settings = {"backend": "local", "local": local} | extra
        self.socket = Path(local["socket"])
        self.config = directory / "kvpool.yaml"
        self.config.write_text(json.dumps(self.settings, default=str))
        self.log = directory / "server.log"
        self.env = {}
        self.command = KVPOOL
        self.process = None
        self._stores = []

    @property
    def pid(self):
        return self.process.pid

    def start(self):
        """Starts the server, or starts it again after `stop` or `kill`, and waits until it answers."""
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self.command, "serve", "-c", self.config], stdout=log, stderr=log, env=os.environ | self.env
            )
        deadline = time.monotonic() + 120
        while True:
            try:
                return ClientSocket(self.socket, HelloMessage("test"), deadline).close()
            except StoreError:
                assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
                time.sleep(0.02)

    def stop(self):
        """Flushes the tiers and ends the server."""
        self.process.terminate()
        assert self.process.wait(120) == 0, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def open(self, role=Role.WORKER, **settings):
        """A client, which is closed with the server."""
        patient = {"timeout": 30, "lookup_timeout": 30}
        self._stores.append(open_store(StoreContext(Settings.of(patient | self.settings | settings), role)))
        return self._stores[-1]

    def status(self):
        with closing(
            open_store(StoreContext(Settings.of(self.settings | {"timeout": 30}), Role.LOOKUP))
        ) as store:
            return store.status()

    def close_clients(self):
        while self._stores:
            self._stores.pop().close()

    def close(self):
        self.close_clients()
        if self.process:
            self.kill()


@contextmanager
def node_server(memory="64MiB", *, env=None, command=KVPOOL, **settings):
    """For example `node_server("1GiB", local={"tiers": ["disk"]}, disk={"path": ...})`."""
    with (
        tempfile.TemporaryDirectory(prefix="kvpool-") as directory,
        closing(NodeServerProcess(Path(directory), memory, settings)) as server,
    ):
        server.env, server.command = env or {}, command
        server.start()
        yield server


def settled(store, **expected):
    """The server's status, once no lease is out and it has the expected fields. Its books must balance."""
    from kvpool.testing import eventually  # It needs pytest, which whoever runs the race may lack.

    def quiet():
        status = store.status()
        assert status["free"] + status["used"] + status["reserved"] == status["capacity"]
        return ({"reserved": 0, "leased": 0, "leases": 0} | expected).items() <= status.items() and status

    return eventually(quiet)


def arenas(pid):
    """The inodes of the arenas that a process has mapped or open."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    found = {int(line.split()[4]) for line in maps if ARENA_NAME in line}
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if ARENA_NAME in os.readlink(fd):
                found.add(fd.stat().st_ino)
    return found


def kvpool(*arguments):
    return subprocess.run([*KVPOOL, *map(str, arguments)], capture_output=True, text=True, timeout=120)
