"""The CUDA plug-in without a GPU: its kernel interpreted and compiled, and its driver call against cuda.h."""

import logging
import re
import subprocess
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import create_function_from_signature

import kvpool_cuda
from kvpool.errors import KVPoolError
from kvpool.layout import Layer, Region, Section
from kvpool_cpu import CpuDevice
from kvpool_cuda import kernel
from kvpool_cuda.driver import Driver
from tests.devices.reference import Shape, bytes_of, check, copies, copy_of, section_of
from tests.devices.simulated import Simulator

REPACK = kernel.repack


class Gpu(Simulator):
    """The simulator, as torch.cuda, the driver and Triton's launcher."""

    has_batches = True

    def __init__(self, patch):
        super().__init__()
        self.launches, self.relaxed = [], set()
        patch.setattr(kernel, "repack", self)
        patch.setattr(kvpool_cuda, "Driver", lambda: self)

    def __getitem__(self, grid):
        def launch(*args):
            self.launches.append(args[3:])
            self.current_stream().queue(partial(InterpretedFunction(REPACK.fn)[grid], *args))

        return launch

    def copy_batch(self, targets, sources, sizes, stream):
        self.queue_batch(self.streams[stream], targets, sources, sizes)

    def ignore_captures(self):
        self.relaxed.add(threading.current_thread().name)

    def cudart(self):
        return SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: self.pin(address, size) or 0,
            cudaHostUnregister=lambda address: self.unpin(address) or 0,
        )

    check_error = staticmethod(torch.cuda.check_error)

    def mem_get_info(self, device):
        pass


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=["too_slow"])
@given(copy=copies(), to_cache=st.booleans())
def test_the_interpreted_kernel_matches_numpy(copy, to_cache):
    with pytest.MonkeyPatch.context() as patch:
        gpu = Gpu(patch)
        with closing(kvpool_cuda.CudaDevice([copy.section], gpu)) as device:
            gpu.pageable.append((copy.arena.address, copy.arena.memory.size))
            device.settle(copy.arena)
            check(device, copy, to_cache)
    assert gpu.idle and not gpu.pinned and not gpu.violations


def test_one_launch_packs_all_layers_as_the_host_engine_does(monkeypatch):
    gpu = Gpu(monkeypatch)
    shapes = [Shape(1, 64, (512,)), Shape(2, 8, (256, 256), order=(0, 1, 2, 3))]
    section = section_of(shapes, num_blocks=6, shards=2, blocks_per_object=2)
    ours, theirs = copy_of(section, [5, 1, 0, 3]), copy_of(section, [5, 1, 0, 3])
    before = bytes_of(section.layers[0].regions[0].view)
    with closing(kvpool_cuda.CudaDevice([section], gpu)) as device:
        warmed, gpu.launches = gpu.launches, []
        assert np.array_equal(bytes_of(section.layers[0].regions[0].view), before)
        device.gather(ours)
        device.scatter(ours)
    CpuDevice([section]).gather(theirs)
    assert np.array_equal(ours.arena.memory, theirs.arena.memory)
    assert (
        gpu.launches
        == warmed
        == [(to_cache, 16, kernel.WORDS[16], kernel.TILE) for to_cache in (False, True)]
    )


def test_without_a_kernel_plain_torch_copies_take_over(monkeypatch, caplog):
    gpu, section = Gpu(monkeypatch), section_of([Shape(1, 4, (64,))], num_blocks=4, shards=2)
    monkeypatch.setattr(Gpu, "__getitem__", Mock(side_effect=RuntimeError("Failed to find C compiler")))
    monkeypatch.setattr("kvpool.accelerator.device.log.logger", logging.getLogger("seen"))
    with closing(kvpool_cuda.CudaDevice([section], gpu)) as device:
        check(device, copy_of(section, [3, 1]), to_cache=True)
    assert "C compiler" in caplog.text


def test_our_threads_cannot_break_a_capture_and_the_models_is_left_alone(monkeypatch):
    gpu, section = Gpu(monkeypatch), section_of([Shape(1, 4, (64,))], num_blocks=4, shards=2)
    with closing(kvpool_cuda.CudaDevice([section], gpu)) as device:
        copying = threading.Thread(target=device.gather, args=[copy := copy_of(section, [3])], name="sender")
        device.settle(copy.arena)
        copying.start()
        copying.join()
    assert gpu.relaxed == {"kvpool-pin", "sender"}


