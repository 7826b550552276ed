"""The device suite for a real GPU or NPU. It needs torch, and not vLLM. scripts/device-check runs it."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.accelerator import AcceleratorDevice
from kvpool.device import open_device
from kvpool.torch_device import TorchDevice
from kvpool_cpu import CpuDevice
from tests.devices.reference import Shape, arena_of, bytes_of, check, copies, copy_of, expected, section_of
from tests.devices.round_trips import ASCEND, GQA, check_across_engines, check_opaque

NAMED = os.environ.get("KVPOOL_TEST_DEVICE")
DEVICE = torch.device(NAMED) if NAMED else torch.accelerator.current_accelerator(check_available=True)
REHEARSAL = NAMED == "cpu"
pytestmark = [pytest.mark.hardware, pytest.mark.skipif(DEVICE is None, reason="no accelerator")]


def open_tuned(section):
    return closing(open_device([section]))


def open_plain(section):
    return closing(TorchDevice([section]))


either = pytest.mark.parametrize("opened", [open_tuned, open_plain])


def large_section():
    return section_of([Shape(1, 64, (512,))] * 8, num_blocks=64, shards=8, device=DEVICE)


@either
@settings(
    max_examples=10 if REHEARSAL else 100, deadline=None, derandomize=True, suppress_health_check=["too_slow"]
)
@given(copy=copies(DEVICE), to_cache=st.booleans())
def test_any_layout_matches_numpy(opened, copy, to_cache):
    with opened(copy.section) as device:
        check(device, copy, to_cache)


@either
@pytest.mark.parametrize("kind", ASCEND)
def test_opaque_pages_round_trip(opened, kind):
    check_opaque(opened, kind, DEVICE)


@pytest.mark.parametrize("options", GQA, ids=str)
def test_objects_are_the_host_engines(options):
    def open_cpu(section):
        return closing(CpuDevice([section]))

    check_across_engines(open_tuned, open_cpu, options, ascend_device=DEVICE)
    check_across_engines(open_cpu, open_tuned, options, cuda_device=DEVICE)


@either
@pytest.mark.parametrize("to_cache", [False, True])
def test_a_copy_comes_after_slow_work_on_the_models_stream(opened, to_cache):
    section = large_section()
    copy, view = copy_of(section, [3]), section.layers[0].regions[0].view
    loaded, _ = expected(copy, to_cache=True)
    module, matrix = (
        torch.get_device_module(DEVICE),
        torch.ones([8 if REHEARSAL else 4096] * 2, device=DEVICE),
    )
    module.set_device(DEVICE)
    with opened(section) as device, ThreadPoolExecutor(1) as pool, torch.inference_mode():
        module.synchronize()
        with module.stream(module.Stream()):
            for _ in range(200):
                matrix @ matrix
            view[3].zero_()
            fence = device.fence()
        pool.submit(device.scatter if to_cache else device.gather, copy, fence).result(120)
        module.synchronize()
    if to_cache:
        assert np.array_equal(bytes_of(view), loaded)
    else:
        assert not copy.arena.memory[copy.offsets[0, 0] :][: section.layer_offsets[1]].any()


def test_the_tuned_path_needed_no_fallback():
    with open_tuned(large_section()) as device:
        if isinstance(device, AcceleratorDevice):
            assert all(type(each) is device.repacker for each in device._repackers.values())
            assert device.batched or DEVICE.type != "npu", "vllm-ascend's operators are missing or refused"
        else:
            assert REHEARSAL, "no plug-in was found for this device"


@either
def test_a_load_leaves_alone_what_the_model_writes_meanwhile(opened):
    section = large_section()
    copy, view = copy_of(section, range(8)), section.layers[0].regions[0].view
    with opened(section) as device, ThreadPoolExecutor(1) as pool, torch.inference_mode():
        counter, writes = view[63, 0, 0, 0].view(torch.int32).zero_(), 0
        loads = [pool.submit(device.scatter, copy, device.fence()) for _ in range(8)]
        while not loads[-1].done():
            counter.add_(1)
            writes += 1
        assert [load.exception() for load in loads] == [None] * 8
    assert (counter.cpu() == writes).all()


def test_threads_copy_across_the_borders_of_pinned_pieces():
    section = large_section()
    whole = copy_of(section, range(32), arena_of(80 << 20))
    whole.offsets[:] += 64
    parts = [replace(whole, blocks=whole.blocks[i::4], offsets=whole.offsets[i::4]) for i in range(4)]
    with open_tuned(section) as device, ThreadPoolExecutor(4) as pool:
        if isinstance(device, AcceleratorDevice):
            assert device.settle(whole.arena) > 0.99, "the driver refused to pin; the log says why"
        list(pool.map(device.gather, parts))
        list(pool.map(device.scatter, [replace(part, blocks=part.blocks + 32) for part in parts]))
    views = [layer.regions[0].view.cpu() for layer in section.layers]
    assert all(torch.equal(view[:32], view[32:]) for view in views)
