"""Copies for Ascend NPUs. Streams and events are torch_npu's; batched DMA and pinning are vllm-ascend's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.accelerator import AcceleratorDevice, StreamBuffer
from kvpool.accelerator.tiling import Ints
from kvpool.errors import UnsupportedError
from kvpool.layout import Section
from kvpool.store import MEMORY_TIER, Arena, Store
from kvpool_backends.npu import numa, operators, private_format
from kvpool_backends.npu.transpose import TransposingRepacker


class NpuDevice(AcceleratorDevice):
    """The Ascend plug-in. It uses vllm-ascend's private operators, and is only slower if they are missing."""

    repacker = TransposingRepacker
    slot_bytes = 64 << 20  # A store's batch is then one tile, however badly a model's chunks divide it.
    direct_bytes = 16 << 10  # Repacking costs a copy per page as well, or else several operators per layer.

    def __init__(self, sections: Sequence[Section], module: Any = None) -> None:
        with suppress(ImportError):
            import_module("vllm_ascend.vllm_ascend_C")  # registers the operators
        self.batched = operators.has_batches()
        super().__init__(sections, module)

    def attach(self, arena: Arena) -> None:
        super().attach(arena)
        numa.prevent_migration()

    def prove_store(self, store: Store) -> None:
        super().prove_store(store)
        if MEMORY_TIER in store.tiers:  # Any other store's arena is this rank's own, and small.
            numa.warn_of_migration()

    def pin(self, memory: NDArray[np.uint8]) -> None:
        if not hasattr(torch.ops._C_ascend, "supports_eccpu_offload"):
            raise UnsupportedError("This vllm-ascend has no operator for pinning, which 0.35 has.")
        if not torch.ops._C_ascend.supports_eccpu_offload():
            raise UnsupportedError("vllm-ascend was built on a CANN that cannot pin shared memory.")
        torch.ops._C_ascend.register_pinned_host_mmap(torch.from_numpy(memory))

    def unpin(self, memory: NDArray[np.uint8]) -> None:
        torch.ops._C_ascend.unregister_pinned_host_mmap(torch.from_numpy(memory))

    def copy_batch(
        self, slot: StreamBuffer, targets: Ints, sources: Ints, sizes: Ints, to_device: bool
    ) -> None:
        operators.copy_batch(targets, sources, sizes, operators.TO_DEVICE if to_device else operators.TO_HOST)

    @staticmethod
    def read_private_format(tensor: torch.Tensor) -> Iterator[torch.Tensor] | None:
        if not private_format.is_private(tensor):
            return None
        with suppress(ImportError):
            import_module("vllm_ascend.vllm_ascend_C")
        return private_format.raw_pieces(tensor)
