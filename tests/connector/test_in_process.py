"""An engine in its caller's process takes no step between calls, so its last saves keep their blocks."""

import pytest

from tests.support.harness import Engine, check, connector, prompt

pytestmark = pytest.mark.engine


def generate(llm, tokens):
    from vllm import SamplingParams

    llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1), use_tqdm=False)


def test_the_documented_ways_to_sleep_and_to_reset_work_straight_after_a_request(runtime_dir):
    tokens = prompt(200)

    def sleep(llm):
        generate(llm, tokens)
        llm.sleep(reset_connector=False)
        llm.wake_up()

    def reset(llm):
        generate(llm, prompt(200, seed=1))
        for _ in range(100_000):
            if llm.reset_prefix_cache(reset_connector=True):
                return True
            llm.llm_engine.step()

    with Engine(kv_transfer_config=connector()) as engine:
        engine.run(sleep)
        check(engine.generate(tokens), 192, tokens)
        assert engine.run(reset)
        check(engine.generate(tokens), 192, tokens)
