"""A small cache on the second stand-in GPU, and ways to open and drive its device."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import torch

from kvpool.config import Settings
from kvpool.device import open_device
from kvpool.store import Arena
from tests.devices.reference import Shape, arena_of, section_of

DEVICE = torch.device("cuda", 1)
PAGE = 4096
POOL = {"timeout": 60, "local": {"memory": "1MiB"}}
PATHS = {
    "the Triton kernel, single copies": {},
    "the Triton kernel, batched copies": {"batch": True},
    "torch indexing, single copies": {"kernel": False},
}
"""The settings that choose each path."""


def small_section():
    """Three layers of K and V. An object takes 6 KiB."""
    return section_of([Shape(2, 4, (64, 64))] * 3, 32, shards=2, blocks_per_object=2, device=DEVICE)


def opened(section, store=None, **settings):
    return closing(open_device([section], Settings.of({"device": settings}).device, store))


def paged_arena(pages):
    """An arena of whole pages, as a store's is."""
    memory = arena_of((pages + 1) * PAGE).memory
    return Arena(memory[-memory.ctypes.data % PAGE :][: pages * PAGE])


def views(section):
    return [region.view for layer in section.layers for region in layer.regions]


def in_thread(call, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *args).result(60)


def same(first, second):
    return np.array_equal(first.cpu(), second.cpu())
