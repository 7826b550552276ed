"""What hits, how far, and what a lookup or a save may cost the engine."""

import itertools
from unittest import mock

import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from kvpool.connector.model.content import RequestContent
from kvpool.connector.scheduler.chunk_keys import ChunkKeyBuilder
from kvpool.keys import CHUNK
from tests.rig import Setup, prompt
from tests.simulation.world import simulated

TOKENS = prompt(100)
BY_BLOCK = simulated(chunk_tokens=16)


def load_weights(engine, weights):
    for rank in engine.ranks:
        rank.load_weights(weights)


@pytest.mark.parametrize("salt", ["tenant-a", "user@example/../x", "s" * 1000], ids=len)
def test_only_the_same_salt_hits_and_no_key_shows_it(world, salt):
    engine = world.engine(Setup(), BY_BLOCK)
    engine.warm(TOKENS, cache_salt=salt)
    assert [engine.warm(TOKENS, cache_salt=each).external for each in (salt + "b", None, salt)] == [0, 0, 96]
    assert not any(salt[:8].encode() in key + value for key, value in world.pool.objects.items())


def test_images_whose_ids_end_alike_share_only_the_chunks_before_them():
    def chunk_keys(image):
        feature = MultiModalFeatureSpec(None, "image", "id", PlaceholderRange(offset=40, length=20))
        request = Request("r", TOKENS, SamplingParams(), None, mm_features=[feature])
        return ChunkKeyBuilder(bytes(12), 16, 0, request, RequestContent("", ["id"], [image])).chunk_keys(
            request
        )

    first, second = chunk_keys("1111beef"), chunk_keys("2222beef")
    assert [a == b for a, b in zip(first, second, strict=True)] == [True] * 2 + [False] * 4
    assert chunk_keys("1111beef") == first


def test_a_save_in_flight_during_a_reset_is_never_served_and_neighbours_lose_nothing(world):
    engine, twin, other = (world.engine(Setup(weights=weights), BY_BLOCK) for weights in (0, 0, 1))
    engine.warm(TOKENS[:50])
    other.warm(TOKENS)
    with world.paused("send"):
        result = engine.add(TOKENS)
        engine.run(lambda: result.finish)
        assert engine.scheduler.reset_connector_cache()
    engine.run()
    engine.forget()
    load_weights(engine, 2)
    assert [each.generate(TOKENS).external for each in (engine, twin, other)] == [0, 96, 96]


def test_each_wake_with_other_weights_misses_and_one_with_the_first_weights_hits(world):
    engine, hits = world.engine(Setup(), BY_BLOCK), []
    for weights in 0, 1, 2, 0:
        load_weights(engine, weights)
        engine.handshake()
        hits.append(engine.warm(TOKENS).external)
    assert hits == [0, 0, 0, 96]


def test_a_wake_that_restores_the_model_but_not_its_drafter_shares_nothing(world):
    engine, hits = world.engine(Setup(speculation="eagle", pp=2), BY_BLOCK), []
    engine.warm(TOKENS)
    for weights in 1, 0:
        engine.ranks[-1].drafter.weight.fill_(weights)
        engine.handshake()
        hits.append(engine.warm(TOKENS).external)
    assert hits == [0, 96]


def test_two_wakes_with_no_step_between_them_leave_no_job_open(world):
    engine = world.engine(Setup(), BY_BLOCK)
    engine.warm(TOKENS)
    for _ in range(2):
        engine.handshake()
        result = engine.add(TOKENS)
    engine.run()
    assert result.local + result.external == 96


def test_a_request_that_arrives_while_the_engine_is_half_awake_does_not_have_its_weights_read(world):
    engine = world.engine(Setup(), BY_BLOCK)
    engine.handshake()
    engine.add(TOKENS)
    assert not engine.connector.has_pending_push_work()


