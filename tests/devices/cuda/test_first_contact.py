"""Start-up proves the real path on the real cache and the real store, and a fault costs only speed."""

import os
import subprocess
import sys
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from kvpool import Pool
from kvpool.accelerator import Repacker, StreamBuffer
from kvpool.config import Settings
from kvpool.errors import KVPoolError
from kvpool.store import StoreContext, open_store
from kvpool.testing import eventually, load, make_keys, save
from kvpool_backends.cuda import CudaDevice, kernel
from kvpool_backends.cuda.driver import CudaDriver
from tests.conftest import kill
from tests.devices.cuda.helpers import DEVICE, PAGE, POOL, opened, small_section, views
from tests.devices.cuda_platform.controls import Fault
from tests.devices.reference import bytes_of, check, copy_of
from tests.support.disk import stored_objects

PINNED = "the Triton kernel, single copies on pinned memory"
BOUNCED = "the Triton kernel, single copies through a bounce buffer"
FAULTS = pytest.mark.parametrize("fault", [Fault.REFUSE, Fault.IGNORE], ids=lambda fault: fault.name)


@pytest.fixture
def store():
    with closing(open_store(StoreContext(Settings.of(POOL)))) as store:
        yield store


def check_both_ways(device, store):
    """Checks copies on the store's own memory, all of it pinned if it can be. The store must be empty."""
    device.settle(arena := store.arena())
    for to_cache in True, False:
        arena.memory[:] = np.frombuffer(os.urandom(arena.memory.size), np.uint8)
        check(device, copy_of(device.sections[0], range(16), arena), to_cache)


def test_the_plain_path_is_the_default_and_its_proof_leaves_no_trace(gpu, store, caplog):
    section, before = small_section(), store.status()
    cache = bytes_of(views(section)[0])
    with opened(section, store) as device:
        assert f"has proven its copy path on cuda:1: {PINNED}." in caplog.text
        assert gpu.controls.registered_bytes_copied >= 2 * 2 * section.object_bytes
        assert gpu.controls.pinned_bytes == 3 * PAGE, "it pins what the proof uses, and no more"
        assert np.array_equal(bytes_of(views(section)[0]), cache)
        for name in "objects", "used", "reserved", "namespaces", "misses":
            assert store.status()[name] == before[name]
        counter, graph = torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            counter.add_(1)
        assert gpu.controls.pinned_bytes == 3 * PAGE
        check_both_ways(device, store)
    assert not gpu.controls.batch_calls


