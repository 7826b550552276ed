"""vllm-ascend's operator for many copies in one call."""

import numpy as np
import torch

from kvpool.accelerator.tiling import Ints

MAX_BATCH = 2047
"""The most copies in one call that vllm-ascend itself trusts the driver with."""
TO_DEVICE, TO_HOST, ON_DEVICE = 0, 1, 2


def has_batches() -> bool:
    return hasattr(torch.ops._C_ascend, "swap_blocks_batch")


def copy_batch(targets: Ints, sources: Ints, sizes: Ints, direction: int) -> None:
    """Queues copies between these addresses on the current stream.

    Between host and device they are one batch for the driver. Within the device they are queued one by one.
    """
    for first in range(0, len(sizes), MAX_BATCH):
        columns = (np.ascontiguousarray(column[first:][:MAX_BATCH]) for column in (sources, targets, sizes))
        torch.ops._C_ascend.swap_blocks_batch(*map(torch.from_numpy, columns), direction)
