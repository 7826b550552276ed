"""Every wait of the copy path is there, and is needed: without any one, a byte is wrong."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvpool.accelerator import AcceleratorDevice, StreamBuffer
from kvpool.accelerator.dma import DmaQueue
from kvpool.accelerator.pipeline import TilePipeline
from kvpool.errors import KVPoolError
from tests.devices.cuda.helpers import DEVICE, PATHS, in_thread, opened, same, small_section, views
from tests.devices.reference import bytes_of, check, copy_of, expected


@pytest.fixture(params=PATHS)
def device(request):
    with opened(small_section(), **PATHS[request.param]) as device:
        assert device.describe() == request.param
        yield device


def pinned_copy(device):
    """A copy of several tiles, on an arena that has been pinned and proven in both directions."""
    copy = copy_of(device.sections[0], range(16))
    device.settle(copy.arena)
    device.gather(copy)
    device.scatter(copy)
    np.invert(copy.arena.memory, out=copy.arena.memory)
    return copy


@torch.inference_mode()
def save_after_a_forward_pass(device, copy):
    for view in views(copy.section):
        view.add_(1)
    in_thread(device.gather, copy, device.fence())
    saved = copy.arena.memory.copy()
    torch.cuda.synchronize()
    return np.array_equal(saved, expected(copy, to_cache=False)[1])


@torch.inference_mode()
def load_after_block_zeroing(device, copy):
    wanted, _ = expected(copy, to_cache=True)
    for view in views(copy.section):
        view[:16].zero_()
    in_thread(device.scatter, copy, device.fence())
    copy.arena.memory[:] = 0  # The lease has ended.
    torch.cuda.synchronize()
    return np.array_equal(bytes_of(views(copy.section)[0]), wanted)


SCENARIOS = [save_after_a_forward_pass, load_after_block_zeroing]


@pytest.mark.parametrize("disorder", [0, 50])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_copy_comes_after_the_models_queued_work(gpu, device, scenario, disorder):
    gpu.controls.disorder = disorder
    assert scenario(device, pinned_copy(device))


def skip_the_wait_for_the_model(patch):
    patch.setattr(AcceleratorDevice, "wait", lambda *_: None)


def record_the_fence_on_another_stream(patch):
    patch.setattr(
        "kvpool.accelerator.device.record_fence", lambda *_: torch.cuda.Stream(DEVICE).record_event()
    )


def skip_the_wait_before_a_stream_buffer_is_reused(patch):
    def acquire(self, in_progress, to_device):
        return in_progress.popleft().buffer if len(in_progress) == 2 else self._free[to_device].get()

    patch.setattr(TilePipeline, "_acquire_buffer", acquire)


def skip_the_wait_for_a_stream(patch):
    patch.setattr(StreamBuffer, "drain", lambda _: None)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    "sabotage",
    [
        skip_the_wait_for_the_model,
        record_the_fence_on_another_stream,
        skip_the_wait_before_a_stream_buffer_is_reused,
        skip_the_wait_for_a_stream,
    ],
)
def test_without_any_one_wait_the_bytes_are_wrong(scenario, sabotage, monkeypatch):
    with opened(small_section()) as device:
        copy = pinned_copy(device)
        sabotage(monkeypatch)
        assert not scenario(device, copy)


@torch.inference_mode()
def test_start_up_waits_for_the_models_work_and_leaves_the_cache_as_that_made_it(gpu):
    section = small_section()
    wanted = [view.cpu() + 1 for view in views(section)]
    for view in views(section):
        view.add_(1)
    with opened(section):
        assert not gpu.waiting
        assert all(map(same, views(section), wanted))


def test_a_copy_waits_neither_for_later_work_nor_on_pageable_memory(gpu, device):
    copy = copy_of(device.sections[0], range(16))
    fence = device.fence()
    gpu.enqueue(torch.cuda.current_stream(DEVICE), "the next forward pass", lambda: None)
    gpu.reset_counts()
    for _ in "bounced", "pinned":
        in_thread(device.gather, copy, fence)
        in_thread(device.scatter, copy, fence)
        device.settle(copy.arena)
    assert gpu.waiting == 1 and not gpu.controls.pageable_copies


def test_saves_and_loads_use_different_streams_and_each_overlaps_its_tiles(device, monkeypatch):
    copy, queue, streams = pinned_copy(device), DmaQueue.submit, {False: set(), True: set()}

    def note(*args):
        streams[args[-1]].add(torch.cuda.current_stream(DEVICE))
        queue(*args)

    monkeypatch.setattr(DmaQueue, "submit", note)
    device.gather(copy)
    device.scatter(copy)
    assert len(streams[False]) == len(streams[True]) == 2
    assert len(streams[False] | streams[True] | {torch.cuda.current_stream(DEVICE)}) == 5


def test_many_threads_copy_at_once_while_the_arena_is_being_pinned(gpu, device):
    gpu.controls.disorder = 50
    whole = copy_of(device.sections[0], range(16))
    parts = [replace(whole, blocks=whole.blocks[i::4], offsets=whole.offsets[i::4]) for i in range(4)]

    def there_and_back(copy):
        for _ in range(3):
            device.gather(copy)
            device.scatter(replace(copy, blocks=copy.blocks + 16))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(there_and_back, parts, timeout=120))
    assert all(same(view[:16], view[16:]) for view in views(whole.section))


def test_a_copy_that_fails_leaves_nothing_moving_and_the_device_usable(gpu, device, monkeypatch):
    copy, queue, calls = pinned_copy(device), DmaQueue.submit, []

    def fail_the_third(*args):
        queue(*args)
        calls.append(args)
        if len(calls) == 3:
            raise RuntimeError("injected")

    monkeypatch.setattr(DmaQueue, "submit", fail_the_third)
    with pytest.raises(RuntimeError, match="injected"):
        device.scatter(copy)
    assert not gpu.waiting
    check(device, copy, to_cache=True)


def test_closing_waits_for_the_pending_copy_and_refuses_the_next(gpu, device, monkeypatch):
    copy = pinned_copy(device)
    copy = replace(copy, blocks=copy.blocks[:1], offsets=copy.offsets[:1], layers=range(1))
    arrived, proceed, drain = threading.Event(), threading.Event(), StreamBuffer.drain
    monkeypatch.setattr(
        StreamBuffer, "drain", lambda buffer: (arrived.set(), proceed.wait(60), drain(buffer))
    )
    with ThreadPoolExecutor(2) as pool:
        copying = pool.submit(device.gather, copy)
        assert arrived.wait(60)
        closed = pool.submit(device.close)
        with pytest.raises(TimeoutError):
            closed.result(0.05)
        assert gpu.controls.pinned_bytes
        proceed.set()
        copying.result(60), closed.result(60)
    with pytest.raises(KVPoolError, match="closed"):
        device.gather(copy)
