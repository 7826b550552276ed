"""Failed and late transfers, aborts and preemptions. The fixture checks that each engine ends clean."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.request import RequestStatus

from kvpool.backend import Backend, GetResult
from kvpool.connector import KVPoolConnector
from kvpool.connector.worker.register import describe_caches
from kvpool.errors import KVPoolError
from kvpool.keys import CHUNK
from kvpool.utils import plugins
from tests.rig import Engine, Setup, pool, prompt
from tests.rig.setups import altered
from tests.simulation.store import SimulatedBackend
from tests.simulation.world import Device, Injected, simulated
from tests.support.node_server import node_server

TOKENS = prompt(100)
BY_BLOCK = simulated(chunk_tokens=16)


def loading(result):
    return result.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


def one_key(world, result, chunk):
    """An object of this chunk, of the last rank and cache group."""
    return max(key for key in world.pool.keys if key[CHUNK] == result.chunk_ids[chunk])


def preempt_all(engine):
    while engine.scheduler.running:
        engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0.0)


@pytest.mark.parametrize("harm", ["evict", "damage"])
@pytest.mark.parametrize("policy", ["recompute", "fail", "layerwise"])
@pytest.mark.parametrize("family", ["dense", "window", "mamba"])
def test_an_object_lost_after_its_lookup_on_one_rank_costs_that_request_only_what_follows(
    world, family, policy, harm
):
    settings = {"switch_failure_policy": policy != "fail", "layerwise": policy == "layerwise"}
    engine = world.engine(Setup(family, tp=2), simulated(chunk_tokens=16, **settings))
    prompts = [prompt(100, seed) for seed in range(4)]
    key = [one_key(world, engine.warm(tokens), 5) for tokens in prompts][2]
    results = [engine.add(tokens, 3) for tokens in prompts]
    world.advance()
    world.pool.evict([key]) if harm == "evict" else world.pool.damage(key)
    engine.run()
    assert [result.external for result in results] == [96, 96, 0 if family == "mamba" else 80, 96]
    assert engine.counters["failures", "load"] == 1
    engine.forget()
    assert engine.generate(prompts[2]).external == 96


def test_an_object_that_can_never_be_read_is_offered_once(world):
    engine = world.engine(Setup(), BY_BLOCK)
    engine.warm(TOKENS)
    with mock.patch.object(SimulatedBackend, "get", lambda _, keys, __: [GetResult.ABSENT] * len(keys)):
        engine.generate(TOKENS)
    assert engine.loads_ended == engine.loads_failed == {"r1": 1}


@pytest.mark.parametrize("fault", ["short", "flipped", "unreadable", "error", "late"])
def test_a_bad_read_is_reported_as_a_failure_together_with_its_completion(world, fault):
    engine = world.engine(Setup(), BY_BLOCK)
    engine.warm(TOKENS)
    result = engine.add(TOKENS, 30)
    world.advance()
    world.pool.rates = {fault: 1}
    engine.run(lambda: engine.loads_ended)
    assert engine.loads_failed == {"r1": 1}
    world.pool.rates = {}
    engine.run()
    world.advance(60)  # A late read lands by now, and in nothing that is in use.
    assert (result.finish, result.external) == ("length", 0)


@pytest.mark.parametrize("fails", [False, True])
def test_a_request_resumes_once_and_only_after_its_slowest_rank(world, fails):
    engine = world.engine(Setup(tp=2), BY_BLOCK)
    key = one_key(world, engine.warm(TOKENS), 2)
    with world.paused("receive", rank=1):
        result = engine.add(TOKENS)
        engine.run_for(10)
        assert loading(result)
        world.pool.evict([key] * fails)
    engine.run()
    assert engine.loads_ended == {"r1": 1}
    assert result.external == (32 if fails else 96)


@pytest.mark.parametrize("copy", ["gather", "scatter"])
def test_a_rank_whose_copy_raises_still_reports(world, copy):
    engine = world.engine(Setup(tp=2), BY_BLOCK)
    engine.warm(TOKENS[:50])
    with mock.patch.object(Device, copy, side_effect=Injected):
        engine.warm(TOKENS)
    assert engine.counters["failures", "save" if copy == "gather" else "load"] == 1
    assert engine.generate(TOKENS).external == (48 if copy == "gather" else 96)


@pytest.mark.parametrize("second_fails", [False, True])
def test_a_failed_load_that_needs_more_blocks_to_recompute_lets_the_one_behind_it_go_first(
    world, second_fails
):
    engine = world.engine(Setup("window", blocks=32), simulated(max_held_fraction=1))
    prompts = [prompt(200), prompt(130, seed=1)]
    lost = [engine.warm(tokens).chunk_ids[1] for tokens in prompts][: 1 + second_fails]
    with world.paused("receive"):
        results = [engine.add(tokens) for tokens in prompts]
        engine.run(lambda: all(map(loading, results)))
        world.pool.evict([key for key in world.pool.keys if key[CHUNK] in lost])
    engine.run(steps=20)
    assert [result.external for result in results] == [64, 64 if second_fails else 128]


@pytest.mark.parametrize(("blocks", "hit"), [(14, 96), (8, 0)])
def test_a_preempted_requests_blocks_stay_with_its_save_unless_the_engine_needs_them(world, blocks, hit):
    engine = world.engine(
        Setup(blocks=blocks, batch_requests=1, prefix_caching=False),
        simulated(chunk_tokens=16, max_held_fraction=1),
    )
    with world.paused("send"):
        first = engine.add(TOKENS, 5)
        engine.run(lambda: first.tokens)
        preempt_all(engine)
        engine.abort(first)
        others = [engine.add(prompt(100, seed), params={"skip_save": True}) for seed in (1, 2, 3)]
        engine.run(lambda: others[-1].finish)
    engine.run()
    assert engine.generate(TOKENS).external == hit


def test_a_request_preempted_three_times_resumes_from_the_pool_beside_its_old_saves(world):
    engine = world.engine(Setup(prefix_caching=False), BY_BLOCK)
    engine.warm(TOKENS)
    with world.paused("send"):
        result = engine.add(TOKENS, 70)
        for length in 20, 40, 60:
            engine.run(lambda: len(result.tokens) == length)  # noqa: B023
            assert engine.connector.scheduler.saves.queue.held_blocks
            preempt_all(engine)
        engine.run(lambda: len(result.tokens) == 65)
    engine.run()
    assert engine.loads_ended == {"r1": 4}
    assert engine.generate(list(result.request.all_token_ids)).external == 160


@pytest.mark.parametrize("store", ["has every key", "fails", "works"])
def test_blocks_come_back_with_no_further_traffic_however_the_save_ends(world, store):
    engine, neighbour = world.engine(Setup(tp=2), BY_BLOCK), world.engine(Setup(), BY_BLOCK)
    with world.paused("send", rank=1):
        result = engine.add(TOKENS)
        engine.run(lambda: result.finish)
        if store == "has every key":
            neighbour.generate(TOKENS)
        engine.run_for(5)
        assert engine.busy and engine.blocks.get_num_free_blocks() == 127 - 6
        world.pool.rates = {"error": store == "fails"}
    engine.run(steps=3)
    assert engine.blocks.get_num_free_blocks() == 127


@pytest.mark.parametrize("stage", ["queued", "lookup", "receive"])
def test_a_request_aborted_before_it_has_blocks_saves_nothing_and_keeps_nothing(world, stage):
    engine = world.engine(Setup(blocks=9), simulated(chunk_tokens=16, switch_failure_policy=False))
    waiting = prompt(100, seed=1)
    engine.warm(waiting[:50])
    running = engine.add(TOKENS, 20)
    engine.run(lambda: running.tokens)
    with world.paused(stage):
        result = engine.add(waiting)
        engine.run_for(5)
        engine.abort(result)
        engine.run_for(2)
    engine.run()
    assert (running.finish, result.finish) == ("length", "abort")
    assert engine.counters["saved_tokens"] == 48 + 112


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_requests_aborted_during_their_loads_give_their_blocks_back_and_no_late_write_follows(
    world, async_scheduling
):
    setup = Setup(
        tp=2, blocks=1024, batch_requests=128, async_scheduling=async_scheduling, prefix_caching=False
    )
    engine = world.engine(setup, BY_BLOCK)
    engine.warm(TOKENS)
    with world.paused("receive", rank=0):
        results = [engine.add(TOKENS) for _ in range(100)]
        engine.run(lambda: all(map(loading, results)))
        for result in results:
            engine.abort(result)
        engine.run_for(5)
        assert engine.blocks.get_num_free_blocks() == 1023
    engine.run()
    assert list(engine.loads_ended.values()) == [1] * 100


@pytest.mark.parametrize("speculation", [None, "eagle"])
@pytest.mark.parametrize("layerwise", [False, True])
def test_a_save_waits_for_the_device_to_finish_the_forward_pass_and_the_drafter(
    world, layerwise, speculation
):
    """The device is two steps behind the host, and does nothing until someone waits for it."""
    setup = Setup(batch_tokens=32, async_scheduling=True, speculation=speculation)
    engine = world.engine(setup, simulated(chunk_tokens=16, layerwise=layerwise))
    prompts = [prompt(100, seed) for seed in range(5)]
    assert [engine.warm(tokens).external for tokens in prompts * 2] == [0] * 5 + [96] * 5


def test_a_layer_wise_load_is_not_reported_as_a_transfer_and_reaches_layers_without_hooks(world):
    engine = world.engine(Setup("sparse", layout="BLHNC"), simulated(chunk_tokens=16, layerwise=True))
    engine.warm(TOKENS)
    result = engine.add(TOKENS)
    engine.run(lambda: engine.connector.scheduler.loads.prefetches.used_bytes)
    world.advance()
    with world.paused("receive"):
        engine.run(lambda: result.finish)
    assert result.external == 96
    assert not engine.loads_ended


def test_layer_wise_transfer_rules_out_full_graphs_and_stops_a_pass_that_skips_its_hooks(tmp_path):
    connector = pool(backend="disk", disk={"path": str(tmp_path)}, layerwise=True, hold_memory="1MiB")
    connector["kv_connector_extra_config"] |= {
        "staging_memory": "4MiB",
        "timeout": 60,
        "lookup_timeout": 60,
        "hold_timeout": 60,
    }
    assert KVPoolConnector.requires_piecewise_for_cudagraph(connector["kv_connector_extra_config"])
    with Engine(Setup(), connector, model=False) as engine:
        engine.generate(TOKENS)
        engine.forget()
        engine.ranks[0].connector.wait_for_layer_load = lambda layer: None
        with pytest.raises(KVPoolError, match="ran without waiting for its KV"):
            engine.generate(TOKENS)


def test_a_lookup_that_gets_no_thread_becomes_a_miss_at_its_deadline(world):
    engine = world.engine(Setup(), simulated(lookup_timeout=0.1))
    engine.warm(TOKENS)
    with world.paused("lookup"):
        result = engine.add(TOKENS)
        engine.run_for(45)
        assert not result.finish
        engine.run(lambda: result.finish, steps=10)
    assert engine.counters["missed_tokens", "timeout"] == 64


class Moody(Backend):
    """A store that raises, or does not answer until it is told to. The threads around it are real."""

    name = "moody"
    objects, mood, wake = None, None, None

    def exists(self, keys):
        if self.mood == "raises":
            raise RuntimeError("a fault in the client library")
        if self.mood == "silent":
            self.wake.wait()
        return [key in self.objects for key in keys]

    def put(self, keys, buffers):
        self.objects.update(zip(keys, map(bytes, buffers), strict=True))
        return [True] * len(keys)

    def get(self, keys, buffers):
        for key, buffer in zip(keys, buffers, strict=True):
            buffer[:] = self.objects.get(key, buffer)
        return [GetResult.FILLED if key in self.objects else GetResult.ABSENT for key in keys]

    def remove(self, keys):
        for key in keys:
            self.objects.pop(key, None)


@pytest.mark.parametrize("mood", ["raises", "silent"])
def test_a_store_that_raises_or_never_answers_is_a_miss_and_hits_resume_after_it(monkeypatch, mood):
    monkeypatch.setitem(plugins.installed("stores"), "moody", SimpleNamespace(load=lambda: Moody))
    monkeypatch.setattr(Moody, "objects", {})
    monkeypatch.setattr(Moody, "wake", threading.Event())
    connector = pool(backend="moody", timeout=60, lookup_timeout=0.3, staging_memory="4MiB")
    with Engine(Setup(prefix_caching=False), connector) as engine:
        engine.generate(TOKENS)
        monkeypatch.setattr(Moody, "mood", mood)
        result = engine.add(TOKENS, 3, params={"skip_save": True})
        try:
            engine.run(lambda: result.finish)
        finally:
            Moody.mood = None
            Moody.wake.set()
        assert (result.finish, result.external) == ("length", 0)
        engine.run(lambda: engine.generate(TOKENS).external == 64)


def test_an_engine_that_started_before_its_node_server_hits_in_a_tier_that_it_never_heard_of(tmp_path):
    local = {"tiers": ["disk"], "tier_wait": 30, "refill": False}
    patient = {"timeout": 60, "lookup_timeout": 60}
    with node_server(local=local, disk={"path": str(tmp_path)}, timeout=60) as node:
        connector = pool(local={"socket": str(node.socket)}, **patient)
        with Engine(Setup(), connector) as engine:
            engine.generate(TOKENS)
        node.stop()
        with Engine(Setup(), connector) as engine:
            node.start()
            assert engine.generate(TOKENS).external == engine.counters["hit_tokens", "disk"] == 64


@pytest.mark.parametrize(
    ("setup", "layer"),
    [
        (Setup("dense", tp=2), "model.layers.1.attn"),
        (Setup("dense", ascend="NHD"), "model.layers.1.attn"),
        (Setup("dense", pp=2), "model.layers.0.attn"),
        (Setup("dense", speculation="eagle"), "model.layers.1.attn"),
        (Setup("dense", speculation="eagle"), "model.layers.2.draft"),
        (Setup("sparse"), "model.layers.1.attn"),
        (Setup("mixed"), "model.layers.1.attn"),
        (Setup("mamba_only"), "model.layers.1.mixer"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.family,
)
def test_a_nan_in_the_last_layer_of_a_model_or_its_drafter_is_found(world, setup, layer):
    engine = world.engine(setup, simulated(chunk_tokens=16), model=False)
    for cache in (cache for rank in engine.ranks for cache in rank.caches.values()):
        for tensor in cache if isinstance(cache, tuple) else [cache]:
            tensor.zero_()
    engine.warm(prompt(100, 1))
    assert engine.counters["saved_tokens"] > 0 == engine.counters["dropped_tokens"]
    rank = next(rank for rank in reversed(engine.ranks) if layer in rank.caches)
    cache = rank.caches[layer]
    (cache[-1] if isinstance(cache, tuple) else cache).view(torch.uint8).fill_(0xFF)
    engine.warm(prompt(100))
    assert engine.counters["dropped_tokens", "not_finite"] > 0
    assert engine.warm(prompt(100)).external == 0


@pytest.mark.parametrize(
    ("cache_dtype", "dtype"), [("fp8", "e4m3fn"), ("fp8_e5m2", "e5m2"), ("fp8_ds_mla", None)]
)
def test_an_fp8_cache_is_scanned_in_its_own_type_unless_it_is_packed(world, cache_dtype, dtype):
    rank = world.engine(Setup("mixed")).ranks[0]
    config = altered(rank.config, cache_config=altered(rank.config.cache_config, cache_dtype=cache_dtype))
    shares, _ = describe_caches(
        config, rank.cache_config, rank.connector.pool_config.cache_groups, rank.caches, "auto"
    )
    scanned = {str(each.dtype) for share in shares if share.check for each in share.check.ranges}
    assert scanned - {"torch.bfloat16"} == ({f"torch.float8_{dtype}"} if dtype else set())
