"""The namespace follows the weights that an engine has loaded, with nothing announced."""

import json

import pytest

from tests.encoder.instances import ec_connector
from tests.engine.test_media import about
from tests.support.harness import Engine, Server, check, checkpoint, connector, prompt, reference, saved

pytestmark = pytest.mark.engine

TOKENS = prompt(200)


def reload_weights(engine, seed):
    engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": str(checkpoint("llama", seed))})


def load_in_worker(engine, seed):
    """As a worker extension does, in vLLM's examples of RLHF."""
    engine.call("apply_model", loader(seed))


def load_directly(engine, seed):
    """As a trainer in the engine's own process does. vLLM hears of nothing but the reset that follows."""
    load = loader(seed)
    engine.run(lambda llm: load(llm.llm_engine.model_executor.driver_worker.get_model()))


def loader(seed):
    file = checkpoint("llama", seed) / "model.safetensors"

    def load(model):
        from safetensors.torch import load_file

        model.load_weights(load_file(file).items())

    return load


def update(engine, seed, how=reload_weights):
    engine.drain()
    how(engine, seed)
    assert engine.call("reset_prefix_cache")


def check_weights(engine, tokens, pooled, seed):
    check(engine.generate(tokens), pooled, tokens, checkpoint("llama", seed))


@pytest.fixture(scope="module")
def neighbour():
    """An engine that is never updated, and has put `TOKENS` in the pool."""
    with Engine(kv_transfer_config=connector()) as engine:
        saved(engine, TOKENS)
        yield engine


@pytest.mark.parametrize(("how", "seed"), [(reload_weights, 1), (load_in_worker, 2), (load_directly, 3)])
def test_an_update_parts_an_engine_from_the_others_and_joins_it_to_its_replicas(neighbour, how, seed):
    fresh = prompt(200, seed)
    with Engine(kv_transfer_config=connector()) as learner, Engine(kv_transfer_config=connector()) as replica:
        update(learner, seed, how)
        check_weights(learner, TOKENS, 0, seed)
        check_weights(learner, fresh, 0, seed)
        learner.drain()
        check_weights(replica, fresh, 0, seed=0)
        update(replica, seed, load_in_worker)
        check_weights(replica, TOKENS, 192, seed)
        update(learner, 0, how)
        check_weights(learner, TOKENS, 192, seed=0)
    check_weights(neighbour, fresh, 192, seed=0)


def test_replicas_that_start_on_dummy_weights_share_once_they_have_real_ones(runtime_dir):
    for pooled in (0, 192):
        with Engine(kv_transfer_config=connector(), load_format="dummy") as engine:
            update(engine, 1, load_in_worker)
            check_weights(engine, TOKENS, pooled, seed=1)


def test_an_update_of_one_rank_is_an_update(runtime_dir):
    def negate_on_rank_1(worker):
        for name, weight in worker.get_model().named_parameters():
            if worker.rank == 1 and "layers.0.mlp.down_proj" in name:
                weight.data.neg_()

    with Engine(kv_transfer_config=connector(), tensor_parallel_size=2) as engine:
        saved(engine, TOKENS)
        check(engine.generate(TOKENS), 192, TOKENS)
        engine.forget()
        engine.call("collective_rpc", negate_on_rank_1)
        computed = engine.generate(TOKENS)
        engine.forget()
        loaded = engine.generate(TOKENS)
    assert (computed.pooled, loaded.pooled, loaded.tokens) == (0, 192, computed.tokens)
    assert computed.tokens != reference("llama", TOKENS)


def test_kv_that_rests_on_vllms_stale_prefix_cache_is_not_shared(runtime_dir):
    """With no reset after an update, vLLM goes on using the blocks that the old weights computed."""
    other = prompt(200, 1)
    with Engine(kv_transfer_config=connector()) as learner, Engine(kv_transfer_config=connector()) as replica:
        learner.generate(TOKENS[:100])
        reload_weights(learner, 1)
        assert learner.generate(TOKENS).cached == 96
        learner.generate(other)
        learner.drain()
        update(replica, 1)
        check_weights(replica, TOKENS, 0, seed=1)
        check_weights(replica, other, 192, seed=1)
        assert "Reset the prefix and encoder caches" in learner.log


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_request_that_runs_across_an_update_is_shared_only_as_far_as_it_came_before(
    runtime_dir, async_scheduling
):
    small_steps = {"max_num_batched_tokens": 64, "async_scheduling": async_scheduling}
    long = prompt(600)
    with Engine(kv_transfer_config=connector(), **small_steps) as learner:
        learner.enqueue([long])
        while not learner.in_scheduler(lambda s: any(r.num_computed_tokens >= 128 for r in s.running)):
            learner.run(lambda llm: llm.llm_engine.step() and None)
        before = learner.in_scheduler(lambda s: s.running[0].num_computed_tokens)
        reload_weights(learner, 1)
        learner.finish()
    with Engine(kv_transfer_config=connector()) as other:
        check_weights(other, long, before, seed=0)
        update(other, 1)
        check_weights(other, long, 0, seed=1)


