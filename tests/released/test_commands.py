"""Each released command, with all its flags, its exit codes and its JSON fields, and the node's metrics."""

import json
import re
import subprocess
import sysconfig
import urllib.request
from numbers import Real
from pathlib import Path

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from kvpool import Pool
from tests.conftest import servers_in
from tests.ops.commands import config_file, kvpool
from tests.released.fields import assert_contains
from tests.support.process import wait_until
from tests.support.servers import free_port

pytestmark = pytest.mark.slow

SCRIPT = Path(sysconfig.get_path("scripts"), "kvpool")
NODE_METRICS = {
    (): "capacity_bytes used_bytes free_bytes reserved_bytes leased_bytes index_bytes objects leases clients "
    "warm uptime_seconds misses_total evicted_total expired_total refused_total checksum_rejections_total "
    "bad_requests_total",
    ("tier",): "hits_total tier_healthy tier_used_bytes tier_capacity_bytes tier_backlog_bytes "
    "tier_written_total tier_dropped_total tier_lost_total tier_fetched_total tier_errors_total "
    "tier_late_total",
    ("kv_namespace",): "namespace_used_bytes namespace_objects namespace_clients",
}


def numbers(names):
    return dict.fromkeys(names.split(), Real)


def save(config, model):
    """Saves four objects, and returns the id of their namespace."""
    with Pool(config) as pool:
        pool.register([torch.ones(8, 2, 16, 64)], model=model)
        assert pool.save(range(128), range(8)) == 128
    (namespace,) = kvpool("explain", model, "--json", "-c", config).json["namespaces"]
    return namespace["id"]


@pytest.fixture
def disk(tmp_path):
    return config_file(tmp_path, backend="disk", disk={"path": tmp_path / "pool"})


@pytest.fixture
def node(runtime_dir):
    """`kvpool serve` over a disk. Yields the process, its settings file and the URL of its HTTP server."""
    port = free_port()
    local = {"memory": "64MiB", "tiers": ["disk"], "metrics_port": port, "autostart": False}
    config = config_file(runtime_dir, local=local, disk={"path": runtime_dir / "pool"})
    socket = runtime_dir / "kvpool/node.sock"
    with subprocess.Popen([SCRIPT, "serve", "--config", config, "--socket", socket]) as server:
        try:
            wait_until(lambda: servers_in(runtime_dir) or server.poll() is not None, "the node server")
            yield server, config, f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_version():
    assert re.fullmatch(r"kvpool \d+\.\d+\S*\n", kvpool("--version").out)


@pytest.mark.parametrize(
    "command", ["serve", "stop", "config", "status", "explain", "doctor", "clear x -y", "bench", "simulate x"]
)
@pytest.mark.parametrize("flag", ["-c", "--config"])
def test_bad_settings_end_a_command_with_2(command, flag, tmp_path):
    result = kvpool(*command.split(), flag, config_file(tmp_path, chunk_tokens="many"), code=2)
    assert "chunk_tokens" in result.out + result.err


def test_bad_arguments_give_2_and_failed_work_gives_1(runtime_dir):
    kvpool("status", "--no-such-flag", code=2)
    assert "node server" in kvpool("status", code=1).err


def test_status_and_stop_of_a_node_server(node, runtime_dir):
    def status():
        """None if the disk was late, which leaves out its own fields."""
        report = kvpool("status", "--json", "-c", config).json
        return report if report["tiers"]["disk"]["healthy"] else None

    server, config, _ = node
    namespace, socket = save(config, "first"), str(runtime_dir / "kvpool/node.sock")
    disk = numbers(
        "used capacity objects written dropped lost fetched errors late backlog backlog_objects hits"
    )
    assert_contains(
        wait_until(status, "the disk to answer"),
        numbers(
            "uptime clients bad_requests used free reserved leased objects leases evicted expired refused"
        )
        | numbers("moved history index_bytes hits misses checksum_rejections protocol")
        | {"backend": "local", "description": str, "capacity": 2**26, "pid": server.pid, "socket": socket}
        | {"autostarted": False, "warm": bool, "huge_pages": bool, "clients_by_role": dict, "warnings": list}
        | {"tiers": {"memory": numbers("capacity used objects hits"), "disk": disk | {"healthy": True}}}
        | {
            "namespaces": {
                namespace: numbers("used misses clients") | {"objects": 4, "hits": {"memory": Real}}
            }
        },
    )
    stopped = kvpool("stop", "--json", "--socket", socket, "-c", config).json
    assert_contains(stopped, {"stopped": True, "pid": server.pid, "socket": socket})
    assert server.wait() == 0
    assert_contains(kvpool("stop", "--json").json, {"stopped": False, "pid": None, "socket": socket})


