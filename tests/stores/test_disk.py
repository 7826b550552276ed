"""The disk store: its capacity through restarts and between processes, and what can befall a directory."""

import ctypes
import errno
import fcntl
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvpool.errors import ConfigError, StoreError
from kvpool.store import Role
from kvpool.testing import eventually, load, make_keys, save
from kvpool.utils.memory import create_memory_file
from kvpool_backends.disk import files
from kvpool_backends.disk.index import DiskIndex
from kvpool_backends.disk.journal import JournalEvent
from tests.stores.conftest import counted, works

MIB = 2**20
CLONE_NEWNS, MS_PRIVATE_RECURSIVE = 0x20000, 0x44000

WRITER = """
import sys
from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.store import Client, Role, open_store
from kvpool.testing.objects import load, make_keys, save

given = {"backend": "disk", "disk": {"path": sys.argv[1], "capacity": "4MiB"}, "timeout": 120}
store = open_store(Client(Settings.of(given | {"staging_memory": "4MiB"}), Role.WORKER))
saved = 0
while True:
    keys = make_keys(4, 2**16)
    try:
        save(store, keys)
    except StoreError as error:  # While this writer waits for a core, the other can evict what it writes.
        assert "refused" in str(error)
        continue
    load(store, keys)
    if (saved := saved + 1) == 100:
        print(keys[0].hex(), flush=True)
"""


@pytest.fixture
def disk(opened, tmp_path):
    return lambda capacity="10MiB", role=Role.WORKER, **more: opened(
        role, backend="disk", disk={"path": tmp_path, "capacity": capacity}, **more
    )


def usage(directory):
    return sum(512 * path.lstat().st_blocks for path in directory.rglob("*"))


