"""The Ascend plug-in on a simulated device, with caches shaped as vllm-ascend builds them."""

import sys
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.accelerator import Repacker
from kvpool.layout import SKIP, Section, canonical_layer, opaque_layer
from kvpool_backends.cpu import CpuDevice
from kvpool_backends.npu import NpuDevice, numa, operators
from kvpool_backends.npu.transpose import TransposingRepacker
from tests.devices import ascend_caches as ascend
from tests.devices.reference import Shape, arena_of, check, copy_of, section_of
from tests.devices.round_trips import ASCEND, GQA, check_across_engines, check_opaque
from tests.devices.simulated_npu import open_npu

TRANSPOSED = "transposition and page copies, batched copies"


def open_plain_npu(section):
    return open_npu(section, operators=False)


def open_cpu(section):
    return closing(CpuDevice([section]))


@pytest.mark.parametrize("open_device", [open_npu, open_plain_npu, open_cpu])
@pytest.mark.parametrize("kind", ASCEND)
def test_opaque_pages_round_trip(open_device, kind):
    check_opaque(open_device, kind)


@pytest.mark.parametrize("open_device", [open_npu, open_plain_npu, open_cpu])
@pytest.mark.parametrize("options", GQA, ids=str)
def test_gqa_crosses_to_a_cuda_shaped_cache_and_back(open_device, options):
    check_across_engines(open_device, open_cpu, options)


def gqa_section(layers, blocks, order="NHD", **options):
    caches = (ascend.by_head(ascend.gqa(blocks, order=order, **options), order) for _ in range(layers))
    return Section(tuple(canonical_layer("layer", kv, blocks) for kv in caches), 1)


@pytest.mark.parametrize("options", GQA, ids=str)
def test_a_tile_of_gqa_takes_three_operators_in_each_of_vllm_ascends_layouts(options):
    section = gqa_section(layers=12, blocks=3, heads=2, **options)
    copy = copy_of(section, [2, 0])
    with open_npu(section, pin=False) as device:  # Pinned memory would have its trial first.
        assert device.describe() == TRANSPOSED
        device.gather(copy)
        device.scatter(copy)
    assert device.module.operators == ["swap_blocks_batch", "copy_", "swap_blocks_batch"] * 2


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=["too_slow"])
@given(data=st.data(), to_cache=st.booleans())
def test_the_transposition_matches_numpy_whatever_is_left_out(data, to_cache):
    pages, rows, shards, per_object, sides, layers = data.draw(st.tuples(*[st.integers(1, 3)] * 6))
    order = data.draw(st.sampled_from([(0, 1, 2, 3), (0, 1, 3, 2), (1, 0, 3, 2)]))
    width, gap = data.draw(st.sampled_from([64, 6])), data.draw(st.sampled_from([0, 10]))
    shape = Shape(pages, rows, (width,) * sides, order, gaps=(gap, gap, 0, 0, gap))
    section = section_of([shape] * layers, 4 * per_object + 1, shards, per_object)
    copy = copy_of(section, data.draw(st.permutations(range(section.num_blocks)))[1:])
    for table in copy.blocks, copy.offsets:
        table.flat[data.draw(st.lists(st.integers(0, table.size - 1), max_size=3))] = SKIP
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NpuDevice, "slot_bytes", data.draw(st.sampled_from([512, 4096, 65536])))
        with open_npu(section) as device:
            assert device.describe() == TRANSPOSED
            check(device, copy, to_cache)


@pytest.mark.parametrize(
    "shapes",
    [
        [Shape(1, 4, (96, 64))],
        [Shape(1, 4, (64, 64)), Shape(1, 2, (64, 64))],
        [Shape(1, 4, (64, 64), gaps=(0, 0, 0, 16, 0))],
    ],
    ids=["K wider than V", "unlike layers", "gaps in a page"],
)
def test_other_layouts_are_indexed_without_a_warning(shapes, caplog):
    section = section_of(shapes, num_blocks=4, shards=2)
    with open_npu(section) as device:
        assert device.describe() == "torch indexing, batched copies" and not caplog.text
        check(device, copy_of(section, [3, 1]), to_cache=True)


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"batch": False}, "transposition and page copies, single copies"),
        ({"kernel": False}, "torch indexing, batched copies"),
        ({"operators": False}, "torch indexing, single copies"),
    ],
)
def test_the_settings_and_the_operators_choose_the_path(options, path):
    section = section_of([Shape(1, 4, (64, 64))], num_blocks=4, shards=2)
    with open_npu(section, **options) as device:
        assert device.describe() == path
        check(device, copy_of(section, [3, 1]), to_cache=True)


