"""Several ranks, and one pool shared between parallel layouts and cache layouts."""

import json

import pytest
import valkey

from tests.support.harness import Engine, Server, check, connector, prompt, saved
from tests.support.servers import Valkey

pytestmark = pytest.mark.engine

CANONICAL = connector(byte_format="canonical")
LAYOUTS = ["LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


def exchange(one, other, model="llama", hit=192):
    """Each engine reads what the other wrote."""
    for seed, (writer, reader) in enumerate([(one, other), (other, one)], 100):
        tokens = saved(writer, prompt(200, seed))
        check(reader.generate(tokens), hit, tokens, model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", {"layerwise": True}), ("mamba", {})],
    ids=["llama", "layerwise", "mamba"],
)
def test_two_tensor_parallel_ranks_hit(runtime_dir, family, settings):
    with Engine(family, kv_transfer_config=connector(**settings), tensor_parallel_size=2) as engine:
        tokens = saved(engine, prompt(200))
        check(engine.generate(tokens), 192, tokens, family)


@pytest.mark.parametrize("family", ["llama", "window", "mla"])
def test_one_rank_and_two_read_each_others_kv_and_store_the_same_bytes(runtime_dir, family):
    with (
        Engine(family, kv_transfer_config=CANONICAL) as one,
        Engine(family, kv_transfer_config=CANONICAL, tensor_parallel_size=2) as two,
    ):
        exchange(one, two, family)
        stored = [engine.metric("vllm:kvpool_bytes", direction="save") for engine in (one, two)]
        assert stored[0] == stored[1] > 0


def test_more_ranks_than_heads_store_each_head_once(runtime_dir):
    with (
        Engine(kv_transfer_config=CANONICAL) as one,
        Engine(kv_transfer_config=CANONICAL, tensor_parallel_size=4) as four,
    ):
        exchange(one, four)
        stored = [engine.metric("vllm:kvpool_bytes", direction="save") for engine in (one, four)]
        assert stored[0] == stored[1] > 0


def test_two_mla_ranks_fetch_a_hit_once_between_them():
    with (
        Valkey() as server,
        valkey.Valkey(server.host.address, server.port) as admin,
        Engine(
            "mla",
            kv_transfer_config=connector(backend="valkey", valkey={"url": server.url}),
            tensor_parallel_size=2,
        ) as engine,
    ):
        tokens = saved(engine, prompt(1100))
        before = admin.info("stats")["total_net_output_bytes"]
        check(engine.generate(tokens), 1088, tokens, "mla")
        sent = admin.info("stats")["total_net_output_bytes"] - before
        assert 1 <= sent / engine.metric("vllm:kvpool_bytes", direction="save") < 1.1


def test_each_cache_layout_reads_what_the_one_before_wrote(runtime_dir):
    for i, layout in enumerate([*LAYOUTS, LAYOUTS[0]]):
        with Engine(kv_transfer_config=CANONICAL, env={"VLLM_KV_CACHE_LAYOUT": layout}) as engine:
            assert f"Using {layout} KV cache layout" in engine.log
            tokens = prompt(64 * i + 70)  # One chunk longer each time.
            check(engine.generate(tokens), 64 * i, tokens)


def test_pages_of_an_unknown_attention_backend_are_shared_only_with_their_exact_like(runtime_dir):
    tokens = prompt(200)
    for layout, hit in (("LBNHC", 0), ("LBHNC", 0), ("LBNHC", 192)):
        with Engine(kv_transfer_config=connector(), env={"VLLM_KV_CACHE_LAYOUT": layout}) as engine:
            check(engine.generate(tokens), hit, tokens)


@pytest.mark.parametrize(("family", "layerwise"), [("llama", False), ("window", True), ("mamba", False)])
def test_two_pipeline_stages_hit(runtime_dir, family, layerwise):
    pool = connector(layerwise=layerwise)
    with Engine(
        family, kv_transfer_config=pool, pipeline_parallel_size=2, async_scheduling=layerwise
    ) as engine:
        tokens = saved(engine, prompt(200))
        check(engine.generate(tokens), 192, tokens, family)


def test_one_data_parallel_rank_hits_on_the_others_work(runtime_dir):
    tokens = prompt(200)
    flags = [
        "--data-parallel-size",
        2,
        "--api-server-count",
        1,
        "--kv-transfer-config",
        json.dumps(connector()),
    ]
    with Server("llama", *flags) as server:
        check(server.generate(tokens, headers={"X-data-parallel-rank": "0"}), 0, tokens)
        server.forget()
        check(server.generate(tokens, headers={"X-data-parallel-rank": "1"}), 192, tokens)
        assert server.metric("vllm:kvpool_hit_tokens_total", engine="1") == 192
