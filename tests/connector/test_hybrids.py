"""Where a hybrid's windows and states are stored, and what then hits. The rig checks every byte."""

import re
from pathlib import Path

import pytest
import yaml

from kvpool.keys import CHUNK, size_of, split_keys
from tests.rig import Setup, prompt
from tests.simulation.world import simulated

K = 1024
MANUAL = Path(__file__).parents[2] / "docs/reference/hybrids.md"
FROM_THE_MANUAL = yaml.safe_load(re.search("```yaml(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
WINDOW = Setup("window", window=128, block_size=64, blocks=400, batch_tokens=2 * K)
MAMBA = Setup("mamba", block_size=128, batch_tokens=2 * K)
FINE = Setup("mamba", block_size=128, batch_tokens=2 * K, match_unit=16)
LONE = Setup("mamba", block_size=128, batch_tokens=2 * K, match_unit=16, state_checkpoints=True)
"""It keeps no state at the block before a tail."""
MODES = [
    {},
    {"async_scheduling": True},
    {"async_scheduling": True, "speculation": "eagle"},
    {"tp": 2, "pp": 2},
]


def changed(setup, **fields):
    return Setup(**vars(setup) | fields)


def questions(document, length):
    return [document + prompt(length, seed) for seed in range(1, 5)]


def stored(world):
    return sum(map(size_of, world.pool.keys))


def hand_over(world, prefill, decode, tokens):
    """Returns the promise and the decode instance's hit. It must wait for the saves, and no longer."""
    with world.paused("send"):
        first = prefill.add(tokens)
        prefill.run(lambda: first.finish)
        second = decode.add(tokens, params=first.params)
        decode.run_for(20)
    started = world.now
    prefill.run()
    decode.run()
    assert world.now - started < 0.5
    return first.params["kvpool_tokens"], second.external


def pair(world, setup, other=None):
    return world.engine(setup, simulated("kv_producer")), world.engine(
        other or setup, simulated("kv_consumer")
    )


# Sliding windows.


@pytest.mark.parametrize("length", [32 * K, 32 * K + 1, 32 * K + 500])
@pytest.mark.parametrize(
    ("family", "window", "chunk"),
    [("window", 128, 64), ("window_5_to_1", 1024, 64), ("window_5_to_1", 512, 512)],
)
def test_a_long_prompt_stores_little_more_than_its_hit_loads(world, family, window, chunk, length):
    setup = changed(WINDOW, family=family, window=window, layers=6, heads=1, blocks=1300)
    engine, tokens = world.engine(setup, simulated(chunk_tokens=chunk), model=False), prompt(length)
    assert [engine.warm(tokens).external for _ in range(2)] == [0, (length - 1) // chunk * chunk]
    assert stored(world) <= 1.2 * engine.counters["bytes", "load"]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_window_is_kept_at_a_fork_once_the_pool_has_seen_it(world, mode):
    engine = world.engine(changed(WINDOW, **mode))
    assert [engine.warm(each).external for each in questions(prompt(1500), 900)] == [0, 0, 1472, 1472]


def test_a_short_question_an_interval_and_an_answer_hit_at_once(world):
    engine, tokens = world.engine(WINDOW), prompt(6000)
    answer = engine.warm(tokens, 200).tokens
    followers = tokens[:5750] + prompt(99, 1), tokens[:5000] + prompt(99, 1), tokens + answer + prompt(99, 1)
    assert [engine.warm(each).external for each in followers] == [5696, 4096, 6144]


@pytest.mark.parametrize(
    ("setup", "settings", "hit"),
    [(WINDOW, FROM_THE_MANUAL, 960), (WINDOW, {"window_interval": 300}, 896), (WINDOW, {}, 0)],
)
def test_the_interval_is_a_setting(world, setup, settings, hit):
    engine = world.engine(setup, simulated(**settings))
    assert [engine.warm(each).external for each in questions(prompt(1000), 1000)[:2]] == [0, hit]


def test_a_model_with_only_windows_keeps_them_all(world):
    engine = world.engine(changed(WINDOW, family="window_only"))
    assert [engine.warm(each).external for each in questions(prompt(1000), 1000)[:2]] == [0, 960]


@pytest.mark.parametrize(("ours", "theirs", "hit"), [(64, 512, 1536), (64, 256, 1792), (128, 64, 1920)])
def test_a_peer_with_other_chunks_hits_on_the_whole_prompt(world, ours, theirs, hit):
    tokens = prompt(2040)
    world.engine(WINDOW, simulated(chunk_tokens=ours)).warm(tokens)
    reader = world.engine(changed(WINDOW, tp=2), simulated(chunk_tokens=theirs))
    assert reader.generate(tokens).external == hit


def test_a_prompts_end_is_a_hit_when_its_window_began_in_the_engines_own_cache(world):
    prefill, decode = pair(world, changed(WINDOW, window=512))
    document = prompt(1024)
    prefill.generate(document + prompt(1, 1), params={"skip_save": True})
    world.engine(prefill.setup).warm(document + prompt(2000, 2))
    assert hand_over(world, prefill, decode, document + prompt(100, 3)) == (1088, 1088)


def test_a_prompt_that_the_engine_and_the_pool_both_have_starts_no_save(world, monkeypatch):
    for setup in WINDOW, MAMBA, FINE:
        engine, tokens = world.engine(setup), prompt(1100)
        engine.generate(tokens)
        monkeypatch.setattr(engine.connector.scheduler.saves.queue, "add", None)
        assert engine.generate(tokens, 3).local >= 1024
        assert engine.counters["lookup_tokens"] == 1099 // (setup.match_unit or setup.block_size) * (
            setup.match_unit or setup.block_size
        )


# Mamba.


@pytest.mark.parametrize("mode", [*MODES, {"match_unit": 16, "state_checkpoints": True}], ids=str)
def test_a_state_is_kept_at_a_fork_that_only_the_pool_has_seen(world, mode):
    engine = world.engine(changed(MAMBA, **mode))
    assert [engine.warm(each).external for each in questions(prompt(600), 200)] == [0, 0, 512, 512]


@pytest.mark.parametrize("mode", [*MODES, {"speculation": "ngram"}], ids=str)
def test_one_state_is_kept_of_an_answer_and_the_next_turn_hits_on_it(world, mode):
    engine, tokens = world.engine(changed(MAMBA, block_size=16, **mode)), prompt(40)
    first = engine.warm(tokens, 100)
    states = engine.connector.scheduler.loads.layout.requirements[0].suffixes
    ids = {key[CHUNK] for key in world.pool.keys if key[40:] in states}
    assert [number for number, each in enumerate(first.chunk_ids, 1) if each in ids] == [2, 8]
    assert engine.warm(tokens + first.tokens + prompt(30, 1)).external == 128


@pytest.mark.parametrize("mode", MODES[:3], ids=str)
def test_an_answer_that_is_cut_at_any_step_leaves_a_state_of_the_tokens_it_has_seen(world, mode):
    engine = world.engine(changed(MAMBA, block_size=16, **mode))
    for steps in range(4, 24):
        result = engine.add(tokens := prompt(26, steps), 100)
        engine.run_for(steps)
        engine.abort(result)  # As a stop string does.
        engine.run()
        engine.forget()
        # The last token was not computed, and a drafter's chunk needs one more.
        due = (26 + len(result.tokens) - 1) // 16 * 16
        assert engine.warm(tokens + result.tokens + prompt(9, 99)).external == max(due, 16)


def test_a_hint_retains_the_state_of_an_answer_that_is_cut_with_a_step_in_flight(world, monkeypatch):
    engine, calls = world.engine(changed(MAMBA, block_size=16, async_scheduling=True)), []
    hints = engine.connector.scheduler._hints
    monkeypatch.setattr(hints, "_call_in_order", lambda _, arguments: calls.append(arguments()))
    retain = {
        "action_id": "1",
        "action_type": "cpu.retain",
        "action_version": "1",
        "payload": {"lease_id": "a"},
    }
    params = {"kv_hints": {"protocol_version": "0.1", "actions": [retain]}}
    for length in 21, 22, 23:
        result = engine.add(tokens := prompt(26, length), 100, params=params)
        engine.run(lambda result=result, length=length: len(result.tokens) == length)
        engine.abort(result)
        engine.run()
        engine.forget()
        world.pool.evict(set(world.pool.keys) - set(split_keys(calls[-1]["keys"])))
        assert engine.warm(tokens + result.tokens + prompt(9, 99)).external == (25 + length) // 16 * 16


@pytest.mark.parametrize(
    ("setup", "recomputes"), [(FINE, True), (LONE, True), (LONE, False)], ids=["", "lone", "fail"]
)
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_prompt_hits_up_to_its_partial_tail(world, mode, setup, recomputes):
    engine = world.engine(changed(setup, **mode), simulated(switch_failure_policy=recomputes))
    for length, hit in (430, 416), (700, 688), (511, 496), (100, 96), (417, 416), (385, 384):
        tokens = prompt(length, length)
        assert [engine.warm(tokens, 3).external for _ in range(2)] == [0, hit]
        assert engine.warm(tokens + prompt(200, 1)).external == hit


def test_a_turn_that_parts_from_a_long_answer_hits_on_the_tail_of_the_prompt(world):
    engine, tokens = world.engine(LONE), prompt(430)
    answer = engine.warm(tokens, 300).tokens
    assert engine.warm(tokens + answer[:150] + prompt(200, 1)).external == 416


def test_a_tail_is_hit_only_by_its_own_tokens_and_tenant(world):
    engine, tokens = world.engine(FINE), prompt(430)
    engine.warm(tokens)
    others = tokens[:415] + prompt(15, 1), tokens[:416], tokens[:416] + prompt(5, 1)
    assert [engine.warm(each, params={"skip_save": True}).external for each in others] == [384, 384, 416]
    assert engine.warm(tokens, cache_salt="other").external == 0


def test_a_tail_replaces_a_shorter_one_of_the_engines_own_and_not_a_longer_one(world):
    engine, tokens = world.engine(FINE), prompt(500)
    engine.warm(tokens[:450])
    for own, due in (410, (384, 64)), (470, (464, 0)):
        engine.generate(tokens[:own], params={"skip_save": True, "skip_load": True})
        result = engine.warm(tokens, params={"skip_save": True})
        assert (result.local, result.external) == due


def test_a_tail_keeps_to_a_requests_limits(world):
    engine, tokens = world.engine(FINE), prompt(430)
    engine.warm(tokens, params={"max_offload_tokens": 420})  # The tail's block has later tokens too.
    assert [engine.warm(tokens).external for _ in range(2)] == [384, 416]
    assert [engine.warm(tokens, params={"max_load_tokens": n}).external for n in (415, 416)] == [384, 416]


def test_a_tail_that_is_lost_after_its_lookup_costs_only_itself_and_is_saved_again(world):
    engine, tokens = world.engine(FINE), prompt(430)
    tail = engine.warm(tokens).tail_ids[416]
    result = engine.add(tokens)
    world.advance()
    world.pool.evict([max(key for key in world.pool.keys if key[CHUNK] == tail)])
    engine.run()
    engine.forget()
    assert (result.external, engine.warm(tokens).external) == (384, 416)


def test_a_state_in_the_engines_own_cache_reaches_a_pool_that_has_lost_it(world):
    engine, tokens = world.engine(MAMBA), prompt(430)
    engine.generate(tokens)
    world.pool.evict(world.pool.keys)
    assert [engine.warm(tokens).local, engine.warm(tokens).external] == [384, 384]


# Prefill to decode.


@pytest.mark.parametrize(
    ("setup", "other", "length", "due"),
    [
        (WINDOW, None, 3000, (2944, 2944)),
        (WINDOW, None, 2048, (2048, 1984)),
        (MAMBA, None, 430, (384, 384)),
        (FINE, None, 430, (416, 416)),
        (FINE, None, 512, (496, 496)),
        (FINE, None, 100, (96, 96)),
        (FINE, MAMBA, 430, (416, 384)),
        (FINE, changed(FINE, match_unit=64), 470, (464, 384)),
        (MAMBA, FINE, 430, (384, 384)),
        (changed(FINE, layers=4), changed(FINE, layers=4, pp=2), 430, (416, 384)),
        (LONE, None, 430, (0, 416)),
        (LONE, MAMBA, 430, (0, 0)),
    ],
)
def test_a_decode_instance_gets_all_that_it_can_use_of_the_promise(world, setup, other, length, due):
    assert hand_over(world, *pair(world, setup, other), prompt(length)) == due


@pytest.mark.parametrize("setup", [Setup(), WINDOW, MAMBA, FINE], ids=["dense", "window", "mamba", "tails"])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_prefill_promises_of_its_own_cache_only_what_arrives(world, setup, is_late):
    (prefill, decode), tokens = pair(world, setup), prompt(1000)
    prefill.generate(tokens)
    world.pool.evict(world.pool.keys)
    with world.paused("lookup" if is_late else ""):
        first = prefill.add(tokens)
        prefill.run(lambda: first.finish)
    prefill.run()
    hit = decode.generate(tokens, params=first.params).external
    assert first.local >= 896 and hit == first.params["kvpool_tokens"]
    assert hit or setup is FINE or (setup is MAMBA and is_late)
