"""A digest of the weights that a rank holds right now, to tell when they change and which replicas agree.

Every byte counts, through sums that the weights' own device takes. The sums read views of the weights and
convert nothing, because an engine's KV cache has usually taken all the memory that a copy would need.
"""

import hashlib
from collections.abc import Iterator, Sequence

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from kvpool.device import Device, device_class
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

ROW_WORDS = 8191
"""The bytes are summed as a table of 32-bit words, by row and by column. The width is a prime, so that
changes at regular distances, such as the signs of one column of a matrix, cannot cancel in those sums."""
COPY_BYTES = 2**20
"""How much of a tensor with gaps is made contiguous at a time."""


def fingerprint(*models: torch.nn.Module, experts: bool = True, without: Sequence[str] = ()) -> str | None:
    """Returns a digest of the models' parameters and scales, or None if one of them cannot be read.

    `experts=False` leaves out the experts of MoE layers, for engines that move those between ranks.
    `without` names submodules to leave out.
    """
    state, left_out = hashlib.sha256(), tuple(f"{name}." for name in without)
    try:
        for model in models:
            for name, parameter in _weights(model, experts):
                for tensor in () if name.startswith(left_out) else _inner_tensors(parameter):
                    state.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
                    for piece in _byte_views(tensor.detach()):
                        for sums in _sums(piece):
                            state.update(sums.cpu().numpy().tobytes())
    except Exception as error:  # Quantisation libraries and devices each raise errors of their own.
        log.fault("kvpool cannot read the loaded weights to compare them: %s", error)
        return None
    return state.hexdigest()[:32]


def _weights(model: torch.nn.Module, experts: bool) -> list[tuple[str, torch.Tensor]]:
    """Returns the parameters, and the buffers that hold a checkpoint's scales. Other buffers are scratch."""
    scales = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("_scale")]
    return [each for each in (*model.named_parameters(), *scales) if experts or ".experts." not in each[0]]


def _inner_tensors(parameter: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the tensors that hold a parameter's bytes. Some quantised parameters only wrap others."""
    if partitions := getattr(parameter, "partitions", None):
        for partition in partitions.values():
            yield from _inner_tensors(partition)
    elif is_traceable_wrapper_subclass(parameter):
        for attribute in parameter.__tensor_flatten__()[0]:
            yield from _inner_tensors(getattr(parameter, attribute))
    else:
        yield parameter


def _byte_views(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields flat uint8 tensors that cover `tensor`. Each is valid until the next is asked for."""
    if not tensor.numel():
        return
    # A plug-in may register a factory function, which has none of the methods of a `Device`.
    read = getattr(device_class(tensor.device.type), "read_private_format", Device.read_private_format)
    if (pieces := read(tensor)) is not None:
        yield from pieces
        return
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    for piece in _contiguous_pieces(in_memory_order):
        yield piece.view(-1).view(torch.uint8)


def _contiguous_pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.is_contiguous() or tensor.nbytes <= COPY_BYTES:
        yield tensor.contiguous()
        return
    rows = COPY_BYTES * len(tensor) // tensor.nbytes
    for part in torch.split(tensor, rows) if rows else tensor:
        yield from _contiguous_pieces(part)


def _sums(data: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the row and column sums of as many bytes as fill whole rows, and the other bytes as they are."""
    row_bytes = 4 * ROW_WORDS
    summed = 0 if data.storage_offset() % 4 else len(data) // row_bytes * row_bytes
    if summed:
        table = data[:summed].view(torch.int32).view(-1, ROW_WORDS)
        yield table.sum(0, dtype=torch.int32)
        yield table.sum(1, dtype=torch.int32)
    yield data[summed:]
