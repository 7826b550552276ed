"""The names of torch_npu, over the stand-in device in `hostnpu`. Importing it gives torch the device."""

import torch

from hostnpu import cann_operators, compiled_operators, dispatch, hccl, mooncake_link, placeholders
from torch_npu import npu

__version__ = "2.13.0"

SHARED_WITH_TORCH = (
    "current_stream",
    "empty_cache",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "set_stream",
    "synchronize",
)
"""The real torch_npu also serves these to `torch.accelerator`, from C++."""


def __getattr__(name):
    if "npu" in name and hasattr(cann_operators, name):
        return getattr(cann_operators, name)
    return placeholders.missing(f"torch_npu.{name}")


def _autoload():
    """The entry point, which has nothing left to do."""


def _install():
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend()
    torch.version.cann = "9.0.0"
    torch.Event, torch.Stream = npu.Event, npu.Stream
    vars(torch.accelerator).update({name: getattr(npu, name) for name in SHARED_WITH_TORCH})
    torch.accelerator.get_memory_info = npu.mem_get_info
    torch.accelerator.empty_host_cache = npu.empty_cache
    for part in placeholders, dispatch, compiled_operators, hccl, mooncake_link:
        part.install()


_install()
