"""A prefix that vLLM serves from its own cache stays whole in the store, and no request waits for that."""

from concurrent.futures import Future

import pytest

from kvpool.connector.scheduler.cached_prefixes import (
    BURST_SECONDS,
    KEYS_PER_SECOND,
    MAX_WAITING_CHECKS,
    ROUND_SECONDS,
)
from kvpool.keys import CHUNK
from tests.rig import Setup, prompt
from tests.simulation.world import simulated

TOKENS = prompt(513)


def lose(world, chunks):
    world.pool.evict([key for key in world.pool.keys if key[CHUNK] in chunks])
    world.pool.calls.clear()


def keys_of(world, call):
    return [key for name, keys in world.pool.calls if name == call for key in keys]


@pytest.mark.parametrize("family", ["dense", "window"])
def test_the_request_that_finds_a_gap_writes_what_is_missing_and_nothing_else(world, family):
    engine = world.engine(Setup(family, tp=2, blocks=256))
    chunks = engine.generate(TOKENS).chunk_ids
    lose(world, lost := {chunks[2], chunks[4]})
    assert engine.generate(TOKENS, 4).local == 512
    assert {key[CHUNK] for key in keys_of(world, "put")} == lost
    assert world.engine(Setup(family, blocks=256)).generate(TOKENS).external == 512


def test_a_slow_check_delays_no_request_and_the_next_one_fills_the_gap(world):
    engine = world.engine(Setup(heads=1))
    chunks = engine.generate(TOKENS).chunk_ids
    lose(world, {chunks[3]})
    world.pool.key_seconds = 0.1
    result = engine.add(TOKENS[:449] + prompt(10, seed=1), 300)
    engine.run(lambda: len(keys_of(world, "exists")) > 2, steps=10**4)
    engine.abort(result)
    result = engine.add(TOKENS)
    engine.run_for(1)
    assert result.finish == "length"
    world.advance(0.9)
    world.pool.key_seconds = 0
    assert chunks[3] not in [key[CHUNK] for key in world.pool.keys]
    engine.generate(TOKENS, 4)
    assert world.engine(Setup(heads=1)).generate(TOKENS).external == 512


def test_a_chunk_is_checked_once_in_a_round_however_many_requests_use_it(world):
    engine = world.engine(Setup(heads=1))
    middle = engine.generate(TOKENS).chunk_ids[3]
    world.pool.calls.clear()
    for rounds in (1, 2):
        for seed in range(10):
            engine.generate(TOKENS + prompt(10, seed), 2)
        assert [key[CHUNK] for key in keys_of(world, "exists")].count(middle) == rounds
        world.advance(ROUND_SECONDS)


def test_checks_of_long_prefixes_keep_to_their_allowance(world):
    setup = Setup(heads=32, head_size=2, layers=1, blocks=1100, batch_tokens=2**14)
    engine = world.engine(setup, simulated(chunk_tokens=16, max_held_fraction=1), model=False)
    engine.generate(tokens := prompt(2**14 + 1))
    world.pool.calls.clear()
    started, one_check = world.now, 1024 * 32
    for _ in range(12):
        assert engine.generate(tokens, 2).local == 2**14
        world.advance(ROUND_SECONDS)
    allowance = (world.now - started + BURST_SECONDS) * KEYS_PER_SECOND + one_check
    assert allowance / 2 < len(keys_of(world, "exists")) <= allowance < 12 * one_check


def test_checks_do_not_pile_up_behind_a_store_that_is_slower_than_the_requests(world):
    engine = world.engine(Setup(heads=1, blocks=2048))
    prompts = [prompt(257, seed) for seed in range(2 * MAX_WAITING_CHECKS)]
    middles = {engine.generate(tokens).chunk_ids[1] for tokens in prompts}
    world.pool.calls.clear()
    engine.connector.scheduler.loads.lookups._cached_prefixes._waiting.append(slow := Future())
    for tokens in prompts:
        assert engine.generate(tokens, 2).local == 256
    slow.set_result(None)
    world.advance(ROUND_SECONDS)
    assert len(middles & {key[CHUNK] for key in keys_of(world, "exists")}) == MAX_WAITING_CHECKS - 1


def test_a_request_that_may_not_save_leaves_the_gap(world):
    engine = world.engine(Setup(heads=1))
    lose(world, {engine.generate(TOKENS).chunk_ids[3]})
    engine.generate(TOKENS, 4, params={"max_offload_tokens": 128})
    engine.generate(TOKENS, 4, params={"skip_save": True})
    assert not keys_of(world, "put")
    engine.generate(TOKENS)
    assert len(keys_of(world, "put")) == 1
