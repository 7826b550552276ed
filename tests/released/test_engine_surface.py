"""What the release gave a vLLM user: connectors, per-request parameters, metrics, events and log lines."""

import ast

import msgspec
import pytest
import zmq
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.ops.commands import kvpool
from tests.support.harness import Engine, connector, prompt, wait_until
from tests.support.process import ROOT

MISS_REASONS = "absent adapter declined load_failed not_held not_ready skipped store_error timeout unused"
IN_BOTH_CONNECTORS = {
    "bytes_total": ("direction", "load save"),
    "failures_total": ("kind", "lookup load save"),
    "store_errors_total": ("call", "exists get put"),
    "checksum_rejections_total": None,
    "load_seconds_bucket": ("le", "+Inf"),
    "save_seconds_bucket": ("le", "+Inf"),
    "breaker_open": ("process", "scheduler rank0"),
}
METRICS = {
    "vllm:kvpool_": IN_BOTH_CONNECTORS
    | {
        "lookup_tokens_total": None,
        "hit_tokens_total": ("tier", "memory"),
        "missed_tokens_total": ("reason", MISS_REASONS),
        "saved_tokens_total": None,
        "dropped_tokens_total": ("reason", "blocks_held save_failed"),
        "lookup_seconds_bucket": ("le", "+Inf"),
        "held_blocks": None,
    },
    "vllm:kvpool_encoder_": IN_BOTH_CONNECTORS
    | {
        "hits_total": None,
        "misses_total": ("reason", "cancelled expired failed unavailable"),
        "saves_total": None,
        "resident_bytes": None,
    },
}
"""By prefix and name, a metric's own label and the values that it must have."""
QUOTED_MESSAGES = [
    "kvpool has no pool, so every lookup misses",
    "This user may not use the node server",
    "The running node server has ",
    "store is unavailable, so requests are recomputed",
    "store refused ",
    "It may be full",
    "The pool is smaller than the device's cache",
    "kvpool cannot share KV with namespace",
    "shares this engine's KV with no other",
]


@pytest.fixture(scope="module")
def events(module_runtime_dir):
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.subscribe("")
        subscriber.connect(f"ipc://{module_runtime_dir}/events")
        yield subscriber


@pytest.fixture(scope="module")
def engine(module_runtime_dir, events):
    """It names both connectors by their module. Other tests name them as vLLM's plug-in registers them."""
    pool = connector()
    encoder = {"ec_connector": "KVPoolECConnector", "ec_role": "ec_both"}
    encoder["ec_connector_extra_config"] = pool["kv_connector_extra_config"]
    publisher = {"publisher": "zmq", "endpoint": f"ipc://{module_runtime_dir}/events"}
    with Engine(
        "llava",
        kv_transfer_config=pool | {"kv_connector_module_path": "kvpool.connector"},
        ec_transfer_config=encoder | {"ec_connector_module_path": "kvpool.connector"},
        kv_events_config=publisher | {"enable_kv_cache_events": True},
    ) as engine:
        yield engine


@pytest.mark.engine
@pytest.mark.parametrize(
    ("seed", "first", "second", "pooled"),
    [
        (1, None, None, 192),
        (2, {"skip_save": True}, None, 0),
        (3, None, {"skip_load": True}, 0),
        (4, {"max_offload_tokens": 128}, None, 128),
    ],
)
def test_a_request_limits_its_saves_and_loads(engine, seed, first, second, pooled):
    computed = engine.generate(prompt(200, seed), kv_transfer_params=first, max_tokens=3)
    engine.forget()
    again = engine.generate(prompt(200, seed), kv_transfer_params=second, max_tokens=3)
    assert (computed.pooled, again.pooled, again.tokens) == (0, pooled, computed.tokens)


@pytest.mark.engine
def test_a_prefill_announces_tokens_and_a_decode_waits_for_them(engine):
    announced = engine.generate(prompt(200, 5), kv_transfer_params={"do_remote_decode": True}, max_tokens=1)
    assert announced.kv_transfer_params["kvpool_tokens"] == 192
    # Without the parameter, the request that comes first would compute the prompt for the other.
    engine.enqueue([prompt(200, 6)], kv_transfer_params={"kvpool_tokens": 192}, max_tokens=1)
    engine.enqueue([prompt(200, 6)], max_tokens=1)
    decode, prefill = engine.finish()
    assert (prefill.pooled + prefill.cached, decode.pooled + decode.cached) == (0, 192)
    assert decode.tokens == prefill.tokens


@pytest.mark.engine
def test_metrics_keep_their_names_and_labels(engine):
    def scrape(llm):
        from prometheus_client import generate_latest

        return generate_latest().decode()

    words = " ".join(f"w{token}" for token in prompt(60, 7))
    question = {
        "prompt": f"<image> {words}",
        "multi_modal_data": {"image": Image.new("RGB", (56, 56), "red")},
    }
    for pooled in (0, 64):
        assert engine.generate(question, max_tokens=2).pooled == pooled
        engine.forget()
    samples = [
        each for family in text_string_to_metric_families(engine.run(scrape)) for each in family.samples
    ]
    for prefix, table in METRICS.items():
        for name, own in table.items():
            series = [sample.labels for sample in samples if sample.name == prefix + name]
            assert series and {"model_name", "engine"} <= series[0].keys(), prefix + name
            if own:
                label, values = own
                assert set(values.split()) <= {labels.get(label) for labels in series}, prefix + name


@pytest.mark.engine
def test_routers_hear_what_enters_and_leaves_the_pool(engine, events):
    seeds = iter(range(100, 10_000))

    def heard(kind):
        """A new prompt makes the engine step and publish, which it may do before the subscription holds."""
        engine.generate(prompt(70, next(seeds)), max_tokens=1)
        found = []
        while events.poll(100):
            found += msgspec.msgpack.decode(events.recv_multipart()[-1])[1]
        return [event for event in found if (event["type"], event.get("medium")) == (kind, "CPU")]

    stored = wait_until(lambda: heard("BlockStored"), "a BlockStored event")[0]
    assert len(stored["token_ids"]) == len(stored["block_hashes"]) * stored["block_size"] > 0
    for namespace in kvpool("explain", "--json").json["namespaces"]:
        kvpool("clear", namespace["id"], "--yes")
    assert wait_until(lambda: heard("BlockRemoved"), "a BlockRemoved event")[0]["block_hashes"]


def test_the_sources_still_have_the_messages_that_operators_search_for():
    files = [file for directory in ("kvpool", "backends") for file in (ROOT / directory).rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(
        node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str
    )
    assert [message for message in QUOTED_MESSAGES if message not in texts] == []
