"""The stand-in is as strict as the other tests take it to be."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.devices.cuda.helpers import DEVICE, PAGE, in_thread, paged_arena


@triton.jit
def store_word(address: tl.int64):
    tl.store(address.to(tl.pointer_type(tl.int32)), 7)


def test_work_runs_only_as_far_as_somebody_waits(gpu):
    value, seen = torch.zeros(1, device=DEVICE), torch.empty(1, pin_memory=True).fill_(-1)
    first = torch.cuda.current_stream(DEVICE)
    with torch.cuda.device(DEVICE):
        added = (value.add_(1), first.record_event())[1]
        value.add_(1)
    with torch.cuda.stream(second := torch.cuda.Stream(DEVICE)):
        second.wait_event(added)
        seen.copy_(value, non_blocking=True)
    assert seen.item() == -1
    second.synchronize()
    assert seen.item() == 1 and gpu.waiting == 1


def test_with_disorder_streams_overtake_each_other_and_each_keeps_its_own_order(gpu):
    gpu.controls.disorder, ran, streams = 50, [], [torch.cuda.Stream(DEVICE) for _ in range(2)]
    for step in range(20):
        for number, stream in enumerate(streams):
            gpu.enqueue(stream, "note", lambda note=(number, step): ran.append(note))
    streams[0].synchronize()
    overtaking = [step for number, step in ran if number == 1]
    assert [step for number, step in ran if number == 0] == list(range(20))
    assert overtaking and overtaking == list(range(len(overtaking)))


@pytest.mark.parametrize(("where", "faults"), [("device", False), ("misaligned", True), ("host", True)])
def test_a_kernels_bad_access_ends_the_context(gpu, where, faults):
    near, far = torch.zeros(2, dtype=torch.int32, device=DEVICE), np.zeros(64, np.int32)
    address = {"device": near.data_ptr(), "misaligned": near.data_ptr() + 2, "host": far.ctypes.data}[where]
    store_word[(1,)](address)
    if not faults:
        assert near.tolist() == [7, 0]
        return
    for _ in range(2):
        with pytest.raises(RuntimeError, match="illegal memory access"):
            torch.cuda.synchronize()
    gpu.reset()


def test_a_torch_kernel_that_is_not_replaced_fails_and_does_not_pass_for_done():
    with pytest.raises(RuntimeError, match="no kernel image"):
        torch.zeros(4, device=DEVICE).sin_()


def test_a_copy_across_the_border_of_pinned_memory_is_refused():
    arena, runtime = paged_arena(2), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(arena.address, PAGE, 0))
    with pytest.raises(RuntimeError, match="invalid argument"):
        torch.from_numpy(arena.memory).to(DEVICE, non_blocking=True)
    torch.cuda.check_error(runtime.cudaHostUnregister(arena.address))


def test_pinning_on_an_ordinary_thread_breaks_a_capture(gpu):
    arena, runtime, stream = paged_arena(1), torch.cuda.cudart(), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        assert in_thread(runtime.cudaHostRegister, arena.address, PAGE, 0) != runtime.cudaError.success
        with pytest.raises(RuntimeError, match="during capture"):
            graph.capture_end()
