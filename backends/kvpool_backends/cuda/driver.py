"""The calls of NVIDIA's driver that torch does not offer."""

import ctypes
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_void_p

import numpy as np
from numpy.typing import NDArray

from kvpool.errors import KVPoolError

MAX_BATCH = 256
"""The most copies in one call. Drivers are reported to crash on batches of thousands."""
_HOST_POINTERS = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
_IN_STREAM_ORDER = 1  # CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class _Attributes(ctypes.Structure):
    """CUmemcpyAttributes. The hints are two CUmemLocations, which matter only for managed memory."""

    _fields_ = (("source_order", c_uint), ("hints", c_int * 4), ("flags", c_uint))


class CudaDriver:
    """The driver's library, called through ctypes."""

    def __init__(self, library: str = "libcuda.so.1") -> None:
        self._library = ctypes.CDLL(library)
        # Drivers have this symbol from CUDA 12.8 on. CUDA 13 adds a _v2 and keeps this one as it was.
        self._copy = getattr(self._library, "cuMemcpyBatchAsync", None)
        if self._copy is not None:
            arrays, sizes = [c_void_p] * 3, POINTER(c_size_t)
            self._copy.argtypes = [*arrays, c_size_t, POINTER(_Attributes), sizes, c_size_t, sizes, c_void_p]

    @property
    def has_batches(self) -> bool:
        return self._copy is not None

    def takes_host_pointers(self, index: int) -> bool:
        """Returns whether the device with this index reaches pinned memory at the host's own addresses."""
        device, answer = c_int(), c_int()
        failed = self._library.cuDeviceGet(byref(device), index)
        failed = failed or self._library.cuDeviceGetAttribute(byref(answer), _HOST_POINTERS, device)
        return not failed and bool(answer.value)

    def ignore_captures(self) -> None:
        """Keeps this thread's waits and pinning from breaking a graph that another thread is capturing."""
        status = self._library.cuThreadExchangeStreamCaptureMode(byref(c_int(_RELAXED)))
        _check("cuThreadExchangeStreamCaptureMode", status)

    def copy_batch(
        self, targets: NDArray[np.int64], sources: NDArray[np.int64], sizes: NDArray[np.int64], stream: int
    ) -> None:
        assert self._copy is not None
        for first in range(0, len(sizes), MAX_BATCH):
            arrays = [
                np.ascontiguousarray(a[first:][:MAX_BATCH], np.int64) for a in (targets, sources, sizes)
            ]
            status = self._copy(
                *(array.ctypes.data for array in arrays),
                len(arrays[0]),
                byref(_Attributes(_IN_STREAM_ORDER)),
                byref(c_size_t(0)),  # these attributes hold from the first copy on
                1,
                byref(c_size_t()),  # receives the index of a copy that fails
                stream,
            )
            _check("cuMemcpyBatchAsync", status)


def _check(call: str, status: int) -> None:
    if status:
        raise KVPoolError(f"{call} failed with CUDA error {status}.")
