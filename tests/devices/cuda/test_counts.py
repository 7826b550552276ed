"""What a load of the benchmark's shapes hands to the device, at the real sizes of buffers and pieces."""

import pytest

from kvpool.accelerator import AcceleratorDevice
from kvpool_backends.cuda import CudaDevice
from tests.devices import counts


def test_the_counts_meet_their_goals_and_the_manual_has_them(monkeypatch):
    for name in "slot_bytes", "piece_bytes":
        monkeypatch.setattr(CudaDevice, name, getattr(AcceleratorDevice, name))
    measured = counts.count_all()
    for (kind, shape), (whole, skipping) in measured.items():
        assert 0 < skipping.operators <= whole.operators, shape
        assert 0 < skipping.descriptors <= whole.descriptors, shape
        if kind == "Ascend":
            assert whole.per_gb("operators") <= 100, shape
        else:
            assert whole.descriptors <= 4 * whole.size / CudaDevice.slot_bytes, shape
    if counts.PAGE.read_text() != counts.page_with(measured):
        pytest.fail("run: python -m tests.devices.cuda_platform tests.devices.counts")
