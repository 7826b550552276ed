"""Cache families and parallel layouts. The stand-in model compares every byte that a hit brings back."""

import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kvpool.errors import UnsupportedError
from kvpool.keys import CHUNK, size_of
from tests.rig import Engine, Setup, WrongBytes, pool, prompt, rank
from tests.rig.families import FAMILIES
from tests.rig.setups import plan
from tests.simulation.scenario import LAYOUTS
from tests.simulation.world import simulated

TOKENS = prompt(200)
HEAD_BYTES = 192 * 2 * 16
"""One head's share of the 192 tokens that are saved: two layers, and 16 bytes of K and V a token."""


def hit(world, setup, connector=None):
    """In a new engine, whose other block ids come from a request that ran before."""
    engine = world.engine(setup, connector)
    engine.generate(prompt(40, seed=9), params={"skip_save": True})
    return engine.generate(TOKENS, 4).external


def stored_bytes(world):
    return sum(map(size_of, world.pool.keys))


def written_keys(world):
    return [key for name, keys in world.pool.calls if name == "put" for key in keys]


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize("byte_format", ["canonical", "opaque"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_comes_back_byte_for_byte(world, family, byte_format, layerwise):
    setup = Setup(family, tp=2, layers=4, layout="BLHNC")
    connector = simulated(byte_format=byte_format, layerwise=layerwise)
    world.engine(setup, connector).generate(TOKENS)
    assert hit(world, setup, connector) == 192


def test_the_stand_in_model_notices_one_wrong_byte():
    with Engine(Setup()) as engine:
        result = engine.add(TOKENS, 2)
        engine.step()
        [blocks] = engine.scheduler.kv_cache_manager.get_block_ids(result.request.request_id)
        engine.ranks[0].caches["model.layers.1.attn"].view(torch.uint8)[blocks[3], 1, 5, 2] ^= 1
        with pytest.raises(WrongBytes):
            engine.step()


def test_real_threads_and_a_real_store_carry_a_hybrid_between_two_engines(tmp_path):
    connector = pool(
        backend="disk", disk={"path": str(tmp_path)}, staging_memory="4MiB", timeout=60, lookup_timeout=60
    )
    for tp, due in (2, 0), (1, 192):
        with Engine(Setup("window", tp=tp, async_scheduling=True), connector) as engine:
            assert engine.generate(TOKENS, 4).external == due


@pytest.mark.parametrize("heads", [1, 2, 8])
@pytest.mark.parametrize("writer", [1, 8])
def test_each_head_is_written_once_and_read_at_any_tensor_parallel_size(world, heads, writer):
    world.engine(Setup(heads=heads, tp=writer)).generate(TOKENS)
    assert stored_bytes(world) == heads * HEAD_BYTES
    assert sorted(written_keys(world)) == sorted(world.pool.keys)
    assert [hit(world, Setup(heads=heads, tp=tp)) for tp in (1, 2, 4, 8)] == [192] * 4


@pytest.mark.parametrize("layout", [{"tp": 4}, {"tp": 8}, {"pcp": 2}, {"tp": 2, "pcp": 2}], ids=str)
def test_a_latent_is_stored_once_and_every_rank_loads_it(world, layout):
    world.engine(Setup("mla", **layout)).generate(TOKENS)
    assert stored_bytes(world) == HEAD_BYTES
    assert sorted(written_keys(world)) == sorted(world.pool.keys)
    assert hit(world, Setup("mla", **layout)) == hit(world, Setup("mla")) == 192


@pytest.mark.parametrize(
    ("setup", "heads"),
    [
        (Setup("mla", tp=4, dcp=4), 1),
        (Setup("mla", tp=8, dcp=2), 1),
        (Setup("mla", pcp=2, dcp=2), 1),
        (Setup("dense", tp=4, dcp=2), 2),
        (Setup("dense", tp=8, dcp=2), 2),
    ],
)
def test_context_parallel_ranks_store_every_shard_and_share_only_with_their_like(world, setup, heads):
    world.engine(setup).generate(TOKENS)
    assert stored_bytes(world) == heads * HEAD_BYTES
    assert hit(world, setup) == 192
    assert hit(world, replace(setup, dcp=1)) == 0


@pytest.mark.parametrize(
    "setup",
    [
        Setup("dense", tp=2, pcp=2),
        Setup("sparse", tp=4, dcp=2, layout="BLHNC"),
        Setup("sparse", tp=8, layout="BLHNC", speculation="mtp"),
        Setup("mamba", tp=2, pp=2, layers=4),
        Setup("window", tp=4, pp=2, layers=4, speculation="eagle"),
    ],
)
def test_layouts_combine(world, setup):
    world.engine(setup).generate(TOKENS)
    assert hit(world, setup) == 192


def test_a_hit_ends_where_one_rank_of_one_stage_lacks_a_chunk(world):
    engine = world.engine(Setup(tp=2, pp=2), simulated(chunk_tokens=16))
    third = engine.warm(TOKENS).chunk_ids[2]
    [part] = engine.ranks[3].connector.worker.shares[0].suffixes
    [key] = [key for key in world.pool.keys if key[CHUNK] == third and key.endswith(part)]
    world.pool.evict([key])
    assert engine.generate(TOKENS).external == 32


@pytest.mark.parametrize("writer", LAYOUTS)
def test_every_cache_layout_reads_what_any_other_wrote(world, writer):
    world.engine(Setup(layout=writer)).generate(TOKENS)
    assert [hit(world, Setup(layout=reader)) for reader in LAYOUTS] == [192] * 6


def test_opaque_pages_are_read_only_in_their_own_layout(world):
    connector = simulated(byte_format="opaque")
    for layout in LAYOUTS:
        assert [hit(world, Setup(layout=layout), connector) for _ in range(2)] == [0, 192]


FORMS = [
    Setup(),
    Setup(kernel_block=4, layout="LBHNC"),
    Setup("padded"),
    Setup(ascend="NHD"),
    Setup(ascend="HND", layout="LBHNC", tp=2),
    Setup(ascend="NHD", kernel_block=2),
]


@pytest.mark.parametrize("writer", FORMS)
def test_packed_pages_kernel_blocks_padding_and_ascends_tuples_read_one_another(world, writer):
    world.engine(writer).generate(TOKENS)
    assert stored_bytes(world) == 2 * HEAD_BYTES
    assert [hit(world, reader) for reader in FORMS] == [192] * len(FORMS)


def test_ascends_latent_tuples_share_only_with_their_like(world):
    ascend = Setup("mla", ascend="NHD", tp=2)
    assert [hit(world, setup) for setup in (ascend, Setup("mla"), ascend)] == [0, 0, 192]


@pytest.mark.parametrize("byte_format", ["canonical", "opaque"])
@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC"])
def test_every_kernel_page_of_a_block_comes_back_beside_a_state_group(world, layout, byte_format):
    setup, connector = Setup("mamba", kernel_block=4, layout=layout), simulated(byte_format=byte_format)
    world.engine(setup, connector).generate(TOKENS)
    assert hit(world, setup, connector) == 192


@pytest.mark.parametrize(
    ("five_dimensions", "message"), [(True, None), (False, "no multiple of the 128 blocks")]
)
def test_a_shape_that_is_not_understood_is_stored_whole_or_stops_start_up(world, five_dimensions, message):
    allocate = rank.Rank._allocate

    def reshaped(self):
        caches, views = allocate(self)
        split = {name: cache.unflatten(3, (2, -1)) for name, cache in caches.items()}
        return {name: c if five_dimensions else c.movedim(3, 0) for name, c in split.items()}, views

    with mock.patch.object(rank.Rank, "_allocate", reshaped):
        if message:
            with pytest.raises((UnsupportedError, SystemExit), match=message):
                world.engine(Setup(kernel_block=4))
        else:
            assert [hit(world, Setup(kernel_block=4)) for _ in range(2)] == [0, 192]


def test_groups_of_different_block_sizes_and_dtypes_hit_together(world):
    setup = Setup("mixed")
    assert {group.block_size for group in plan(setup).scheduler_cache.kv_cache_groups} == {16, 32}
    world.engine(setup).generate(TOKENS)
    assert hit(world, setup) == 192


def test_a_layer_that_shares_anothers_cache_is_not_stored_again(world):
    world.engine(Setup("aliased", layers=4)).generate(TOKENS)
    assert stored_bytes(world) == 2 * HEAD_BYTES
    assert hit(world, Setup("aliased", layers=4)) == 192


@pytest.mark.parametrize(("wanted", "chunk"), [(16, 16), (32, 48), (64, 96)])
def test_no_chunk_straddles_two_spans_of_chunked_attention(world, wanted, chunk):
    engine = world.engine(Setup("chunked", window=48, batch_tokens=48), simulated(chunk_tokens=wanted))
    assert engine.connector.pool_config.cache_groups.chunk_tokens == chunk
    engine.warm(TOKENS)
    assert [engine.warm(TOKENS[:length]).external for length in (97, 200)] == [96, 192]


def test_a_window_loads_only_the_chunks_before_its_boundary(world):
    engine = world.engine(Setup("window_only", heads=1), simulated(chunk_tokens=16))
    engine.warm(TOKENS)
    assert engine.generate(TOKENS).external == 192
    assert sum(len(keys) for name, keys in world.pool.calls if name == "get") == 3


@pytest.mark.parametrize(
    ("speculation", "family", "async_scheduling"),
    list(itertools.product(["ngram", "eagle", "mtp"], ["dense", "mla", "mamba"], [False, True])),
)
def test_speculation_hits_as_far_as_the_engines_own_cache_and_stores_no_rejected_token(
    world, speculation, family, async_scheduling
):
    setup = Setup(family, speculation=speculation, async_scheduling=async_scheduling)
    engine = world.engine(setup, simulated(chunk_tokens=16, save_decode=True))
    assert engine.config.num_hash_lookahead_tokens == ["ngram", "eagle", "mtp"].index(speculation)
    chat = list(engine.generate(TOKENS, 60).request.all_token_ids)
    local = engine.generate(TOKENS).local
    engine.forget()
    assert engine.warm(TOKENS).external == local == 192
    assert engine.generate(chat + prompt(5)).external >= 240


def test_a_drafter_that_reads_ahead_misses_where_the_next_token_differs(world):
    engine = world.engine(Setup(speculation="eagle"))
    engine.warm(TOKENS)
    assert engine.generate(TOKENS[:128] + prompt(20, seed=1)).external == 64


def test_other_quantisation_scales_miss(world):
    setup = Setup("mixed")
    modules, hits = plan(setup).config.compilation_config.static_forward_context, []
    for scale in 1.0, 2.0, 1.0:
        with mock.patch.dict(modules, {"model.layers.0.attn": SimpleNamespace(_k_scale=torch.tensor(scale))}):
            hits.append(hit(world, setup))
    assert hits == [0, 0, 192]


def test_opaque_pages_of_another_instruction_set_miss(world):
    hits = []
    for vectors in "AVX2", "AVX512", "AVX2":
        with mock.patch("torch.backends.cpu.get_cpu_capability", return_value=vectors):
            hits.append(hit(world, Setup(), simulated(byte_format="opaque")))
    assert hits == [0, 0, 192]


@pytest.mark.parametrize(("family", "tp", "replicas"), [("dense", 2, 1), ("dense", 4, 2), ("mla", 2, 2)])
def test_a_store_is_told_how_many_ranks_load_the_same_objects(world, family, tp, replicas):
    engine = world.engine(Setup(family, heads=2, tp=tp))
    assert [rank.connector.worker.store.backend.client.replicas for rank in engine.ranks] == [replicas] * tp
