"""Copies for NVIDIA GPUs, and for AMD GPUs, which torch also calls `cuda`."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.accelerator import AcceleratorDevice, StreamBuffer
from kvpool.accelerator.tiling import Ints
from kvpool.device import settings_in_effect
from kvpool.layout import Section
from kvpool.utils.log import RateLimitedLogger
from kvpool_backends.cuda.driver import CudaDriver
from kvpool_backends.cuda.kernel import TritonRepacker

log = RateLimitedLogger(__name__)


class CudaDevice(AcceleratorDevice):
    """The CUDA plug-in. It repacks with a Triton kernel, and by default uses plain asynchronous copies."""

    repacker = TritonRepacker
    direct_bytes = 512 << 10  # The kernel costs so little that only long segments gain by skipping it.
    stream_priority = -1  # The kernel is brief, and no DMA runs while it waits behind the model's.

    def __init__(self, sections: Sequence[Section], module: Any = None) -> None:
        self._driver = None if torch.version.hip else CudaDriver()
        self.batched = self._may_batch(sections[0].device)
        self._model_thread = threading.current_thread()
        super().__init__(sections, module)

    def pin(self, memory: NDArray[np.uint8]) -> None:
        self.module.check_error(
            int(self.module.cudart().cudaHostRegister(memory.ctypes.data, memory.size, 0))
        )

    def unpin(self, memory: NDArray[np.uint8]) -> None:
        self.module.check_error(int(self.module.cudart().cudaHostUnregister(memory.ctypes.data)))

    def copy_batch(
        self, slot: StreamBuffer, targets: Ints, sources: Ints, sizes: Ints, to_device: bool
    ) -> None:
        assert self._driver is not None
        self._driver.copy_batch(targets, sources, sizes, slot.stream.cuda_stream)

    def enter_thread(self) -> None:
        super().enter_thread()
        # The driver's calls need the device's context bound to this thread, which takes a runtime call.
        self.module.mem_get_info(self.device)
        if self._driver and threading.current_thread() is not self._model_thread:
            self._driver.ignore_captures()

    def _may_batch(self, device: torch.device) -> bool:
        """Returns whether `device.batch` asks for batched copies and the driver can make them.

        They are off by default because some drivers fault on them, and CUDA never recovers from that.
        """
        settings = settings_in_effect()
        if not (settings.batch and self._driver and self._driver.has_batches):
            return False
        if settings.pin and not self._driver.takes_host_pointers(device.index):
            log.warning("This GPU maps pinned memory at other addresses, on which batched copies fault.")
            return False
        return True
