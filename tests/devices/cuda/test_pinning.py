"""Pinning: its order, its pace, its limits and its end."""

import threading
import time
import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch

from kvpool.accelerator import pinning
from kvpool.device import Copy
from kvpool_backends.cuda import CudaDevice
from tests.devices.cuda.helpers import DEVICE, PAGE, in_thread, opened, paged_arena, small_section
from tests.devices.reference import arena_of, check, copy_of

MIB = 1 << 20


def one_chunk(section, arena, page):
    """A copy whose objects fill three pages, from this one on."""
    offsets = page * PAGE + np.arange(2).reshape(1, 2) * section.object_bytes
    return Copy(section, np.array([[0, 1]]), arena, offsets, range(3))


def wait_for_the_end(caplog):
    deadline = time.monotonic() + 60
    while "finished pinning" not in caplog.text:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_pinned_arena_is_reached_without_the_bounce_buffer_and_the_end_is_logged(gpu, caplog):
    copy = one_chunk(section := small_section(), paged_arena(16), page=2)
    with opened(section) as device:
        assert device.settle(copy.arena) == 1
        check(device, copy, to_cache=False)
        gpu.reset_counts()
        device.gather(copy)
    assert gpu.controls.registered_bytes_copied == 3 * PAGE
    assert "finished pinning: 64 KiB of the pool's 64 KiB, for 128 B of device memory" in caplog.text


def test_nothing_is_pinned_in_the_background_before_the_engine_serves(gpu, caplog):
    with opened(small_section()) as device:
        device.attach(paged_arena(4))
        time.sleep(0.05)
        assert not gpu.controls.pinned_bytes
        device.fence()
        wait_for_the_end(caplog)
        assert gpu.controls.pinned_bytes == 4 * PAGE


def test_used_pieces_go_first_and_pinning_leaves_the_driver_to_the_model(monkeypatch, caplog):
    section, arena, pin, calls = small_section(), paged_arena(8), CudaDevice.pin, []
    entered, copied = threading.Event(), threading.Event()

    def slow_pin(device, memory):
        entered.set()
        assert copied.wait(60)
        began = time.monotonic()
        pin(device, memory)
        time.sleep(0.001)
        calls.append(((memory.ctypes.data - arena.address) // PAGE, began, time.monotonic()))

    monkeypatch.setattr(CudaDevice, "pin", slow_pin)
    with opened(section) as device:
        copy = one_chunk(section, arena, page=4)
        device.attach(arena)
        device.fence()
        assert entered.wait(60)
        device.gather(copy)
        copied.set()
        wait_for_the_end(caplog)
    assert [page for page, _, _ in calls] == [0, 4, 5, 6, 1, 2, 3, 7]
    for (_, began, ended), (page, again, _) in pairwise(calls):
        share = pinning.SHARE_FOR_USED if page in (4, 5, 6) else pinning.SHARE_FOR_UNUSED
        assert again - began >= min((ended - began) / share, pinning.LONGEST_PAUSE)


def test_what_the_driver_refuses_to_pin_is_bounced_and_the_log_has_the_remedy(gpu, caplog):
    gpu.controls.pin_limit = 5 * PAGE
    copy = copy_of(section := small_section(), range(16), paged_arena(32))
    with opened(section) as device:
        assert device.settle(copy.arena) == 5 / 32
        for to_cache in False, True:
            check(device, copy, to_cache)
        torch.zeros(1, device=DEVICE).cpu()  # The refusal is not left for the model's thread to find.
    assert "pinned only 20 KiB of the pool's 128 KiB" in caplog.text and "ulimit -l" in caplog.text


@pytest.mark.parametrize(
    ("free", "settings", "taken", "remedy"),
    [
        (522, {}, 8, "device.keep_free is 512 MiB"),
        (100, {}, 0, "device.keep_free is 512 MiB"),
        (100, {"keep_free": "90MiB"}, 8, "device.keep_free is 90 MiB"),
        (4096, {"page_table_memory": "20MiB"}, 20, "device.page_table_memory"),
    ],
)
def test_pinning_stops_short_of_the_engines_memory(gpu, caplog, free, settings, taken, remedy):
    copy = copy_of(section := small_section(), range(16), paged_arena(32))
    with opened(section, **settings) as device:
        gpu.controls.free_memory, gpu.controls.page_table_entry = free * MIB, 2 * MIB
        device.settle(copy.arena)
        assert gpu.controls.free_memory == (free - taken) * MIB
        check(device, copy, to_cache=True)
    assert remedy in caplog.text and "--gpu-memory-utilization" in caplog.text


def test_on_a_nearly_full_device_the_staging_buffers_shrink(gpu, monkeypatch, caplog):
    monkeypatch.setattr(CudaDevice, "slot_bytes", 32 * MIB)
    section = small_section()
    torch.cuda.empty_cache()
    gpu.controls.free_memory = 100 * MIB
    with opened(section) as device:
        assert gpu.controls.free_memory >= 70 * MIB
        check(device, copy_of(section, range(16)), to_cache=True)
    assert "only 100 MiB free, so kvpool stages 4 MiB at a time" in caplog.text


def test_with_pinning_off_the_driver_is_not_asked(gpu, caplog):
    copy = copy_of(section := small_section(), range(16))
    with opened(section, pin=False) as device:
        assert device.settle(copy.arena) == gpu.controls.pinned_bytes == 0
        check(device, copy, to_cache=True)
    assert "pinn" not in caplog.text


def test_the_memory_of_a_dead_server_is_unpinned_and_let_go(gpu):
    with opened(section := small_section()) as device:
        arena = arena_of(2**16)
        mapping = weakref.ref(arena.memory.base)
        device.settle(arena)
        device.gather(copy_of(section, range(4), arena))
        arena.close()
        assert not gpu.controls.pinned_bytes and mapping() is None
        assert "kvpool-pin" not in [thread.name for thread in threading.enumerate()]
        check(device, copy_of(section, range(16)), to_cache=False)


def test_pinning_and_copying_do_not_break_a_capture_on_the_models_thread(gpu):
    copy = copy_of(section := small_section(), range(16), paged_arena(32))
    with opened(section) as device:
        counter, graph = torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            counter.add_(1)
            assert in_thread(device.settle, copy.arena) == 1
            in_thread(device.gather, copy)
        graph.replay()
        assert counter.item() == 1 and gpu.controls.registered_bytes_copied
