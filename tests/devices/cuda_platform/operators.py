"""Replaces the CUDA kernels of the torch operators that kvpool and its tests use.

Each replacement queues the operator's CPU version on the current stream, over the same memory. It keeps no
tensor alive, so torch's allocator reuses memory as early as it does on a GPU. Allocation, views, and copies
that are plain DMA stay torch's own.
"""

import ctypes
import warnings
from functools import partial

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

REPLACED = """
    add add_ mul floor_divide mm sum all eq equal cat arange fill_ zero_
    index _index_put_impl_ index_select index_copy_
"""
_library = torch.library.Library("aten", "IMPL")


def install(gpu):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns that kernels are overridden.
        copy = partial(_copy, gpu, torch.library.get_kernel("aten::copy_", "CUDA"))
        _library.impl("copy_", copy, "CUDA", with_keyset=True)
        for packet in (getattr(torch.ops.aten, name) for name in REPLACED.split()):
            for operator in (getattr(packet, overload) for overload in packet.overloads()):
                if torch._C._dispatch_has_kernel(operator.name()) and operator.has_kernel_for_dispatch_key(
                    torch._C.DispatchKey.CUDA
                ):
                    _library.impl(operator, partial(_call, gpu, operator), "CUDA")


def _on_host(tensor):
    """A CPU tensor over the same bytes."""
    if not tensor.is_cuda:
        return tensor.clone()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_uint8 * (reach * tensor.itemsize)).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def _zeros_like(tensor):
    """A CPU tensor of the same shape, whose pages are not touched until they are read."""
    memory = np.zeros(max(tensor.nbytes, tensor.itemsize), np.uint8)
    return torch.from_numpy(memory).view(tensor.dtype)[: tensor.numel()].view(tensor.shape)


def _bind(operator, convert, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
    return torch.inference_mode()(partial(operator, *args, **kwargs))


def _call(gpu, operator, *args, **kwargs):
    stream, name = torch.cuda.current_stream(), operator.name()
    if operator is torch.ops.aten.equal.default:
        stream.synchronize()
        return _bind(operator, _on_host, args, kwargs)()
    if operator._schema.is_mutable and "out" not in kwargs:
        gpu.enqueue(stream, name, _bind(operator, _on_host, args, kwargs))
        return args[0]
    # The inputs may not be computed yet, so a run on zeros tells the shape of the result.
    if "out" in kwargs:
        out = torch.empty(0, dtype=kwargs["out"].dtype)
        result = kwargs["out"].resize_(_bind(partial(operator, out=out), _zeros_like, args, {})().shape)
    else:
        like = _bind(operator, _zeros_like, args, kwargs)()
        result = torch.empty(like.shape, dtype=like.dtype, device=stream.device)
    compute, target = _bind(operator, _on_host, args, kwargs), _on_host(result)
    gpu.enqueue(stream, name, torch.inference_mode()(lambda: target.copy_(compute())))
    return result


def _copy(gpu, original, keys, target, source, non_blocking=False):
    plain = target.is_contiguous() and source.is_contiguous() and target.shape == source.shape
    if target.is_cuda and source.is_cuda and not (plain and target.dtype == source.dtype):
        return _call(gpu, torch.ops.aten.copy_.default, target, source)
    return original.call_boxed(keys, target, source, non_blocking)
