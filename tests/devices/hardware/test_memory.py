"""Caches and pools as large, and as allocated, as an engine's."""

import ctypes
import threading
import time
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvpool.config import Settings
from kvpool.server.host_memory import memory_available
from kvpool.tools.bench.shapes import ASCEND_SHAPES, SHAPES
from kvpool.tools.bench.stores import private_pool
from tests.devices.hardware.machine import (
    DEVICE,
    QUICK,
    VARIANTS,
    llama_section,
    needs_accelerator,
    opened,
    unexpected_warnings,
    why_pinning_is_unsupported,
)
from tests.devices.reference import copy_of

GIB = 1 << 30
LARGEST_POOL = 64 * GIB


def move_blocks(layer, shape, sources, targets, **settings):
    """Fills some blocks of a cache of one layer, and checks that they load into others."""
    section = replace(shape, layers=1).shares([layer], 1)[0].section
    wanted = torch.randint(-(2**15), 2**15, (len(sources), *layer.shape[1:]), dtype=torch.int16)
    for block, content in zip(sources, wanted, strict=True):
        layer[block].copy_(content)
    copy = copy_of(section, sources)
    with opened(section, **settings) as device:
        device.gather(copy, device.fence())
        device.scatter(replace(copy, blocks=np.array(targets)[:, None]), device.fence())
    assert torch.equal(torch.stack([layer[block].cpu() for block in targets]), wanted)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "pinning off"])
@pytest.mark.parametrize("name", ["llama-8b", "ascend-llama-8b"])
def test_a_layer_of_over_4_gib_is_reached_to_its_end(name, variant, caplog):
    shape = (SHAPES | ASCEND_SHAPES)[name]
    page = (128, shape.heads, shape.width)
    per_gib = GIB // (2 * int(np.prod(page)))
    layer = torch.empty(4 * per_gib + 8, *page, dtype=torch.int16, device=DEVICE)
    blocks = [1, 2 * per_gib + 1, 4 * per_gib + 1]
    move_blocks(layer, shape, blocks, [block + 1 for block in reversed(blocks)], **VARIANTS[variant])
    assert not [message for message in unexpected_warnings(caplog) if "trial of" in message]


class _AllocationProperties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (("type_handles_location", ctypes.c_int * 4), ("rest", c_uint64 * 2))


@contextmanager
def virtual_memory(granules):
    """A tensor over physical allocations that are mapped side by side, as vLLM's extensible cache is."""
    driver, start, granule, none = ctypes.CDLL("libcuda.so.1"), c_uint64(), c_size_t(), c_uint64(0)
    on_device, pinned, read_write = (1, DEVICE.index), 1, 3
    properties = byref(_AllocationProperties((pinned, 0, *on_device)))

    def call(name, *arguments):
        assert (status := getattr(driver, name)(*arguments)) == 0, f"{name} failed with CUDA error {status}"

    torch.cuda.mem_get_info(DEVICE)  # It binds the device's context to this thread.
    call("cuMemGetAllocationGranularity", byref(granule), properties, 0)
    size = c_size_t(granules * granule.value)
    call("cuMemAddressReserve", byref(start), size, none, none, none)
    places = [c_uint64(start.value + index * granule.value) for index in range(granules)]
    for place in places:
        call("cuMemCreate", byref(handle := c_uint64()), granule, properties, none)
        call("cuMemMap", place, granule, none, handle, none)
        call("cuMemRelease", handle)
    call("cuMemSetAccess", start, size, (ctypes.c_int * 3)(*on_device, read_write), c_size_t(1))
    interface = {"shape": (size.value // 2,), "typestr": "<i2", "data": (start.value, False), "version": 3}
    yield torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=DEVICE)
    torch.cuda.synchronize(DEVICE)
    for place in places:
        call("cuMemUnmap", place, granule)
    call("cuMemAddressFree", start, size)


@pytest.mark.skipif(
    bool(DEVICE) and (DEVICE.type != "cuda" or bool(torch.version.hip)), reason="it needs CUDA"
)
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "pinning off"])
def test_a_cache_in_virtual_memory_is_copied(variant, caplog):
    shape = SHAPES["deepseek-v3"]
    with virtual_memory(granules=4) as memory:
        page = 512 * shape.width  # Long enough to go straight, and so that some pages lie in two granules.
        layer = memory[: len(memory) // page * page].view(-1, 512, 1, shape.width)
        move_blocks(layer, shape, [0, 3, len(layer) - 1], [7, 1, 2], **VARIANTS[variant])
    assert not [message for message in unexpected_warnings(caplog) if "trial of" in message]


def launch_latency(counter, until):
    """Launches small operators until told to stop, and returns how long their calls took, in microseconds."""
    times, module = [], torch.get_device_module(DEVICE)
    while not (times and until()):
        for _ in range(2 if QUICK else 200):
            began = time.perf_counter()
            counter.add_(1)
            times.append(1e6 * (time.perf_counter() - began))
        module.synchronize()
    figures = np.percentile(times, [50, 99, 100]).tolist()
    return dict(
        zip(["median", "p99", "longest", "mean"], np.round([*figures, np.mean(times)], 1), strict=True)
    )


def after(seconds):
    end = time.monotonic() + (0 if QUICK else seconds)
    return lambda: time.monotonic() > end


@needs_accelerator
@pytest.mark.timeout(200)
def test_pinning_a_large_pool_leaves_the_engine_its_memory(record_property):
    if reason := why_pinning_is_unsupported():
        record_property("cannot_pin", reason)
        pytest.skip(f"the device cannot pin. {reason}")
    size = 80 << 20 if QUICK else min(LARGEST_POOL, memory_available() * 2 // 3 // GIB * GIB)
    section, counter, settings = llama_section(), torch.zeros(1, device=DEVICE), Settings.of({"timeout": 30})
    with private_pool(settings, size) as target, opened(section, target.store) as device:
        arena, free, latency = target.store.arena(), device.free_memory(), {}
        latency["idle"] = launch_latency(counter, after(1))
        device.fence()
        latency["pinning as an engine does"] = launch_latency(counter, after(5))
        began, hurry = time.monotonic(), threading.Thread(target=device.settle, args=[arena])
        hurry.start()
        latency["pinning without pauses"] = launch_latency(counter, lambda: not hurry.is_alive())
        seconds, share, left = time.monotonic() - began, device.settle(arena), device.free_memory()
        figures = {"pool_bytes": size, "pinned_share": share, "seconds_without_pauses": round(seconds, 2)}
        figures |= {"free_device_bytes": [free, left], "launch_microseconds": latency}
        record_property("pinning", figures)
        copy = copy_of(section, range(8), arena)
        copy.offsets[:] += size - 66 * section.object_bytes
        device.gather(copy, device.fence())
        device.scatter(replace(copy, blocks=copy.blocks + 8), device.fence())
    view = section.layers[-1].regions[0].view.cpu()
    assert torch.equal(view[:8], view[8:16])
    assert left >= min(free, settings.device.keep_free)
    assert share > 0.99, "pinning stopped early; the warning says why"
