"""`kvpool reload` and SIGHUP, on a real server with clients attached."""

import json
import os
import signal
import sys
import threading
from contextlib import closing, suppress
from functools import partial

import numpy as np
import psutil
import pytest
import yaml

from kvpool.config import load_settings
from kvpool.errors import StoreError
from kvpool.keys import make_chunk_keys, make_shard_suffix, size_of, tenant_id
from kvpool.store import Role, StoreContext, get_bytes, open_store, put_bytes, reading
from kvpool.testing import eventually
from kvpool.tools.node_server import stop_server
from tests.support.node_server import arenas, kvpool, node_server

MiB = 2**20
UP_FOR_A_DAY = [
    sys.executable,
    "-Pc",
    "from kvpool.cli import main; from kvpool.server.server import NodeServer; real = NodeServer.uptime; "
    "NodeServer.uptime = property(lambda self: real.fget(self) + 86400); main()",
]


def prompt(number, chunks=4, salt=None, size=MiB // 4):
    ids = [f"{number:05}{at:03}{salt}".encode().ljust(14)[:14] + tenant_id(salt) for at in range(chunks)]
    return [key + make_shard_suffix(size, key_format=2) for key in make_chunk_keys(b"reload-model", ids)]


def content(key):
    return (key * (size_of(key) // len(key) + 1))[: size_of(key)]


def save(store, keys):
    assert all(put_bytes(store, key, content(key)) for key in keys)


def is_whole(store, keys):
    return get_bytes(store, keys) == {key: content(key) for key in keys}


def announced_tiers(store, keys):
    """What an engine tells routers. It reports all its chunks to a server that does not know it."""
    chunks = [(key, key, b"") for key in keys]
    answer = store.call("announce", {"reader": b"engine", "style": b"", "chunks": chunks})
    assert answer["is_new_reader"]
    return {name: tier for name, tier, _, _ in answer["changes"]}


def await_tick(store):
    """Waits for the server's periodic work, which also ends a pin whose time is up."""
    assert store.call("retain", {"name": "tick", "keys": prompt(0)[0], "seconds": 0.001})["objects"]
    eventually(lambda: not store.call("pins")["retained"])


def edit(server, local=(), **others):
    server.settings |= others
    server.settings["local"] |= dict(local)
    server.config.write_text(yaml.safe_dump(server.settings))


def reload(server, local=(), **others):
    edit(server, local, **others)
    done = kvpool("reload", "-c", server.config, "--json")
    assert done.returncode == 0, done.stderr + server.log.read_text()
    return json.loads(done.stdout)


@pytest.mark.slow
def test_sizes_quotas_and_tiers_change_under_a_client_and_keep_what_fits(tmp_path):
    with node_server("16MiB") as server:
        store = server.open()
        for number in range(12):
            save(store, prompt(number))
        assert is_whole(store, prompt(0))
        assert reload(server)["applied"] == []

        report = reload(server, {"memory": "160MiB"})
        assert (report["applied"], report["kept"], report["evicted"]) == (["local.memory"], 48, 0)
        for number in range(12, 80):
            save(store, prompt(number))
        assert store.status()["evicted"] == 0 and all(is_whole(store, prompt(n)) for n in reversed(range(80)))
        assert eventually(lambda: len(arenas(server.pid)) == 1, 10)

        assert set(announced_tiers(store, heads := [prompt(0)[0], prompt(79)[0]]).values()) == {"memory"}
        reload(server, {"memory": "8MiB"})
        assert announced_tiers(store, heads) == {heads[0]: "memory", heads[1]: ""}
        assert [number for number in range(80) if any(store.exists(prompt(number)))] == list(range(8))
        assert all(is_whole(store, prompt(number)) for number in range(8))

        disk = {"path": str(tmp_path / "one"), "capacity": "64MiB"}
        counts = [store.status()[name] for name in ("hits", "misses")]
        assert reload(server, {"tiers": ["disk"], "memory": "12MiB"}, disk=disk)["kept"] == 32
        assert eventually(lambda: store.status()["tiers"]["disk"]["written"] == 32, 30)
        assert [store.status()[name] for name in ("hits", "misses")] == counts and all(counts)
        before = arenas(server.pid)
        assert reload(server, disk=disk | {"path": str(tmp_path / "two")})["applied"] == ["disk.path"]
        assert arenas(server.pid) == before and all(is_whole(store, prompt(number)) for number in range(8))

        save(store, tenant := prompt(99, 8, "acme"))
        report = reload(server, {"tenants": {"acme": "1100KiB"}, "metrics_port": 9})
        assert (report["evicted"], report["need_restart"]) == (4, ["local.metrics_port"])
        assert store.exists(tenant)[:4] == b"\1" * 4 and "acme" not in server.log.read_text()

        [warning] = reload(server, {"tiers": []}, max_age="30d")["warnings"]
        assert "Restart the engines with max_age" in warning
        assert all(is_whole(store, prompt(number)) for number in range(8))
        assert list(store.tiers) == ["memory"] and "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_readers_get_right_bytes_or_a_miss_while_the_pool_is_resized():
    with node_server("32MiB", timeout=0.5) as server:
        # Only the reader has the short `timeout`, for which the server waits for the frozen client's lease.
        store, frozen = server.open(), server.open(timeout=30)
        for number in range(16):
            save(frozen, prompt(number))
        stop, outcomes = threading.Event(), []

        def read():
            while not stop.is_set():
                with suppress(StoreError):
                    found = get_bytes(store, prompt(len(outcomes) % 16))
                    outcomes.append(all(data == content(key) for key, data in found.items()) and len(found))
                stop.wait(0.002)

        reader = threading.Thread(target=read)
        reader.start()
        with reading(frozen, keys := prompt(3)) as lease:
            for count, memory in enumerate(["64MiB", "24MiB"], 1):
                edit(server, {"memory": memory})
                server.process.send_signal(signal.SIGHUP)
                eventually(
                    lambda count=count: server.log.read_text().count("Applied local.memory") == count, 30
                )
            assert [lease.view(at).tobytes() for at in range(4)] == [content(key) for key in keys]
        eventually(lambda: outcomes)
        stop.set()
        reader.join()
        assert set(outcomes) == {4}
        for number in range(16):
            eventually(partial(is_whole, store, prompt(number)))
        assert eventually(store.status)["capacity"] == 24 * MiB


@pytest.mark.slow
def test_a_resize_frees_the_old_memory_as_it_goes():
    with node_server("128MiB") as server:
        store = server.open()
        for number in range(100):
            save(store, prompt(number))
        old = store.arena().memory
        reload(server, {"memory": "192MiB"})
        assert not np.any(old) and all(is_whole(store, prompt(number)) for number in range(100))


@pytest.mark.slow
def test_a_resize_does_not_take_what_it_keeps_for_idle_since_the_servers_start():
    with node_server("4MiB", local={"expiry": "1h"}, timeout=30, command=UP_FOR_A_DAY) as server:
        store = server.open()
        await_tick(store)
        save(store, prompt(0))
        reload(server, {"memory": "8MiB"})
        await_tick(store)
        assert is_whole(store, prompt(0))


@pytest.mark.slow
def test_settings_that_cannot_work_are_refused_and_cost_nothing(tmp_path):
    (tmp_path / "file").touch()
    with node_server("8MiB") as server:
        store = server.open()
        save(store, prompt(0))
        edit(server, {"memory": "900TiB"})
        done = kvpool("reload", "-c", server.config)
        assert done.returncode == 2 and "this host or container has" in done.stderr, done.stderr
        report = reload(
            server, {"memory": "8MiB", "tiers": ["disk"]}, disk={"path": str(tmp_path / "file/kv")}
        )
        assert "disk does not work" in report["warnings"][0]
        server.config.write_text("local: {memory: [")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "keeps its settings" in server.log.read_text())
        assert is_whole(store, prompt(0))


@pytest.mark.slow
def test_an_autostarted_server_reads_the_file_as_it_is_now(runtime_dir, monkeypatch):
    monkeypatch.chdir(runtime_dir)
    (file := runtime_dir / "pool.yaml").write_text("local: {memory: 4MiB}\ntimeout: 30")
    settings = load_settings("pool.yaml")
    os.chdir("/")
    with closing(open_store(StoreContext(settings, Role.WORKER))) as store:
        for text, size in [("local: {memory: 8MiB}", 8 * MiB), ("local: {memory: [", 4 * MiB)]:
            file.write_text(text)
            first = stop_server(settings)
            assert eventually(lambda: store.status(), 60)["capacity"] == size
            assert not store.info().warnings and store.status()["pid"] != first
        file.write_text("local: {memory: 6MiB}")
        assert "run `kvpool reload -c" in store.info().warnings[0]
        done = kvpool("reload")
        assert "6 MiB" in done.stdout and psutil.pid_exists(store.status()["pid"]), done.stderr


def test_an_inline_value_stays_until_the_file_changes_that_key(tmp_path, monkeypatch):
    monkeypatch.setenv("SALT", "s3cret")
    (file := tmp_path / "pool.yaml").write_text("local: {memory: 4MiB, tenants: {'${SALT}': 1MiB}}")
    settings = load_settings(file, {"local": {"memory": "8MiB", "expiry": 5}})
    assert list(settings.section("local").tenants) == ["s3cret"] and "s3cret" not in str(settings.shown())
    assert settings.source.with_file(None, {"local": {"memory": "4MiB"}}).inline["local"]["memory"] == "8MiB"
    assert settings.source.with_file(None, {"local": {"memory": "6MiB"}}).inline == {"local": {"expiry": 5}}
