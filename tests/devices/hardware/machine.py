"""The device under test, and how much work the cases give it."""

import logging
import mmap
import os
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from kvpool.accelerator.pinning import CANNOT_PIN
from kvpool.config import Settings
from kvpool.device import open_device
from kvpool.errors import UnsupportedError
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


def unexpected_warnings(caplog):
    """Returns kvpool's own warnings, except that the device cannot pin, which the pinning case reports."""
    ours = (record for record in caplog.records if "kvpool" in record.name)
    warnings = (record.getMessage() for record in ours if record.levelno >= logging.WARNING)
    return [message for message in warnings if CANNOT_PIN not in message]


def why_pinning_is_unsupported():
    """Tries to pin one page. Returns the plug-in's reason if it can pin nothing, and otherwise None."""
    page = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    page.fill(0)
    with opened(llama_section()) as device:
        try:
            device.pin(page)
        except UnsupportedError as error:
            return str(error)
        device.unpin(page)
    return None


def llama_section(blocks_per_object=1):
    """64 blocks of eight KV heads."""
    layers = [Shape(1, 2, (512,))] * 2 if QUICK else [Shape(1, 64, (512,))] * 8
    return section_of(layers, num_blocks=64, shards=8, blocks_per_object=blocks_per_object, device=DEVICE)
