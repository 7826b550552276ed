"""The Ascend plug-in on a simulated device, with caches shaped as vllm-ascend builds them."""

import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import kvpool_npu
from kvpool.layout import Section, opaque_layer
from kvpool_cpu import CpuDevice
from kvpool_npu import NpuDevice
from tests.devices import ascend_caches as ascend
from tests.devices.reference import Shape, arena_of, check, copy_of, section_of
from tests.devices.round_trips import ASCEND, GQA, check_across_engines, check_opaque
from tests.devices.simulated import Simulator


class Npu(Simulator):
    """The simulator, with vllm-ascend's compiled operators."""

    def __init__(self):
        super().__init__()
        self.batches = []

    def supports_eccpu_offload(self):
        return True

    def register_pinned_host_mmap(self, tensor):
        self.pin(tensor.data_ptr(), tensor.nbytes)

    def unregister_pinned_host_mmap(self, tensor):
        self.unpin(tensor.data_ptr())

    def swap_blocks_batch(self, sources, targets, sizes, direction):
        assert all(t.dtype == torch.int64 and t.is_contiguous() for t in (sources, targets, sizes))
        self.batches.append((direction, sizes.tolist()))
        self.queue_batch(self.current_stream(), targets.numpy(), sources.numpy(), sizes.numpy())


@contextmanager
def open_npu(section, operators=True):
    npu = Npu()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops, "_C_ascend", npu if operators else SimpleNamespace())
        with closing(NpuDevice([section], npu)) as device:
            npu.batches.clear()
            yield device
    assert npu.idle and not npu.pinned and not npu.violations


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


def test_whole_pages_go_straight_to_pinned_memory_in_one_batch():
    section = Section((opaque_layer("layer", ascend.mla(4), 4),), 1)
    copy = copy_of(section, [3, 1])
    with open_npu(section) as device:
        assert device.settle(copy.arena) > 0.95
        check(device, copy, to_cache=False)
        check(device, copy, to_cache=True)
    assert [direction for direction, _ in device.module.batches] == [1, 0]
    assert all(131072 in sizes and 16384 in sizes for _, sizes in device.module.batches)


def test_vllm_ascend_is_told_not_to_migrate_the_pool(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_ascend.cpu_binding", binding := Mock())
    with open_npu(section_of([Shape(1, 1, (32,))], num_blocks=1, shards=1)) as device:
        device.attach(arena_of(4096))
    binding.register_pinned_host_memory.assert_called_once_with()


def test_a_batch_is_never_longer_than_the_driver_takes():
    section = section_of([Shape(1, 1, (32,))], num_blocks=300, shards=8)
    with open_npu(section) as device:
        check(device, copy_of(section, range(300)), to_cache=False)
    lengths = [len(sizes) for _, sizes in device.module.batches]
    assert lengths == [kvpool_npu.MAX_BATCH, 2400 - kvpool_npu.MAX_BATCH]
