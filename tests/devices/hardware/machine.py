"""The device under test, and how much work the cases give it."""

import os
from contextlib import closing
from functools import partial

import pytest
import torch

from kvpool.config import Settings
from kvpool.device import open_device
from tests.devices.reference import Shape, section_of

_NAMED = os.environ.get("KVPOOL_TEST_DEVICE") or torch.accelerator.current_accelerator(check_available=True)
DEVICE = torch.empty(0, device=_NAMED).device if _NAMED else None
QUICK = bool(os.environ.get("KVPOOL_TEST_QUICK"))
"""Every case runs, but on so few bytes that its speed means nothing."""
OTHER_BATCHING = "batches off" if DEVICE and DEVICE.type == "npu" else "batches on"
VARIANTS = {
    "default": {},
    "kernel off": {"kernel": False},
    "pinning off": {"pin": False},
    OTHER_BATCHING: {"batch": OTHER_BATCHING == "batches on"},
}
"""The `device` settings that the cases try."""
if DEVICE and DEVICE.type == "cpu":
    VARIANTS = {"default": {}}

needs_accelerator = pytest.mark.skipif(
    bool(DEVICE) and DEVICE.type == "cpu", reason="it needs a GPU or an NPU"
)


def opened(section, store=None, **settings):
    return closing(open_device([section], Settings.of({"device": settings}).device, store))


def opener(variant):
    return partial(opened, **VARIANTS[variant])


def llama_section(blocks_per_object=1):
    """64 blocks of eight KV heads."""
    layers = [Shape(1, 2, (512,))] * 2 if QUICK else [Shape(1, 64, (512,))] * 8
    return section_of(layers, num_blocks=64, shards=8, blocks_per_object=blocks_per_object, device=DEVICE)
