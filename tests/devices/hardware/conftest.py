from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    ours = [item for item in items if item.path.parent == Path(__file__).parent]
    if not ours:
        return
    from tests.devices.hardware.machine import DEVICE

    for item in ours:
        item.add_marker(pytest.mark.hardware)
        item.add_marker(pytest.mark.skipif(DEVICE is None, reason="no accelerator"))


@pytest.fixture(autouse=True)
def _current_device():
    import torch

    from tests.devices.hardware.machine import DEVICE

    torch.get_device_module(DEVICE).set_device(DEVICE)


@pytest.fixture(scope="module")
def pool():
    """A private node server with room for the largest prompt of the cases."""
    from kvpool.config import Settings
    from kvpool.tools.bench.stores import private_pool
    from tests.devices.hardware.machine import QUICK

    with private_pool(Settings.of({"timeout": 30}), 16 << 20 if QUICK else 1 << 30) as target:
        yield target