def test_a_call_that_changes_nothing_costs_a_running_request_no_save(runtime_dir):
    long = prompt(600)
    pool = connector(window_interval=1)  # So that a window from the middle of the prompt shows its save.
    with Engine("window", kv_transfer_config=pool, max_num_batched_tokens=128) as engine:
        engine.enqueue([long], max_tokens=1)
        while engine.run(lambda llm: llm.llm_engine.has_unfinished_requests()):
            engine.run(lambda llm: llm.llm_engine.step() and None)
            if engine.in_scheduler(lambda scheduler: bool(scheduler.running)):
                engine.call("apply_model", lambda model: None)
        engine.forget()
        check(engine.generate(long[:330]), 320, long[:330], "window")


def test_a_connector_reset_with_unchanged_weights_keeps_the_shared_pool(neighbour):
    with Engine(kv_transfer_config=connector()) as engine:
        for _ in range(2):
            engine.drain()
            assert engine.call("reset_prefix_cache", reset_connector=True)
            check(engine.generate(TOKENS), 192, TOKENS)


def test_an_engine_that_wakes_hits_again_unless_its_weights_have_changed(neighbour):
    with Engine(kv_transfer_config=connector()) as engine:
        for seed, pooled in (0, 192), (4, 0), (0, 192):
            engine.drain()
            engine.call("sleep")
            engine.call("wake_up")
            load_in_worker(engine, seed)
            check_weights(engine, TOKENS, pooled, seed)


def test_a_server_keeps_the_shared_pool_through_a_pause_and_leaves_it_with_an_update(neighbour):
    path = str(checkpoint("llama", seed=5))
    with Server("llama", "--kv-transfer-config", json.dumps(connector())) as server:
        server.post("/pause")
        server.post("/resume")
        check(server.generate(TOKENS), 192, TOKENS)
        server.forget()
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        check_weights(server, TOKENS, 0, seed=5)
        server.forget()
        check_weights(server, TOKENS, 192, seed=5)


def pause_and_keep(engine):
    """Pauses while a request runs, and empties vLLM's caches, as asynchronous RL does before an update."""
    engine.enqueue([prompt(20, 5)], max_tokens=20)
    while not engine.in_scheduler(lambda scheduler: bool(scheduler.running)):
        engine.run(lambda llm: llm.llm_engine.step() and None)
    engine.run(lambda llm: llm.llm_engine.engine_core.engine_core.pause_scheduler("keep", True))
    reload_weights(engine, 1)
    engine.run(lambda llm: llm.llm_engine.engine_core.engine_core.resume_scheduler())
    engine.finish()


def score_first(engine):
    """A request for prompt logprobs does not wait for the check of the weights."""
    update(engine, 1)
    engine.generate(prompt(20, 5), max_tokens=1, prompt_logprobs=0)


@pytest.mark.parametrize("recipe", [pause_and_keep, score_first])
def test_saves_go_on_after_an_update_with_vllms_caches_emptied(runtime_dir, recipe):
    with Engine(kv_transfer_config=connector()) as engine:
        recipe(engine)
        engine.generate(TOKENS[:40])
        assert engine.generate(TOKENS).cached == 32
        engine.forget()
        check_weights(engine, TOKENS, 192, 1)
        assert "may hold entries" not in engine.log


def test_a_withheld_save_does_not_keep_an_idle_engine_from_resetting(runtime_dir):
    def answer_and_reset(llm):
        from vllm import SamplingParams

        llm.generate({"prompt_token_ids": TOKENS}, SamplingParams(max_tokens=1), use_tqdm=False)
        return any(llm.reset_prefix_cache() or llm.llm_engine.step() for _ in range(500))

    with Engine(kv_transfer_config=connector(), worker_cls="tests.engine.tolerant_worker.Worker") as engine:
        assert engine.run(answer_and_reset)


def retrain_projector(model):
    model.multi_modal_projector.linear_2.weight.data.neg_()


def test_kv_from_an_encoding_of_the_old_weights_is_not_saved_after_the_encoder_cache_is_reset(runtime_dir):
    with Engine("llava") as plain:
        plain.call("apply_model", retrain_projector)
        expected = plain.generate(about("red")).tokens
    with Engine("llava", kv_transfer_config=connector()) as learner:
        learner.generate(about("red"))
        update(learner, None, lambda engine, _: engine.call("apply_model", retrain_projector))
        learner.generate(about("red"))
        learner.run(lambda llm: llm.llm_engine.reset_encoder_cache())
        learner.generate(about("red"))
    with Engine("llava", kv_transfer_config=connector()) as replica:
        replica.call("apply_model", retrain_projector)
        output = replica.generate(about("red"))
    assert (output.pooled, output.tokens) == (0, expected)


def test_an_encoder_instance_and_its_consumer_share_exactly_while_their_encoders_are_equal(runtime_dir):
    def retrain(engine):
        engine.call("apply_model", retrain_projector)
        engine.run(lambda llm: llm.llm_engine.reset_encoder_cache())

    def hits_after(colour):
        producer.generate(about(colour), max_tokens=1)
        producer.drain()
        consumer.generate(about(colour))
        return consumer.metric("vllm:kvpool_encoder_hits")

    with (
        Engine(
            "llava", ec_transfer_config=ec_connector("ec_producer"), enable_prefix_caching=False
        ) as producer,
        Engine("llava", ec_transfer_config=ec_connector("ec_consumer", wait_timeout=0)) as consumer,
    ):
        assert hits_after("red") == 1
        retrain(producer)
        assert hits_after("green") == 1
        retrain(consumer)
        assert hits_after("blue") == 2