def test_a_node_servers_metrics_and_health(node):
    def scrape():
        text = opener.open(f"{url}/metrics").read().decode()
        return text if 'kvpool_node_tier_healthy{tier="disk"} 1' in text else None

    _, config, url = node
    save(config, "first")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(f"{url}/health").status == 200
    families = text_string_to_metric_families(wait_until(scrape, "the disk to answer"))
    found = {sample.name: sample.labels for family in families for sample in family.samples}
    for labels, names in NODE_METRICS.items():
        assert_contains(found, {f"kvpool_node_{name}": dict.fromkeys(labels, str) for name in names.split()})


def test_explain_status_and_clear(disk):
    first, second = save(disk, "first"), save(disk, "second")
    namespace = {"id": str, "model": str, "recorded": Real, "facts": {"tag": "", "weights": str}}
    difference = {"fact": "weights", "ours": str, "theirs": str, "remedy": str}
    assert_contains(
        kvpool("explain", first[:8], "second", "--json", "-c", disk).json,
        {
            "namespaces": [namespace | {"id": first, "model": "first"}, namespace | {"id": second}],
            "pairs": [{"ours": first, "theirs": second, "differences": [difference]}],
            "warnings": list,
        },
    )
    assert_contains(
        kvpool("status", "--json", "-c", disk).json,
        numbers("capacity used objects")
        | {"backend": "disk", "namespaces": {first: {"objects": 4, "used": Real}}},
    )
    for name, flag, cleared in ("first", "-y", first), (second, "--yes", second):
        found = kvpool("clear", name, flag, "--json", "-c", disk).json
        assert_contains(found, {"namespace": cleared, "removed": 4, "tiers": ["disk"]})


def test_doctor(disk):
    report = kvpool("doctor", "--device", "cpu", "--json", "-c", disk).json
    check = {"status": str, "detail": str, "remedy": str, "bytes_per_second": dict}
    expected = dict.fromkeys(["versions", "settings", "device"], check)
    expected["disk"] = check | {"status": "ok", "bytes_per_second": numbers("save load")}
    assert_contains({each["name"]: each for each in report["checks"]}, expected)
    assert report["ok"] is True


@pytest.mark.parametrize("configured", [[], ["--configured"]], ids=["private", "configured"])
def test_bench(disk, configured):
    flags = (
        "--shape llama-8b-tp8 --block-tokens 16 --block-tokens 32 --size 4MiB --rounds 1 --device cpu --json"
    )
    ways = numbers("save load")
    case = (
        {"shape": str, "block_tokens": 16, "tokens": 256, "bytes": 2**22, "rounds": 1, "device": str}
        | {"pinned_share": None, "baseline": "memcpy", "spread": {"save": [Real, Real], "load": [Real, Real]}}
        | dict.fromkeys(["ratio_to_memcpy", "gb_per_second", "baseline_gb_per_second", "cpu_seconds"], ways)
        | {"server_cpu_seconds": None if configured else ways, "threads": numbers("per_direction copy cores")}
    )
    report = kvpool("bench", *flags.split(), *configured, "-c", disk).json
    assert_contains(report, case | {"store": str, "cases": [case, case | {"block_tokens": 32}]})


def test_bench_knows_its_shapes():
    refusal = kvpool("bench", "--shape", "other", code=2).err
    assert {"llama-8b", "llama-8b-tp8", "deepseek-v3", "window-hybrid", "all"} <= set(
        re.split("[ ,]", refusal)
    )


def test_simulate(tmp_path):
    trace, plot = tmp_path / "trace.jsonl", tmp_path / "plot.svg"
    trace.write_text(2 * '{"input_length": 200, "hash_ids": [1, 2]}\n')
    model = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(model))
    point = {"capacity_tokens": 4096, "capacity_gib": 2**-10, "hit_rate": 0.5, "lru_hit_rate": 0.5}
    expected = {"requests": 2, "input_tokens": 400, "distinct_tokens": 200, "bytes_per_token": 256}
    expected |= point | {"unlimited_hit_rate": 0.5, "points": [point], "warnings": []}
    for flags in (
        ["--capacity", "1MiB", "--model", tmp_path, "--element-bytes", 1],
        ["--capacity-tokens", 4096, "--bytes-per-token", 256, "--plot", plot],
    ):
        assert_contains(kvpool("simulate", trace, "--block-tokens", 100, "--json", *flags).json, expected)
    assert "<svg" in plot.read_text()
