"""The bytes that the CUDA plug-in moves, with its kernel compiled by Triton and executed from the PTX."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvpool.device import Copy
from kvpool.layout import SKIP, Layer, Region, Section
from kvpool_backends.cuda import CudaDevice, driver
from tests.devices.cuda.helpers import DEVICE, PATHS, opened, paged_arena, small_section
from tests.devices.reference import Shape, check, copies, copy_of, section_of


@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(copy=copies(DEVICE), to_cache=st.booleans(), pin_limit=st.sampled_from([2**30, 8192, 0]))
def test_any_layout_matches_numpy(gpu, path, copy, to_cache, pin_limit):
    gpu.controls.disorder, gpu.controls.pin_limit = 30, pin_limit
    with opened(copy.section, **PATHS[path]) as device:
        assert device.describe() == path
        device.settle(copy.arena)
        check(device, copy, to_cache)
        assert not gpu.waiting


@pytest.mark.parametrize(
    ("unit", "access"), [(16, "v4.b32"), (8, "v2.b32"), (4, "b32"), (2, "b16"), (1, "b8")]
)
def test_each_thread_moves_a_whole_unit_in_one_access(gpu, unit, access):
    section = section_of([Shape(2, 3, (192 + unit,))] * 2, num_blocks=4, shards=2, device=DEVICE)
    with opened(section) as device:
        assert device.describe() == "the Triton kernel, single copies"
        for to_cache in False, True:
            check(device, copy_of(section, [3, 1]), to_cache)
            assert set(re.findall(r"st\.global\.(\S+)", gpu.last_kernel.text)) == {access}
            # The tables are read in 64 bits.
            assert set(re.findall(r"ld\.global\.(\S+)", gpu.last_kernel.text)) == {access, "b64"}


def test_a_tile_is_one_launch_of_a_kernel_that_start_up_has_compiled(gpu, monkeypatch):
    monkeypatch.setattr(CudaDevice, "slot_bytes", 1 << 20)
    shapes = [Shape(1, 64, (512,)), Shape(1, 1, (16,)), Shape(4, 16, (256, 256), order=(0, 1, 2, 3))]
    section = section_of(shapes, num_blocks=4, shards=1, device=DEVICE)
    with opened(section) as device:
        loaded = len(gpu.kernels)
        gpu.reset_counts()
        for layers in range(1), range(1, 2), range(1, 3), range(3):
            device.gather(copy := replace(copy_of(section, [3, 1, 0]), layers=layers))
            device.scatter(copy)
    assert gpu.launches == ["repack"] * 8 and len(gpu.kernels) == loaded


@pytest.mark.parametrize("far", range(4), ids=["block", "page", "shard", "row"])
def test_the_kernel_reaches_past_4_gib(far):
    strides = [16, 64, 256, 1024, 1]
    strides[far] = 2**31 + 4096
    memory = torch.empty(2**32 + 2**14, dtype=torch.uint8, device=DEVICE)  # Most of it is never touched.
    view = memory.as_strided((3, 3, 3, 3, 16), strides)
    view.copy_(wanted := torch.randint(256, view.shape, dtype=torch.uint8))
    copy = copy_of(section := Section((Layer("far", (Region(view, 0, 16),)),), 1), [2])
    with opened(section) as device:
        assert device.describe() == "the Triton kernel, single copies"
        device.gather(copy)
    assert np.array_equal(copy.arena.memory[copy.offsets[0, 2] :][:144], wanted[2, :, 2].flatten())


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("skipped", [[], [0], [1], [0, 3, 5, 6], [0, 2, 4, 6]], ids=str)
def test_a_load_is_one_descriptor_whatever_blocks_it_skips(gpu, monkeypatch, skipped, batch):
    monkeypatch.setattr(CudaDevice, "slot_bytes", 1 << 20)
    monkeypatch.setattr(CudaDevice, "piece_bytes", 1 << 20)
    section, blocks = small_section(), np.arange(8).reshape(4, 2)
    blocks.flat[skipped] = SKIP
    copy = Copy(section, blocks, paged_arena(12), np.arange(8).reshape(4, 2) * section.object_bytes, range(3))
    with opened(section, batch=batch) as device:
        device.settle(copy.arena)
        check(device, copy, to_cache=True)
        gpu.reset_counts()
        device.scatter(copy)
    assert gpu.controls.descriptors == 1 + 1  # the objects, and the kernel's table
    assert gpu.controls.registered_bytes_copied == copy.arena.memory.size


def test_long_pages_go_straight_to_the_cache_in_batches_that_no_driver_is_known_to_crash_on(gpu, monkeypatch):
    monkeypatch.setattr(CudaDevice, "slot_bytes", 1 << 20)
    monkeypatch.setattr(CudaDevice, "direct_bytes", 64)
    section = section_of([Shape(1, 1, (64,))] * 3, num_blocks=100, shards=1, device=DEVICE)
    gpu.controls.largest_batch = driver.MAX_BATCH
    with opened(section, batch=True, pin=False) as device:
        assert device.describe() == "DMA straight to the pages, batched copies"
        gpu.reset_counts()
        check(device, copy_of(section, range(100)), to_cache=True)
    assert gpu.controls.batch_calls == 2 and not gpu.launches
