"""What can befall a disk store: kills, power cuts, damage, deletions, and full or missing drives."""

import ctypes
import errno
import fcntl
import os
import platform
import random
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvpool.errors import StoreError
from kvpool.store import Role
from kvpool.testing import eventually, load, make_keys, save
from kvpool.testing.objects import payload_of
from kvpool_backends.disk.drive import DiskDrive
from kvpool_backends.disk.segments import SegmentFiles
from tests.stores.conftest import counted, works
from tests.stores.test_disk import MIB, disk, write, write_as_released  # noqa: F401
from tests.support.disk import disk_usage, is_in_any_file, stored_objects

# ruff: noqa: F811

CLONE_NEWNS, MS_PRIVATE_RECURSIVE, MS_BIND, MS_REMOUNT_READ_ONLY = 0x20000, 0x44000, 0x1000, 0x21
libc = ctypes.CDLL(None, use_errno=True)

WRITER = """
import sys
from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.store import Client, Role, open_store
from kvpool.testing.objects import load, make_keys, save

given = {"backend": "disk", "disk": {"path": sys.argv[1:], "capacity": "4MiB"}, "timeout": 120}
client = Client(Settings.of(given | {"staging_memory": "4MiB"}), Role.WORKER)
store, saved = open_store(client), 0
while True:
    keys = make_keys(8, 2**15)
    try:
        save(store, keys)
    except StoreError as error:  # While this writer waits for a core, the other can evict what it writes.
        assert "disk.capacity" in str(error)
        continue
    load(store, keys)
    assert "checksum_rejections" not in client.stats.take().get("counters", {})
    if (saved := saved + 1) == 60:
        print(keys[0].hex(), flush=True)
"""

EXITING_READER = """
import sys, threading, time
from kvpool.config import Settings
from kvpool.store import StoreContext, open_store
from kvpool.testing.objects import make_keys, save

settings = Settings.of({"backend": "disk", "disk": {"path": sys.argv[1]}, "timeout": 60})
store = open_store(StoreContext(settings))
save(store, keys := make_keys(1))

def read():
    while True:
        store.backend.get(keys, [memoryview(bytearray(64 + 4096))])

for _ in range(4):
    threading.Thread(target=read, daemon=True).start()
time.sleep(0.1)
"""


def on_a_thread(work):
    """Mounts and filters of system calls then last only as long as that thread and those that it starts."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()


def mount(source, path, kind=None, flags=0, options=None):
    """Returns whether this process may."""
    return not (
        libc.unshare(CLONE_NEWNS)
        or libc.mount(None, b"/", None, MS_PRIVATE_RECURSIVE, None)
        or libc.mount(source, bytes(path), kind, flags, options)
    )


def make_read_only(path):
    if mount(bytes(path), path, flags=MS_BIND):
        assert mount(None, path, flags=MS_BIND | MS_REMOUNT_READ_ONLY)
    else:
        subprocess.run(["chmod", "-R", "a-w", path], check=True)


def forbid_calls(*numbers):
    """Installs a seccomp filter under which these system calls fail with EPERM, as in a container."""
    program = [(0x20, 0, 0, 0)]
    for number in numbers:
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    assert libc.prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
    assert libc.prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0


# Kills and power cuts


@pytest.mark.slow
def test_processes_that_share_drives_and_are_killed_damage_nothing(disk, tmp_path):
    drives = [tmp_path / "a", tmp_path / "b"]
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, *drives], stdout=subprocess.PIPE) for _ in range(3)
    ]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        assert [writer.poll() for writer in writers] == [None] * 3
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    store = disk("4MiB", path=drives)
    keys = [key for each in drives for key in stored_objects(each)]
    assert len(keys) > 50 and all(store.exists(keys)) and all(load(store, keys))
    assert all(load(store, write(store, 4)[-1])) and disk_usage(tmp_path) <= 4 * MIB + 3 * 2**16


@pytest.mark.slow
def test_a_process_may_exit_while_its_threads_read(tmp_path):
    subprocess.run([sys.executable, "-c", EXITING_READER, tmp_path], check=True, timeout=120)


class Killed(BaseException):
    pass


def die(*_):
    raise Killed


def test_what_a_writer_had_begun_when_it_died_is_counted_erasable_and_saved_again(
    disk, tmp_path, monkeypatch
):
    dead, keys = disk(), make_keys(2, 2**16)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(DiskDrive, "commit", die)
        dead.backend.put(keys, [memoryview(bytes(64) + payload_of(key)) for key in keys])
    store = disk()
    assert not any(store.exists(keys)) and store.status()["used"] > 2**17
    assert save(store, keys[:1]) == 1 and load(store, keys) == [True, False]
    assert store.clear(keys[0][:12]) == 1 and store.status()["used"] == 0
    assert not any(is_in_any_file(payload_of(key), tmp_path) for key in keys)


def test_what_a_process_had_dropped_but_not_erased_when_it_died_is_erased(disk, tmp_path, monkeypatch):
    dead, keys = disk("1GiB"), make_keys(4, 2**18)
    save(dead, keys), write(dead, 1)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(DiskDrive, "_erase", die)
        dead.backend.remove(keys[1:])
    assert is_in_any_file(payload_of(keys[1]), tmp_path)
    assert load(disk("1GiB"), keys) == [True, False, False, False]
    assert not is_in_any_file(payload_of(keys[1]), tmp_path)


@pytest.mark.parametrize("seed", range(6))
def test_a_power_cut_loses_only_recent_objects(disk, tmp_path, seed):
    """The journal's end and the recent slots reach the device in any order, page by page."""
    chance, journal = random.Random(seed), tmp_path / "kvpool-2/journal"
    old, recent = make_keys(20, 20000), make_keys(60, 20000)
    save(store := disk("1GiB"), old)
    safe = journal.stat().st_size
    for start in range(0, 60, 10):
        save(store, recent[start : start + 10])
    store.close()
    for stored in map(stored_objects(tmp_path).get, chance.sample(recent, 20)):
        stored.write(bytes(4096), 4096 * chance.randrange(5))
    data = bytearray(journal.read_bytes())
    hole = chance.randrange(safe, len(data))
    data[hole : hole + 1000] = bytes(1000)
    journal.write_bytes(data[: chance.randrange(safe, len(data))])

    store = disk("1GiB")
    assert all(load(store, old)) and not all(load(store, recent))
    save(store, later := make_keys(30, 20000))
    load(store, recent)
    save(store, recent)
    assert all(load(store, old + later + recent))


