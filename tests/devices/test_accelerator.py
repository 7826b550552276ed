"""Ordering, pinning and failure on the shared accelerator path, on a simulated device."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from kvpool.accelerator import AcceleratorDevice, Slot
from kvpool.accelerator.waves import waves
from kvpool.errors import KVPoolError
from kvpool.torch_device import TorchDevice
from kvpool_cpu import CpuDevice
from tests.devices.reference import Shape, arena_of, bytes_of, check, copy_of, expected, section_of
from tests.devices.simulated import MODES, Event, SimulatedDevice, Simulator


@pytest.fixture
def section():
    return section_of([Shape(2, 4, (64, 64))] * 3, num_blocks=32, shards=2, blocks_per_object=2)


@pytest.fixture(params=MODES)
def device(request, section):
    with closing(SimulatedDevice([section], **MODES[request.param])) as device:
        assert device.batched == (request.param != "plain")
        yield device
    assert not device.module.pinned and not device.module.violations


def views(section):
    return [region.view for layer in section.layers for region in layer.regions]


def in_thread(call, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *args).result(60)


def save_after_a_forward_pass(device):
    (section,), model = device.sections, device.module.model
    copy = copy_of(section, range(16))
    device.settle(copy.arena)
    for view in views(section):
        model.queue(lambda view=view: view.add_(1))
    in_thread(device.gather, copy, device.fence())
    saved = copy.arena.memory.copy()
    model.run_until(model.queued)
    return np.array_equal(saved, expected(copy, to_cache=False)[1])


def load_after_block_zeroing(device):
    (section,), model = device.sections, device.module.model
    copy = copy_of(section, range(16))
    for view in views(section):
        model.queue(lambda view=view: view[:16].zero_())
    wanted, _ = expected(copy, to_cache=True)
    in_thread(device.scatter, copy, device.fence())
    model.run_until(model.queued)
    return np.array_equal(bytes_of(views(section)[0]), wanted)


SCENARIOS = [save_after_a_forward_pass, load_after_block_zeroing]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_copy_comes_after_the_models_queued_work(device, scenario):
    assert scenario(device)


def skip_the_wait_for_the_model(patch):
    patch.setattr(AcceleratorDevice, "wait", lambda *_: None)


def record_the_fence_on_another_stream(patch):
    patch.setattr(Simulator, "current_stream", lambda self, device: self.streams[-1])


def skip_the_wait_before_a_slot_is_reused(patch):
    def borrow(self, flights, arena, to_device):
        if len(flights) == self.slots_per_direction:
            return flights.popleft().slot
        return self._free[to_device].get()

    patch.setattr(AcceleratorDevice, "_borrow", borrow)


def skip_the_wait_for_a_stream(patch):
    patch.setattr(Slot, "drain", lambda _: None)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    "sabotage",
    [
        skip_the_wait_for_the_model,
        record_the_fence_on_another_stream,
        skip_the_wait_before_a_slot_is_reused,
        skip_the_wait_for_a_stream,
    ],
)
def test_without_any_one_fence_the_bytes_are_wrong(section, scenario, sabotage, monkeypatch):
    with closing(SimulatedDevice([section])) as device:
        sabotage(monkeypatch)
        assert not scenario(device)


def test_start_up_waits_for_work_that_may_still_use_the_new_buffers(section):
    simulator = Simulator()
    simulator.model.queue(lambda: None)
    SimulatedDevice([section], simulator).close()
    assert simulator.idle


def test_a_copy_does_not_wait_for_work_queued_after_its_fence(device, section):
    fence = device.fence()
    device.module.model.queue(lambda: None)
    device.gather(copy_of(section, range(16)), fence)
    assert len(device.module.model.waiting) == 1


def test_saves_and_loads_use_different_streams_and_each_overlaps_its_waves(device, section):
    def streams_used_by(call):
        before = [stream.queued for stream in device.module.streams]
        call(copy_of(section, range(16)))
        return {s for s, queued in zip(device.module.streams, before, strict=True) if s.queued > queued}

    saving, loading = streams_used_by(device.gather), streams_used_by(device.scatter)
    assert len(saving) == len(loading) == 2
    assert len(saving | loading | {device.module.model}) == 5


def test_many_threads_copy_at_once_while_the_arena_is_being_pinned(device, section):
    device.module.eagerness = 0.5
    whole = copy_of(section, range(16))
    parts = [replace(whole, blocks=whole.blocks[i::4], offsets=whole.offsets[i::4]) for i in range(4)]

    def there_and_back(copy):
        for _ in range(3):
            device.gather(copy)
            device.scatter(replace(copy, blocks=copy.blocks + 16))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(there_and_back, parts, timeout=120))
    assert all(torch.equal(view[:16], view[16:]) for view in views(section))


def test_a_pinned_arena_is_reached_by_dma_without_the_bounce_buffer(device, section):
    copy = copy_of(section, range(16), arena_of(2**17))
    copy.offsets[:] += 4096
    assert device.settle(copy.arena) > 0.95
    check(device, copy, to_cache=False)
    assert device.module.dma_bytes == copy.offsets.size * section.object_bytes


def test_nothing_is_pinned_before_the_engine_serves(device):
    arena = arena_of(2**16)
    device.attach(arena)
    assert not device._pins[arena].settled.wait(0.05) and not device.module.pinned
    device.fence()
    assert device._pins[arena].settled.wait(60) and device.module.pinned


def test_pinning_leaves_the_driver_to_the_model_three_quarters_of_the_time(section):
    calls = []

    def pin(memory):
        began = time.monotonic()
        time.sleep(0.005)
        calls.append((began, time.monotonic()))

    with closing(SimulatedDevice([section], pin=pin, unpin=Mock())) as device:
        device.settle(arena_of(2**14))
    assert len(calls) >= 3
    assert all(again - ended >= 3 * (ended - began) for (began, ended), (again, _) in pairwise(calls))


def test_what_cannot_be_pinned_is_bounced(device, section):
    device.module.pin_limit = 5 * 4096
    copy = copy_of(section, range(16))
    assert device.settle(copy.arena) == 5 * 4096 / copy.arena.memory.size
    check(device, copy, to_cache=True)
    assert 0 < device.module.dma_bytes <= 5 * 4096


def test_a_failure_to_pin_is_logged_with_its_cause_and_remedy(section, monkeypatch):
    messages = []
    monkeypatch.setattr(
        "kvpool.accelerator.pinning.log.fault", lambda text, *args: messages.append(text % args)
    )
    with closing(SimulatedDevice([section])) as device:
        device.module.pin_limit = 0
        device.settle(arena_of(2**16))
    assert "out of lockable memory" in messages[0] and "ulimit -l" in messages[0]


def test_the_memory_of_a_dead_server_is_unpinned_and_let_go(device, section):
    arena = arena_of(2**16)
    mapping = weakref.ref(arena.memory.base)
    device.settle(arena)
    device.gather(copy_of(section, range(4), arena))
    arena.close()
    assert not device.module.pinned and mapping() is None
    assert "kvpool-pin" not in [thread.name for thread in threading.enumerate()]
    device.module.pageable.clear()
    check(device, copy_of(section, range(16)), to_cache=False)


def test_a_copy_that_fails_leaves_nothing_moving_and_the_device_usable(device, section, monkeypatch):
    cross, calls = device._cross, []

    def fail_the_third(*args):
        cross(*args)
        calls.append(args)
        if len(calls) == 3:
            raise RuntimeError("injected")

    monkeypatch.setattr(device, "_cross", fail_the_third)
    copy = copy_of(section, range(16))
    with pytest.raises(RuntimeError, match="injected"):
        device.scatter(copy)
    assert device.module.idle
    check(device, copy, to_cache=True)


def test_closing_waits_for_the_copy_in_flight_and_refuses_the_next(device, section, monkeypatch):
    copy = replace(copy_of(section, range(2)), layers=range(1))
    device.settle(copy.arena)
    arrived, proceed, drain = threading.Event(), threading.Event(), Slot.drain
    monkeypatch.setattr(Slot, "drain", lambda slot: (arrived.set(), proceed.wait(60), drain(slot)))
    with ThreadPoolExecutor(2) as pool:
        copying = pool.submit(device.gather, copy)
        assert arrived.wait(60)
        closed = pool.submit(device.close)
        with pytest.raises(TimeoutError):
            closed.result(0.05)
        assert device.module.pinned
        proceed.set()
        copying.result(60), closed.result(60)
    with pytest.raises(KVPoolError, match="closed"):
        device.gather(copy)


@pytest.mark.parametrize("fault", [RuntimeError("not supported"), None], ids=["refused", "ignored"])
def test_a_driver_whose_batches_do_not_work_gets_single_copies(section, fault):
    with closing(SimulatedDevice([section], **MODES["direct"], copy_batch=Mock(side_effect=fault))) as device:
        assert not device.batched
        check(device, copy_of(section, range(16)), to_cache=True)


def test_plain_repacking_takes_few_layers_of_many_objects_at_a_time():
    section = section_of([Shape(1, 1, (64,))] * 8, num_blocks=8, shards=1)
    cut = [(wave.layers, len(wave.block)) for wave in waves(copy_of(section, range(8)), 2048, stretch=64)]
    assert cut == [(range(4), 8), (range(4, 8), 8)]


def test_an_object_larger_than_the_staging_buffer_goes_in_ranges_of_layers():
    section = section_of([Shape(1, 8, (512,))] * 5, num_blocks=4, shards=1, blocks_per_object=2)
    with closing(SimulatedDevice([section])) as device:
        assert device._room == section.object_bytes // 5
        check(device, copy_of(section, [3, 0, 1, 2]), to_cache=False)


def test_plain_torch_copies_wait_for_the_stream_that_the_model_used(section, monkeypatch):
    simulator = Simulator()

    def record_event():
        event = Event()
        event.record(simulator.model)
        return event

    simulator.model.record_event = record_event
    simulator.model.queue(lambda: views(section)[0].add_(1))
    monkeypatch.setattr(torch, "meta", simulator, raising=False)
    device, copy = TorchDevice([section]), copy_of(section, range(16))
    with monkeypatch.context() as patch:
        patch.setattr(device, "_device", torch.device("meta"))
        fence = device.fence()
    device.gather(copy, fence)
    saved = copy.arena.memory.copy()
    CpuDevice([section]).gather(copy)
    assert simulator.idle and np.array_equal(saved, copy.arena.memory)
