"""Forks, partial tails and answers of hybrid models on real engines, with default settings."""

import pytest

from tests.compat.releases import chosen_before, on
from tests.support.harness import Engine, check, connector, prompt

pytestmark = pytest.mark.engine

RECIPE = {"block_size": 128, "prefix_match_unit": 16}


def serve(engine, tokens, hit, model="mamba", **options):
    """Checks the hit and the output on an engine that has not seen the prompt, and returns the answer."""
    output = engine.generate(tokens, **options)
    check(output, hit, tokens, model, **options)
    engine.forget()
    return output


def ask_four_questions(engine, model, document, length, hit):
    for seed, due in enumerate([0, 0, hit, hit], 1):
        serve(engine, document + prompt(length, seed), due, model, max_tokens=4)


def test_a_mamba_hybrid_hits_at_a_fork_and_at_an_answers_end(runtime_dir):
    with Engine("mamba", kv_transfer_config=connector(), block_size=128) as engine:
        ask_four_questions(engine, "mamba", prompt(600), 60, 512)
        turn = prompt(250, seed=5)
        serve(engine, turn + serve(engine, turn, 0).tokens + prompt(20, seed=6), 256)


def test_the_state_of_an_answer_that_a_stop_string_ends_has_seen_only_its_tokens(runtime_dir):
    turn = prompt(123, seed=7)
    with Engine("mamba", kv_transfer_config=connector(), block_size=128, async_scheduling=True) as engine:
        words = engine.generate(turn, max_tokens=12, kv_transfer_params={"skip_save": True}).text.split()
        engine.forget()
        answer = engine.generate(turn, max_tokens=40, stop=[" ".join(words[6:8])])
        assert answer.finish_reason == "stop" and len(turn + answer.tokens) > 128
        engine.forget()
        serve(engine, turn + answer.tokens + prompt(20, seed=8), 128)


@pytest.mark.parametrize("release", [*chosen_before("0.35.0"), "0.35.0"])
def test_a_mamba_hybrid_hits_on_a_partial_tail_and_hands_it_over(runtime_dir, release):
    with (
        Engine("mamba", kv_transfer_config=connector("kv_producer"), **RECIPE, **on(release)) as prefill,
        Engine(
            "mamba", kv_transfer_config=connector(), async_scheduling=True, **RECIPE, **on(release)
        ) as other,
    ):
        tokens = prompt(430, seed=9)
        params = prefill.generate(tokens, max_tokens=1).kv_transfer_params
        assert params.get("kvpool_tail_tokens", params["kvpool_tokens"]) == 416
        check(other.generate(tokens, kv_transfer_params=params), 416, tokens, "mamba")
        other.forget()
        tokens = prompt(700, seed=10)
        for each, hit in (tokens, 0), (tokens, 688), (tokens + prompt(90, seed=11), 688):
            serve(other, each, hit)


def test_a_window_hybrid_stores_windows_at_the_end_and_then_at_a_fork(runtime_dir):
    with Engine("window", kv_transfer_config=connector()) as engine:
        ask_four_questions(engine, "window", prompt(300), 500, 256)
        before = engine.metric("vllm:kvpool_bytes", direction="save")
        serve(engine, tokens := prompt(1030, seed=5), 0, "window")
        token_bytes = 2 * 2 * 2 * 32 * 4  # In either group: layers, heads, K and V, head size, float32.
        assert engine.metric("vllm:kvpool_bytes", direction="save") - before == (1024 + 5 * 64) * token_bytes
        serve(engine, tokens, 1024, "window")
