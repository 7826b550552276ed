"""Real servers for tests and benchmarks. Each is a context manager, and ends with its block.

    with Master() as master, StorageNode(master, "256MB") as node:
        settings = {"backend": "mooncake", "mooncake": master.section}
        node.freeze(); node.resume(); master.kill(); master.start()

    with Valkey() as valkey:
        settings = {"backend": "valkey", "valkey": {"url": valkey.url}}

    with Network() as network:                      # Machines on one switch, which this process is on too.
        a, b = network.add_host(), network.add_host()
        with Master(host=a) as master, StorageNode(master, host=b): ...

A `Host` has an `address` and a `netns`. Where namespaces cannot be made, every host is the loopback.
Mooncake's clients listen on every interface: `with private_network():` gives the calling thread, and what it
starts, a network with nothing but a loopback.
"""

import contextlib
import ctypes
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections import deque
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

CLONE_NEWNET = 0x40000000
PATIENCE = 120

_libc = ctypes.CDLL(None, use_errno=True)
_HOME_NETWORK = os.readlink("/proc/thread-self/ns/net")


@dataclass(frozen=True)
class Host:
    address: str = "127.0.0.1"
    netns: str | None = None

    def command(self, *arguments):
        enter = ["nsenter", f"--net=/run/netns/{self.netns}"] if self.netns else []
        return [*enter, *map(str, arguments)]


LOOPBACK = Host()


def _ip(command, host=LOOPBACK):
    subprocess.run(host.command("ip", *command.split()), check=True, capture_output=True)


@contextlib.contextmanager
def private_network():
    """Yields whether it worked. Threads that already run stay where they are."""
    with open("/proc/thread-self/ns/net") as home:
        if not shutil.which("ip") or _libc.unshare(CLONE_NEWNET):
            yield False
            return
        try:
            _ip("link set lo up")
            yield True
        finally:
            _libc.setns(home.fileno(), CLONE_NEWNET)


def throttle(megabits):
    """Limits the loopback of the caller's `private_network` to so many Mbit/s, both directions together."""
    if os.readlink("/proc/thread-self/ns/net") == _HOME_NETWORK:
        raise RuntimeError("Only the loopback of a private network may be throttled.")
    _ip("link set lo mtu 1500")
    limit = f"tc qdisc replace dev lo root tbf rate {megabits}mbit burst 32k limit 1m"
    subprocess.run(limit.split(), check=True)


class Network(contextlib.ExitStack):
    """Network namespaces, joined by veth pairs to a bridge in a private network that the caller enters."""

    def __init__(self, prefix="10.213.0"):
        super().__init__()
        self._prefix = prefix

    def __enter__(self):
        self._hosts, self._trial = 0, []
        self.real = self.enter_context(private_network())
        if self.real:
            try:
                _ip("link add name switch type bridge")
                _ip(f"address add {self._prefix}.254/24 dev switch")
                _ip("link set switch up")
                self._trial.append(self.add_host())
            except (OSError, subprocess.CalledProcessError):
                self.real = False
        return self

    def add_host(self):
        if not self.real:
            return LOOPBACK
        if self._trial:
            return self._trial.pop()
        self._hosts += 1
        host = Host(f"{self._prefix}.{self._hosts}", f"kvpool-{os.urandom(4).hex()}")
        _ip(f"netns add {host.netns}")
        self.callback(_ip, f"netns delete {host.netns}")
        _ip(f"link add name port{self._hosts} type veth peer name eth0 netns {host.netns}")
        _ip(f"link set port{self._hosts} master switch up")
        for command in (f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            _ip(command, host)
        return host


def _own_ports():
    """Below those that the kernel hands out, above Mooncake's, and none of another pytest worker's.

    They are even, which leaves the port after each for a master's metrics.
    """
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20_000 + 2 * (worker % workers), 29_000, 2 * workers)
    return deque(random.SystemRandom().sample(ports, len(ports)))  # Another run has another order.


_ports = _own_ports()


def free_port():
    """It stays free while its server has yet to start, or is down."""
    for _ in range(len(_ports)):
        _ports.append(port := _ports.popleft())  # Threads that ask at once get different ones.
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("No port is free.")


def is_alive(process):
    """For a `psutil.Process`, which nobody may have waited for."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """It starts on entry, unless `start=False`. After `kill`, `start` brings it back on the same port."""

    def __init__(self, arguments, host, port, env=None, start=True):
        self.host, self.port = host, port
        self.address = f"{host.address}:{port}"
        self.directory = Path(tempfile.mkdtemp(prefix="server-"))
        self.process = None
        self._arguments, self._env, self._start = arguments, env or {}, start

    @property
    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def start(self):
        with open(self.directory / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.host.command(*self._arguments),
                cwd=self.directory,
                env=os.environ | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + PATIENCE
        while not self._listens():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{self._arguments[0]} did not start:\n{self.log[-3000:]}")
            time.sleep(0.02)

    def _listens(self):
        with contextlib.suppress(OSError), socket.create_connection((self.host.address, self.port), 1):
            return True

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        if self._start:
            self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)


def _mooncake(program):
    """The binary itself: its launcher would cost a Python start and an import of the library."""
    path = Path(find_spec("mooncake").submodule_search_locations[0], program)
    if not os.access(path, os.X_OK):
        path.chmod(0o755)
    return path


class Master(Server):
    """`flags` are those of `mooncake_master`. With `--client_ttl=2` it soon forgets a dead node."""

    def __init__(self, *flags, host=LOOPBACK, start=True):
        port = free_port()
        self.metrics_port = port + 1
        listen = [f"--rpc_address={host.address}", f"--rpc_port={port}"]
        listen += [f"--metrics_host={host.address}", f"--metrics_port={self.metrics_port}"]
        super().__init__([_mooncake("mooncake_master"), *listen, *flags], host, port, start=start)

    @property
    def section(self):
        """The `mooncake` section of the settings."""
        return {"master_server_address": self.address}


class StorageNode(Server):
    def __init__(
        self, master, size="256MB", *flags, host=LOOPBACK, metadata="P2PHANDSHAKE", env=None, start=True
    ):
        port = free_port()
        arguments = [
            _mooncake("mooncake_client"),
            f"--host={host.address}",
            f"--port={port}",
            "--protocol=tcp",
        ]
        arguments += [f"--master_server_address={master.address}", f"--metadata_server={metadata}"]
        super().__init__([*arguments, f"--global_segment_size={size}", *flags], host, port, env, start)


class Valkey(Server):
    """`flags` are those of `valkey-server`, such as `"--maxmemory", "64mb"`. Redis will do in its place."""

    def __init__(self, *flags, host=LOOPBACK, tls=False, program=None, start=True):
        program = program or shutil.which("valkey-server") or "redis-server"
        port = free_port()
        listen = ["--port", 0, "--tls-port", port] if tls else ["--port", port]
        quiet = ["--save", "", "--protected-mode", "no"]
        super().__init__([program, "--bind", host.address, *listen, *quiet, *flags], host, port, start=start)
        self.url = f"{'valkeys' if tls else 'valkey'}://{self.address}"


@contextlib.contextmanager
def valkey_cluster():
    """Two primaries, and a client of each."""
    import valkey

    from kvpool.testing import eventually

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
