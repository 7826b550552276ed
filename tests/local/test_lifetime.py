"""How a server starts and ends, and how clients find the next one."""

import json
import logging
import os
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from kvpool.config import Settings
from kvpool.errors import ConfigError, StoreError
from kvpool.server import endpoint, launch
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually, load, make_keys, save
from kvpool_backends.local import LocalStore
from tests.conftest import kill
from tests.support.node_server import arenas, kvpool, node_server, settled

pytestmark = pytest.mark.slow


@pytest.fixture
def connect(runtime_dir):
    """Opens a client of the default server, as an engine does."""
    with ExitStack() as stack:

        def connect(**local):
            settings = Settings.of({"timeout": 30, "local": {"memory": "1MiB"} | local})
            return stack.enter_context(closing(open_store(StoreContext(settings, Role.WORKER))))

        yield connect


def process_facts(pid):
    """Its state, parent, group and session. An ended process counts as a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:4]
    except (FileNotFoundError, ProcessLookupError):
        return ["Z"]


def test_engines_that_start_at_once_share_one_detached_server(connect, runtime_dir, caplog, monkeypatch):
    monkeypatch.setattr(launch.log, "logger", logging.getLogger(__name__))
    with caplog.at_level(logging.INFO), ThreadPoolExecutor(6) as threads:
        stores = list(threads.map(lambda _: connect(), range(6)))
    (pid,) = {store.status()["pid"] for store in stores}
    assert caplog.text.count("Started a kvpool node server") == 1
    assert "after 1800 s without a client. To stop it, run `kvpool stop`" in caplog.text
    _, parent, _, session = process_facts(pid)
    assert int(parent) != os.getpid() and int(session) != os.getsid(0)
    assert stat.S_IMODE((runtime_dir / "kvpool/node.sock").stat().st_mode) == 0o600

    keys = make_keys(4)
    save(stores[0], keys)
    for store in stores:
        store.close()
    late = connect(memory="2MiB")
    assert all(load(late, keys))
    assert "local.memory = 1048576, not 2097152" in late.info().warnings[0]

    second = kvpool("serve")
    assert second.returncode == 1 and "running at" in second.stderr
    assert json.loads(kvpool("stop", "--json").stdout)["pid"] == pid
    eventually(lambda: process_facts(pid)[0] == "Z")
    assert "No node server is running" in kvpool("stop").stdout


def test_hard_kills_leave_nothing_behind_and_spare_a_neighbour(connect, server):
    neighbour, theirs = server.open(), make_keys(4)
    save(neighbour, theirs)
    store, before = connect(memory="64MiB"), arenas(server.pid)
    for _ in range(5):
        keys = make_keys(4)
        assert save(store, keys) == 4 and all(load(store, keys))
        pid = store.status()["pid"]
        old = arenas(pid)
        kill(pid)
        pid = eventually(lambda: store.status()["pid"])
        assert len(old) == 1 and not old & (arenas("self") | arenas(pid))
        assert load(store, keys) == [False] * 4
    assert all(load(neighbour, theirs)) and arenas(server.pid) == before
    assert "/dev/shm" not in Path(f"/proc/{pid}/maps").read_text()


def test_an_idle_client_is_kept_and_a_server_without_one_exits(connect):
    store, keys = connect(idle_timeout=1.5), make_keys(4)
    pid = store.status()["pid"]
    save(store, keys)
    time.sleep(2.2)
    assert all(load(store, keys))
    store.close()
    eventually(lambda: process_facts(pid)[0] == "Z")


def test_a_client_waits_out_a_server_that_it_may_not_start(connect, tmp_path):
    directory = tmp_path / ("long" * 30)  # More than a socket's address holds.
    store, keys = connect(socket=directory / "node.sock"), make_keys(4)
    with pytest.raises(StoreError, match="`kvpool serve` starts one"):
        store.exists(keys)
    local = {"socket": str(directory / "node.sock"), "socket_mode": 660, "socket_group": os.getgid()}
    with node_server("1MiB", local=local) as server:
        assert save(store, keys) == 4
        assert stat.S_IMODE(server.socket.stat().st_mode) == 0o660

        # A container sees the socket's directory at another path.
        (tmp_path / "mount").symlink_to(directory)
        guest = connect(socket=tmp_path / "mount/node.sock")
        assert all(load(guest, keys)) and guest.info().place == store.info().place

        server.kill()
        server.start()
        settled(server.open(), clients=3)  # They come back without a call.
        server.socket.unlink()
        assert server.process.wait(60) == 1 and "was removed" in server.log.read_text()


@pytest.mark.parametrize(
    ("local", "message"),
    [
        ({"memory": "1024TiB"}, "this host or container has"),
        ({"numa": 1023}, "no NUMA node 1023"),
        ({"socket_group": "no such group"}, "no group called"),
        ({"tiers": ["disk"]}, "needs disk.path"),
    ],
)
def test_a_server_that_cannot_start_tells_the_engine_why(connect, local, message):
    with pytest.raises(ConfigError, match=message):
        LocalStore.check(Settings.of({"local": local}))
    with pytest.raises(ConfigError, match=message):
        connect(**local)


def test_only_a_server_that_would_be_started_is_checked(server):
    too_large = {"socket": server.socket, "memory": "1024TiB", "autostart": True}
    absent = too_large | {"socket": server.socket.with_name("absent")}
    for local in too_large, absent | {"autostart": False}:
        LocalStore.check(Settings.of({"local": local}))
    with pytest.raises(ConfigError, match="this host or container has"):
        LocalStore.check(Settings.of({"local": absent}))


def test_a_new_server_waits_for_one_that_is_ending():
    with node_server("1MiB") as server, ThreadPoolExecutor(1) as thread:
        server.kill()
        # As a server does while it flushes, this holds the lock and does not listen.
        lock = endpoint.take_lock(Settings.of(server.settings).section("local"))
        server.settings["backend"] = "disk"  # Its warning comes just before the wait.
        server.config.write_text(json.dumps(server.settings))
        starting = thread.submit(server.start)
        eventually(lambda: "bypass this server" in server.log.read_text())
        time.sleep(1.5)
        os.close(lock)
        starting.result()


def test_a_file_or_a_port_that_is_in_the_way_is_left_alone(connect, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="is not a socket"):
        connect(socket=tmp_path / "notes", autostart=True)
    assert (tmp_path / "notes").read_text() == "mine" and os.listdir(tmp_path) == ["notes"]
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="metrics_port"):
        connect(metrics_port=taken.getsockname()[1])


def test_a_default_directory_that_others_can_change_is_refused(connect, runtime_dir):
    (runtime_dir / "kvpool").mkdir()
    (runtime_dir / "kvpool").chmod(0o777)
    with pytest.raises(ConfigError, match="only this user"):
        connect()
