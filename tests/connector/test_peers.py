"""Engines that cut their objects differently, or run other code. The stand-in model checks every byte."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from vllm.v1.core import kv_cache_utils

from kvpool.connector.scheduler import load
from kvpool.keys import CHUNK, NAMESPACE, size_of, tenant_id, tenant_of
from kvpool.namespace.registry import TABLE
from kvpool.namespace.verdicts import VERDICT_BYTES
from kvpool.remote.header import HEADER_BYTES, seal
from kvpool.sharing.translation import LayoutTranslation
from tests.rig import Setup, prompt
from tests.simulation.scenario import multi
from tests.simulation.store import SimulatedBackend
from tests.simulation.world import simulated

TOKENS, OTHER = prompt(400), prompt(400, 1)
DEEP = Setup(layers=4, blocks=256, batch_tokens=512)
CUTS = [
    {},
    {"block_size": 48},
    {"block_size": 128, "ascend": "NHD"},
    {"pp": 2, "tp": 2},
    {"pp": 4, "block_size": 32},
]


def lookups(world):
    return [keys for name, keys in world.pool.calls if name == "exists"]


def verdicts(engine):
    return engine.counters["comparisons", "match"], engine.counters["comparisons", "mismatch"]


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_any_block_size_and_pipeline_split_reads_any_other_and_stores_nothing_again(world, cut):
    world.engine(replace(DEEP, **cut)).generate(TOKENS)
    before = set(world.pool.keys)
    for other, settings in itertools.product(
        CUTS, [{}, {"layerwise": True}, {"switch_failure_policy": False}]
    ):
        reader = world.engine(replace(DEEP, **other), simulated(**settings))
        assert reader.generate(TOKENS).external == 384
        assert reader.generate(TOKENS).local >= 384
    assert set(world.pool.keys) == before


@pytest.mark.parametrize(
    ("family", "byte_format"),
    [("mla", "canonical"), ("window", "canonical"), ("mamba", "canonical"), ("mixed", "opaque")],
)
def test_other_families_are_read_across_a_pipeline_split_and_a_chunk_size(world, family, byte_format):
    setup = replace(DEEP, family=family, window=129, blocks=512)
    world.engine(replace(setup, pp=2), simulated(byte_format=byte_format)).generate(TOKENS)
    reader = world.engine(setup, simulated(byte_format=byte_format, chunk_tokens=128))
    assert reader.generate(TOKENS, 4).external == 384


def test_a_conversation_that_moves_between_two_running_engines_hits_on_the_parts_of_both(world):
    engines = world.engine(DEEP), world.engine(replace(DEEP, block_size=128))
    hits = []
    for engine, length in zip(itertools.cycle(engines), (129, 257, 385, 513, 641)):
        hits.append(engine.warm(prompt(length)).external)
    assert hits == [0, 128, 256, 384, 512]
    assert sum(map(size_of, world.pool.keys)) == 640 * 4 * 2 * 16


def test_an_engine_finds_a_peer_that_has_started_after_it(world):
    first = world.engine(DEEP)
    first.warm(OTHER)
    world.engine(replace(DEEP, pp=2)).generate(TOKENS)
    assert first.generate(TOKENS).external == 384


def test_a_peers_chunk_that_is_lost_after_the_lookup_costs_only_what_follows_it(world):
    stored = world.engine(DEEP).generate(TOKENS)
    reader = world.engine(replace(DEEP, block_size=128))
    result = reader.add(TOKENS)
    world.advance()
    world.pool.evict([max(key for key in world.pool.keys if key[CHUNK] == stored.chunk_ids[5])])
    reader.run()
    assert result.external == 256


def test_a_miss_is_one_call_without_peers_and_one_more_key_for_each_of_them(world):
    engine = world.engine(DEEP, simulated("kv_consumer"))
    engine.generate(TOKENS)
    assert [len(keys) for keys in lookups(world)] == [12]
    for cut in CUTS[1:3]:
        world.engine(replace(DEEP, **cut))
    world.advance()  # They record themselves in the background.
    world.pool.calls.clear()
    engine.generate(OTHER)
    assert [len(keys) for keys in lookups(world)] == [12, 2]


def test_a_latent_in_opaque_pages_is_shared_at_any_tensor_parallel_size(world):
    engines = (world.engine(Setup("mla", tp=tp), simulated(byte_format="opaque")) for tp in (4, 1))
    assert [engine.generate(TOKENS).external for engine in engines] == [0, 384]


def test_opaque_pages_are_shared_with_another_patch_release(world):
    world.engine(Setup("mamba")).generate(TOKENS)
    with mock.patch("vllm.__version__", "0.35.1"):
        assert world.engine(Setup("mamba")).generate(TOKENS).external == 384


def test_every_object_of_a_request_tells_its_tenant(world):
    engine = world.engine(Setup("window", tp=2))
    engine.warm(TOKENS, cache_salt="acme")
    assert {tenant_of(key) for key in world.pool.keys} == {tenant_id("acme")}


def test_embeddings_hit_by_their_content_and_by_which_places_they_fill(world):
    engine, rows = world.engine(Setup(), model=False), torch.randn(len(TOKENS), 8)
    changed, is_token = rows.clone(), [place < 200 for place in range(len(TOKENS))]
    changed[300, 0] += 1
    requests = [
        (rows, is_token),
        (rows.clone(), is_token),
        (changed, is_token),
        (rows, [False, *is_token[1:]]),
    ]
    hits = [
        engine.warm(TOKENS, prompt_embeds=each, prompt_is_token_ids=mask).external for each, mask in requests
    ]
    assert hits == [0, 384, 256, 0]
    assert engine.warm(TOKENS).external == 192


@pytest.mark.parametrize("novelty", [("novelty", 1), ("cache_salt", "a", "b"), "untagged"], ids=str)
def test_a_request_with_an_input_that_kvpool_does_not_know_bypasses_the_pool(world, novelty):
    engine = world.engine(Setup())
    engine.warm(TOKENS)
    before = set(world.pool.keys)
    with mock.patch.object(kv_cache_utils, "generate_block_hash_extra_keys", lambda *_: ((novelty,), 0)):
        assert [engine.warm(each).external for each in (TOKENS, OTHER)] == [0, 0]
    assert set(world.pool.keys) == before
    assert any("does not know" in line for line in world.faults_logged)


# Other code.


@pytest.mark.parametrize(
    ("setup", "connector"),
    [
        (DEEP, simulated()),
        (replace(DEEP, tp=2, pp=2, async_scheduling=True, batch_tokens=100), simulated("kv_consumer")),
        (replace(DEEP, family="mla", tp=2), simulated(layerwise=True)),
        (replace(DEEP, family="window", batch_tokens=100), simulated(switch_failure_policy=False)),
        (replace(DEEP, family="mamba"), simulated()),
        (replace(DEEP, speculation="eagle"), simulated(byte_format="opaque")),
    ],
)
def test_other_code_is_trusted_once_one_engine_of_the_fleet_has_compared_its_kv(world, setup, connector):
    byte_format = connector["kv_connector_extra_config"]["byte_format"]
    old = world.engine(setup, simulated(byte_format=byte_format))
    first, second = (world.engine(setup, connector, code="new") for _ in range(2))
    old.warm(TOKENS)
    old.warm(OTHER)
    assert first.warm(TOKENS).external == 0
    assert first.counters["missed_tokens", "unverified"] == 384
    assert [each.warm(OTHER).external for each in (first, second)] == [384, 384]
    assert (verdicts(first), verdicts(second)) == ((1, 0), (0, 0))


def test_mamba_state_is_compared_where_the_stored_prompt_ended_although_the_new_one_goes_on(world):
    old, new = (world.engine(replace(DEEP, family="mamba"), code=code) for code in ("old", "new"))
    for tokens in TOKENS, OTHER:
        old.warm(tokens[:200])
    assert [new.warm(tokens).external for tokens in (TOKENS, OTHER)] == [0, 192]


def computing_otherwise(world, setup=DEEP, connector=None, code=""):
    """An engine whose KV differs, although nothing in its namespace says so."""
    engine = world.engine(setup, connector, code=code)
    for rank in engine.ranks:
        rank.weights = 7
    return engine


@pytest.mark.parametrize("family", ["dense", "window", "mamba"])
def test_code_whose_kv_differs_stays_apart_in_both_directions_and_each_hits_on_its_own(world, family):
    setup = replace(DEEP, family=family)
    old, new = world.engine(setup), computing_otherwise(world, setup, code="new")
    old.warm(TOKENS)
    old.warm(OTHER)
    assert [new.warm(each).external for each in (TOKENS, OTHER, TOKENS, prompt(400, 2))] == [0, 0, 384, 0]
    assert old.warm(prompt(400, 2)).external == 0
    assert (verdicts(new), verdicts(old)) == ((0, 1), (0, 0))


def test_a_comparison_that_cannot_be_finished_earns_no_trust(world):
    old, new = world.engine(DEEP), world.engine(DEEP, code="new")
    lost = old.warm(TOKENS).chunk_ids[2]
    old.warm(OTHER)
    new.add(TOKENS)
    world.advance()
    world.pool.evict([key for key in world.pool.keys if key[CHUNK] == lost])
    new.run()
    assert verdicts(new) == (0, 0)
    assert (new.warm(OTHER).external, verdicts(new)) == (0, (1, 0))


def test_what_another_connector_has_loaded_proves_nothing_about_this_engines_code(world):
    other = simulated(namespace="other")
    world.engine(DEEP).warm(TOKENS)
    world.engine(DEEP, other, code="new").warm(TOKENS)
    new = world.engine(DEEP, multi(simulated(), other, policy="recompute"), code="new")
    records = {key for key in world.pool.objects if key.startswith(TABLE)}
    assert new.warm(TOKENS).external == 384
    assert not [
        key
        for key in world.pool.objects.keys() - records
        if key.startswith(TABLE) and size_of(key) == VERDICT_BYTES
    ]


def test_a_decode_instance_of_other_code_compares_without_waiting_out_the_handover(world):
    prefill = world.engine(DEEP, simulated("kv_producer"))
    decode = world.engine(replace(DEEP, block_size=128), simulated("kv_consumer"), code="new")
    started = world.now
    hits = [decode.warm(each, params=prefill.warm(each).params).external for each in (TOKENS, OTHER)]
    assert hits == [0, 384] and world.now - started < 1


@pytest.mark.parametrize("cause", ["settings differ", "code differs", "cut their objects"])
def test_a_decode_instance_that_cannot_read_its_prefill_instance_computes_at_once_and_says_why_once(
    world, monkeypatch, cause
):
    monkeypatch.setattr(load.log, "_warned", set())
    monkeypatch.setattr(load.log, "warning", warning := mock.Mock())
    prefill = world.engine(DEEP, simulated("kv_producer"))
    if cause == "settings differ":
        decode = world.engine(DEEP, simulated("kv_consumer", namespace="other"))
    elif cause == "code differs":
        decode = computing_otherwise(world, DEEP, simulated("kv_consumer"), code="new")
    else:
        decode = world.engine(replace(DEEP, block_size=128), simulated("kv_consumer"))
        monkeypatch.setattr(LayoutTranslation, "between", lambda ours, theirs: None)
    started = world.now
    for tokens in TOKENS, OTHER, prompt(400, 2):
        assert decode.warm(tokens, params=prefill.warm(tokens).params).external == 0
    assert world.now - started < 1
    assert decode.counters["missed_tokens", "handover"] >= 2 * 384
    assert warning.call_count == 1 and cause in warning.call_args.args[1]


def test_a_scheduler_that_cannot_move_objects_learns_of_peers_and_records_verdicts_through_a_rank(world):
    old = world.engine(DEEP)
    prompts = [prompt(400, seed) for seed in range(3)]
    for each in prompts:
        old.warm(each)
    moves = property(lambda backend: backend.client.role.value != "lookup")
    at_once = mock.Mock(
        side_effect=lambda task, name: world.engines[0].connector.scheduler._threads.submit(task)
    )
    with (
        mock.patch.object(SimulatedBackend, "moves_objects", moves),
        mock.patch("kvpool.namespace.registry.run_in_thread", at_once),
        mock.patch("kvpool.connector.worker.worker.run_in_thread", at_once),
    ):
        new = world.engine(DEEP, code="new")
        assert [new.warm(each, 3).external for each in prompts] == [0, 0, 384]
    assert old.warm(prompt(400, 0), cache_salt="s").external == 0
    assert world.engine(DEEP, code="new").warm(prompts[2]).external == 384


# The audit.


def plant(world, chunk_id):
    """Reverses one object's payload, under a good checksum."""
    key = max(key for key in world.pool.keys if key[CHUNK] == chunk_id)
    stored = bytearray(world.pool.objects[key])
    stored[HEADER_BYTES:] = stored[HEADER_BYTES:][::-1]
    seal(key, memoryview(stored))
    world.pool.objects[key] = bytes(stored)
    return key


