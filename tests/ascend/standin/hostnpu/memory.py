"""The device's memory as the host sees it: CPU views of `npu` tensors, pinning, and FRACTAL_NZ."""

import ctypes
import os
from contextlib import contextmanager

import torch

PAGEABLE, PINNED = -2, -1
"""What `place_of` returns for host memory. For a device's it returns that device's index."""
ND, FRACTAL_NZ = 2, 29
"""CANN's numbers for the plain format and the tiled one."""
TILE_ROWS, TILE_ROW_BYTES = 16, 32

torch.ops.load_library(os.environ["HOSTNPU_LIBRARY"])
_library = ctypes.PyDLL(os.environ["HOSTNPU_LIBRARY"])
_library.hostnpu_place_of.argtypes = _library.hostnpu_pin.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_library.hostnpu_unpin.argtypes = [ctypes.c_size_t]
_library.hostnpu_pin.restype = _library.hostnpu_unpin.restype = ctypes.c_bool

place_of = _library.hostnpu_place_of
host_alias = torch.ops.hostnpu.host_alias.default


def pin(address, size):
    if not _library.hostnpu_pin(address, size):
        raise RuntimeError("The memory is pinned already.")


def unpin(address):
    if not _library.hostnpu_unpin(address):
        raise RuntimeError("No pinned range starts there.")


def on_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


class FractalLayout:
    """How a storage holds matrices as FRACTAL_NZ: in columns of 32 bytes, each padded to 16 rows.

    As in torch_npu, the format belongs to the storage. Its tensors keep the plain shape and strides and
    operators see the plain values, so only a copy by address finds the tiles.
    """

    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, dtype
        *_, rows, columns = shape
        self._width = TILE_ROW_BYTES // dtype.itemsize
        self._padded = rows + -rows % TILE_ROWS, columns + -columns % self._width
        self.elements = shape[:-2].numel() * self._padded[0] * self._padded[1]

    @staticmethod
    def of(tensor):
        """Returns None for a tensor in the plain format."""
        return getattr(tensor.untyped_storage(), "fractal_layout", None)

    def read(self, stored):
        """Returns the plain matrices that a flat CPU view of the storage holds."""
        padded = self._tiles(stored).flatten(-2)
        return (
            padded[:, : self.shape[-2], : self.shape[-1]]
            .reshape(self.shape)
            .clone(memory_format=torch.contiguous_format)
        )

    def write(self, stored, plain):
        padded = stored.new_zeros(self.shape[:-2].numel(), *self._padded)
        padded[:, : self.shape[-2], : self.shape[-1]] = plain.reshape(-1, *self.shape[-2:])
        self._tiles(stored).copy_(padded.unflatten(-1, (-1, self._width)))

    def _tiles(self, stored):
        """Returns a view indexed [matrix, row, column of tiles, element]."""
        rows, columns = self._padded
        return stored.view(-1, columns // self._width, rows, self._width).transpose(1, 2)


class Operand:
    """An `npu` tensor as a queued operator keeps it, so that a later change of its shape does not matter."""

    def __init__(self, tensor):
        self._alias, self._layout = host_alias(tensor), FractalLayout.of(tensor)
        if self._layout and tensor.dtype != self._layout.dtype:
            raise RuntimeError("The stand-in does not guess what an NPU makes of FRACTAL_NZ as another type.")

    @contextmanager
    def on_host(self):
        """Yields a CPU tensor with the plain values. What is written to it reaches the device's memory."""
        alias, layout = self._alias, self._layout
        if layout is None:
            yield alias
            return
        stored = alias.as_strided([layout.elements], [1], 0)
        plain = layout.read(stored)
        before = plain.view(torch.uint8).clone()
        yield plain.as_strided(alias.shape, alias.stride(), alias.storage_offset())
        # An operand that was only read must not undo a write through another one of the same storage.
        if not torch.equal(plain.view(torch.uint8), before):
            layout.write(stored, plain)


def empty_in_format(like, acl_format):
    """Returns a new tensor with the shape, type and device of `like`."""
    if acl_format == ND:
        return like.new_empty(like.shape)
    if acl_format != FRACTAL_NZ:
        raise NotImplementedError(f"The stand-in has no format {acl_format}.")
    layout = FractalLayout(like.shape, like.dtype)
    stored = like.new_empty(layout.elements)
    stored.untyped_storage().fractal_layout = layout
    return stored[: like.numel()].view(like.shape)
