"""Copies for Ascend NPUs. Streams and events are torch_npu's; batched DMA and pinning are vllm-ascend's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.accelerator import AcceleratorDevice, Slot
from kvpool.accelerator.waves import Ints
from kvpool.errors import UnsupportedError
from kvpool.layout import Section
from kvpool.store import Arena
from kvpool_npu import private_format

MAX_BATCH = 2047
"""The most copies in one call that vllm-ascend itself trusts the driver with."""
_TO_DEVICE, _TO_HOST = 0, 1


class NpuDevice(AcceleratorDevice):
    """vllm-ascend's operators are private, and missing from some builds. Without them it is only slower."""

    def __init__(self, sections: Sequence[Section], module: Any = None) -> None:
        with suppress(ImportError):
            import_module("vllm_ascend.vllm_ascend_C")  # registers the operators
        self.batched = hasattr(torch.ops._C_ascend, "swap_blocks_batch")
        super().__init__(sections, module)

    def attach(self, arena: Arena) -> None:
        super().attach(arena)
        with suppress(ImportError):
            from vllm_ascend.cpu_binding import register_pinned_host_memory

            # Or each rank in turn would migrate the whole pool, which it has mapped, to its own NUMA node.
            register_pinned_host_memory()

    def pin(self, memory: NDArray[np.uint8]) -> None:
        if not hasattr(torch.ops._C_ascend, "supports_eccpu_offload"):
            raise UnsupportedError("vllm-ascend's compiled operators are not installed")
        if not torch.ops._C_ascend.supports_eccpu_offload():
            raise UnsupportedError("this CANN release cannot pin shared memory")
        torch.ops._C_ascend.register_pinned_host_mmap(torch.from_numpy(memory))

    def unpin(self, memory: NDArray[np.uint8]) -> None:
        torch.ops._C_ascend.unregister_pinned_host_mmap(torch.from_numpy(memory))

    def copy_batch(self, slot: Slot, targets: Ints, sources: Ints, sizes: Ints, to_device: bool) -> None:
        for first in range(0, len(sizes), MAX_BATCH):
            columns = (
                torch.from_numpy(column[first : first + MAX_BATCH]) for column in (sources, targets, sizes)
            )
            torch.ops._C_ascend.swap_blocks_batch(*columns, _TO_DEVICE if to_device else _TO_HOST)

    @staticmethod
    def read_private_format(tensor: torch.Tensor) -> Iterator[torch.Tensor] | None:
        if not private_format.is_private(tensor):
            return None
        with suppress(ImportError):
            import_module("vllm_ascend.vllm_ascend_C")
        return private_format.raw_pieces(tensor)
