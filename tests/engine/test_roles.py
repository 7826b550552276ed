"""Producers and consumers, and life inside `MultiConnector`."""

import copy
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import valkey

from tests.engine.faults import evict_one_object, generate_with
from tests.support.harness import Engine, Server, check, connector, prompt, reference, saved, wait_until
from tests.support.node_server import node_server
from tests.support.process import ROOT
from tests.support.servers import Master, StorageNode, Valkey, private_network

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def both():
    with Engine(kv_transfer_config=connector()) as engine:
        yield engine


@pytest.fixture(scope="module")
def producer():
    with Engine(kv_transfer_config=connector("kv_producer")) as engine:
        yield engine


@pytest.fixture(scope="module")
def consumer():
    with Engine(kv_transfer_config=connector("kv_consumer", handover_timeout=300)) as engine:
        yield engine


def test_a_producer_saves_its_prompt_and_not_its_answer(producer, both):
    question = prompt(120, seed=1)
    turn = question + producer.generate(question, max_tokens=12).tokens
    producer.forget()
    check(both.generate(turn), 64, turn)
    both.drain()
    check(producer.generate(turn), 128, turn)


def test_a_consumer_loads_and_saves_nothing(consumer, both):
    tokens = prompt(200, seed=2)
    saved(both, tokens[:70])
    check(consumer.generate(tokens), 64, tokens)
    consumer.drain()
    check(both.generate(tokens), 64, tokens)


def test_a_decode_waits_for_the_saves_that_the_prefill_announced(producer, consumer):
    announced = producer.generate(prompt(200, seed=3), max_tokens=1).kv_transfer_params
    tokens = prompt(200, seed=4)  # As long, so the same is announced for it; but nobody has saved it yet.
    with ThreadPoolExecutor() as threads:
        consumer.enqueue([tokens], kv_transfer_params=announced)
        decoding = threads.submit(consumer.finish)
        assert producer.generate(tokens, max_tokens=1).kv_transfer_params.items() >= announced.items()
        check(*decoding.result(), 192, tokens)


def test_a_decode_computes_what_never_arrives(both):
    tokens = prompt(200, seed=5)
    saved(both, tokens[:70])
    with Engine(kv_transfer_config=connector("kv_consumer", handover_timeout=0.2)) as decode:
        check(decode.generate(tokens, kv_transfer_params={"kvpool_tokens": 192}), 64, tokens)


def test_prefill_hands_over_to_decode_over_http_with_the_shipped_settings():
    def serve(role):
        settings = {"config": str(ROOT / "configs/prefill-decode.yaml"), "staging_memory": "16MiB"}
        config = connector(role, mooncake=master.section, **settings)
        return Server("llama", "--kv-transfer-config", json.dumps(config), wait=False)

    question = prompt(186, seed=6)
    with (
        private_network(),
        Master() as master,
        StorageNode(master, "64MB"),
        serve("kv_producer") as prefill,
        serve("kv_consumer") as decode,
    ):
        prefill.ready(), decode.ready()
        handover = prefill.generate(question, max_tokens=1).kv_transfer_params
        answer = decode.generate(question, kv_transfer_params=handover)
        check(answer, 128, question)

        wait_until(lambda: decode.metric("vllm:kvpool_saved_tokens_total"), "the answer to be saved")
        prefill.forget()
        turn = question + answer.tokens + prompt(20, seed=7)
        check(prefill.generate(turn), 192, turn)


def example(path):
    """vLLM's own `ExampleConnector`. It hits in blocks of 16 tokens, and kvpool in chunks of 64."""
    settings = {"shared_storage_path": str(path)}
    return {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}


def multi(*children, **options):
    settings = {"connectors": list(children)}
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    } | options


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_as_the_winner_in_a_multi_connector_an_eviction_fails_no_request(runtime_dir, tmp_path, policy):
    tokens = prompt(210)
    config = multi(connector(), example(tmp_path / "other"), kv_load_failure_policy=policy)
    with Engine(kv_transfer_config=config) as engine:
        assert engine.in_scheduler(lambda s: s.recompute_kv_load_failures) == (policy == "recompute")
        check(engine.generate(saved(engine, tokens)), 192, tokens)
        engine.forget()
        shutil.rmtree(tmp_path / "other")
        output = generate_with(evict_one_object, engine, tokens)
        assert (output.finish_reason, output.tokens) == ("length", reference("llama", tokens))


def test_as_the_loser_in_a_multi_connector_it_loads_nothing_and_still_saves(both, tmp_path):
    tokens = prompt(210, seed=8)
    with Engine(kv_transfer_config=example(tmp_path)) as other:
        saved(other, tokens)
    saved(both, tokens[:70])
    with Engine(kv_transfer_config=multi(example(tmp_path), connector())) as engine:
        check(engine.generate(tokens), 208, tokens)
        engine.drain()
        assert engine.metric("vllm:kvpool_hit_tokens") == 0
    check(both.generate(tokens), 192, tokens)


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_under_the_fail_policy_an_eviction_fails_no_request(runtime_dir, family):
    tokens = prompt(200)
    with Engine(family, kv_transfer_config=connector(switch_failure_policy=False)) as engine:
        assert not engine.in_scheduler(lambda scheduler: scheduler.recompute_kv_load_failures)
        check(engine.generate(saved(engine, tokens)), 192, tokens, family)
        engine.forget()
        check(
            generate_with(evict_one_object, engine, tokens), 128 if family == "llama" else 0, tokens, family
        )


def test_a_decode_on_another_node_does_not_wait_for_a_tier_that_refuses_writes():
    with Valkey() as shared, ExitStack() as stack:
        below = {"local": {"tiers": ["valkey"]}, "valkey": {"url": shared.url}}
        here, there = (stack.enter_context(node_server("64MiB", **copy.deepcopy(below))) for _ in range(2))
        prefill = stack.enter_context(Engine(kv_transfer_config=connector("kv_producer", **here.settings)))
        patient = connector("kv_consumer", handover_timeout=3000, **there.settings)
        decode = stack.enter_context(Engine(kv_transfer_config=patient))
        prompts = (prompt(200, seed) for seed in itertools.count(10))

        def hand_over():
            tokens = next(prompts)
            return tokens, prefill.generate(tokens, max_tokens=1).kv_transfer_params

        tokens, params = hand_over()
        check(decode.generate(tokens, kv_transfer_params=params), 192, tokens)

        with valkey.Valkey.from_url(shared.url) as client:
            client.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
        wait_until(lambda: "kvpool_only_at" in hand_over()[1], "the prefill to learn of the refusal")
        tokens, params = hand_over()
        check(decode.generate(tokens, kv_transfer_params=params), 0, tokens)
        assert decode.metric("vllm:kvpool_missed_tokens", reason="handover") == 192
