"""The server's memory: what it keeps, where it lies, and what it tells of both."""

import json
import os
import re
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvpool.config import Settings, load_settings
from kvpool.errors import ConfigError
from kvpool.namespace.registry import TABLE
from kvpool.server import arena as server_arena
from kvpool.server import host_memory, http
from kvpool.server.traffic import metrics as traffic_metrics
from kvpool.testing import eventually, load, make_keys, save
from kvpool.utils import memory as pages
from tests.support.node_server import kvpool, node_server, settled
from tests.support.servers import free_port


def test_lookups_that_end_without_a_load_pin_nothing(server):
    store, old, new = server.open(), make_keys(64), make_keys(64)
    save(store, old)
    for _ in range(1000):
        assert all(store.exists(old))
    assert store.status()["leased"] == 0
    assert save(store, new) == 64 and all(load(store, new))


def test_only_the_missing_head_of_a_prompt_is_written_again(server):
    store, keys = server.open(), make_keys(8)
    save(store, keys)
    store.remove(keys[:2])
    assert store.exists(keys) == bytes(2) + b"\1" * 6
    assert save(store, keys) == 2 and all(load(store, keys))
    save(store, make_keys(59))
    assert load(store, keys) == [True] * 5 + [False] * 3


def test_each_client_hears_once_of_each_chunk_that_left(server):
    first, second = server.open(), server.open()
    evicted, removed = make_keys(8, shards=2), make_keys(4)
    save(first, evicted)
    save(first, removed)
    first.remove(removed[3:])
    assert first.take_removed() == removed[3:]
    save(first, make_keys(64 - 3 - 12))
    assert first.take_removed() == [evicted[14], evicted[12]]
    assert first.take_removed() == []
    assert second.take_removed() == [removed[3], evicted[14], evicted[12]]
    first.clear(removed[0][:12])
    assert sorted(second.take_removed()) == sorted(removed[:3])


@pytest.mark.slow
def test_status_shows_use_hits_and_clients_by_namespace(server):
    store, keys = server.open(), make_keys(4)
    save(store, keys[:3])
    store.exists(keys)
    save(store, make_keys(1, namespace=TABLE))
    name = keys[0][:12].hex()
    status = json.loads(kvpool("status", "-c", server.config, "--json").stdout)
    row = {"objects": 3, "used": 12288, "hits": {"memory": 3}, "misses": 1, "clients": 1}
    assert status["namespaces"] == {name: row}
    text = kvpool("status", "-c", server.config).stdout
    assert name in text and "12 KiB" in text


@pytest.mark.slow
def test_status_without_a_server_fails_and_starts_none(runtime_dir):
    result = kvpool("status")
    assert result.returncode == 1 and "No node server is running" in result.stderr
    assert not list(runtime_dir.rglob("*.sock"))


@pytest.mark.slow
def test_rules_for_namespaces_reach_the_index():
    pinned, capped, plain = (make_keys(8) for _ in range(3))
    rules = {pinned[0][:12].hex(): {"pinned": True}, capped[0][:12].hex(): {"quota": "16KiB", "expiry": 0}}
    with node_server("1MiB", local={"expiry": 0.3, "namespaces": rules}) as server:
        store = server.open()
        assert [save(store, keys) for keys in (pinned, capped, plain)] == [8, 4, 8]
        settled(store, expired=8)
        assert load(store, pinned + capped + plain) == [True] * 12 + [False] * 12


@pytest.mark.parametrize("name", ["0" * 23 + "1", "1" * 24, "12345678901e123456789012", "AB" * 12])
def test_a_namespace_id_stays_text_in_yaml(tmp_path, name):
    (tmp_path / "pool.yaml").write_text(f"local:\n  namespaces:\n    {name}: {{pinned: yes}}\n")
    assert load_settings(tmp_path / "pool.yaml").section("local").namespaces[name.lower()].pinned


@pytest.mark.parametrize(
    ("local", "message"),
    [
        ({"tiers": ["dsk"]}, "disk"),
        ({"tiers": ["local"]}, "cannot be a tier"),
        ({"tiers": "disk, disk"}, "listed twice"),
        ({"namespaces": {"llama": {}}}, "not a namespace id"),
        ({"socket_mode": "rw"}, "octal"),
        ({"numa": "near"}, "local.numa: it must be node numbers"),
        ({"socket": ["a"]}, "local.socket: it must be the path"),
        ({"metrics_port": 70000}, "metrics_port"),
    ],
)
def test_bad_settings_are_named(local, message):
    with pytest.raises(ConfigError, match=message):
        Settings.of({"local": local}).section("local")