def test_a_request_that_reads_no_cache_saves_nothing_until_the_weights_of_a_wake_are_known(world):
    engine = world.engine(Setup(), BY_BLOCK)
    load_weights(engine, 1)
    engine.handshake()
    engine.generate(TOKENS, sampling={"prompt_logprobs": 1})
    assert world.pool.keys == []


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize("layout", [{}, {"pcp": 2}, {"tp": 2, "dcp": 2}, {"pcp": 2, "dcp": 2}], ids=str)
def test_a_hit_fills_whole_blocks_past_the_local_one_and_leaves_a_token_to_compute(world, layout, layerwise):
    setup = Setup("mla", **layout)
    engine, block = world.engine(setup, simulated(chunk_tokens=16, layerwise=layerwise)), 16 * setup.dcp
    engine.warm(TOKENS)
    for length, known in itertools.product([1, 15, 16, 17, 32, 33, 64, 65], [0, 17, 33]):
        if known:
            engine.generate(TOKENS[:known])
        result, reusable = engine.warm(TOKENS[:length]), (length - 1) // block * block
        assert result.local == min(known // block * block, reusable)
        assert result.external == reusable - result.local


def test_a_load_leaves_alone_the_part_of_its_first_chunk_that_the_engine_has(world):
    engine = world.engine(Setup())
    engine.warm(TOKENS)
    engine.generate(TOKENS[:40])
    result = engine.generate(TOKENS)
    assert (result.local, result.external) == (32, 32)


def test_a_prefix_whose_head_was_evicted_is_mended_by_writing_only_the_head(world):
    engine, tokens = world.engine(Setup(heads=1), BY_BLOCK), prompt(129)
    head = engine.warm(tokens).chunk_ids[:2]
    world.pool.evict([key for key in world.pool.keys if key[CHUNK] in head])
    world.pool.calls.clear()
    assert engine.warm(tokens).external == 0
    assert [key[CHUNK] for name, keys in world.pool.calls if name == "put" for key in keys] == head
    assert engine.warm(tokens).external == 128


def test_a_request_admitted_before_its_lookup_costs_no_step_and_is_saved_once_that_ends(world):
    engine, tokens = world.engine(Setup(heads=1), simulated(save_decode=False)), prompt(129)
    engine.generate(tokens)
    world.pool.evict(list(world.pool.keys))
    saves = engine.connector.scheduler.saves
    with world.paused("lookup"):
        result = engine.add(tokens, 200)
        engine.run(lambda: result.tokens)
        with mock.patch.object(saves, "advance", wraps=saves.advance) as advance:
            engine.run_for(20)
        assert (result.local, advance.call_count, engine.counters["saved_tokens"]) == (128, 0, 128)
    engine.run(lambda: engine.counters["saved_tokens"] == 256, steps=100)
    assert not result.finish


@pytest.mark.parametrize("speculation", [None, "mtp"])
@pytest.mark.parametrize("lookup_steps", [0, 20])
def test_warm_prompts_that_overfill_the_cache_finish_in_any_order(world, speculation, lookup_steps):
    setup = Setup(heads=1, blocks=270, batch_tokens=4096, speculation=speculation)
    engine = world.engine(setup, simulated(max_held_fraction=1), model=False)
    prompts = [prompt(16 * blocks, seed=blocks) for blocks in (250, 100, 10)]
    for tokens in prompts:
        engine.warm(tokens)
    for order in itertools.permutations(prompts):
        with world.paused("lookup"):
            results = [engine.add(tokens, 4) for tokens in order]
            engine.run_for(lookup_steps)
        engine.run(steps=50)
        assert [result.external for result in results] == [(len(tokens) - 2) // 64 * 64 for tokens in order]
        engine.forget()


def test_a_stuck_store_delays_no_step_and_takes_a_bounded_share_of_the_blocks(world):
    engine = world.engine(Setup(heads=1, blocks=64), model=False)
    with world.paused("send"):
        for seed in range(200):
            result = engine.add(prompt(70, seed))
            engine.run_for(1)
            assert result.finish == "length"
        assert engine.blocks.get_num_free_blocks() == 63 - 32
    engine.run()
    assert engine.counters["saved_tokens"] == 8 * 64
    assert engine.counters["dropped_tokens", "blocks_held"] == 192 * 64


@pytest.mark.parametrize("withheld", [False, True])
def test_requests_that_share_a_prefix_in_one_step_hold_it_once(world, withheld):
    engine = world.engine(Setup(heads=1, blocks=64, batch_tokens=1024), model=False)
    vars(engine.scheduler.connector.pool_config)["confirms_steps"] = withheld
    prompts = [prompt(256) + prompt(70, seed) for seed in (1, 2, 3)]
    with world.paused("send"):
        results = [engine.add(tokens) for tokens in prompts]
        engine.run(lambda: all(result.finish for result in results))
        assert engine.scheduler.connector.scheduler.saves.queue.held_blocks == 16 + 3 * 4
    engine.run()
    engine.forget()
    assert [engine.generate(tokens).external for tokens in prompts] == [320, 64, 64]


def test_a_long_prompt_is_looked_up_once_for_what_the_engine_lacks_while_others_decode(world):
    setup = Setup(heads=1, blocks=8300, batch_tokens=2**17, batch_requests=2)
    engine, tokens = world.engine(setup, simulated(max_held_fraction=1), model=False), prompt(2**17)
    engine.warm(tokens)
    engine.generate(tokens[: 1840 * 64 + 1])
    decode = engine.add(prompt(5, seed=1), 200, params={"skip_save": True})
    engine.run(lambda: decode.tokens)
    world.pool.calls.clear()
    with world.paused("lookup"):
        result = engine.add(tokens)
        engine.run_for(100)
    assert len(decode.tokens) == 101
    engine.run()
    # The first and the last chunk that the engine has are probed too. The others are checked afterwards.
    assert [len(keys) for name, keys in world.pool.calls if name == "exists"] == [2048 - 1840 + 2, 1840]
    assert (result.local, result.external) == (1840 * 64, 207 * 64)


def test_a_decode_instance_waits_for_the_saves_of_its_prefill(world):
    prefill = world.engine(Setup(tp=2), simulated("kv_producer", chunk_tokens=16))
    decode = world.engine(Setup(), simulated("kv_consumer", chunk_tokens=16))
    with world.paused("send"):
        first = prefill.add(TOKENS)
        prefill.run(lambda: first.finish)
        second = decode.add(TOKENS, 40, params=first.params)
        decode.run_for(50)
        assert not second.tokens
    decode.run()
    assert second.external == 96
    assert decode.counters["saved_tokens"] == 0


@pytest.mark.parametrize("name", ["skip_save", "skip_load", "max_offload_tokens", "kvpool_tokens"])
def test_nonsense_in_a_requests_transfer_parameters_harms_no_request(world, name):
    engine = world.engine(Setup(), simulated(chunk_tokens=16, handover_timeout=0.05))
    for value in "many", -1, 1.5, float("nan"), 2**63, [1], {"a": 1}, None:
        assert engine.warm(TOKENS, params={name: value}).finish == "length"
    assert engine.generate(TOKENS).external == 96


@pytest.mark.parametrize(("own_process", "apart", "pauses"), [("0", 0, 2), ("0", 0.002, 0), ("1", 0, 0)])
def test_an_engine_that_polls_without_a_pause_is_given_one(world, monkeypatch, own_process, apart, pauses):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", own_process)
    engine, slept = world.engine(Setup()), []
    monkeypatch.setattr("kvpool.connector.scheduler.scheduler.time.sleep", slept.append, raising=False)
    for _ in range(3):
        world.advance(apart)
        engine.scheduler.schedule()
    assert len(slept) == pauses