@pytest.mark.parametrize("cut", [{}, {"tp": 2, "pp": 2, "batch_tokens": 100}, {"block_size": 128}], ids=str)
def test_an_audit_finds_a_wrong_object_that_has_a_good_checksum_and_removes_only_its_chunk(world, cut):
    stored = world.engine(DEEP).warm(TOKENS)
    auditor = world.engine(replace(DEEP, **cut), simulated("kv_consumer", audit_fraction=1))
    assert auditor.warm(TOKENS).external == 0
    assert (auditor.counters["audited_tokens"], auditor.counters["audit_mismatches"]) == (384, 0)
    wrong = plant(world, stored.chunk_ids[4])
    auditor.warm(TOKENS)
    assert auditor.counters["audit_mismatches"] == 1 and wrong not in world.pool.objects
    assert [world.engine(DEEP).warm(TOKENS).external for _ in range(2)] == [256, 384]
    assert {key[NAMESPACE] for key in world.pool.keys} == {wrong[NAMESPACE]}


def test_an_audit_takes_its_share_of_the_hits(world):
    engine = world.engine(Setup(), simulated(audit_fraction=0.25))
    hits = [engine.warm(prompt(65)).external for _ in range(101)]
    assert 15 < hits[1:].count(0) < 35
    assert (
        engine.counters["missed_tokens", "audited"]
        == engine.counters["audited_tokens"]
        == 64 * hits[1:].count(0)
    )


def test_a_stuck_comparison_keeps_no_block_that_the_engine_wants(world):
    world.engine(Setup()).warm(TOKENS)
    engine = world.engine(Setup(blocks=30), code="new")
    with world.paused("send"):
        results = [engine.add(each) for each in (TOKENS, OTHER)]
        engine.run(lambda: all(each.finish for each in results))
    assert engine.idle_steps < 6