# Damage and deletion


@pytest.mark.parametrize("damage", ["flipped", "torn", "zeroed", "truncated"])
def test_a_damaged_object_is_a_miss_for_every_process_and_is_replaced(disk, tmp_path, damage):
    store, scheduler, keys = disk(), disk(role=Role.LOOKUP), make_keys(2, 2**18)
    save(store, keys)
    stored = stored_objects(tmp_path)[keys[1]]
    {
        "flipped": lambda: stored.flip(-1),
        "torn": lambda: stored.write(bytes(4096), 8192),
        "zeroed": lambda: stored.write(bytes(2**18 + 4096)),
        "truncated": lambda: os.truncate(stored.file, stored.offset + 5000),
    }[damage]()
    assert load(store, keys) == [True, False]
    assert counted(store.stats, "checksum_rejections") == 1
    assert scheduler.exists(keys) == b"\1\0"
    assert save(store, keys) == 1 and all(load(store, keys))


@pytest.mark.parametrize("while_open", [True, False], ids=["running", "stopped"])
@pytest.mark.parametrize("lost", ["..", "", "segments", "segments/*", "journal", "lock", "id", "capacity"])
def test_the_store_recovers_from_a_deletion(disk, tmp_path, lost, while_open):
    store, other = disk(path=tmp_path / "pool"), disk(path=tmp_path / "pool")
    keys = make_keys(5)
    save(store, keys)
    store.remove([removed := keys.pop(2)])
    root = tmp_path / "pool/kvpool-2"
    for path in root.glob(lost) if "*" in lost else [(root / lost).resolve()]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if not while_open:
        store = disk(path=tmp_path / "pool")
    assert works(store) and works(other)
    kept = lost in ("journal", "lock", "id", "capacity")
    eventually(lambda: not kept or all(store.exists(keys)))
    for each in store, other:
        assert load(each, keys) == list(map(bool, each.exists(keys))) == [kept] * 4
        assert not any(each.exists([removed]))


