"""Every device moves exactly the bytes that NumPy says, for any layout, and no others."""

from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.device import open_device
from kvpool.utils import plugins
from kvpool_backends.cpu import CpuDevice
from kvpool_backends.generic import TorchDevice
from kvpool_native._copy import available_stores
from tests.devices.reference import Shape, check, copies, copy_of, section_of
from tests.devices.simulated import MODES, SimulatedDevice, Simulator

DESCRIPTIONS = {
    "plain": "torch indexing, single copies",
    "batched": "torch indexing, batched copies",
    "direct": "DMA straight to the pages, batched copies",
}
examples = settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=["too_slow"])


@pytest.mark.parametrize("stores", available_stores())
@examples
@given(copy=copies(), to_cache=st.booleans())
def test_the_native_engine_matches_numpy(stores, copy, to_cache):
    device = CpuDevice([copy.section])
    device.stores = stores
    check(device, copy, to_cache)


@pytest.mark.parametrize("to_cache", [False, True])
def test_the_native_engine_matches_numpy_on_several_threads(to_cache):
    section = section_of([Shape(1, 16, (512,))] * 6, num_blocks=40, shards=8, blocks_per_object=4)
    device = CpuDevice([section])
    device.threads = 4
    check(device, copy_of(section, range(39, 7, -1)), to_cache)


@examples
@given(copy=copies(), to_cache=st.booleans())
def test_plain_torch_copies_match_numpy(copy, to_cache):
    check(TorchDevice([copy.section]), copy, to_cache)


@pytest.mark.parametrize("mode", MODES)
@examples
@given(
    copy=copies(), to_cache=st.booleans(), pinned=st.sampled_from([2**30, 8192, 0]), seed=st.integers(0, 3)
)
def test_the_accelerator_path_matches_numpy(mode, copy, to_cache, pinned, seed):
    simulator = Simulator(eagerness=seed / 4, seed=seed)
    simulator.pin_limit = pinned
    with closing(SimulatedDevice([copy.section], simulator, **MODES[mode])) as device:
        assert device.describe() == DESCRIPTIONS[mode]
        if mode != "direct":
            device._paths[copy.section].stretch = 1 << 4 * seed
        device.attach(copy.arena)
        device.settle(copy.arena)
        check(device, copy, to_cache)
    assert simulator.idle and not simulator.pinned and not simulator.violations


def test_the_device_follows_from_the_tensors():
    shapes = [Shape(1, 2, (64,))]
    assert type(open_device([section_of(shapes, 2, 1)])) is CpuDevice
    assert type(open_device([section_of(shapes, 2, 1, device="meta")])) is TorchDevice
    assert [plugins.load("devices", kind).__name__ for kind in ("cuda", "npu")] == ["CudaDevice", "NpuDevice"]
