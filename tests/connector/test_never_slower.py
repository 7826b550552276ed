"""Slow links, bursts and long prompts, beside an engine with no pool. The clock is the simulation's.

KV is 512 bytes a token here, 1/256 of Llama-3-8B's, and `link` scales a link's speed to match.
"""

import random
from dataclasses import replace
from statistics import median

import pytest
from vllm.v1.request import RequestStatus

from kvpool.keys import CHUNK
from tests.rig import Setup, prompt
from tests.simulation.scenario import multi
from tests.simulation.world import NO_POOL, Speed, simulated

pytestmark = pytest.mark.slow

K = 1024
TOKEN_BYTES, SCALE = 512, 256
SETUP = Setup(head_size=32, blocks=2200, batch_tokens=8 * K, batch_requests=64)
SPEED = Speed(5000)
STEPS = 10**5


def link(world, megabits):
    world.pool.rate = megabits * 1e6 / 8 / SCALE


@pytest.fixture
def engine(world, monkeypatch):
    """Makes engines that take time, and whose batches are scaled like their KV."""
    monkeypatch.setattr("kvpool.utils.pace.SMALLEST_BATCH_BYTES", 2**18 // SCALE)
    world.batch_bytes = 2**25 // SCALE

    def make(connector=None, speed=SPEED, model=False, **setup):
        return world.engine(replace(SETUP, **setup), connector, speed=speed, model=model)

    return make


def pooled(engine, prompts, **setup):
    """Has another engine store the prompts, over a link with no limit."""
    writer = engine(simulated(max_held_fraction=1), speed=None, **setup)
    return [writer.warm(tokens) for tokens in prompts]


def serve(engine, requests, **options):
    """Returns the results of requests that all arrive now, their times to the first token, and to the end."""
    started = engine.world.now
    results = [engine.add(tokens, new, **options) for tokens, new in requests]
    engine.run(lambda: all(result.finish for result in results), STEPS)
    return results, [result.first_token_at - started for result in results], engine.world.now - started


def first_token(engine, tokens, **options):
    """Serves one prompt, and empties the engine's own cache. Returns the tokens hit and the time."""
    [result], [seconds], _ = serve(engine, [(tokens, 1)], **options)
    engine.run(steps=STEPS)
    engine.forget()
    return result.external, seconds


def peak_blocks(engine, results):
    peak = 0
    while not all(result.finish for result in results):
        engine.run_for(1)
        peak = max(peak, engine.setup.blocks - 1 - engine.blocks.get_num_free_blocks())
    return peak


# Saves yield to the engine.


@pytest.mark.parametrize(
    ("megabits", "setup"),
    [(100, {}), (1000, {}), (2500, {"async_scheduling": True}), (1000, {"family": "window", "window": 512})],
    ids=str,
)
def test_cold_traffic_in_a_full_cache_waits_for_no_save(world, engine, megabits, setup):
    draw = random.Random(0).randrange
    requests = [(prompt(draw(K, 3 * K), seed), draw(20, 120)) for seed in range(48)]
    link(world, megabits)
    alone, ours = (engine(each, Speed(10000), **setup) for each in (NO_POOL, simulated()))
    (_, its_firsts, its_end), (_, firsts, end) = serve(alone, requests), serve(ours, requests)
    assert end < 1.05 * its_end and median(firsts) < 1.05 * median(its_firsts)
    assert ours.idle_steps <= alone.idle_steps + 2
    # The link is not left idle either.
    assert world.pool.carried["put"] > 0.8 * world.pool.rate * end
    ours.run(steps=STEPS)


def test_long_cold_prompts_that_need_the_blocks_of_the_last_wait_for_no_save(world, engine):
    link(world, 1000)
    ours = engine(blocks=1600, speed=Speed(10000))
    times = [serve(ours, [(prompt(16 * K + 1, seed), 1)])[1][0] for seed in range(4)]
    assert max(times) < 1.01 * times[0]
    assert ours.counters["dropped_tokens", "blocks_needed"] > 0
    ours.run(steps=STEPS)


@pytest.mark.parametrize("connector", [simulated(), multi(simulated(), simulated(namespace="b"))], ids=len)
def test_a_stuck_store_keeps_no_block_that_the_engine_wants(world, engine, connector):
    ours = engine(connector, blocks=210, model=True)
    with world.paused("send"):
        serve(ours, [(prompt(K, seed), 40) for seed in range(3)] + [(prompt(3 * K, 3), 2)])
        assert ours.idle_steps <= 3
    assert sum(result.request.num_preemptions for result in ours.results.values()) == 0


def test_what_the_ranks_are_given_is_bounded_by_how_fast_it_drains(world, engine):
    link(world, 1000)
    ours = engine(simulated(max_held_fraction=1), speed=Speed(10**6), blocks=8000)
    first_token(ours, prompt(K))
    serve(ours, [(prompt(16 * K, seed), 1) for seed in range(1, 5)])
    queue, blocks_a_second = ours.connector.scheduler.saves.queue, world.pool.rate / TOKEN_BYTES / 16
    assert 0 < queue._blocks_in_jobs < 1.0 * blocks_a_second
    assert 25 * blocks_a_second < queue.held_blocks < 30 * blocks_a_second + SETUP.batch_tokens / 16
    ours.run(steps=STEPS)


def test_an_idle_engine_saves_a_long_prompt_whole_however_long_that_takes(world, engine):
    link(world, 1000)
    ours, tokens = engine(simulated(max_held_fraction=1, job_timeout=20)), prompt(24 * K + 1)
    started = world.now
    first_token(ours, tokens)
    assert world.now - started > 20
    assert (ours.counters["saved_tokens"], ours.counters["dropped_tokens"]) == (24 * K, 0)


def test_a_save_that_loses_its_blocks_leaves_a_usable_prefix_and_counts_each_token_once(world, engine):
    link(world, 1000)
    ours, tokens = engine(simulated(max_held_fraction=1), blocks=140, model=True), prompt(2 * K + 1)
    serve(ours, [(tokens, 20)])
    serve(ours, [(prompt(2 * K, 1), 1)], params={"skip_save": True})
    ours.run(steps=STEPS)
    saved = ours.counters["saved_tokens"]
    assert 0 < saved < 2 * K == saved + ours.counters["dropped_tokens", "blocks_needed"]
    link(world, float("inf"))
    assert first_token(engine(blocks=140, model=True), tokens)[0] >= saved


HYBRIDS = [{"family": "window", "window": 512}, {"family": "mamba", "block_size": 64}]


@pytest.mark.parametrize("setup", HYBRIDS, ids=str)
def test_a_hybrid_under_pressure_counts_no_token_twice(world, engine, setup):
    link(world, 1000)
    ours = engine(speed=Speed(10000), blocks=700, **setup)
    serve(ours, [(prompt(2 * K + 1, seed), 20) for seed in range(16)])
    ours.run(steps=STEPS)
    saved, dropped = ours.counters["saved_tokens"], ours.counters["dropped_tokens"]
    assert saved > 0 < dropped and saved + dropped == 16 * 2 * K


def test_no_save_is_given_up_for_a_request_that_its_blocks_could_not_admit(world, engine):
    link(world, 1000)
    ours, unsaved = engine(simulated(max_held_fraction=1), blocks=400), {"skip_save": True}
    ours.add(prompt(4 * K, 1), 200, params=unsaved)
    serve(ours, [(prompt(K + 1), 1)])
    too_long = ours.add(prompt(3 * K, 2), params=unsaved)
    ours.run_for(5)
    assert ours.connector.scheduler.saves.queue.held_blocks and not too_long.tokens
    ours.run(steps=STEPS)
    assert (ours.counters["saved_tokens"], ours.counters["dropped_tokens"]) == (K, 0)


def test_saves_go_on_at_their_idle_rate_while_loads_are_under_way(world, engine):
    documents = [prompt(4 * K + 1, seed) for seed in range(3)]
    pooled(engine, documents)
    link(world, 1000)
    saved = []
    for loads in [], documents:
        ours = engine(simulated(decline_slow_hits=False), speed=Speed(10**6))
        for tokens in [*loads, prompt(16 * K, 10 + len(loads))]:
            ours.add(tokens)
        started, before = world.now, world.pool.carried["put"]
        ours.run(lambda: world.now > started + 10, STEPS)  # noqa: B023
        saved.append(world.pool.carried["put"] - before)
        assert ours.counters["hit_tokens"] < 12 * K
        ours.run(steps=STEPS)
    assert ours.counters["hit_tokens"] == 12 * K
    assert saved[1] > 0.9 * saved[0] > 0


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_token_that_is_stored_or_on_its_way_is_not_saved_again(world, engine, prefix_caching):
    link(world, 10000)
    ours, other = (engine(tp=2, batch_tokens=2 * K, prefix_caching=prefix_caching) for _ in range(2))
    late = other.add(prompt(2 * K + 1))
    world.advance()
    serve(ours, [(prompt(2 * K + 1), 1)] * 4)
    ours.run()
    other.run()
    assert late.external == 0
    assert (ours.counters["saved_tokens"], other.counters["saved_tokens"]) == (2 * K, 0)
    assert world.pool.carried["put"] == 2 * K * TOKEN_BYTES


# Requests that share a prefix share its load.


@pytest.mark.parametrize(
    ("connector", "setup"),
    [
        (simulated(), {}),
        (simulated(), {"async_scheduling": True, "tp": 2}),
        (simulated(), {"inflight_loads": 2}),
        (simulated(), {"policy": "priority"}),
        (simulated(), {"family": "window", "window": 256}),
        (simulated(), {"family": "mamba", "block_size": 64}),
        (simulated(), {"speculation": "eagle"}),
        (simulated(switch_failure_policy=False), {}),
        (simulated(layerwise=True), {}),
    ],
)
def test_a_burst_on_four_documents_loads_and_keeps_each_once(world, engine, connector, setup):
    documents = [prompt(2 * K + 2, seed) for seed in range(4)]
    pooled(engine, documents, **setup)
    link(world, 20000)
    used = []
    for copies in 1, 8:
        ours = engine(connector, **setup)
        prompts = [each + prompt(3, 100 + copy) for each in documents for copy in range(copies)]
        results = [ours.add(tokens, 4, params={"skip_save": True}) for tokens in prompts]
        used.append((peak_blocks(ours, results), ours.counters["bytes", "load"]))
        assert [result.local + result.external for result in results] == [2 * K] * len(results)
    (blocks, size), (burst_blocks, burst_size) = used
    # Each further request needs blocks of its own for its question, in each cache group.
    assert burst_size == size and burst_blocks <= blocks + 28 * 2 * len(
        ours.connector.pool_config.cache_groups.by_id
    )


@pytest.mark.parametrize("fate", ["aborted", "failed"])
def test_those_who_wait_for_a_load_that_never_arrives_are_served_all_the_same(world, engine, fate):
    tokens = prompt(K + 1)
    pooled(engine, [tokens], model=True)
    ours = engine(model=True)
    with world.paused("receive"):
        leader, *followers = (ours.add(tokens) for _ in range(4))
        ours.run_for(5)
        assert [each.request.status for each in followers] == [RequestStatus.WAITING] * 3
        ours.abort(leader) if fate == "aborted" else world.pool.rates.update(error=1)
        ours.step()
    ours.run(lambda: ours.loads_ended)
    world.pool.rates = {}
    ours.run()
    assert [each.local + each.external for each in followers] == [K] * 3
    assert ours.counters["bytes", "load"] == K * TOKEN_BYTES


@pytest.mark.parametrize("settings", [{"switch_failure_policy": False}, {"layerwise": True}], ids=str)
def test_an_urgent_request_does_not_wait_for_the_turn_of_one_that_shares_its_prefix(world, engine, settings):
    tokens, unsaved = prompt(2 * K + 1), {"skip_save": True}
    pooled(engine, [tokens])
    link(world, 10000)
    ours = engine(simulated(**settings), policy="priority", batch_requests=2)
    patient = ours.add(tokens, priority=9)
    ours.run(lambda: ours.connector.scheduler.loads.prefetches.used_bytes)
    others = [ours.add(prompt(5, seed), 20, params=unsaved, priority=5) for seed in range(1, 21)]
    [urgent], _, _ = serve(ours, [(tokens, 1)], priority=0)
    assert urgent.external == 2 * K and not patient.tokens
    assert sum(bool(each.finish) for each in others) < len(others) / 2
    ours.run(steps=STEPS)


def test_a_short_hit_does_not_wait_for_a_long_load_with_which_it_shares_a_system_prompt(world, engine):
    long, short = prompt(16 * K + 1), prompt(256) + prompt(65, 1)
    pooled(engine, [long, short])
    link(world, 10000)
    results, [long_time, short_time], _ = serve(engine(), [(long, 1), (short, 1)])
    assert [result.external for result in results] == [16 * K, 320]
    assert short_time < long_time / 4


# Slow is not dead, and a hit that is slower than computing it is computed.


@pytest.mark.parametrize("queued", [0, 16])
def test_a_hit_at_tp_8_in_a_healthy_tier_loads_as_fast_with_a_queue_behind_it(world, engine, queued):
    prompts, setup = (
        [prompt(8 * K + 1, seed) for seed in range(1 + queued)],
        {"heads": 8, "head_size": 8, "tp": 8},
    )
    world.pool.near = set()
    pooled(engine, prompts, **setup)
    world.pool.near.clear()
    link(world, 310 * 8)
    results, times, _ = serve(
        engine(speed=Speed(2000, idle_seconds=0.3), **setup), [(tokens, 1) for tokens in prompts]
    )
    # A few of those that wait compute their ends, since this engine has yet to time a prefill.
    hits = [result.external for result in results]
    assert hits[0] == median(hits) == 8 * K and min(hits) > 0.9 * 8 * K
    assert times[0] < 1.2 * 8 * K * TOKEN_BYTES / world.pool.rate


@pytest.mark.parametrize("connector", [simulated(), simulated(switch_failure_policy=False)], ids=len)
def test_hits_that_load_slower_than_they_compute_are_declined_until_the_link_recovers(
    world, engine, connector
):
    tokens = prompt(4 * K + 1)
    pooled(engine, [tokens])
    link(world, 1000)
    ours = engine(connector, Speed(1250))
    _, alone = first_token(ours, prompt(4 * K + 1, 1), params={"skip_save": True})
    link(world, 250)
    answers = []
    for megabits in [250] * 5 + [10000] * 2:
        link(world, megabits)
        world.advance(6)
        answers.append(first_token(ours, tokens))
    hits, times = zip(*answers, strict=True)
    assert hits[0] < K and hits[1:] == (0, 0, 0, 0, 0, 4 * K)
    assert times[0] < alone + 0.35 and max(times[1:]) < 1.01 * alone
    assert ours.counters["missed_tokens", "declined"] == 7 * 4 * K - sum(hits)
    assert ours.counters["failures"] == 0


@pytest.mark.parametrize("family", ["dense", "window"])
@pytest.mark.parametrize("megabits", [100, 1000, 4500, 6000, 20000])
def test_a_long_hit_takes_little_longer_than_the_better_of_loading_and_computing(
    world, engine, family, megabits
):
    tokens, setup = prompt(32 * K + 1), {"family": family, "blocks": 4400}
    pooled(engine, [tokens], **setup)
    first_token(engine(**setup), tokens)
    link(world, megabits)
    loading = world.pool.carried["get"] / world.pool.rate + SPEED.step_seconds
    _, computing = first_token(engine(NO_POOL, **setup), tokens)
    ours = engine(**setup)
    first_token(ours, prompt(2 * K, 1), params={"skip_save": True})
    times = [first_token(ours, tokens)[1] for _ in range(3)]
    assert max(times) < 1.1 * min(loading, computing)


def test_an_engine_that_has_computed_nothing_yet_gives_up_a_hopeless_load_early(world, engine):
    tokens = prompt(32 * K + 1)
    pooled(engine, [tokens])
    link(world, 1000)
    assert first_token(engine(), tokens)[1] < 1.15 * first_token(engine(NO_POOL), tokens)[1]


def test_an_engine_that_computes_only_questions_learns_that_its_hits_are_too_slow(world, engine):
    prompts = [prompt(4 * K + 20, seed) for seed in range(5)]
    pooled(engine, prompts)
    link(world, 1000)
    _, alone = first_token(engine(NO_POOL, Speed(10000)), prompts[0])
    ours = engine(speed=Speed(10000))
    hits, times = zip(*(first_token(ours, tokens) for tokens in prompts), strict=True)
    assert hits[2:] == (0, 0, 0) and max(times[2:]) < 1.05 * alone


def test_a_link_that_collapses_during_a_load_keeps_what_came_and_costs_no_more_than_no_pool(world, engine):
    tokens = prompt(8 * K + 1)
    pooled(engine, [tokens], model=True)
    ours = engine(model=True)
    _, alone = first_token(ours, prompt(8 * K + 1, 1), params={"skip_save": True})
    link(world, 20000)
    started, result = world.now, ours.add(tokens)
    ours.run(lambda: world.pool.carried["get"] > 4 * K * TOKEN_BYTES)
    link(world, 10)
    ours.run(lambda: result.finish, STEPS)
    assert 3 * K < result.external == ours.counters["hit_tokens"] < 5 * K
    assert result.first_token_at - started < alone + 0.5


@pytest.mark.parametrize("family", ["dense", "window"])
def test_the_part_of_a_hit_that_is_in_memory_is_loaded_and_its_slow_tail_is_computed(world, engine, family):
    world.pool.near, prompts = set(), [prompt(4 * K + 1, seed) for seed in range(2)]
    heads = {chunk for each in pooled(engine, prompts, family=family) for chunk in each.chunk_ids[:32]}
    world.pool.near.intersection_update([key for key in world.pool.keys if key[CHUNK] in heads])
    ours = engine(family=family)
    first_token(ours, prompt(2 * K, 5), params={"skip_save": True})
    link(world, 100)
    assert 2 * K <= first_token(ours, prompts[0])[0] < 2.25 * K
    hit, seconds = first_token(ours, prompts[1])
    assert hit == 2 * K and seconds < 1.1 * 2 * K / SPEED.tokens_per_second + SPEED.step_seconds


# A part is worth keeping, and everything can be cancelled.


@pytest.mark.parametrize(
    ("connector", "setup"),
    [
        (simulated(), {}),
        (simulated(), {"tp": 2, "pp": 2, "async_scheduling": True}),
        (simulated(), {"family": "mla", "tp": 2}),
        (simulated(), {"family": "window", "blocks": 4400}),
        (simulated(switch_failure_policy=False, hold_memory=2**25), {}),
        (simulated(layerwise=True, hold_memory=2**25), {}),
    ],
)
def test_the_loss_of_the_last_of_512_chunks_costs_that_chunk(world, engine, connector, setup):
    tokens = prompt(32 * K + 1)
    [stored] = pooled(engine, [tokens], **setup)
    ours = engine(connector, **setup)
    result = ours.add(tokens)
    world.advance()
    last = stored.chunk_ids[-1]
    world.pool.evict([max(key for key in world.pool.keys if key[CHUNK] == last)])
    ours.run()
    assert ours.tokens_computed == 65
    assert result.external == ours.counters["hit_tokens"] == 32 * K - 64
    assert (ours.counters["lookup_tokens"], ours.counters["missed_tokens", "load_failed"]) == (32 * K, 64)
    ours.forget()
    assert ours.generate(tokens).external == 32 * K


@pytest.mark.parametrize("switch_failure_policy", [True, False])
def test_an_aborted_load_stops_and_is_no_hit(world, engine, switch_failure_policy):
    prompts = [prompt(6 * K + 1, seed) for seed in range(4)]
    pooled(engine, prompts)
    link(world, 1000)
    settings = {
        "decline_slow_hits": False,
        "switch_failure_policy": switch_failure_policy,
        "hold_memory": 2**24,
    }
    ours, cold = engine(simulated(**settings), blocks=1700), prompt(12 * K, 9)
    results = [ours.add(tokens) for tokens in prompts]
    ours.run_for(50)
    before = world.pool.carried["get"]
    for result in results:
        ours.abort(result)
    _, seconds = first_token(ours, cold, params={"skip_save": True})
    assert seconds < 1.01 * first_token(engine(NO_POOL), cold)[1]
    assert 0 < before == world.pool.carried["get"]
    assert ours.counters["hit_tokens"] == ours.counters["failures"] == 0
    assert ours.counters["missed_tokens", "aborted"] == 24 * K * switch_failure_policy


def test_an_aborted_load_inside_multi_connector_stops_no_other_request_from_saving(world, engine):
    tokens = prompt(4 * K + 1)
    pooled(engine, [tokens])
    link(world, 1000)
    ours = engine(multi(simulated(decline_slow_hits=False), policy="recompute"))
    running, loading = ours.add(prompt(65, 1), 256), ours.add(tokens)
    ours.run(lambda: world.pool.carried["get"])
    ours.abort(loading)
    ours.run(steps=STEPS)
    assert 0 < world.pool.carried["get"] < 4 * K * TOKEN_BYTES
    link(world, float("inf"))
    assert engine().generate(list(running.request.all_token_ids)).external == 64 + 256


# Lookups.


def test_a_lookup_that_keeps_moving_outlasts_lookup_timeout_and_a_miss_asks_for_one_slice(
    world, engine, monkeypatch
):
    monkeypatch.setattr("kvpool.transfer.prefix.SLICE_KEYS", 128)
    tokens = prompt(32 * K + 1)
    pooled(engine, [tokens])
    ours, world.pool.key_seconds = engine(), 0.5 / 128
    hit, seconds = first_token(ours, tokens)
    assert hit == 32 * K and seconds > 4
    world.pool.calls.clear()
    assert first_token(ours, prompt(32 * K + 1, 1), params={"skip_save": True})[0] == 0
    assert sum(len(keys) for _, keys in world.pool.calls) == 128


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_miss_takes_no_step_more_than_no_pool_and_a_hit_in_memory_one(world, engine, async_scheduling):
    def steps_to_the_first_token(each, tokens):
        running = each.add(prompt(5, 7), 100)
        each.run(lambda: running.tokens)
        before, result = each.steps, each.add(tokens)
        while not result.tokens:
            each.step()
        return each.steps - before, result.external

    world.pool.near, world.pool.key_seconds = set(), 1e-4
    pooled(engine, [prompt(K + 1)])
    alone, _ = steps_to_the_first_token(engine(NO_POOL, async_scheduling=async_scheduling), prompt(K + 1))
    ours = engine(async_scheduling=async_scheduling)
    assert steps_to_the_first_token(ours, prompt(K + 1, 1)) == (alone, 0)
    assert steps_to_the_first_token(ours, prompt(K + 1)) == (alone + 1, K)


def test_no_step_waits_for_the_lookups_of_a_store_that_has_proved_slow(world, engine):
    ours, world.pool.key_seconds = engine(speed=None), 0.01
    waits = []
    for seed in range(8):
        ours.add(prompt(K, seed), params={"skip_save": True})
        started = world.now
        ours.step()
        waits.append(world.now - started)
        ours.run()
    assert max(waits) == pytest.approx(0.01) and waits[3:] == [0] * 5


def test_waits_for_lookups_cost_running_requests_little(world, engine):
    def decode_time(each):
        started, running = world.now, each.add(prompt(5), 200)
        for seed in range(1, 201):
            each.add(prompt(65, seed), params={"skip_save": True})
            each.run_for(1)
        each.run(lambda: running.finish)
        seconds = world.now - started
        each.run()
        return seconds

    world.pool.key_seconds = 0.004
    assert decode_time(engine()) < 1.05 * decode_time(engine(NO_POOL))


def test_no_request_waits_for_a_lookup_whose_hit_would_be_declined_and_a_probe_ends_that(world, engine):
    tokens = prompt(4 * K + 1)
    pooled(engine, [tokens])
    link(world, 100)
    ours, world.pool.key_seconds = engine(), 0.002
    _, alone = first_token(engine(NO_POOL), tokens)
    first_token(ours, prompt(4 * K + 1, 1))  # Its saves show how slow the link is.
    hit, seconds = first_token(ours, tokens, params={"skip_save": True})
    assert hit == 0 and seconds < 1.01 * alone
    assert (ours.counters["missed_tokens", "declined"], ours.counters["missed_tokens", "absent"]) == (
        4 * K,
    ) * 2
    link(world, 100000)
    world.advance(6)
    assert [first_token(ours, tokens)[0] for _ in range(2)] == [0, 4 * K]


def test_a_queued_request_has_only_what_it_will_load_brought_near(world, engine, monkeypatch):
    world.pool.near, tokens, setup = set(), prompt(2 * K + 1), {"family": "window", "batch_requests": 1}
    pooled(engine, [tokens], **setup)
    world.pool.near.clear()
    ours, hints = engine(**setup), []
    monkeypatch.setattr(ours.connector.scheduler.store, "promote_ahead", lambda *hint: hints.append(hint))
    ours.add(prompt(5, 1), 10)
    _, aborted, loaded = (ours.add(tokens, params={"skip_load": skip}) for skip in (True, False, False))
    ours.run_for(3)
    ours.abort(aborted)
    ours.abort(_)
    world.pool.calls.clear()
    ours.run()
    world.advance()
    fetched = {key for name, keys in world.pool.calls if name == "get" for key in keys}
    assert loaded.external == 2 * K
    assert sorted((name, set(keys) == fetched) for name, keys in hints[:2]) == [("r2", True), ("r3", True)]
    assert hints[2:] == [("r2", []), ("r3", [])]


# Prefill to decode.


@pytest.mark.parametrize("fault", ["refused", "error"])
def test_a_decode_instance_waits_for_nothing_that_the_store_refuses_and_says_why(world, engine, fault):
    def hand_over(seed):
        [first], _, _ = serve(prefill, [(prompt(K + 1, seed), 1)])
        world.pool.rates.pop("error", None)
        hit, seconds = first_token(decode, prompt(K + 1, seed), params=first.params)
        prefill.run()
        return hit, seconds

    prefill, decode = engine(simulated("kv_producer")), engine(simulated("kv_consumer"))
    assert hand_over(0)[0] == K
    world.pool.rates = {fault: 1}
    hit, seconds = hand_over(1)
    assert seconds < 1.05 * first_token(engine(NO_POOL), prompt(K + 1))[1]
    assert decode.counters["missed_tokens", "handover"] == K - hit > 0
    assert any("refuses this prefill" in line for line in world.faults_logged)
    world.pool.rates = {}
    assert hand_over(2)[0] == K


def test_a_prefill_instance_keeps_what_it_has_promised_although_it_needs_the_blocks(world, engine):
    link(world, 1000)
    prefill = engine(simulated("kv_producer", max_held_fraction=1), blocks=140)
    firsts, _, _ = serve(prefill, [(prompt(2 * K + 1, seed), 1) for seed in range(3)])
    prefill.run(steps=STEPS)
    assert [first.params["kvpool_tokens"] for first in firsts] == [2 * K] * 3
    assert prefill.counters["saved_tokens"] == 6 * K


@pytest.mark.parametrize("setup", HYBRIDS, ids=str)
def test_a_hybrid_prefill_under_pressure_promises_only_what_will_arrive(world, engine, setup):
    link(world, 2500)
    prefill = engine(simulated("kv_producer"), Speed(10000), blocks=700, **setup)
    prompts = [prompt(2 * K + 1, seed) for seed in range(16)]
    firsts, _, _ = serve(prefill, [(tokens, 1) for tokens in prompts])
    prefill.run(steps=STEPS)
    link(world, float("inf"))
    decode, promised = (
        engine(simulated("kv_consumer"), **setup),
        [each.params["kvpool_tokens"] for each in firsts],
    )
    assert [first_token(decode, tokens)[0] for tokens in prompts] == promised
    assert min(promised) < max(promised) == 2 * K


def test_a_handover_that_comes_too_late_is_a_miss_with_that_reason(world, engine):
    decode = engine(simulated("kv_consumer", handover_timeout=0.1))
    assert first_token(decode, prompt(K + 1), params={"kvpool_tokens": K})[0] == 0
    assert decode.counters["missed_tokens", "handover"] == K
    assert any("handover_timeout" in line for line in world.faults_logged)
