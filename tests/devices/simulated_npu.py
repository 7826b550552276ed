"""The Ascend plug-in over CPU tensors, with the simulator as torch_npu and as vllm-ascend's operators."""

from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from kvpool.config import Settings
from kvpool.device import open_device
from kvpool_backends.npu import NpuDevice
from tests.devices.simulated import Simulator


class SimulatedNpu(Simulator):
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
        self.operators.append("swap_blocks_batch")
        self.batches.append((direction, sizes.tolist()))
        self.queue_batch(self.current_stream(), targets.numpy(), sources.numpy(), sizes.numpy())


@contextmanager
def open_npu(*sections, operators=True, store=None, **settings):
    npu = SimulatedNpu()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops, "_C_ascend", npu if operators else SimpleNamespace())
        patch.setattr("kvpool.device.device_class", lambda _: partial(NpuDevice, module=npu))
        with closing(open_device(sections, Settings.of({"device": settings}).device, store)) as device:
            npu.batches.clear()
            npu.operators.clear()
            yield device
    assert npu.idle and not npu.pinned and not npu.violations
