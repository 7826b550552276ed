"""Copies with plain torch operations, for device types that have no plug-in. Correct, and not tuned."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.device import Copy, Device
from kvpool.layout import SKIP, Section


class TorchDevice(Device):
    """Copies with torch indexing and blocking transfers, which every device type has."""

    def __init__(self, sections: Sequence[Section]) -> None:
        super().__init__(sections)
        self._device = sections[0].device

    def fence(self) -> Callable[[], object]:
        """Returns a call that blocks until the work that this thread has queued so far has ended."""
        module = getattr(torch, self._device.type, None)
        if self._device.type != "cpu" and hasattr(module, "current_stream"):
            wait: Callable[[], object] = module.current_stream(self._device).record_event().synchronize  # type: ignore[union-attr]
            return wait
        # Without streams a device has one queue, and reading a byte back waits for it.
        return self.sections[0].layers[0].regions[0].view[0, 0, 0, 0, :1].cpu

    def wait(self, fence: object) -> None:
        if callable(fence):
            fence()

    @torch.inference_mode()
    def gather(self, copy: Copy, after: object = None) -> None:
        self.wait(after)
        for view, blocks, shards, objects, starts in self._regions(copy):
            objects[starts] = view[blocks, :, shards].cpu().numpy()

    @torch.inference_mode()
    def scatter(self, copy: Copy, after: object = None) -> None:
        self.wait(after)
        try:
            for view, blocks, shards, objects, starts in self._regions(copy):
                view[blocks, :, shards] = torch.from_numpy(objects[starts]).to(self._device)
        finally:
            self.wait(self.fence())

    def _regions(
        self, copy: Copy
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, NDArray[np.uint8], NDArray[np.int64]]]:
        """Yields, per region, two sides of equal shape: `view[blocks, :, shards]` and `objects[starts]`."""
        chunk, shard, column = np.nonzero((copy.offsets >= 0)[:, :, None] & (copy.blocks != SKIP)[:, None])
        if not len(chunk):
            return
        blocks, shards = torch.from_numpy(np.stack([copy.blocks[chunk, column], shard])).to(self._device)
        memory = copy.arena.memory
        for index in copy.layers:
            layer = copy.section.layers[index]
            starts = (
                copy.offsets[chunk, shard] + copy.section.layer_offsets[index] + column * layer.block_bytes
            )
            for region in layer.regions:
                _, pages, _, rows, width = region.view.shape
                objects = np.lib.stride_tricks.as_strided(
                    memory[region.offset :],
                    (memory.size - layer.block_bytes + 1, pages, rows, width),
                    (1, rows * region.pitch, region.pitch, 1),
                )
                yield region.view, blocks, shards, objects, starts