def test_tritons_own_launcher_needs_no_kernel_beyond_those_of_start_up(monkeypatch):
    backend = triton.compiler.make_backend(GPUTarget("cuda", 90, 32))
    bind = create_function_from_signature(REPACK.signature, REPACK.params, backend)
    gpu, variants = Gpu(monkeypatch), []
    monkeypatch.setattr(Gpu, "__getitem__", lambda *_: lambda *args: variants.append(str(bind(*args)[1])))
    section = section_of([Shape(1, 64, (512,)), Shape(1, 1, (16,)), Shape(4, 128, (512,))], 4, shards=1)
    with closing(kvpool_cuda.CudaDevice([section], gpu)) as device:
        for layers in range(1), range(1, 2), range(1, 3), range(3):
            device.gather(copy := replace(copy_of(section, [3, 1, 0]), layers=layers))
            device.scatter(copy)
    assert len(variants) == 10 and set(variants) == set(variants[:2])


@pytest.mark.parametrize("far", range(4), ids=["block", "page", "shard", "row"])
def test_the_kernel_reaches_past_4_gib(monkeypatch, far):
    strides = [16, 64, 256, 1024, 1]
    strides[far] = 2**31 + 4096
    view = torch.empty(2**32 + 2**14, dtype=torch.uint8).as_strided(
        (3, 3, 3, 3, 16), strides
    )  # left untouched
    view.copy_(torch.randint(256, view.shape, dtype=torch.uint8))
    section = Section((Layer("far", (Region(view, 0, 16),)),), 1)
    ours, theirs = copy_of(section, [2]), copy_of(section, [2])
    with closing(kvpool_cuda.CudaDevice([section], Gpu(monkeypatch))) as device:
        device.gather(ours)
    CpuDevice([section]).gather(theirs)
    assert np.array_equal(ours.arena.memory, theirs.arena.memory)
    assert np.array_equal(ours.arena.memory[ours.offsets[0, 2] :][:144], view[2, :, 2].flatten())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "to_cache", "unit"),
    [
        (80, False, 16),
        (80, True, 16),
        (90, False, 16),
        (90, True, 16),
        (90, True, 8),
        (90, False, 2),
        (80, True, 1),
    ],
)
def test_the_kernel_compiles_to_accesses_of_a_whole_unit(capability, to_cache, unit, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"TO_CACHE": to_cache, "UNIT": unit, "WORD": kernel.WORDS[unit], "TILE": kernel.TILE}
    signature = {"regions": "*i64", "items": "*i64", "tiles": "i32"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(REPACK, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    access = {16: "v4.b32", 8: "v2.b32", 2: "b16", 1: "b8"}[unit]
    assert compiled.asm["cubin"]
    assert set(re.findall(r"st\.global\.(\S+)", compiled.asm["ptx"])) == {access}
    assert set(re.findall(r"ld\.global\.(\S+)", compiled.asm["ptx"])) == {access, "b64"}  # b64: the tables


STUB_DRIVER = """
#include <string.h>
#include <cuda.h>
CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
        CUmemcpyAttributes *attributes, size_t *firsts, size_t kinds, size_t *failed, CUstream stream) {
    CUmemcpyAttributes plain = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    if (stream != (CUstream)0x123456789a) return CUDA_ERROR_INVALID_HANDLE;
    if (kinds != 1 || firsts[0] || memcmp(attributes, &plain, sizeof plain)) return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < count; *failed = i++) memcpy((void *)to[i], (void *)from[i], sizes[i]);
    return CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return *mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
"""


def test_the_driver_is_called_as_nvidias_header_declares_it(tmp_path):
    # Compiled with CUDA's own headers in the mode in which they declare every version of each symbol.
    include = Path(triton.__file__).parent / "backends/nvidia/include"
    source, library = tmp_path / "stub.c", tmp_path / "libcuda.so"
    source.write_text(STUB_DRIVER)
    flags = ["-shared", "-fPIC", "-Werror", "-D__CUDA_API_VERSION_INTERNAL", f"-I{include}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    driver, memory = Driver(str(library)), np.arange(8, dtype=np.uint8)
    targets, sources, sizes = (
        memory.ctypes.data + np.array([0, 2]),
        memory.ctypes.data + np.array([7, 4]),
        np.array([1, 2]),
    )
    driver.ignore_captures()
    driver.copy_batch(targets, sources, sizes, 0x123456789A)
    assert memory.tolist() == [7, 1, 4, 5, 4, 5, 6, 7]
    with pytest.raises(KVPoolError, match="CUDA error 400"):
        driver.copy_batch(targets, sources, sizes, 1)


def test_an_older_driver_has_no_batches():
    assert not Driver("libc.so.6").has_batches