@pytest.mark.parametrize(("free", "now"), [(4 * PAGE, True), (0, False)], ids=["nearly full", "full"])
def test_the_proof_evicts_and_changes_no_object(gpu, runtime_dir, store, caplog, free, now):
    keys = make_keys((store.info().capacity - free) // PAGE, PAGE)
    save(store, keys)
    with opened(small_section(), store):
        assert bool(gpu.controls.registered_bytes_copied) == now
        assert ("first copies will prove" in caplog.text) != now
    assert all(load(store, keys))


def test_a_remote_stores_staging_memory_is_proven(gpu, tmp_path, caplog):
    gpu.controls.copy_fault_on_registered = Fault.IGNORE
    disk = {"backend": "disk", "staging_memory": "1MiB", "disk": {"path": str(tmp_path), "capacity": "1GiB"}}
    with closing(open_store(StoreContext(Settings.of(disk)))) as store, opened(small_section(), store):
        assert f"cuda:1: {BOUNCED}." in caplog.text
    assert not stored_objects(tmp_path)


@FAULTS
def test_batches_that_fail_anywhere_give_way_to_single_copies(gpu, store, caplog, fault):
    gpu.controls.batch_fault = fault
    with opened(small_section(), store, batch=True) as device:
        assert device.describe(store.arena()) == PINNED
        check_both_ways(device, store)
    assert "trial of batched copies failed" in caplog.text and "uses single copies instead" in caplog.text


@FAULTS
@pytest.mark.parametrize("direct_bytes", [1 << 30, 1], ids=["staged", "straight"])
def test_batches_that_fail_only_on_the_pool_are_found_at_start_up(
    gpu, store, monkeypatch, caplog, fault, direct_bytes
):
    monkeypatch.setattr(CudaDevice, "direct_bytes", direct_bytes)
    gpu.controls.batch_fault_on_registered = fault
    with opened(small_section(), store, batch=True) as device:
        assert "trial of batched copies on the pool's pinned memory failed" in caplog.text
        check_both_ways(device, store)
    assert caplog.text.count("trial of") == 1


@FAULTS
def test_pinned_memory_that_no_copy_reaches_gives_way_to_the_bounce_buffer(gpu, store, caplog, fault):
    gpu.controls.copy_fault_on_registered = fault
    with opened(small_section(), store) as device:
        assert "uses a bounce buffer instead" in caplog.text and f"cuda:1: {BOUNCED}." in caplog.text
        check_both_ways(device, store)
        assert gpu.controls.pinned_bytes == 3 * PAGE, "it went on pinning memory that it cannot use"


def test_a_gpu_that_is_known_to_crash_on_batches_never_gets_one(gpu, store, caplog):
    gpu.controls.takes_host_pointers, gpu.controls.batch_fault_on_registered = 0, Fault.CRASH
    with opened(small_section(), store, batch=True) as device:
        check_both_ways(device, store)
    assert not gpu.controls.batch_calls and "batched copies fault" in caplog.text


def test_an_older_driver_has_no_batches_and_the_log_says_so(monkeypatch, caplog):
    assert not CudaDriver("libc.so.6").has_batches
    monkeypatch.setattr(CudaDriver, "has_batches", False)
    with opened(small_section(), batch=True) as device:
        assert not device.batched and "device.batch is set, but" in caplog.text


@pytest.mark.parametrize(
    ("fault", "setting"), [("batch_fault_on_registered", "batch"), ("copy_fault_on_registered", "pin")]
)
def test_a_fault_that_ends_the_context_stops_start_up_and_names_the_setting_that_avoids_it(
    gpu, store, fault, setting
):
    command = [sys.executable, "-m", "tests.devices.cuda_platform", "tests.devices.cuda.crash", fault]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode and f"unusable. Start again with `device: {{{setting}: false}}`" in ended.stderr
    setattr(gpu.controls, fault, Fault.CRASH)
    with opened(small_section(), store, **{setting: False}) as device:
        check_both_ways(device, store)


def no_compiler(patch):
    patch.setattr(kernel.repack, "run", Mock(side_effect=RuntimeError("Failed to find C compiler")))


def loads_do_nothing(patch):
    prepare = kernel.TritonRepacker.prepare
    patch.setattr(kernel.TritonRepacker, "prepare", lambda *args: Mock() if args[-1] else prepare(*args))


def the_last_block_is_missed(patch):
    upload = kernel.TritonRepacker._upload

    def wrap_around(self, buffer, regions, items):
        items[items[:, 0] == 31, 0] = 15
        return upload(self, buffer, regions, items)

    patch.setattr(kernel.TritonRepacker, "_upload", wrap_around)


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        (no_compiler, "Failed to find C compiler"),
        (loads_do_nothing, "a load gave wrong bytes"),
        (the_last_block_is_missed, "a save gave wrong bytes"),
    ],
)
def test_a_bad_kernel_gives_way_to_torch_indexing(monkeypatch, caplog, sabotage, cause):
    sabotage(monkeypatch)
    cache = bytes_of(views(section := small_section())[0])
    with opened(section) as device:
        assert np.array_equal(bytes_of(views(section)[0]), cache)
        check(device, copy_of(section, range(16, 32)), to_cache=True)
    assert f"the Triton kernel failed ({cause}). It uses torch indexing instead." in caplog.text


def test_without_kernel_and_indexing_each_block_is_copied_by_itself(monkeypatch):
    monkeypatch.setattr(Repacker, "warm_up", Mock(side_effect=torch.OutOfMemoryError()))
    with opened(section := small_section(), kernel=False) as device:
        assert device.describe() == "one torch copy per block, single copies"
        for to_cache in False, True:
            check(device, copy_of(section, range(16)), to_cache)


def test_a_device_on_which_no_path_gives_the_right_bytes_is_refused(monkeypatch):
    monkeypatch.setattr(StreamBuffer, "drain", lambda _: None)
    with pytest.raises(KVPoolError, match="No copy path of kvpool works on cuda:1"):
        opened(small_section())


def hit_through(pool, cache, seed):
    """Saves a prompt once the pool's memory is pinned, and checks that it loads into other blocks."""
    tokens = np.random.default_rng(seed).integers(1000, size=64)
    eventually(lambda: pool.store.arena() is not None)
    pool._transfers.device.settle(pool.store.arena())
    cache[4:].zero_()
    assert pool.save(tokens, range(4)) == pool.load(tokens, range(4, 8)) == 64
    assert torch.equal(cache[:4].cpu(), cache[4:].cpu())


@pytest.mark.parametrize("down_at_first", [True, False], ids=["down at start-up", "replaced"])
def test_an_arena_that_comes_after_start_up_is_proven_before_its_first_use(
    gpu, runtime_dir, caplog, down_at_first
):
    cache = torch.randint(100, (8, 2, 16, 64), dtype=torch.int16).to(DEVICE)
    settings = POOL | {"device": {"batch": True}, "local": POOL["local"] | {"autostart": not down_at_first}}
    with Pool(settings, device=DEVICE) as pool:
        pool.register([cache], model="a model")
        assert ("first copies will prove" in caplog.text) == down_at_first
        if not down_at_first:
            hit_through(pool, cache, seed=0)
            old = pool.store.arena()
            kill(pool.store.status()["pid"])
            eventually(lambda: pool.store.arena() is not old)
        gpu.controls.batch_fault_on_registered = Fault.IGNORE
        assert "trial of" not in caplog.text
        with closing(open_store(StoreContext(Settings.of(POOL)))):
            hit_through(pool, cache, seed=1)
    assert "trial of batched copies on the pool's pinned memory failed" in caplog.text
