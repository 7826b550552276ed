"""These tests need the stand-in driver in their process. test_cuda.py starts one, and so does this:

python -m tests.devices.cuda_platform pytest tests/devices/cuda
"""

import logging
import mmap

import pytest

from tests.devices import cuda_platform

collect_ignore_glob = [] if cuda_platform.gpu else ["test_*.py"]


@pytest.fixture(autouse=True)
def gpu(monkeypatch, caplog):
    """A healthy GPU. Its buffers and pieces are so small that any copy takes several tiles and pieces."""
    monkeypatch.setattr("kvpool_backends.cuda.CudaDevice.slot_bytes", 8192)
    monkeypatch.setattr("kvpool_backends.cuda.CudaDevice.piece_bytes", mmap.PAGESIZE)
    caplog.set_level(logging.INFO, "kvpool")
    gpu = cuda_platform.gpu
    yield gpu
    errors, pinned = gpu.controls.sticky_error, gpu.controls.pinned_bytes
    gpu.reset()
    assert (errors, pinned) == (0, 0)
