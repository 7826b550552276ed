"""A digest of the weights that a rank holds right now, to tell whether they changed while it slept."""

import hashlib

import torch

_ROW = 4096
_PIECE = 2**22
"""Words summed at a time, which bounds the temporaries on the device."""


def fingerprint(*models: torch.nn.Module) -> str | None:
    """Covers every byte of every parameter, through sums taken on its own device. None if it cannot."""
    state = hashlib.sha256()
    try:
        for model in models:
            for name, parameter in model.named_parameters():
                state.update(name.encode())
                state.update(_sums(parameter.detach()).cpu().numpy().tobytes())
    except (RuntimeError, TypeError):
        return None
    return state.hexdigest()


def _sums(tensor: torch.Tensor) -> torch.Tensor:
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    data = in_memory_order.contiguous().view(-1).view(torch.uint8)
    whole = 0 if data.storage_offset() % 4 else len(data) // (4 * _ROW) * (4 * _ROW)
    sums = [data[whole:].to(torch.int64)]
    if whole:
        # Summing by row and by column also catches values that only changed places.
        # In 32 bits, the sums would wrap, and an even number of changed signs would cancel.
        for piece in torch.split(data[:whole].view(torch.int32), _PIECE):
            rows = piece.view(-1, _ROW)
            sums += [rows.sum(0, dtype=torch.int64), rows.sum(1, dtype=torch.int64)]
    return torch.cat(sums)
