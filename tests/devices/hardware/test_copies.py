"""The bytes of every copy path, on the device under test."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvpool.accelerator import AcceleratorDevice
from kvpool.layout import SKIP
from kvpool.tools.bench.shapes import ASCEND_SHAPES, SHAPES
from kvpool_backends.cpu import CpuDevice
from kvpool_backends.generic import TorchDevice
from tests.devices.hardware.machine import (
    DEVICE,
    QUICK,
    VARIANTS,
    llama_section,
    opened,
    opener,
    unexpected_warnings,
)
from tests.devices.reference import arena_of, bytes_of, check, copies, copy_of, expected
from tests.devices.round_trips import ASCEND, GQA, check_across_engines, check_opaque


def open_plain(section):
    return closing(TorchDevice([section]))


tuned_and_plain = pytest.mark.parametrize("open_device", [opened, open_plain], ids=["default", "no plug-in"])
every_variant = pytest.mark.parametrize("open_device", [*map(opener, VARIANTS)], ids=list(VARIANTS))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["llama-8b-tp8", "ascend-qwen3-32b-tp8", "ascend-deepseek-v3"])
def test_start_up_proves_the_chosen_path_with_no_fallback(pool, name, variant, caplog, record_property):
    shape = (SHAPES | ASCEND_SHAPES)[name]
    shape = replace(shape, layers=2) if QUICK else shape
    [share] = shape.shares(shape.allocate(4, shape.default_block_tokens, DEVICE), 1)
    with opened(share.section, pool.store, **VARIANTS[variant]) as device:
        if isinstance(device, AcceleratorDevice):
            record_property("path", device.describe(pool.store.arena()))
        else:
            assert DEVICE.type == "cpu", "no plug-in was found for this device"
    assert not unexpected_warnings(caplog)


@tuned_and_plain
@settings(
    max_examples=4 if QUICK else 60, deadline=None, derandomize=True, suppress_health_check=[*HealthCheck]
)
@given(copy=copies(DEVICE), to_cache=st.booleans())
def test_any_layout_matches_numpy(open_device, copy, to_cache):
    with open_device(copy.section) as device:
        check(device, copy, to_cache)


@pytest.mark.parametrize("kind", ASCEND)
def test_opaque_pages_round_trip(kind):
    check_opaque(opened, kind, DEVICE)


@pytest.mark.parametrize("options", GQA, ids=str)
def test_objects_are_the_host_engines(options):
    def open_cpu(section):
        return closing(CpuDevice([section]))

    check_across_engines(opened, open_cpu, options, ascend_device=DEVICE)
    check_across_engines(open_cpu, opened, options, cuda_device=DEVICE)


@every_variant
def test_a_load_leaves_skipped_blocks_alone(open_device):
    copy = copy_of(section := llama_section(blocks_per_object=4), range(8))
    copy.blocks.flat[[0, 6]] = SKIP
    with open_device(section) as device:
        check(device, copy, to_cache=True)


@tuned_and_plain
@pytest.mark.parametrize("to_cache", [False, True])
def test_a_copy_comes_after_slow_work_on_the_models_stream(open_device, to_cache):
    section = llama_section()
    copy, view = copy_of(section, [3]), section.layers[0].regions[0].view
    loaded, _ = expected(copy, to_cache=True)
    module, matrix = (
        torch.get_device_module(DEVICE),
        torch.ones([8 if QUICK or DEVICE.type == "cpu" else 4096] * 2, device=DEVICE),
    )
    module.set_device(DEVICE)
    with open_device(section) as device, ThreadPoolExecutor(1) as pool, torch.inference_mode():
        module.synchronize()
        with module.stream(module.Stream()):
            for _ in range(2 if QUICK else 200):
                matrix @ matrix
            view[3].zero_()
            fence = device.fence()
        pool.submit(device.scatter if to_cache else device.gather, copy, fence).result(120)
        module.synchronize()
    if to_cache:
        assert np.array_equal(bytes_of(view), loaded)
    else:
        assert not copy.arena.memory[copy.offsets[0, 0] :][: section.layer_offsets[1]].any()


@tuned_and_plain
def test_a_load_leaves_alone_what_the_model_writes_meanwhile(open_device):
    section = llama_section()
    copy, view = copy_of(section, range(8)), section.layers[0].regions[0].view
    with open_device(section) as device, ThreadPoolExecutor(1) as pool, torch.inference_mode():
        counter, writes = view[63, 0, 0, 0].view(torch.int32).zero_(), 0
        loads = [pool.submit(device.scatter, copy, device.fence()) for _ in range(8)]
        while not loads[-1].done():
            counter.add_(1)
            writes += 1
        assert [load.exception() for load in loads] == [None] * 8
    assert (counter.cpu() == writes).all()


@every_variant
def test_threads_copy_across_the_borders_of_pinned_pieces(open_device):
    section, border = llama_section(), AcceleratorDevice.piece_bytes
    whole = copy_of(section, range(32), arena_of(border + 300 * section.object_bytes))
    whole.offsets[:] += border - 8 * section.object_bytes + 64
    parts = [replace(whole, blocks=whole.blocks[i::4], offsets=whole.offsets[i::4]) for i in range(4)]
    with open_device(section) as device, ThreadPoolExecutor(4) as pool:
        if isinstance(device, AcceleratorDevice):
            device.settle(whole.arena)
        list(pool.map(device.gather, parts))
        list(pool.map(device.scatter, [replace(part, blocks=part.blocks + 32) for part in parts]))
    views = [layer.regions[0].view.cpu() for layer in section.layers]
    assert all(torch.equal(view[:32], view[32:]) for view in views)
