"""The main job: a prefix that one engine computed comes back, and the output is the same."""

import contextlib

import pytest

from tests.conftest import kill, servers_in
from tests.support.harness import Engine, check, connector, prompt, reference, saved, wait_for_hit, wait_until

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def engine(request):
    pool = connector(namespace=f"async_scheduling={request.param}")
    with Engine(kv_transfer_config=pool, async_scheduling=request.param, max_num_batched_tokens=96) as engine:
        assert engine.in_scheduler(lambda s: type(s).__name__ == "AsyncScheduler") == request.param
        free = engine.free_blocks()
        yield engine
        engine.drain()
        assert engine.free_blocks() == free
        assert "Traceback" not in engine.log


def enqueue_together(engine, batch, **options):
    """Waits for every lookup, so that the next step admits the whole batch, in its order."""

    def looked_up(scheduler):
        return all(state.admission.lookup.answer for state in scheduler.connector.scheduler.requests.values())

    engine.enqueue(batch, **options)
    wait_until(lambda: engine.in_scheduler(looked_up), "the lookups")


def test_a_restarted_engine_hits():
    tokens = prompt(300)
    with Engine(kv_transfer_config=connector()) as first:
        check(first.generate(tokens), 0, tokens)
    with Engine(kv_transfer_config=connector()) as second:
        check(second.generate(tokens), 256, tokens)


def test_engines_that_start_at_once_share_one_server_and_each_others_work(runtime_dir):
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Engine(kv_transfer_config=connector(), wait=False)) for _ in range(4)]
        prompts = [saved(engine.ready(), prompt(70, seed)) for seed, engine in enumerate(engines, 100)]
        for engine, tokens in zip(engines, prompts[1:] + prompts[:1], strict=True):
            check(engine.generate(tokens), 64, tokens)
        assert len(servers_in(runtime_dir)) == 1


def test_a_prompt_prefilled_in_several_steps_comes_back(engine):
    tokens = saved(engine, prompt(300, seed=3))
    check(engine.generate(tokens), 256, tokens)


def test_a_prompt_that_is_all_in_the_pool_leaves_the_engine_something_to_compute(engine):
    tokens = saved(engine, prompt(192, seed=4))
    check(engine.generate(tokens), 128, tokens)


def test_a_batch_hits_as_far_as_each_prompt_agrees(engine):
    tokens = saved(engine, prompt(260, seed=5))
    batch = [tokens[:150] + prompt(100, seed=6), prompt(100, seed=7), tokens]
    enqueue_together(engine, batch)
    for output, hit, each in zip(engine.finish(), (128, 0, 256), batch, strict=True):
        assert output.pooled + output.cached == hit
        assert output.tokens == reference("llama", each)


def test_the_pool_adds_only_what_the_engines_own_cache_lacks(engine):
    tokens = saved(engine, prompt(300, seed=8))
    engine.generate(tokens[:81], max_tokens=1, kv_transfer_params={"skip_load": True})
    output = engine.generate(tokens)
    assert output.cached == 80
    check(output, 256 - 80, tokens)


def test_the_next_turn_of_a_chat_hits_on_generated_tokens(engine):
    question = prompt(120, seed=9)
    answer = engine.generate(question, max_tokens=12).tokens
    engine.forget()
    turn = question + answer + prompt(20, seed=10)
    check(engine.generate(turn), 128, turn)


def test_prompt_logprobs_cover_a_prompt_that_is_in_the_pool(engine):
    tokens = prompt(140, seed=11)
    cold = engine.generate(tokens, prompt_logprobs=0, max_tokens=1)
    engine.forget()
    again = engine.generate(tokens, prompt_logprobs=0, max_tokens=1)
    assert again.pooled == 0
    assert len(again.prompt_logprobs) == len(tokens) - 1
    assert again.prompt_logprobs == pytest.approx(cold.prompt_logprobs, abs=1e-3)
    engine.forget()
    check(engine.generate(tokens), 128, tokens)


def test_a_cache_salt_keeps_prompts_apart(engine):
    tokens = prompt(100, seed=12)
    saved(engine, {"prompt_token_ids": tokens, "cache_salt": "ours"})
    saved(engine, {"prompt_token_ids": tokens, "cache_salt": "theirs"})
    check(engine.generate({"prompt_token_ids": tokens, "cache_salt": "ours"}), 64, tokens)


def test_a_request_can_limit_its_use_of_the_pool(engine):
    tokens = saved(engine, prompt(200, seed=13), kv_transfer_params={"skip_save": True})
    saved(engine, tokens, kv_transfer_params={"max_offload_tokens": 128})
    saved(engine, tokens, kv_transfer_params={"skip_load": True, "skip_save": True})
    check(engine.generate(tokens), 128, tokens)


def test_a_request_aborted_while_it_loads_gives_its_blocks_back(engine):
    tokens, free = saved(engine, prompt(300, seed=14)), engine.free_blocks()

    def abort_while_loading(llm):
        from vllm import SamplingParams

        front = llm.llm_engine
        internal_id = front.add_request("aborted", {"prompt_token_ids": tokens}, SamplingParams())
        request = front.engine_core.engine_core.scheduler.requests[internal_id]
        while request.status.name == "WAITING":
            front.step()
        status = request.status.name
        front.abort_request(["aborted"])
        return status

    assert engine.run(abort_while_loading) == "WAITING_FOR_REMOTE_KVS"
    engine.forget()
    assert engine.free_blocks() == free
    check(engine.generate(tokens), 256, tokens)


@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
def test_a_preempted_request_resumes_from_the_pool(runtime_dir, async_scheduling):
    batch = [prompt(140, seed) for seed in (15, 16)]  # 9 blocks each, which must grow to 11.
    small = {"num_gpu_blocks_override": 19, "max_model_len": 192, "async_scheduling": async_scheduling}
    with Engine(kv_transfer_config=connector(), **small) as engine:
        enqueue_together(engine, batch, max_tokens=36)
        outputs = engine.finish()
        assert [output.tokens for output in outputs] == [reference("llama", p, max_tokens=36) for p in batch]
        assert engine.metric("vllm:num_preemptions") > 0
        assert engine.metric("vllm:kvpool_hit_tokens") > 0
        engine.forget()
        assert engine.free_blocks() == 18
        for tokens in batch:
            check(engine.generate(tokens), 128, tokens)


def test_an_engine_outlives_its_node_server_and_hits_on_a_new_one(runtime_dir):
    with Engine(kv_transfer_config=connector()) as engine:
        tokens = saved(engine, prompt(200, seed=17))
        (server,) = servers_in(runtime_dir)
        kill(server)
        check(engine.generate(tokens), 0, tokens)
        wait_for_hit(engine, tokens, 192)
        assert len(servers_in(runtime_dir) - {server}) == 1
