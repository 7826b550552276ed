"""Reads tensors that an NPU keeps in a format of its own, such as FRACTAL_NZ weights."""

from collections.abc import Iterator

import numpy as np
import torch

from kvpool_backends.npu import operators

PLAIN_FORMATS = {0, 1, 2, 30}
"""NCHW, NHWC, ND and NCDHW, as CANN numbers them. Their bytes lie as the tensor's strides say."""
PIECE_BYTES = 2**22


def is_private(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's bytes lie in another order than its strides say."""
    import torch_npu

    return int(torch_npu.get_npu_format(tensor)) not in PLAIN_FORMATS


def raw_pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the bytes of a tensor's storage, copied by address into one small plain buffer.

    Any torch operator would first convert the whole tensor, in memory that the engine may not have.
    """
    storage = tensor.untyped_storage()
    buffer = torch.empty(min(PIECE_BYTES, storage.nbytes()), dtype=torch.uint8, device=tensor.device)
    for start in range(0, storage.nbytes(), PIECE_BYTES):
        size = min(PIECE_BYTES, storage.nbytes() - start)
        targets, sources, sizes = np.array([[buffer.data_ptr()], [storage.data_ptr() + start], [size]])
        operators.copy_batch(targets, sources, sizes, operators.ON_DEVICE)
        yield buffer[:size]
