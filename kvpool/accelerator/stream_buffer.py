"""A stream with the buffers that only it uses. One thread uses a stream buffer at a time."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class StreamBuffer:
    """A stream, a staging buffer on the device, and a pinned bounce buffer of the same size."""

    def __init__(self, module: Any, device: torch.device, size: int, table_words: int, priority: int) -> None:
        pin = device.type != "cpu"
        self.stream = module.Stream(device, priority=priority)
        self._done = module.Event(blocking=True)
        self.staging = torch.empty(size, dtype=torch.uint8, device=device)
        self.bounce = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin)
        self._table = torch.empty(table_words, dtype=torch.int64, device=device)
        self._host_table = torch.empty(table_words, dtype=torch.int64, device="cpu", pin_memory=pin)
        self.arguments: object = None
        """The arguments that queued calls may still read."""

    @cached_property
    def scratch(self) -> torch.Tensor:
        """A second buffer on the device. A repacker that needs it asks for it first in its warm-up."""
        return torch.empty_like(self.staging)

    def upload(self, words: NDArray[np.int64]) -> torch.Tensor:
        """Queues a copy of a flat table to the device. There is room for one between calls of `drain`.

        A table is uploaded with each tile, because an engine that sleeps discards the device's memory.
        """
        host, device = self._host_table[: len(words)], self._table[: len(words)]
        host.numpy()[:] = words
        return device.copy_(host, non_blocking=True)

    def keep(self, *arguments: object) -> None:
        """Keeps the arguments of a queued call alive until the next `drain`."""
        self.arguments = self.arguments, arguments

    def drain(self) -> None:
        """Sleeps until the stream is empty. `stream.synchronize()` would spin."""
        self._done.record(self.stream)
        self._done.synchronize()
        self.arguments = None
