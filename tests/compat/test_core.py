"""What must work on every supported release of vLLM. The expected tokens come from the installed one."""

import json
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

from tests.compat.releases import CHOSEN, on
from tests.encoder.instances import Instance, ec_connector
from tests.encoder.models import about, image, model
from tests.engine.faults import evict_one_object, generate_with
from tests.engine.test_families import HITS
from tests.support.harness import (
    Engine,
    EngineError,
    Server,
    check,
    checkpoint,
    connector,
    prompt,
    reference,
    saved,
)
from tests.support.process import Process, tracebacks

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("runtime_dir")]

TOKENS = prompt(300)


@pytest.fixture(scope="module", params=CHOSEN)
def release(request):
    return request.param


def test_vllm_serve_hits_after_a_restart(release, shows):
    flags = "--kv-transfer-config", json.dumps(connector()), "--kv-events-config", _events()
    for pooled in (0, 256):
        with Server("llama", *flags, **on(release)) as server:
            assert json.loads(server.get("/version"))["version"] == release
            check(server.generate(TOKENS), pooled, TOKENS)
            server.forget()
            assert server.metric("vllm:kvpool_hit_tokens_total") == pooled
        assert not tracebacks(server.log) and "does not know these settings" not in server.log
    shows(release, "CPU", "llama")


def test_vllm_serve_leaves_the_shared_pool_when_its_weights_are_reloaded(release):
    update = {"method": "reload_weights", "kwargs": {"weights_path": str(checkpoint("llama", 1))}}
    other = prompt(300, seed=1)
    with Server("llama", "--kv-transfer-config", json.dumps(connector()), **on(release)) as server:
        server.generate(TOKENS)
        server.forget()
        server.post("/collective_rpc", update)
        for tokens in TOKENS, other:
            check(server.generate(tokens), 0, tokens, checkpoint("llama", 1))
        server.forget()
    with Engine(kv_transfer_config=connector(), **on(release)) as never_updated:
        check(never_updated.generate(other), 0, other)


def _events():
    return json.dumps({"enable_kv_cache_events": True, "publisher": "null"})


@pytest.mark.parametrize("family", HITS)
def test_a_family_hits_in_another_engine_and_a_failed_load_is_recomputed(release, family, shows):
    with Engine(family, kv_transfer_config=connector(), max_num_batched_tokens=200, **on(release)) as writer:
        check(writer.generate(TOKENS), 0, TOKENS, family)
    with Engine(family, kv_transfer_config=connector(), async_scheduling=True, **on(release)) as reader:
        free = reader.free_blocks()
        reader.spoil_pages()
        check(reader.generate(TOKENS), HITS[family], TOKENS, family)
        reader.forget()
        assert generate_with(evict_one_object, reader, TOKENS).tokens == reference(family, TOKENS)
        reader.forget()
        assert reader.free_blocks() == free
    shows(release, "CPU", family)


def test_a_hit_loads_layer_by_layer(release):
    with Engine("window", kv_transfer_config=connector(layerwise=True), **on(release)) as engine:
        output = engine.generate(saved(engine, TOKENS))
        check(output, 256, TOKENS, "window")
        assert not output.waited


def test_one_rank_hits_on_what_two_have_saved(release, shows):
    pool = connector(byte_format="canonical")
    with Engine(kv_transfer_config=pool, tensor_parallel_size=2, **on(release)) as engine:
        check(engine.generate(saved(engine, TOKENS)), 256, TOKENS)
    with Engine(kv_transfer_config=pool, **on(release)) as engine:
        check(engine.generate(TOKENS), 256, TOKENS)
    shows(release, "CPU", "tp2")


