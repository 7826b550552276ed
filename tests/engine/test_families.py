"""Each kind of cache, loaded whole and layer by layer."""

import pytest

from tests.support.harness import Engine, EngineError, check, checkpoint, connector, prompt, reference, saved

pytestmark = pytest.mark.engine

# Mamba's state sets a block of 48 tokens, and each is a chunk. The others have chunks of 64.
HITS = {"llama": 256, "mla": 256, "window": 256, "mamba": 288}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@pytest.mark.parametrize("layerwise", [False, True], ids=["whole", "layerwise"])
@pytest.mark.parametrize("family", HITS)
def test_a_family_hits_in_another_engine(runtime_dir, family, layerwise):
    tokens, pool = prompt(300), connector(layerwise=layerwise)
    with Engine(family, kv_transfer_config=pool, max_num_batched_tokens=200) as writer:
        check(writer.generate(tokens), 0, tokens, family)
    with Engine(family, kv_transfer_config=pool, async_scheduling=True) as reader:
        free = reader.free_blocks()
        reader.spoil_pages()
        output = reader.generate(tokens)
        check(output, HITS[family], tokens, family)
        # Layer-wise loads go with the step that uses them. vLLM rules that out for Mamba's state.
        assert output.waited == (not layerwise or family == "mamba")
        reader.forget()
        assert reader.free_blocks() == free


@pytest.mark.parametrize("family", ["mla", "window", "mamba"])
def test_a_conversation_grows_through_the_pool(runtime_dir, family):
    chunk = 48 if family == "mamba" else 64
    turn = prompt(2 * chunk - 6, seed=1)
    with Engine(family, kv_transfer_config=connector()) as engine:
        for hit in (0, 2 * chunk, 3 * chunk):  # Each answer crosses the end of a chunk.
            output = engine.generate(turn)
            check(output, hit, turn, family)
            turn = turn + output.tokens + prompt(chunk - len(output.tokens), seed=hit)
            engine.forget()


def test_a_window_model_hits_at_an_earlier_boundary_and_loads_only_that_window(runtime_dir):
    tokens = prompt(400, seed=2)
    branch = tokens[:330] + prompt(20, seed=3)
    with Engine("window", kv_transfer_config=connector()) as engine:
        saved(engine, tokens)
        check(engine.generate(branch), 320, branch, "window")
        token_bytes = 2 * 2 * 2 * 32 * 4  # In either group: layers, heads, K and V, head size, float32.
        assert engine.metric("vllm:kvpool_bytes", direction="load") == (320 + 64) * token_bytes


@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
def test_speculation_stores_no_rejected_token(runtime_dir, async_scheduling):
    # Every token has appeared before with another successor, so each step drafts and nearly all are rejected.
    question = [*range(4, 1024), *prompt(62, seed=4)]
    speculating = {"speculative_config": NGRAM, "async_scheduling": async_scheduling}
    with Engine(kv_transfer_config=connector(), **speculating) as engine:
        answer = engine.generate(question, max_tokens=12).tokens
        assert answer == reference("llama", question, max_tokens=12)
        drafted = engine.metric("vllm:spec_decode_num_draft_tokens")
        assert drafted > engine.metric("vllm:spec_decode_num_accepted_tokens")
        engine.forget()
        turn = question + answer
        check(engine.generate(turn), 1088, turn)


def test_a_drafters_layers_come_back(runtime_dir):
    # The model drafts for itself, so a draft is rejected only if the drafter's pages are wrong.
    drafter = {"method": "draft_model", "model": str(checkpoint("llama")), "num_speculative_tokens": 3}
    with Engine(kv_transfer_config=connector(), speculative_config=drafter) as engine:
        tokens = saved(engine, prompt(200))
        check(engine.generate(tokens, max_tokens=9), 192, tokens, max_tokens=9)
        drafted = engine.metric("vllm:spec_decode_num_draft_tokens")
        assert engine.metric("vllm:spec_decode_num_accepted_tokens") == drafted > 0


@pytest.mark.parametrize(("family", "blocks"), [("window", 70), ("mamba", 26)])
def test_a_crowded_engine_preempts_and_hits_layer_by_layer(runtime_dir, family, blocks):
    batch = [prompt(130 + 20 * i, seed=i % 2) + prompt(9, seed=50 + i) for i in range(6)]
    with Engine(family, enable_prefix_caching=False) as plain:
        expected = [output.tokens for output in plain.generate_all(batch, max_tokens=20)]
    small = {"num_gpu_blocks_override": blocks, "max_model_len": 320, "max_num_batched_tokens": 150}
    with Engine(
        family, kv_transfer_config=connector(layerwise=True), async_scheduling=True, **small
    ) as engine:
        for _ in range(2):
            outputs = engine.generate_all(batch, max_tokens=20)
            assert [output.tokens for output in outputs] == expected
            engine.forget()
            assert engine.free_blocks() == blocks - 1
        assert all(output.pooled + output.cached >= 96 for output in outputs) and outputs[0].pooled
        assert engine.metric("vllm:num_preemptions") > 0


def test_mamba_without_prefix_caching_is_refused_with_the_remedy(runtime_dir):
    with pytest.raises(EngineError, match="Add --enable-prefix-caching"):
        Engine("mamba", kv_transfer_config=connector(), enable_prefix_caching=False)
