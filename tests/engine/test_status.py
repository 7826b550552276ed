"""What `kvpool status` counts of a real engine's requests, and `simulate` on their recorded trace."""

import json
import random

import pytest

from tests.ops.commands import kvpool
from tests.support.harness import Engine, check, connector, prompt, wait_until
from tests.support.node_server import node_server
from tests.support.traffic import recording

pytestmark = pytest.mark.engine

TOKEN_BYTES = 2048


def status_after(node, requests, *flags):
    def counted():
        status = kvpool("status", "--json", "-c", node.config, *flags).json
        return status["estimate"]["requests"] >= requests and status

    status = wait_until(counted, "the requests to be counted")
    assert status["traffic"]["requests"] == requests
    return status


def test_each_request_counts_once_and_the_estimate_agrees_with_simulate(tmp_path):
    with (
        node_server("4MiB", timeout=30) as node,
        recording(node, trace := tmp_path / "trace.jsonl") as recorder,
    ):
        config = connector(**node.settings, handover_timeout=0.3)
        arguments = {"served_model_name": "tiny", "tensor_parallel_size": 2, "num_gpu_blocks_override": 40}
        with Engine("llama", kv_transfer_config=config, max_model_len=512, **arguments) as engine:
            document = prompt(330, seed=1)
            check(engine.generate(document[:200]), 0, document[:200])
            assert engine.generate(document, max_tokens=1).cached == 192  # Its prefix is checked in the pool.
            engine.forget()
            check(engine.generate(document), 320, document)
            # It polls for a hand-over that never comes.
            engine.generate(prompt(100, seed=2), max_tokens=1, kv_transfer_params={"kvpool_tokens": 64})
            engine.generate(prompt(100, seed=3), max_tokens=1, kv_transfer_params={"kvpool_warming": True})
            engine.forget()
            # One of these is preempted, and loads its own KV again.
            engine.generate_all([prompt(302, seed) for seed in (4, 5)], max_tokens=8)
            assert engine.metric("vllm:num_preemptions") >= 1
            for _ in range(2):
                engine.forget()
                engine.generate({"prompt_token_ids": document[:100], "cache_salt": "acme"}, max_tokens=1)

            status = status_after(node, 8)
            model, asked = status["models"]["tiny"], 200 + 138 + 330 + 100 + 604 + 200
            assert (model["lookup_tokens"], model["engine_hit_tokens"]) == (asked, 192)
            assert (model["hit_tokens"], model["bytes_per_token"]) == ({"memory": 384}, TOKEN_BYTES)
            assert status["token_hit_rate"] == 384 / asked and model["seconds_saved"] is not None
            [tenant] = status_after(node, 8, "--tenant", "acme")["tenants"].values()
            assert (tenant["used"], tenant["requests"], tenant["token_hit_rate"]) == (
                64 * TOKEN_BYTES,
                2,
                0.32,
            )

            rng = random.Random(0)
            for _ in range(40):
                engine.forget()
                engine.generate(prompt(270, seed=10 + int(16 * rng.random() ** 2)), max_tokens=1)
        status = status_after(node, 48)
        assert "Recorded 48 requests, and lost none." in recorder.stop()

    estimates = [point["token_hit_rate"] for point in status["estimate"]["points"]]
    assert estimates[0] + 0.05 < estimates[1] < estimates[2] - 0.05
    assert estimates[1] == pytest.approx(status["token_hit_rate"], abs=0.06)
    assert "acme" not in trace.read_text() + json.dumps(status)
    points = kvpool("simulate", trace, "--capacity", "2MiB,4MiB,8MiB,16MiB", "--json").json["points"]
    assert estimates == pytest.approx([point["hit_rate"] for point in points], abs=0.001)
