"""How copies are cut into tiles and DMA segments, and what a third party's plug-in can count on."""

from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.accelerator import Repacker
from kvpool.accelerator.tiling import split_into_tiles
from kvpool.config import Settings
from kvpool.device import Copy, open_device
from kvpool.errors import ConfigError
from kvpool.layout import SKIP, Section
from tests.devices.reference import Shape, arena_of, check, copy_of, section_of
from tests.devices.simulated import SimulatedDevice

SECTION = section_of([Shape(1, 4, (64,))] * 8, num_blocks=32, shards=2, blocks_per_object=4)


def count_segments(skipped, load):
    """The merged DMA segments of eight chunks whose objects lie side by side."""
    blocks, offsets = np.arange(32).reshape(8, 4), np.arange(16).reshape(8, 2) * SECTION.object_bytes
    blocks.flat[list(skipped)] = SKIP
    copy = Copy(SECTION, blocks, arena_of(16 * SECTION.object_bytes), offsets, range(8))
    return sum(
        len(tile.staged_segments(0, load).merged().size) for tile in split_into_tiles(copy, 1 << 20, 1 << 20)
    )


@settings(deadline=None, derandomize=True)
@given(skipped=st.sets(st.integers(0, 31)))
def test_a_load_takes_one_segment_for_each_stretch_of_chunks_whatever_it_skips(skipped):
    wanted = "".join(" " if skipped >= set(range(first, first + 4)) else "x" for first in range(0, 32, 4))
    assert count_segments(skipped, load=True) == len(wanted.split())


def test_a_save_splits_only_the_objects_that_have_a_skipped_block():
    assert count_segments([], load=False) == 1
    assert (
        count_segments([0], load=False) == 2 * 8
    )  # shards times layers, and the last segment takes in the rest


def test_plain_repacking_takes_few_layers_of_many_objects_at_a_time():
    section = section_of([Shape(1, 1, (64,))] * 8, num_blocks=8, shards=1)
    cut = [
        (tile.layers, len(tile.block))
        for tile in split_into_tiles(copy_of(section, range(8)), 2048, stretch=64)
    ]
    assert cut == [(range(4), 8), (range(4, 8), 8)]


def test_an_object_larger_than_the_staging_buffer_goes_in_ranges_of_layers():
    section = section_of([Shape(1, 8, (512,))] * 5, num_blocks=4, shards=1, blocks_per_object=2)
    with closing(SimulatedDevice([section])) as device:
        assert len(device._pipeline.buffers[0].staging) == section.object_bytes // 5
        check(device, copy_of(section, [3, 0, 1, 2]), to_cache=False)


class TheirRepacker(Repacker):
    pass


class TheirDevice(SimulatedDevice):
    """It has the constructor that was documented first, which knows no settings."""

    batched, repacker = True, TheirRepacker

    def __init__(self, sections):
        super().__init__(sections)


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "TheirRepacker, batched copies on pinned memory"),
        ({"batch": False}, "TheirRepacker, single copies on pinned memory"),
        ({"pin": False}, "TheirRepacker, batched copies through a bounce buffer"),
        ({"kernel": False}, "torch indexing, batched copies on pinned memory"),
    ],
)
def test_the_settings_reach_a_plug_in_whose_constructor_takes_only_sections(monkeypatch, options, path):
    monkeypatch.setattr("kvpool.device.device_class", lambda _: TheirDevice)
    copy = copy_of(SECTION, range(16))
    with closing(open_device([SECTION], Settings.of({"device": options}).device)) as device:
        device.settle(copy.arena)
        check(device, copy, to_cache=True)
        assert device.describe(copy.arena) == path
    with closing(TheirDevice([SECTION])) as device:
        assert device.batched, "one device's settings outlived its opening"


@pytest.mark.parametrize("fault", [RuntimeError("not supported"), None], ids=["refused", "ignored"])
def test_a_plug_in_whose_batches_do_not_work_gets_single_copies(fault):
    with closing(SimulatedDevice([SECTION], batched=True, copy_batch=Mock(side_effect=fault))) as device:
        assert not device.batched
        check(device, copy_of(SECTION, range(16)), to_cache=True)


def test_layers_that_share_their_memory_pass_the_proof():
    with closing(SimulatedDevice([Section(SECTION.layers[:1] * 3, 1)])) as device:
        assert device.describe() == "torch indexing, single copies"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"bach": True}, "did you mean batch"), ({"pin": "perhaps"}, "device.pin: it must be true or false")],
)
def test_a_bad_device_setting_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        Settings.of({"device": options})