def test_a_consumer_takes_encodings_and_fails_alone_a_request_that_has_none(release, shows):
    sent = about(image(1), ids=["encoded"])
    shape_only = {"image_grid_thw": torch.tensor([[1, 8, 8]])}
    with Instance(ec_connector("ec_producer"), **on(release)) as producer:
        producer.publish(sent, about(image(2)))
        assert producer.take_encoded() == 2
    with Instance(ec_connector("ec_consumer", wait_timeout=0.1), **on(release)) as consumer:
        consumer.check(about(image(2)), encoded=0)
        consumer.check(about(image(3)), encoded=1)
        prompts = [about(shape_only, ids=[name]) for name in ("lost", "encoded")]
        lost, found = consumer.generate_all(prompts, max_tokens=4)
        assert (lost.finish_reason, found.tokens) == ("error", consumer.expected(sent))
        assert consumer.take_encoded() == 0
    shows(release, "CPU", "encoder")


def test_a_chunks_key_covers_the_token_that_a_drafter_reads_after_it(release, shows):
    eagle = {"method": "eagle", "model": str(checkpoint("eagle")), "num_speculative_tokens": 2}
    branch = TOKENS[:256] + prompt(44, seed=1)
    with Engine(kv_transfer_config=connector(), speculative_config=eagle, **on(release)) as engine:
        check(engine.generate(saved(engine, TOKENS)), 256, TOKENS)
        engine.forget()
        check(engine.generate(branch), 192, branch)
        assert engine.metric("vllm:spec_decode_num_draft_tokens") > 0
    shows(release, "CPU", "eagle")


def test_a_model_that_is_not_causal_is_refused(release, shows):
    with pytest.raises(EngineError, match="This engine cannot use a KV pool"):
        Engine("hrm", kv_transfer_config=connector(), **on(release))
    shows(release, "CPU", "non-causal", "refused")


def test_media_that_vllm_names_by_a_counter_is_keyed_by_content(release):
    counted = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0} | on(release)
    for seed, pooled in (1, 0), (2, 0), (1, 64):
        question = about(image(seed), after=" ".join(f"w{token}" for token in prompt(80)))
        with Engine(model("vision"), kv_transfer_config=connector(), **counted) as engine:
            check(engine.generate(question), pooled, question, model("vision"))


def test_an_engine_leaves_the_shared_pool_with_new_weights_and_returns_with_the_old(release):
    def scale(factor):
        return lambda model: model.model.layers[0].mlp.down_proj.weight.data.mul_(factor) is None

    with Engine(kv_transfer_config=connector(), **on(release)) as engine:
        saved(engine, TOKENS)
        engine.call("apply_model", scale(-1))
        changed = engine.generate(TOKENS)
        assert changed.pooled == 0 and changed.tokens != reference("llama", TOKENS)
        engine.call("apply_model", scale(-1))
        engine.forget()
        check(engine.generate(TOKENS), 256, TOKENS)


def test_a_request_that_finds_no_room_does_not_stop_one_behind_it_that_is_loaded(release):
    """The first request's lookup is slow, so the second takes most of the cache for its hit meanwhile."""

    def overtake(llm):
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        first, second = scheduler.connector.scheduler.requests.values()
        lookup, slow = first.admission.lookup, Future()
        first.admission.lookup = replace(lookup, answer_future=slow)
        while second.phase.name not in ("LOADING", "ADMITTED"):
            llm.llm_engine.step()
        slow.set_result(lookup.answer_future.result())
        return any(llm.llm_engine.step() is None or second.phase.name == "RUNNING" for _ in range(20_000))

    small = {"num_gpu_blocks_override": 26, "max_model_len": 320} | on(release)
    cold = prompt(300, seed=2)
    with Engine(kv_transfer_config=connector(), **small) as engine:
        engine.enqueue([cold, saved(engine, TOKENS)])
        assert engine.run(overtake)
        outputs = engine.finish()
    check(outputs[0], 0, cold)
    check(outputs[1], 256, TOKENS)


def test_every_setting_of_the_release_is_classed(release):
    def unclassed(_):
        from tests.connector.test_vllm_settings import unclassed_fields, unclassed_variables

        return unclassed_fields() + unclassed_variables()

    with Process(**on(release)) as process:
        assert process.execute(unclassed) == []
