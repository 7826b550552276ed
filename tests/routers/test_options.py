"""What a request may ask of the pool, on vLLM's scheduler."""

import logging
from types import SimpleNamespace

import pytest

from kvpool.connector import request_options
from kvpool.connector.request_options import RequestOptions, TierKind
from tests.rig import Setup, prompt
from tests.simulation.world import simulated

TOKENS = prompt(100)
BY_BLOCK = simulated(chunk_tokens=16)
NONSENSE = "many", -1, 1.5, float("nan"), True, 2**63, [1], [{"medium": 1}], [{"medium": []}], {"a": 1}, None


def options(params=None, **xargs):
    request = SimpleNamespace(sampling_params=SimpleNamespace(extra_args=xargs), kv_transfer_params=params)
    return RequestOptions.of(request)


@pytest.mark.parametrize(
    "key", ["skip_save", "lmcache.skip_save", "kvpool.skip_save", "kvpool_skip_save", "skipSave", "skip-save"]
)
def test_an_opt_out_holds_however_it_is_spelled_and_wherever_it_is_sent(key):
    for value in True, 1, 1.0, "true", "True", "1", "yes", "please", 2, [1], {"a": 1}:
        assert options({key: value}).save_limit == options(**{key: value}).save_limit == 0
    for value in False, 0, "false", " False", "0", "no", "", None:
        assert options({key: value}).save_limit is None
        assert options({key: value}, skip_save=1).save_limit == 0


def test_a_key_that_looks_like_ours_is_logged_once_and_those_of_others_never(caplog, monkeypatch):
    monkeypatch.setattr(request_options, "_examined", set())
    ours = ["skip_sav", "max_load_token", "lmcache.ttl", "kvpool_priority", "pin"]
    others = ["do_remote_decode", "remote_host", "remote_block_ids", "transfer_id", "session_id", "tp_size"]
    with caplog.at_level(logging.WARNING, request_options.__name__):
        for _ in range(3):
            options(dict.fromkeys([*ours, *others, "lmcache.skip_save"], 1), kv_cache_report_mode="full")
        assert [record.args[0] for record in caplog.records] == ours
        assert "Did you mean skip_save?" in caplog.messages[0]
        options({f"kvpool_{number}\n" * 100: 1 for number in range(1000)})
    assert len(caplog.messages) <= request_options.MAX_KEYS_EXAMINED
    assert all(len(line) < 250 and "\n" not in line for line in caplog.messages)


@pytest.mark.parametrize(
    ("entries", "allowed"),
    [
        ([], ""),
        ([{}], "MEMORY DISK NETWORK"),
        ([{"medium": "cpu"}], "MEMORY"),
        ([{"locality": "LOCAL"}], "MEMORY DISK"),
        ([{"medium": "STORAGE", "locality": "remote"}, {"medium": "CPU"}], "MEMORY NETWORK"),
        ([{"medium": "CPU", "locality": "REMOTE"}], ""),
        ([{"medium": "tape"}, "CPU", {"medium": "STORAGE"}], "DISK NETWORK"),
        ([{"medium": "tape"}], "MEMORY DISK NETWORK"),
        ("CPU", "MEMORY DISK NETWORK"),
    ],
)
def test_tiers_are_matched_as_vllm_matches_them(entries, allowed):
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import _parse_tier_filter
    from vllm.v1.kv_offload.base import Locality, Medium

    theirs = _parse_tier_filter(entries)
    by_vllm = {kind for kind in TierKind if theirs.allows(Medium(kind.value[0]), Locality(kind.value[1]))}
    assert options({"kv_load_tiers": entries}).load_tiers == by_vllm == {TierKind[n] for n in allowed.split()}


def test_max_load_tokens_counts_from_the_end_of_the_engines_own_hit(world):
    engine = world.engine(Setup(), BY_BLOCK)
    engine.warm(TOKENS)
    for most, loaded in (0, 0), (15, 0), (16, 16), (47, 32), (1000, 96):
        assert engine.warm(TOKENS, params={"max_load_tokens": most}).external == loaded
    assert engine.counters["missed_tokens", "skipped"] == 96 + 96 + 80 + 64
    engine.generate(TOKENS[:33])
    result = engine.generate(TOKENS, params={"max_load_tokens": 32})
    assert (result.local, result.external) == (32, 32)


def test_a_load_stops_at_the_first_tier_that_the_request_leaves_out(world):
    world.pool.near = set()
    engine = world.engine(Setup(), simulated(chunk_tokens=16, decline_slow_hits=False))
    engine.warm(TOKENS[:49])
    near = set(world.pool.near)
    engine.warm(TOKENS)
    for tiers, loaded in ([], 0), ([{"medium": "CPU"}], 48), ([{"locality": "REMOTE"}], 0), ([{}], 96):
        world.pool.near.intersection_update(near)
        assert engine.warm(TOKENS, params={"kv_load_tiers": tiers}).external == loaded


@pytest.mark.parametrize("name", ["max_load_tokens", "kv_load_tiers", "kv_hints", "kvpool_cached_tokens"])
def test_a_bad_value_is_ignored(world, name):
    engine = world.engine(Setup(), BY_BLOCK)
    engine.warm(TOKENS)
    for value in NONSENSE:
        result = engine.warm(TOKENS, params={name: value, "kvpool_tokens": 96})
        assert (result.finish, result.external) == ("length", 96)


def test_a_prefill_passes_an_opt_out_on_and_the_decode_instance_neither_waits_nor_saves(world):
    prefill = world.engine(Setup(), simulated("kv_producer", chunk_tokens=16))
    decode = world.engine(Setup(), BY_BLOCK)
    params = prefill.generate(TOKENS, params={"lmcache.skip_save": "true"}).params
    started = world.now
    assert decode.generate(TOKENS, 40, params=params).external == 0
    assert world.now - started < 5
    assert world.pool.keys == []


@pytest.mark.parametrize(
    ("claimed", "stored", "reported"),
    [(None, 100, 0), (48, 100, 48), (99, 100, 99), (99, 33, 32), (500, 100, 96)],
)
def test_a_decode_instance_believes_a_prefills_reuse_as_far_as_it_is_spared_too(
    world, claimed, stored, reported
):
    decode = world.engine(Setup(), simulated(chunk_tokens=16, handover_timeout=0.05))
    decode.warm(TOKENS[:stored])
    result = decode.add(TOKENS, params={"kvpool_tokens": 96, "kvpool_cached_tokens": claimed})
    stats = result.request.prefill_stats
    decode.run()
    assert (stats.num_cached_tokens, result.external) == (reported, stored // 16 * 16)