def test_no_repacker_that_fails_to_warm_up_stops_the_engine(monkeypatch, caplog):
    for kind in TransposingRepacker, Repacker:
        monkeypatch.setattr(kind, "warm_up", Mock(side_effect=RuntimeError("aclnn is unwell")))
    section = section_of([Shape(1, 4, (64, 64))], num_blocks=4, shards=2)
    with open_npu(section) as device:
        assert device.describe() == "one torch copy per block, batched copies"
        for to_cache in False, True:
            check(device, copy_of(section, [3, 1]), to_cache)
    assert "torch indexing failed (aclnn is unwell). It uses one torch copy per block" in caplog.text


@pytest.mark.parametrize(
    ("cache", "page"), [(ascend.mla(4), 147456), (ascend.gqa(4, heads=1), 65536)], ids=["mla", "gqa"]
)
def test_an_opaque_page_goes_straight_to_pinned_memory_as_one_copy(cache, page):
    section = Section((opaque_layer("layer", cache, 4),), 1)
    copy = copy_of(section, [3, 1], arena_of(4 * page))
    copy.offsets[:] += 4096
    with open_npu(section) as device:
        assert device.settle(copy.arena) > 0.95
        for to_cache in False, True:
            check(device, copy, to_cache)
            assert device.module.batches[-1] == (0 if to_cache else 1, [page, page])


@pytest.mark.parametrize("skipped", [[0], [0, 1, 2], [1, 3, 6], [0, 2, 4, 6], [4, 5, 6, 7]], ids=str)
def test_skipped_blocks_take_copies_away_from_a_load_straight_to_the_pages(skipped):
    section = Section(tuple(opaque_layer("layer", ascend.mla(9), 9) for _ in range(3)), 4)
    copy = copy_of(section, [8, 6, 4, 2, 0, 7, 5, 3], arena_of(4 * section.object_bytes))
    copy.offsets[:] += 4096  # The arena's first page is not pinned.
    copy.blocks.flat[skipped] = SKIP
    with open_npu(section) as device:
        device.settle(copy.arena)
        device.scatter(copy)  # The first copy to pinned memory has a trial before it.
        device.module.batches.clear()
        device.scatter(copy)
    [(_, sizes)] = device.module.batches
    assert sizes == [147456] * 3 * (8 - len(skipped))


def test_vllm_ascend_is_told_not_to_migrate_the_pool(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_ascend.cpu_binding", binding := Mock())
    with open_npu(section_of([Shape(1, 1, (32,))], num_blocks=1, shards=1)) as device:
        device.attach(arena_of(4096))
    binding.register_pinned_host_memory.assert_called_once_with()


@pytest.mark.parametrize("absent", [None, "setting", "arm", "program"])
def test_a_migration_that_cannot_be_prevented_is_warned_of_only_if_it_will_run(monkeypatch, caplog, absent):
    config = SimpleNamespace(enable_cpu_binding=absent != "setting")
    modules = {
        "cpu_binding": SimpleNamespace(is_arm_cpu=lambda: absent != "arm"),
        "ascend_config": SimpleNamespace(get_ascend_config=lambda: config),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"vllm_ascend.{name}", module)
    monkeypatch.setattr("shutil.which", lambda name: None if absent == "program" else name)
    numa.warn_of_migration()
    assert ("enable_cpu_binding" in caplog.text) == (absent is None)


def test_a_device_that_cannot_pin_is_not_blamed_on_the_locked_memory_limit(caplog):
    section = section_of([Shape(1, 4, (64, 64))], num_blocks=4, shards=2)
    copy = copy_of(section, [3, 1], arena_of(1 << 16))
    with open_npu(section, operators=False) as device:
        assert device.settle(copy.arena) == 0
        check(device, copy, to_cache=True)
    assert "cannot pin host memory. This vllm-ascend has no operator" in caplog.text
    assert "ulimit" not in caplog.text


def test_a_batch_is_never_longer_than_the_driver_takes():
    section = section_of([Shape(1, 1, (32,))], num_blocks=2400, shards=1)
    with open_npu(section, pin=False) as device:
        check(device, copy_of(section, np.arange(2400)[::-1]), to_cache=False)
    lengths = [len(sizes) for _, sizes in device.module.batches]
    assert lengths == [operators.MAX_BATCH, 2400 - operators.MAX_BATCH] * 2
