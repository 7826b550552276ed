"""vllm-ascend's compiled operators, `torch.ops._C_ascend`.

Their signatures are read from the release on the path. So an operator that a release lacks is missing here
too, and a call that the real one would reject for its arguments is rejected.
"""

import ctypes
import mmap
import re
from importlib.util import find_spec
from pathlib import Path

import torch

from hostnpu import cann_operators, memory, placeholders
from hostnpu.streams import current_stream

TO_DEVICE, TO_HOST, WITHIN_DEVICE = range(3)

_library = torch.library.Library("_C_ascend", "FRAGMENT")


def swap_blocks_batch(sources, targets, sizes, direction, prefer_small_async=False):
    """Queues copies by address. Like the driver, it reads the three arrays when the copies run."""
    columns = sources, targets, sizes
    if not all(each.is_cpu and each.dtype == torch.int64 and each.shape == sizes.shape for each in columns):
        raise RuntimeError("swap_blocks_batch needs three int64 CPU tensors of one length")
    if not all(each.is_contiguous() for each in columns):
        raise RuntimeError("swap_blocks_batch would ignore these strides")
    if direction not in (TO_DEVICE, TO_HOST, WITHIN_DEVICE):
        raise RuntimeError(f"swap_blocks_batch: invalid direction {direction}")
    stream = current_stream()
    source_place = memory.PINNED if direction == TO_DEVICE else stream.device_index
    target_place = memory.PINNED if direction == TO_HOST else stream.device_index

    def copies():
        for source, target, size in zip(*(each.tolist() for each in columns), strict=True):
            if (memory.place_of(source, size), memory.place_of(target, size)) != (source_place, target_place):
                raise RuntimeError(
                    f"swap_blocks_batch: a copy in direction {direction} is not between pinned memory or "
                    f"single allocations of {stream.device}"
                )
            yield target, source, size

    list(copies())
    stream.enqueue(lambda: [ctypes.memmove(*copy) for copy in copies()])


def supports_eccpu_offload():
    return True


def register_pinned_host_mmap(pages):
    if not (pages.is_cpu and pages.is_contiguous() and pages.numel()) or pages.data_ptr() % mmap.PAGESIZE:
        raise RuntimeError("register_pinned_host_mmap needs host memory that starts on a page")
    memory.pin(pages.data_ptr(), pages.nbytes)


def unregister_pinned_host_mmap(pages):
    memory.unpin(pages.data_ptr())


def npu_add_rms_norm_bias(x, residual, gamma, beta=None, epsilon=1e-6):
    normed, inverse_rms, total = cann_operators.npu_add_rms_norm(x, residual, gamma, epsilon)
    return normed if beta is None else normed + beta, inverse_rms, total


def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slots, *, cache_mode="Norm", scatter_mode="None"
):
    if scatter_mode == "NHSD":
        key_cache, value_cache = key_cache.transpose(1, 2), value_cache.transpose(1, 2)
    cann_operators.npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, cache_mode=cache_mode)


OPERATORS = [
    swap_blocks_batch,
    supports_eccpu_offload,
    register_pinned_host_mmap,
    unregister_pinned_host_mmap,
    npu_add_rms_norm_bias,
    npu_scatter_pa_kv_cache,
    cann_operators.npu_gemma_rms_norm,
]


def _declarations():
    """Returns text in which the release's signatures stand, each followed by a NUL or a quote."""
    package = Path(find_spec("vllm_ascend").origin).parent
    if binary := next(package.glob("vllm_ascend_C*"), None):
        return binary.read_text("latin-1")
    return re.sub(r'"\s*"', "", (package.parent / "csrc/torch_binding.cpp").read_text())


def _register():
    declarations = _declarations()
    for operator in OPERATORS:
        if signature := re.search(rf'[\0"]({operator.__name__}\([^\0"]*->[^\0"]*)', declarations):
            _library.define(signature[1])
            _library.impl(operator.__name__, operator, "CompositeExplicitAutograd")
    return {}


def install():
    placeholders.provide("vllm_ascend.vllm_ascend_C", _register)