def test_a_frozen_holder_of_the_lock_stops_saves_but_not_hits(opened, tmp_path):
    store, keys = opened(backend="disk", disk={"path": tmp_path}, timeout=2), make_keys(2)
    eventually(lambda: save(store, keys) == 0)
    with open(tmp_path / "kvpool-2/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StoreError, match=r"refused.*locked"):
            save(store, make_keys(1))
        assert all(store.exists(keys)) and all(load(store, keys))
    eventually(lambda: works(store))


# Drives


def test_a_disk_that_fills_before_the_capacity_goes_on_taking_new_prompts(disk, tmp_path, monkeypatch):
    create = SegmentFiles.create

    def create_within_quota(files, pages):
        if disk_usage(tmp_path) + 4096 * pages > 4 * MIB:
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(files, pages)

    def fill():
        if not (is_real := mount(b"tmpfs", tmp_path, b"tmpfs", options=b"size=4m")):
            monkeypatch.setattr(SegmentFiles, "create", create_within_quota)
        store = disk("1GiB" if is_real else "64MiB")
        assert all(load(store, write(store, 12)[-1]))
        with pytest.raises(StoreError, match=r"refused.*is full"):
            save(store, make_keys(1, 5 * MIB))
        write(store, 2)
        if is_real:  # A neighbour takes every free block, so not even the journal can grow.
            with pytest.raises(OSError), open(tmp_path / "neighbour", "wb", buffering=0) as file:
                while file.write(bytes(4096)):
                    pass
        for _ in range(20):
            save(store, keys := make_keys(60, 5000))
            assert all(load(store, keys))
        store.close()

    on_a_thread(fill)


def test_the_other_drives_go_on_while_one_is_missing_and_its_objects_return_with_it(disk, tmp_path):
    drives = [tmp_path / "a", tmp_path / "b"]
    save(store := disk(path=drives), keys := make_keys(40))
    on_b = [key in stored_objects(drives[1]) for key in keys]
    drives[0].rename(tmp_path / "away")
    drives[0].touch()
    for each in store, disk(path=drives):
        assert load(each, keys) == list(map(bool, each.exists(keys))) == on_b
        save(each, meanwhile := make_keys(40))
        assert all(load(each, meanwhile)) and f"{drives[0]} takes no saves" in each.info().warnings[0]
    with pytest.raises(StoreError, match=f"{drives[0]}.* was not cleared"):
        store.clear(b"any-of-these")
    drives[0].unlink()
    (tmp_path / "away").rename(drives[0])
    assert all(load(store, keys))
    eventually(lambda: works(store) and not store.info().warnings)


def test_a_path_that_cannot_be_used_is_named_and_tried_again(opened, tmp_path):
    (tmp_path / "file").touch()
    store = opened(backend="disk", disk={"path": tmp_path / "file/pool"})
    assert "Not a directory" in store.info().warnings[0]
    (tmp_path / "file").unlink()
    eventually(lambda: works(store))
    assert (tmp_path / "file/pool").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("writer", ["new", "released", "released, without its journal"])
def test_a_read_only_directory_gives_hits(disk, tmp_path, writer):
    keys = make_keys(3, 2**18)
    if writer == "new":
        save(disk(), keys)
    else:
        write_as_released(tmp_path, keys)
        if writer == "released":
            disk().close()
            shutil.rmtree(tmp_path / "kvpool-2")
    stored_objects(tmp_path)[keys[2]].flip(100)

    def read():
        make_read_only(tmp_path)
        store = disk("1MiB")
        assert load(store, keys) == list(map(bool, store.exists(keys))) == [True, True, False]
        with pytest.raises(StoreError, match=r"refused.*cannot be written"):
            save(store, make_keys(1))
        with pytest.raises(StoreError, match="was not cleared"):
            store.clear(keys[0][:12])
        assert all(load(store, keys[:2])) and "takes no saves" in store.info().warnings[0]
        store.close()

    on_a_thread(read)


# Kernels and machines


def test_it_works_where_all_asynchronous_io_is_forbidden(disk):
    io_setup, io_submit = {"x86_64": (206, 209), "aarch64": (0, 2)}[platform.machine()]

    def use():
        forbid_calls(io_setup, io_submit, 425, 426, 427)  # The last three are io_uring's.
        assert libc.syscall(io_submit, 0, 0, 0) == -1 and ctypes.get_errno() == errno.EPERM
        store = disk()
        assert works(store, 2**18) and works(store, 100)

    on_a_thread(use)


def test_it_works_on_a_file_system_without_direct_io_holes_or_preallocation(disk, tmp_path):
    def use():
        mount(b"ramfs", tmp_path, b"ramfs")  # Without the right to mount, this tests the usual one.
        store = disk("4MiB")
        assert all(load(store, write(store, 8)[-1])) and works(store, 100)
        assert disk_usage(tmp_path) <= 4 * MIB
        store.close()

    on_a_thread(use)


@pytest.mark.slow
def test_the_native_code_compiles_for_aarch64():
    compiler = "c++" if platform.machine() == "aarch64" else "aarch64-linux-gnu-g++"
    sources = [Path(__file__).parents[2] / f"csrc/disk/{name}.cpp" for name in ("table", "transfer")]
    subprocess.run([compiler, "-std=c++17", "-Wall", "-Werror", "-fsyntax-only", *sources], check=True)