def write(store, mib):
    prompts = [make_keys(8, MIB // 8) for _ in range(mib)]
    for keys in prompts:
        save(store, keys)
    return prompts


def test_the_capacity_holds_across_restarts_and_a_smaller_one_shrinks_the_pool(disk, tmp_path):
    first = write(store := disk(), 8)
    store.close()
    store = disk()
    assert all(all(load(store, keys)) for keys in first)
    second = write(store, 8)
    assert 9 * MIB < usage(tmp_path) <= 10 * MIB and all(load(store, second[-1]))
    store.close()
    disk("4MiB", Role.TOOL).close()
    assert usage(tmp_path) > 9 * MIB
    store = disk("4MiB")
    assert 3 * MIB < usage(tmp_path) <= 4 * MIB
    assert store.status()["objects"] == len(list(tmp_path.glob("*/objects/*/*")))


def test_small_objects_and_the_journal_count_against_the_capacity(disk, tmp_path):
    store = disk("1MiB")
    for _ in range(150):
        save(store, keys := make_keys(10, 10, b"one-of-a-set"))
        assert all(load(store, keys))
        assert store.status()["used"] <= MIB
    assert usage(tmp_path) <= MIB


def test_eviction_takes_tails_first_and_spares_a_prompt_that_is_reused(disk):
    store = disk("4MiB")
    [reused] = write(store, 1)
    for _ in range(12):
        assert all(store.exists(reused)) and all(load(store, reused))
        prompts = write(store, 2)
        found = [store.exists(keys) for keys in prompts]
        assert found == [bytes(sorted(each, reverse=True)) for each in found]
    huge = make_keys(24, MIB // 4)
    with pytest.raises(StoreError, match="refused"):
        save(store, huge)
    found = store.exists(huge)
    assert found[0] and not found[-1] and found == bytes(sorted(found, reverse=True))


def test_a_client_hears_once_of_each_chunk_that_another_removed(disk):
    worker, keys = disk(), make_keys(3, shards=2)
    save(worker, keys)
    worker.remove(keys[4:])
    scheduler = disk(role=Role.LOOKUP)
    worker.remove(keys[2:4])
    assert scheduler.exists(keys) == b"\1\1\0\0\0\0"
    assert (scheduler.take_removed(), scheduler.take_removed()) == ([keys[3]], [])


@pytest.mark.slow
def test_processes_that_share_a_directory_and_are_killed_damage_nothing(disk, tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        assert [writer.poll() for writer in writers] == [None, None]
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    (drafts,) = tmp_path.glob("*/drafts")
    assert len(list(drafts.iterdir())) <= 4 * len(writers)
    assert 2 * MIB < usage(tmp_path) - usage(drafts) <= 4 * MIB
    store = disk("4MiB")
    keys = [bytes.fromhex(path.parent.name + path.name) for path in tmp_path.glob("*/objects/*/*")]
    assert keys and all(store.exists(keys)) and all(load(store, keys))


def test_the_status_counts_each_namespace(disk):
    store, first, second = disk("4MiB"), make_keys(3, 1000), make_keys(2, 500)
    save(store, first + second)
    assert store.status()["namespaces"] == {
        first[0][:12].hex(): {"objects": 3, "used": 3000},
        second[0][:12].hex(): {"objects": 2, "used": 1000},
    }


def test_the_status_follows_every_change_without_a_walk_over_the_objects(disk, monkeypatch):
    store, other = disk(), disk()
    kept, cleared, reserved = make_keys(4, 1000), make_keys(2), make_keys(1)
    save(other, kept), save(other, cleared)
    index = other.backend._index
    with index.locked(30):
        index.record(JournalEvent.RESERVED, reserved + kept)
        index._compact()
        index.record(JournalEvent.STORED, kept)
    other.remove(kept[:1])
    other.clear(cleared[0][:12])
    assert all(store.exists(kept[1:]))
    store.backend._index.hide(kept[:2] * 2)
    monkeypatch.delattr(DiskIndex, "objects")
    status = store.status()
    assert status["objects"] == 2
    assert status["namespaces"] == {kept[0][:12].hex(): {"objects": 2, "used": 2000}}


def test_an_object_that_is_evicted_while_it_is_written_leaves_no_uncounted_file(disk, tmp_path, monkeypatch):
    store, other, keys = disk("4MiB"), disk("4MiB").backend, make_keys(1)

    def write_and_evict(path, buffer):
        with open(path, "wb") as file, other._index.locked(30):
            file.write(buffer)
            other._drop(keys)

    monkeypatch.setattr("kvpool_backends.disk.files.write", write_and_evict)
    with pytest.raises(StoreError, match="refused 1 of 1"):
        save(store, keys)
    assert [*tmp_path.glob("*/objects/*/*"), *tmp_path.glob("*/drafts/*")] == []


def test_a_draft_that_a_dead_writer_left_is_swept(disk, tmp_path):
    disk().close()
    old, new = tmp_path / "kvpool-1/drafts/old", tmp_path / "kvpool-1/drafts/new"
    old.touch(), new.touch(), os.utime(old, (1, 1))
    disk()
    assert (old.exists(), new.exists()) == (False, True)


@pytest.mark.parametrize("change", [-1, 0, 1], ids=["truncated", "flipped", "extended"])
def test_a_damaged_file_is_a_miss_for_every_process_and_is_replaced(disk, tmp_path, change):
    store, scheduler, keys = disk(), disk(role=Role.LOOKUP), make_keys(2)
    save(store, keys)
    [path] = tmp_path.glob(f"*/objects/*/{keys[1][12:].hex()}")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + [bytes([data[-1] ^ 1]), data[-1:] * 2, b""][change])
    assert load(store, keys) == [True, False]
    assert counted(store.stats, "checksum_rejections") == 1
    assert scheduler.exists(keys) == b"\1\0"
    assert save(store, keys) == 1 and all(load(store, keys))


@pytest.mark.parametrize("lost", ["", "objects", "drafts", "journal", "lock"])
def test_the_store_recovers_from_a_deletion(disk, tmp_path, lost):
    store, keys = disk(), make_keys(2)
    save(store, keys)
    path = tmp_path / "kvpool-1" / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    eventually(lambda: works(store))
    kept = lost not in ("", "objects")
    assert load(store, keys) == list(map(bool, store.exists(keys))) == [kept, kept]


def test_a_frozen_holder_of_the_lock_stops_saves_but_not_hits(disk, tmp_path, monkeypatch):
    store, keys = disk(), make_keys(2)
    save(store, keys)
    monkeypatch.setattr(store.backend, "_lock_timeout", 0.05)
    with open(tmp_path / "kvpool-1/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StoreError, match="refused"):
            save(store, make_keys(1))
        assert all(store.exists(keys)) and all(load(store, keys))
    assert works(store)


def mount_small_disk(path):
    """For the calling thread and those it starts, if it may."""
    libc = ctypes.CDLL(None)
    return not (
        libc.unshare(CLONE_NEWNS)
        or libc.mount(None, b"/", None, MS_PRIVATE_RECURSIVE, None)
        or libc.mount(b"tmpfs", bytes(path), b"tmpfs", 0, b"size=4m")
    )


def test_a_disk_that_fills_before_the_capacity_goes_on_taking_new_prompts(disk, tmp_path, monkeypatch):
    real_write = files.write

    def write_within_quota(path, buffer):
        if usage(tmp_path) + len(buffer) > 4 * MIB:
            raise OSError(errno.ENOSPC, "No space left on device")
        real_write(path, buffer)

    def fill():
        if not mount_small_disk(tmp_path):
            monkeypatch.setattr(files, "write", write_within_quota)
        store = disk("1GiB")
        assert all(load(store, write(store, 12)[-1]))
        with pytest.raises(StoreError, match="refused"):
            save(store, make_keys(1, 5 * MIB))
        assert not list(tmp_path.glob("*/drafts/*"))
        assert works(store)
        store.close()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(fill).result()


def test_a_path_that_cannot_be_used_is_named_and_tried_again(opened, tmp_path):
    (tmp_path / "file").touch()
    store = opened(backend="disk", disk={"path": tmp_path / "file/pool"})
    assert "Not a directory" in store.info().warnings[0]
    (tmp_path / "file").unlink()
    eventually(lambda: works(store))
    assert (tmp_path / "file/pool").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("section", "message"), [({}, "needs disk.path"), ({"path": "s3://x"}, "disk.path")])
def test_bad_settings_name_the_key(opened, section, message):
    with pytest.raises(ConfigError, match=message):
        opened(backend="disk", disk=section)


@pytest.fixture
def direct_reads(monkeypatch):
    """Every file counts as uncached. Lists whether each direct read succeeded."""
    outcomes, fill = [], files._fill_directly
    monkeypatch.setattr(files, "is_cached", lambda _: False)
    monkeypatch.setattr(files, "_fill_directly", lambda *given: outcomes.append(fill(*given)) or outcomes[-1])
    return outcomes


@pytest.mark.parametrize("size", [2**18, 2**18 + 4096 - 64, 2**18 + 4096 - 63])
def test_a_direct_read_takes_only_a_file_of_the_right_length(disk, direct_reads, size):
    store, keys = disk(), make_keys(4, size)
    save(store, keys)
    paths = [store.backend._path(key) for key in keys]
    os.truncate(paths[1], 64 + size - 1)
    os.truncate(paths[2], 64 + size + 1)
    try:
        os.close(os.open(paths[0], os.O_DIRECT))
        possible = True
    except OSError:
        possible = False
    assert load(store, keys) == [True, False, False, True]
    assert direct_reads == [possible, False, False, possible]


def test_a_file_system_that_refuses_direct_reads_loses_nothing(disk, direct_reads, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    store = disk()
    monkeypatch.setattr(os, "preadv", refuse)
    assert works(store, 2**18)
    assert direct_reads == [False] * 4


@pytest.mark.parametrize(
    ("replicas", "setting", "reads"), [(1, None, 4), (2, None, 0), (2, True, 4), (1, False, 0)]
)
def test_ranks_that_read_the_same_files_go_through_the_page_cache(
    opened, tmp_path, direct_reads, replicas, setting, reads
):
    store = opened(
        client={"replicas": replicas}, backend="disk", disk={"path": tmp_path, "direct_reads": setting}
    )
    assert works(store, 2**18)
    assert len(direct_reads) == reads


def test_a_page_is_known_to_be_cached_once_it_has_been_written():
    with open(create_memory_file("sparse", 4096), "wb", buffering=0) as file:
        assert not files.is_cached(file.fileno())
        file.write(b"x")
        assert files.is_cached(file.fileno())
