"""`kvpool record`, and the live estimate against `kvpool simulate` on what it wrote."""

import gzip
import json
import os
import random
import re
import resource
import signal
from pathlib import Path

import pytest

from kvpool.keys import tenant_id
from kvpool.server.traffic import estimate
from kvpool.server.traffic.estimate import HitRateEstimator
from kvpool.testing import eventually
from tests.ops.commands import kvpool
from tests.support.node_server import node_server
from tests.support.traffic import conversations, model, recording, report, send

pytestmark = pytest.mark.slow


def lines_of(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    assert not data or data.endswith(b"\n")
    return [json.loads(line) for line in data.splitlines()]


@pytest.fixture(scope="module")
def server():
    with node_server("16MiB", timeout=30) as server:
        yield server


def test_the_estimate_is_what_simulate_makes_of_the_trace(tmp_path):
    """Two models of other sizes, with tenants, opt-outs, answers, and hits in the engines' own caches."""
    rng, models, reports = random.Random(0), [model("a", 64, 2**16), model("b", 256, 2**17)], []
    for session, prompt, answer in conversations(800, live=12, turn_chunks=6):
        size = (own := models[session % 2]).chunk_tokens
        fields = rng.choice(
            [{}, {}, {"engine_hit_tokens": 2 * size + 16}, {"saved_chunks": 0}, {"max_hit_tokens": size}]
        )
        tenant = tenant_id(f"secret-{session % 3}")
        blocks = [(tenant, name) for name in prompt + answer]
        reports.append(report(own, blocks, len(prompt) * size + 30, tenant=tenant, **fields))
    with (
        node_server("16MiB", timeout=30) as server,
        recording(server, trace := tmp_path / "t.gz") as recorder,
    ):
        send(store := server.open(), reports)
        found = eventually(lambda: (e := store.call("traffic")["estimate"])["requests"] == 800 and e)
        assert "Recorded 800 requests, and lost none." in recorder.stop(signal.SIGTERM)
    simulated = kvpool("simulate", trace, "--capacity", "8MiB,16MiB,32MiB,64MiB", "--json").json
    estimates = [point["token_hit_rate"] for point in found["points"]]
    assert estimates == pytest.approx([point["hit_rate"] for point in simulated["points"]], abs=0.01)
    assert estimates[-1] > estimates[0] + 0.1 and not simulated["warnings"]
    first = lines_of(trace)[0]
    assert first["tenant"] not in [int.from_bytes(reports[0].tenant, order) for order in ("big", "little")]


def test_a_terabytes_estimate_is_bounded_and_close_to_the_exact_one(monkeypatch):
    large = model(chunk_bytes=2**28)
    reports = [report(large, prompt) for _, prompt, _ in conversations(1000, live=40, turn_chunks=40)]

    def run(sample):
        monkeypatch.setattr(estimate, "MAX_SHADOW_CHUNKS", sample)
        monkeypatch.setattr(estimate, "MAX_EXACT_CHUNKS", 4 * sample)
        estimator, rates = HitRateEstimator(2**40), []
        for number, each in enumerate(reports):
            list(estimator.replay(each, number))
            if number in (5, len(reports) - 1):
                rates += [estimator.hit_rate(shadow) for shadow in estimator.shadows]
        assert max(shadow.index.usage()["objects"] for shadow in estimator.shadows) <= sample
        return rates

    exact, sampled = run(2**20), run(2**11)
    assert sampled[:4] == exact[:4], "little traffic is counted exactly"
    assert sampled == pytest.approx(exact, abs=0.03) and exact[-1] > exact[-4] + 0.1


def test_the_guides_commands_print_what_it_shows(server, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/guides/sizing.md").read_text()
    status, tenant, record, simulate = (line.split()[1:] for line in re.findall(r"```bash\n(.*)\n```", guide))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVPOOL_CONFIG", str(server.config))
    with recording(server, *record[1:]) as recorder:
        send(store := server.open(), [report(model(), [1, 2], tenant=tenant_id("acme"))] * 2)
        assert "Recorded 2 requests, and lost none." in recorder.stop()
    eventually(lambda: store.call("traffic")["estimate"]["requests"])
    text = kvpool(*status).out
    for words in (
        "Hit rate ",
        "Time saved ",
        "Evicted ",
        "1M tokens take",
        "(four times)",
        "estimated hit rate",
    ):
        assert words in text and words in guide
    assert re.search(r"ac7e81c102d7 +0 B +none +2 ", kvpool(*tenant).out) and "ac7e81c102d7" in guide
    assert re.search(r"1,024.0 +0.500", kvpool(*simulate).out)


def test_a_stalled_recorder_holds_up_nothing_and_counts_what_it_lost(server, tmp_path):
    store, long = server.open(), report(model(), range(2**15), saved_chunks=0, max_hit_tokens=0)
    with recording(server, trace := tmp_path / "trace.jsonl", "--json") as recorder:
        recorder.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, recorder.process.pid, os.WSTOPPED)
        send(store, [long] * 3 + [report(model(), [1])] * 32_600)
        recorder.process.send_signal(signal.SIGCONT)
        *warnings, summary = recorder.stop().splitlines()
    counted = json.loads(summary)
    assert counted["lost"] >= 3 and counted["requests"] + counted["lost"] == 32_603
    assert len(lines_of(trace)) == counted["requests"] and "requests are lost" in warnings[0]


def test_a_recording_outlasts_a_restart_and_a_full_disk_leaves_whole_lines(server, tmp_path):
    send(server.open(), [report(model(), ["before the recording"])])
    with recording(server, trace := tmp_path / "trace.jsonl") as recorder:
        send(server.open(), [report(model(), [1, 2])])
        eventually(trace.read_bytes)
        server.close_clients()
        server.stop()
        server.start()
        send(store := server.open(), [report(model(), [1, 2, 3])])
        eventually(lambda: trace.read_bytes().count(b"\n") == 2)
        resource.prlimit(recorder.process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        send(store, [report(model(), range(100))])
        assert recorder.process.wait(60) == 1 and "Cannot write" in recorder.process.stdout.read()
    first, second = lines_of(trace)
    assert first["hash_ids"] == second["hash_ids"][:2] and first["timestamp"] < second["timestamp"]


def test_it_refuses_to_lose_a_file_or_to_record_nothing(server, tmp_path, runtime_dir):
    (kept := tmp_path / "kept").write_text("an earlier trace")
    assert "--overwrite" in kvpool("record", kept, "-c", server.config, code=2).err
    assert "Cannot write" in kvpool("record", tmp_path / "no" / "trace", "-c", server.config, code=2).err
    assert "No node server is running" in kvpool("record", kept, "--overwrite", code=1).err
    assert kept.read_text() == "an earlier trace"
