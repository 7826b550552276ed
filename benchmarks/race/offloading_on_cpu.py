"""vLLM's `OffloadingConnector` with stand-ins for CUDA: a copy is a `memmove` that has ended when it returns.

Its scheduler, its memory and its eviction policy are its own.
"""

import contextlib
import ctypes
from typing import Any

import torch
from vllm import _custom_ops
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu import gpu_worker, spec

__all__ = ["OffloadingConnector"]


class _Finished:
    """A stream or an event whose work is always done."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Any) -> float:
        return 1e-3

    def __getattr__(self, _: str) -> Any:
        return lambda *_, **__: None


class _Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, original: Any, **replacements: Any) -> None:
        vars(self).update(replacements, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _copy(sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, **_: Any) -> None:
    for target, source, size in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)


_custom_ops.swap_blocks_batch = _copy
spec.current_platform = _Overlay(current_platform, is_cuda_alike=lambda: True)
gpu_worker.HAS_TRITON = False
gpu_worker.torch = _Overlay(torch, Event=_Finished, accelerator=_Finished())
gpu_worker.current_platform = _Overlay(
    current_platform, Stream=_Finished, current_stream=_Finished, stream=contextlib.nullcontext
)
