"""`kvpool status` and the node server's counts of requests, without engines."""

import re
import urllib.request
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from kvpool import Pool
from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.eviction.probes import make_probe_namespace
from kvpool.keys import tenant_id
from kvpool.server.traffic import counts, metrics
from kvpool.store import StoreContext, open_store
from kvpool.testing import eventually, make_keys, save
from kvpool.traffic import RequestReporter, reporter
from kvpool.traffic.tiers import tokens_by_tier
from kvpool.transfer.prefix import GroupRequirement, LookupResult
from tests.ops.commands import config_file, kvpool
from tests.support.node_server import node_server
from tests.support.released_kvpool import released_python
from tests.support.servers import free_port
from tests.support.traffic import model, report, send

DOCS = Path(__file__).parents[2] / "docs"


def status_of(server, *flags):
    return kvpool("status", "--json", "-c", server.config, *flags).json


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    families = text_string_to_metric_families(opener.open(f"http://127.0.0.1:{port}/metrics").read().decode())
    return {
        (sample.name.removeprefix("kvpool_node_"), *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


def test_hits_time_saved_tenants_and_evictions(tmp_path):
    local = {"tiers": ["disk"], "tenant_quota": "512KiB", "tenants": {"acme-salt": "256KiB"}}
    local["metrics_port"] = port = free_port()
    with node_server("1MiB", local=local, disk={"path": tmp_path}, timeout=30) as server:
        assert "No request has ended" in kvpool("status", "-c", server.config).out
        store, big, small, acme = server.open(), model("[bold]big"), model("small"), tenant_id("acme-salt")
        long, short = (
            {"prefill_tokens": 10_000, "prefill_seconds": 10},
            {"prefill_tokens": 10, "prefill_seconds": 1},
        )
        hit = {"hit_tokens": {"memory": 6000, "disk": 2000}, "load_seconds": 2, "engine_hit_tokens": 2000}
        send(store, [report(big, [], 10_000, **long), report(big, [], 12_000, tenant=acme, **hit, **short)])
        send(store, [report(big, [], 5000, hit_tokens={"disk": 5000}, is_handover=True, load_seconds=9)])
        send(store, [report(small, range(4), hit_tokens={"on another host": 64}), report(small, range(9), 0)])
        for _ in range(3):
            save(store, make_keys(8, 2**16))
            eventually(lambda: not store.status()["leased"])

        status = eventually(lambda: (found := status_of(server))["estimate"]["requests"] == 4 and found)
        assert (status["token_hit_rate"], status["traffic"]["requests"]) == (13_064 / 25_256, 4)
        first, second = status["models"].values()
        assert first["hit_tokens"] == {"memory": 6000, "disk": 7000}
        assert first["seconds_saved"] == pytest.approx(8 - 2, abs=0.01), "a hand-over saves no prefill"
        assert (second["hit_tokens"], second["seconds_saved"]) == ({"other": 64}, None)
        assert 0 < status["eviction"]["idle_seconds"]["p50"] <= 1.2 * status["uptime"] + 0.2
        row = {"quota": 2**18, "requests": 1, "token_hit_rate": 0.8}
        assert row.items() <= status_of(server, "--tenant", "acme-salt")["tenants"][acme.hex()].items()
        [unseen] = status_of(server, "--tenant", "never seen \udc80")["tenants"].values()
        assert (unseen["used"], unseen["quota"], unseen["requests"]) == (0, 2**19, 0)

        text = kvpool("status", "-c", server.config).out
        assert "Hit rate    51.7% of 25,256 tokens in 4 requests" in text and "Time saved  6 s" in text
        assert re.search(r"\[bold\]big +3 +52.0% +24.0% +28.0% +0.0% +6 s +976.6 MiB", text), text
        assert re.search(rf"{acme.hex()} +0 B +256 KiB +1 +80.0%", text) and "after its last use" in text
        everything = kvpool("status", "--internals", "-c", server.config).out
        assert (
            "history" in everything and "history" not in text and "acme-salt" not in everything + str(status)
        )

        found = scrape(port)
        assert found["hit_tokens_total", "[bold]big", "disk"] == 7000
        assert found["tenant_lookup_tokens_total", acme.hex()] == 10_000
        assert found["estimate_missed_tokens_total", "2"] == 25_256
        tables = [table for name, table in vars(metrics).items() if name.startswith(("OF_", "BY_"))]
        names = {name for table in tables for name in table}
        assert names <= {name for name, *_ in found}
        assert names <= set(re.findall(r"`kvpool_node_(\w+)`", (DOCS / "reference/metrics.md").read_text()))

        # A salt for each request, and ever new models.
        send(store, [report(model(f"m{n % 100}"), [], 1, tenant=n.to_bytes(6)) for n in range(1, 5001)])
        status = status_of(server)
        assert (status["traffic"]["requests"], len(status["models"])) == (5004, counts.MAX_MODELS)
        assert status["traffic"]["tenants"] <= counts.MAX_TENANTS + 1 and len(status["tenants"]) < 70
        assert sum(name.startswith("tenant_used") for name, *_ in scrape(port)) == 1
        assert "`--tenant SALT` shows any one" in kvpool("status", "-c", server.config).out


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    disk = {"path": tmp_path_factory.mktemp("disk")}
    with node_server(local={"tiers": ["disk"], "tier_wait": 30}, disk=disk, timeout=30) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_the_commands_traffic_counts_nowhere(server):
    def figures():
        status = status_of(server)
        counted = "hits", "written", "dropped", "fetched", "lost", "namespaces"
        tiers = {name: [tier.get(field) for field in counted] for name, tier in status["tiers"].items()}
        names = [
            "hits",
            "misses",
            "evicted",
            "namespaces",
            "token_hit_rate",
            "traffic",
            "models",
            "tenants",
            "eviction",
        ]
        return [tiers, *map(status.get, names)]

    before = figures()
    kvpool("doctor", "-c", server.config)
    kvpool(
        "bench",
        "--configured",
        "--shape",
        "llama-8b-tp8",
        "--size",
        "2MiB",
        "--rounds",
        "1",
        "-c",
        server.config,
    )
    kvpool("explain", "-c", server.config)
    save(store := server.open(), left_by_a_killed_doctor := make_keys(2, namespace=make_probe_namespace()))
    assert all(store.exists(left_by_a_killed_doctor))
    eventually(lambda: not store.status()["tiers"]["disk"]["backlog_objects"])
    assert figures() == before


@pytest.mark.parametrize(
    "wrong",
    [
        {"chunks": b"1234567"},
        {"chunks": bytes(8 * 2**15 + 8)},
        {"prompt_tokens": -1},
        {"tenant": b"long tenant"},
        {"load_seconds": float("nan")},
        {"model": {"name": "\x1b[2J"}},
        {"model": {"chunk_bytes": 0}},
    ],
    ids=lambda wrong: str(wrong)[:30],
)
def test_a_malformed_report_is_refused(server, wrong):
    good, store = msgspec.to_builtins(report(model(), range(3)), builtin_types=[bytes]), server.open()
    before = store.call("traffic")["traffic"]
    with pytest.raises(StoreError, match="cannot read"):
        store.call("report", {"reports": [good | wrong | {"model": good["model"] | wrong.get("model", {})}]})
    assert store.call("traffic")["traffic"] == before


def test_a_report_whose_numbers_do_not_fit_together_breaks_nothing(server):
    store, huge = server.open(), model("odd", chunk_tokens=1, chunk_bytes=2**40)
    before = store.call("traffic")["estimate"]["requests"]
    odd = [{"engine_hit_tokens": 2**40}, {"max_hit_tokens": 2**40}, {"saved_chunks": 2**40}, {}]
    send(
        store,
        [report(each, [1, 2, 1, 1], 2**30, **fields) for fields in odd for each in (huge, model("odd"))],
    )
    eventually(lambda: store.call("traffic")["estimate"]["requests"] == before + 8)


def test_the_python_api_counts_each_prompt_once(server):
    tokens, blocks = list(range(200)), range(13)
    with Pool(server.settings) as pool:
        pool.register(list(torch.randn(2, 16, 2, 16, 8)), model="api")
        assert (pool.load(tokens, blocks), pool.save(tokens, blocks)) == (0, 192)
        assert (pool.lookup(tokens), pool.load(tokens, blocks), pool.save(tokens, blocks)) == (192, 192, 192)
        assert (pool.lookup(tokens, salt="s"), pool.save(tokens, blocks, salt="s")) == (0, 192)
    counted = status_of(server)["models"]["api"]
    assert (counted["requests"], counted["lookup_tokens"], counted["hit_tokens"]) == (3, 600, {"memory": 192})
    assert counted["bytes_per_token"] == 2 * 2 * 8 * 4


@pytest.mark.parametrize(
    ("loaded", "expected"),
    [
        (range(16, 256), {"memory": 112, "disk": 64, "s3": 64}),
        (range(0, 208), {"memory": 128, "disk": 80}),
        (range(192, 256), {"s3": 64}),
    ],
)
def test_each_tier_has_the_tokens_by_which_it_made_a_hit_longer(loaded, expected):
    tiers = {0: np.array([1, 1, 2, 3], np.uint8)}
    found = LookupResult({0: GroupRequirement([])}, 0, tiers, True, ["memory", "disk", "s3"])
    assert tokens_by_tier(found, loaded, 64) == expected


def test_a_frozen_server_holds_up_no_reporter_and_hears_of_what_was_dropped(server, monkeypatch):
    monkeypatch.setattr(reporter, "MAX_WAITING_REPORTS", 100)
    before = (store := server.open()).call("traffic")["traffic"]
    with closing(RequestReporter(store)) as reports:
        server.freeze()
        try:
            for number in range(1000):
                reports.add(report(model(), [number]))
        finally:
            server.thaw()

        def growth():
            now = store.call("traffic")["traffic"]
            return [now[name] - before[name] for name in ("requests", "unreported_requests")]

        eventually(lambda: sum(growth()) == 1000)
        assert 100 <= growth()[0] <= 200


@pytest.mark.slow
def test_the_counts_outlast_a_reload_and_an_erased_tenants_go():
    with node_server("8MiB", timeout=30) as server:
        ids = [tenant_id("stays"), tenant_id("goes")]
        reports = [report(model(), [tenant], tenant=tenant) for tenant in ids]
        send(store := server.open(), reports)
        server.config.write_text(server.config.read_text().replace("8MiB", "16MiB"))
        kvpool("reload", "-c", server.config)
        assert eventually(lambda: store.call("traffic"))["estimate"]["points"][1]["capacity"] == 2**24
        send(store, reports)
        kvpool("clear", "--tenant", "goes", "--yes", "-c", server.config)
        status = status_of(server)
        assert {name: row["requests"] for name, row in status["tenants"].items()} == {ids[0].hex(): 2}
        send(store, reports)
        found = eventually(lambda: (estimate := status_of(server)["estimate"])["requests"] == 4 and estimate)
        assert found["points"][1]["token_hit_rate"] == 1 / 4
        assert "for the 4 requests since memory was resized" in kvpool("status", "-c", server.config).out


def test_a_store_without_a_node_server_shows_its_use_and_models(tmp_path):
    file = config_file(tmp_path, backend="disk", disk={"path": tmp_path / "pool", "capacity": "64MiB"})
    with Pool(file) as pool:
        pool.register(list(torch.randn(2, 16, 2, 16, 8)), model="on-disk")
        pool.save(range(200), range(13))
    text = kvpool("status", "-c", file).out
    assert re.search(r"Used +[\d.]+ KiB of 64 MiB", text) and re.search(r"[0-9a-f]{24} +on-disk", text), text
    assert "vllm:kvpool_hit_tokens_total" in text and "None" not in text
    assert kvpool("status", "--json", "-c", file).json["token_hit_rate"] is None
    assert "Only a node server" in kvpool("status", "--tenant", "a", "-c", file, code=2).err
    with (
        closing(
            open_store(StoreContext(Settings.of({"backend": "disk", "disk": {"path": tmp_path / "pool"}})))
        ) as store,
        closing(RequestReporter(store)) as reports,
    ):
        reports.add(report(model(), [1]))
        eventually(lambda: not reports.is_wanted)


@pytest.mark.slow
def test_a_released_server_shows_what_it_counts(tmp_path):
    command = [*released_python(optimised=False), "-I", "-c", "from kvpool.cli import main; main()"]
    with node_server("4MiB", command=command, timeout=30) as server, Pool(server.settings) as pool:
        pool.register(list(torch.randn(2, 16, 2, 16, 8)), model="old")
        assert pool.save(range(200), range(13)) == pool.load(range(200), range(13)) == 192
        text = kvpool("status", "-c", server.config).out
        assert "too old to count tokens" in text and re.search(r"[0-9a-f]{24} +old +24 KiB", text), text
        status = status_of(server)
        assert (status["token_hit_rate"], status["bad_requests"]) == (None, 0)
        assert "too old" in kvpool("record", tmp_path / "trace", "-c", server.config, code=1).err
        assert not (tmp_path / "trace").exists()


def test_a_tier_that_refuses_writes_is_not_healthy(tmp_path):
    disk = {"path": tmp_path, "capacity": "1MiB"}
    with node_server("8MiB", local={"tiers": ["disk"]}, disk=disk, timeout=30) as server:
        save(server.open(), make_keys(1, 2**21))
        tier = eventually(lambda: (found := status_of(server)["tiers"]["disk"])["refuses_writes"] and found)
        assert not tier["healthy"]
        # A status that the disk has not answered in time names that instead.
        shown = r"disk .* failing: It refuses writes"
        eventually(lambda: re.search(shown, kvpool("status", "-c", server.config).out))