def test_the_socket_is_a_path_a_url_or_in_the_first_directory_that_exists(tmp_path, monkeypatch):
    def socket(**local):
        return Settings.of({"local": local}).section("local").socket

    assert socket(socket="unix:///run/a.sock") == socket(socket="/run/a.sock") == Path("/run/a.sock")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "absent"))
    for variable, directory in (tmp_path, tmp_path), (tmp_path / "absent", "/tmp"):
        monkeypatch.setenv("TMPDIR", str(variable))
        assert socket() == Path(directory, f"kvpool-{os.geteuid()}/node.sock")


@pytest.mark.parametrize(
    ("cgroup", "directory", "files"),
    [
        ("0::/pod/box", "pod", ("memory.max", "memory.current", "inactive_file")),
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "3:memory:/box",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_is_found(tmp_path, cgroup, directory, files):
    group = Path("sys/fs/cgroup", directory)
    for path, text in {
        "proc/meminfo": "MemTotal: 1000 kB\nMemAvailable: 900 kB\n",
        "proc/self/cgroup": f"1:cpu:/\n{cgroup}\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        group / files[0]: "5000\n",
        group / files[1]: "3000\n",
        group / "memory.stat": f"active_file 7\n{files[2]} 400\n",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert (host_memory.memory_limit(tmp_path), host_memory.memory_available(tmp_path)) == (5000, 2400)


def test_the_arena_is_placed_as_asked_and_cannot_be_resized():
    fd, arena, _ = server_arena.create(Settings.of({"local": {"memory": "4MiB", "numa": 0}}).section("local"))
    with open(fd, "rb"), pytest.raises(PermissionError):
        os.ftruncate(fd, 4096)
    assert f"{arena.ctypes.data:x} interleave:0 " in Path("/proc/self/numa_maps").read_text()


def test_a_move_to_huge_pages_changes_no_byte():
    fd, arena, _ = server_arena.create(Settings.of({"local": {"memory": "7MiB"}}).section("local"))
    with open(fd, "rb"):
        theirs = pages.map_file(fd, transparent_huge_pages=True)
    theirs[::100_000] = 7
    pages.collapse(arena)
    assert arena.ctypes.data % 2**21 == theirs.ctypes.data % 2**21 == 0
    assert arena.sum() == theirs.sum() == 7 * 74


def test_a_warm_client_has_every_page_mapped(server):
    store = server.open()
    assert store.wait_warm(60)
    mapping = Path("/proc/self/smaps").read_text().partition(f"\n{store.arena().address:x}-")[2]
    assert mapping.partition("Rss:")[2].split()[0] == "256"


def listening_addresses(pid):
    sockets = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # It has been closed since.
            sockets.add(os.readlink(fd))
    rows = [
        row.split()
        for name in ("tcp", "tcp6")
        for row in Path(f"/proc/{pid}/net/{name}").read_text().splitlines()
    ]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_the_manual_names_every_metric():
    page = (Path(__file__).parents[2] / "docs/guides/single-node.md").read_text()
    named = re.findall(r"`(\w+)", " ".join(re.findall(r"^\| `[^|]*", page.partition("## Metrics")[2], re.M)))
    assert set(named) == {*http.SERVER, *http.BY_TIER, *http.BY_NAMESPACE}


def test_no_port_is_open_unless_asked_for(server):
    server.open().status()
    assert listening_addresses(server.pid) == []


@pytest.mark.slow
def test_metrics_and_health_are_served_on_loopback(tmp_path):
    port, browser = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        with browser.open(f"http://127.0.0.1:{port}{path}", timeout=60) as answer:
            return answer.read().decode()

    local = {"metrics_port": port, "tiers": ["disk"]}
    with node_server("1MiB", local=local, disk={"path": tmp_path}) as server:
        store, keys = server.open(), make_keys(4)
        assert listening_addresses(server.pid) == [f"0100007F:{port:04X}"]
        save(store, keys[:3])
        store.exists(keys)
        eventually(lambda: 'kvpool_node_tier_written_total{tier="disk"} 3.0' in get("/metrics"))
        text = get("/metrics")
        for line in 'hits_total{tier="memory"} 3.0', "misses_total 1.0", "used_bytes 12480.0", "clients 1.0":
            assert f"\nkvpool_node_{line}\n" in text
        served = {sample.name for family in text_string_to_metric_families(text) for sample in family.samples}
        of_a_cluster = {"tier_nodes"}
        expected = (http.SERVER | http.BY_TIER | http.BY_NAMESPACE).keys() - of_a_cluster
        expected |= (
            traffic_metrics.OF_TRAFFIC | traffic_metrics.OF_ESTIMATE | traffic_metrics.BY_FACTOR
        ).keys()
        assert served == {http.PREFIX + name for name in expected}
        assert get("/health") == "ok\n"
        with pytest.raises(HTTPError, match="404"):
            get("/other")
