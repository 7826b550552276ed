"""The disk store in health: capacity, eviction, drives, erasure, settings, and what the release wrote."""

import mmap
import os
import shutil
import subprocess
import time
from itertools import chain

import pytest

from kvpool.backend import GetResult
from kvpool.config import Settings
from kvpool.errors import ConfigError, StoreError
from kvpool.eviction import EvictionPolicy
from kvpool.keys import KEY_FORMAT, make_chunk_keys, make_shard_suffix, tenant_id
from kvpool.remote.header import seal
from kvpool.store import Role
from kvpool.testing import StoreConformance, eventually, load, make_keys, save
from kvpool.testing.objects import payload_of
from kvpool_backends.disk import drive, segments
from kvpool_backends.disk.journal import DiskJournal
from tests.stores.conftest import counted, works
from tests.support.disk import disk_usage, is_in_any_file, stored_objects
from tests.support.released_kvpool import released_python

MIB = 2**20

RELEASED_CLIENT = """
import sys
from kvpool.config import Settings
from kvpool.store import Client, Role, open_store
from kvpool.testing.objects import load, save

given = {"backend": "disk", "disk": {"path": sys.argv[1], "capacity": "4MiB"}, "timeout": 60}
store = open_store(Client(Settings.of(given | {"staging_memory": "4MiB"}), Role.WORKER))
for line in sys.stdin:
    call, *keys = line.split()
    keys = list(map(bytes.fromhex, keys))
    count = save(store, keys) if call == "save" else sum(store.exists(keys)) + sum(load(store, keys))
    print(count, flush=True)
"""


@pytest.fixture
def disk(opened, tmp_path):
    def disk(capacity="10MiB", role=Role.WORKER, client=None, **section):
        return opened(role, client, backend="disk", disk={"path": tmp_path, "capacity": capacity} | section)

    return disk


@pytest.fixture(params=[1, 3], ids=["one-drive", "three-drives"])
def drives(request, tmp_path):
    return [tmp_path / f"drive-{number}" for number in range(request.param)]


def write(store, mib):
    prompts = [make_keys(8, MIB // 8) for _ in range(mib)]
    for keys in prompts:
        save(store, keys)
    return prompts


def keys_of_tenant(salt, count, size, namespace=b"one-of-a-set"):
    chunks = [os.urandom(14) + tenant_id(salt) for _ in range(count)]
    return [
        key + make_shard_suffix(size, key_format=KEY_FORMAT) for key in make_chunk_keys(namespace, chunks)
    ]


def write_as_released(directory, keys):
    """Writes the files alone, as if the journal had been deleted."""
    for key in keys:
        seal(key, memoryview(value := bytearray(64) + payload_of(key)))
        file = directory / "kvpool-1/objects" / key[:12].hex() / key[12:].hex()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(value)


class TestThreeDrives(StoreConformance):
    @pytest.fixture
    def settings(self, tmp_path):
        return {
            "backend": "disk",
            "disk": {"path": [tmp_path / name for name in "abc"], "capacity": "128MiB"},
        }


# Capacity


def test_the_capacity_holds_across_restarts_and_a_smaller_one_shrinks_the_pool(disk, drives):
    first = write(store := disk(path=drives), 8)
    store.close()
    store = disk(path=drives)
    assert all(all(load(store, keys)) for keys in first)
    second = write(store, 8)
    assert 9 * MIB < disk_usage(*drives) <= 10 * MIB and all(load(store, second[-1]))
    store.close()
    store = disk("4MiB", path=drives)
    eventually(lambda: disk_usage(*drives) <= 4 * MIB)
    assert disk_usage(*drives) > 3 * MIB
    assert store.status()["objects"] == sum(len(stored_objects(each)) for each in drives)


def test_a_tool_with_less_capacity_neither_shrinks_a_pool_nor_stops_its_growth(disk, tmp_path):
    prompts = write(engine := disk(), 4)
    tool = disk("1MiB", Role.TOOL)
    prompts += write(tool, 1) + write(engine, 2) + write(tool, 1)
    assert all(all(load(tool, keys)) for keys in prompts)
    assert tool.status()["capacity"] == 10 * MIB
    write(tool, 6)  # In a full pool it evicts as the engine would.
    assert 9 * MIB < disk_usage(tmp_path) <= 10 * MIB


@pytest.mark.parametrize("is_noted", [True, False], ids=["noted", "found"])
def test_a_default_capacity_shrinks_no_pool(disk, tmp_path, monkeypatch, is_noted):
    prompts = write(disk(), 8)
    if not is_noted:
        (tmp_path / "kvpool-2/capacity").unlink()
    model = type(Settings.of({"disk": {"path": "any"}}).section("disk"))
    small_default = model.model_construct({"path"}, path=str(tmp_path), capacity=MIB)
    monkeypatch.setattr(model, "parse", lambda *_: small_default)
    store = disk()
    assert all(all(load(store, keys)) for keys in prompts)
    write(store, 4)
    assert 7.5 * MIB < disk_usage(tmp_path) <= 10 * MIB


def test_small_objects_and_the_journal_count_against_the_capacity(disk, tmp_path):
    store = disk("1MiB")
    for _ in range(150):
        save(store, keys := make_keys(10, 10, b"one-of-a-set"))
        assert all(load(store, keys))
        assert store.status()["used"] <= MIB
    store.close()
    assert disk_usage(tmp_path) <= MIB
    assert (tmp_path / "kvpool-2/journal").stat().st_size < 72 * 1500


def test_where_no_hole_can_be_punched_the_capacity_holds_too(disk, tmp_path, monkeypatch):
    earlier = make_keys(2)
    save(disk(), earlier)
    for module in drive, segments:
        monkeypatch.setattr(module._disk, "punch_hole", lambda *_: False)
    store = disk("4MiB")
    store.remove(earlier[1:])
    assert load(store, earlier) == [True, False] and not is_in_any_file(payload_of(earlier[1]), tmp_path)
    assert all(load(store, write(store, 8)[-1]))
    assert 3 * MIB < disk_usage(tmp_path) <= 4 * MIB


def test_the_daily_limit_holds_for_all_processes_and_ends_with_the_day(disk, monkeypatch):
    now = time.time_ns
    to_noon = drive.DAY_NANOSECONDS // 2 - now() % drive.DAY_NANOSECONDS
    monkeypatch.setattr(time, "time_ns", lambda: now() + to_noon)
    one, other = (disk(daily_write_limit="4MiB") for _ in range(2))
    kept = write(one, 2) + write(other, 1)
    one.clear(b"compacts-too")
    for store in one, other, disk(daily_write_limit="4MiB"):
        with pytest.raises(StoreError, match="daily_write_limit"):
            write(store, 1)
        assert all(all(load(store, keys)) for keys in kept)
    assert 3 * MIB < one.status()["written_today"] <= 4 * MIB
    to_noon += drive.DAY_NANOSECONDS
    assert all(load(one, write(one, 3)[-1]))


# Eviction


def test_eviction_takes_tails_first_and_spares_a_prompt_that_is_reused(disk, drives):
    store = disk("4MiB", path=drives)
    [reused] = write(store, 1)
    for _ in range(12):
        assert all(store.exists(reused)) and all(load(store, reused))
        prompts = write(store, 2)
        found = [store.exists(keys) for keys in prompts]
        assert found == [bytes(sorted(each, reverse=True)) for each in found]
    huge = make_keys(24, MIB // 4)
    with pytest.raises(StoreError, match=r"refused.*disk.capacity"):
        save(store, huge)
    found = store.exists(huge)
    assert found[0] and not found[-1] and found == bytes(sorted(found, reverse=True))


@pytest.mark.parametrize("shards", [(0, 1), (2, 3), (3, 2)], ids=str)
def test_a_request_counts_as_one_reuse_whichever_shards_a_host_has(disk, monkeypatch, shards):
    store, whole = disk("5MiB"), make_keys(4, MIB // 8, shards=4)
    save(store, prompt := [whole[4 * chunk + shard] for chunk in range(4) for shard in shards])
    write(store, 3)
    looked_up, lookup = [], EvictionPolicy.lookup
    monkeypatch.setattr(EvictionPolicy, "lookup", lambda *call: looked_up.extend(call[1]) or lookup(*call))
    store.backend.get(prompt, [memoryview(bytearray(64 + MIB // 8)) for _ in prompt])
    assert all(load(store, prompt[shards.index(max(shards)) :: 2]))  # The host's other rank.
    write(store, 2)
    assert looked_up == whole[min(shards) :: 4]


def test_the_policy_is_built_before_the_pool_is_full(disk, monkeypatch):
    inserted, insert = [], EvictionPolicy.insert
    monkeypatch.setattr(EvictionPolicy, "insert", lambda *call: inserted.extend(call[1]) or insert(*call))
    prompts = write(store := disk(), 8)
    assert not inserted
    prompts += write(store, 1)
    eventually(lambda: inserted == list(chain(*prompts)))
    assert all(store.exists(inserted))


def test_what_was_read_is_remembered_through_a_compaction_and_a_restart(disk, drives):
    oldest, second, *_ = write(store := disk(path=drives), 9)
    for _ in range(3):
        assert all(load(store, oldest))
    store.close()
    disk(path=drives).clear(b"compacts-too")
    write(store := disk(path=drives), 2)
    assert all(store.exists(oldest)) and not any(store.exists(second))


def test_a_client_hears_once_of_each_chunk_that_another_removed(disk):
    worker, keys = disk(), make_keys(3, shards=2)
    save(worker, keys)
    worker.remove(keys[4:])
    scheduler = disk(role=Role.LOOKUP)
    worker.remove(keys[2:4])
    worker.clear(b"compacts-too")
    assert scheduler.exists(keys) == b"\1\1\0\0\0\0"
    assert (scheduler.take_removed(), scheduler.take_removed()) == ([keys[3]], [])


def test_an_object_that_another_process_evicted_is_a_miss_and_no_damage(disk):
    reader, keys = disk(), make_keys(2)
    save(reader, keys)
    disk().remove(keys[1:])
    assert load(reader, keys) == [True, False]
    assert counted(reader.stats, "checksum_rejections") == 0


def test_the_status_counts_each_namespace(disk, drives):
    store, first, second = disk(path=drives), make_keys(4, 1000), make_keys(2, 500)
    save(other := disk(path=drives), first + second)
    other.remove(first[3:])
    assert store.status()["namespaces"] == {
        first[0][:12].hex(): {"objects": 3, "used": 3000},
        second[0][:12].hex(): {"objects": 2, "used": 1000},
    }


def test_an_object_keeps_the_time_of_its_first_writing(disk, tmp_path, monkeypatch):
    released, new, absent = make_keys(3)
    write_as_released(tmp_path, [released])
    os.utime(stored_objects(tmp_path)[released].file, (1e9, 1e9))
    with monkeypatch.context() as past:
        past.setattr(time, "time_ns", lambda: 15 * 10**17)
        save(store := disk(), [new])
    assert load(store, [new]) == [True]
    store.backend.put([new], [memoryview(bytes(64 + 4096))])
    store.clear(b"compacts-too")
    assert disk().backend.written_at([released, new, absent]) == [1e9, 1.5e9, None]


def test_a_reconnection_reads_no_record_again(disk, monkeypatch):
    store = disk()
    [keys] = write(store, 1)
    read, decode = [], DiskJournal._decode
    monkeypatch.setattr(DiskJournal, "_decode", lambda *call: read.append(call) or decode(*call))
    with monkeypatch.context() as fault:
        fault.setattr(store.backend, "exists", lambda _: 1 / 0)
        with pytest.raises(StoreError):
            store.exists(keys)
    eventually(lambda: all(store.exists(keys)))
    assert not read


# Erasure


def test_a_cleared_tenant_is_in_no_file_and_the_others_are_not_rewritten(disk, drives):
    store = disk(path=drives)
    erased, kept = (keys_of_tenant(salt, 6, 5000) for salt in ("erased", "kept"))
    lookalike = erased[0][:40] + make_shard_suffix(5000)  # A key of format 1 names no tenant.
    save(store, [*chain(*zip(erased, kept, strict=True)), lookalike])
    # The memory behind a value still has the erased tenant's bytes, which must not become its padding.
    save(store, large := keys_of_tenant("erased", 1, 2**19))
    save(store, smaller := keys_of_tenant("kept", 1, 2**19 - 3000))
    places = {key: place for each in drives for key, place in stored_objects(each).items()}

    assert disk(path=drives, role=Role.TOOL).clear_tenant(tenant_id("erased")) == 7
    for key in erased + large:
        assert not any(
            is_in_any_file(part, *drives) for part in (payload_of(key)[:32], payload_of(key)[-32:])
        )
        assert not is_in_any_file(key, *drives)
    assert not any(store.exists(erased + large)) and all(load(store, [*kept, *smaller, lookalike]))
    assert all(stored_objects(each).items() <= places.items() for each in drives)


def test_clearing_also_erases_what_a_crash_left_outside_the_journal(disk, tmp_path):
    store, journal = disk(), tmp_path / "kvpool-2/journal"
    save(store, kept := make_keys(1))
    length = journal.stat().st_size
    save(store, forgotten := make_keys(2))
    store.close()
    os.truncate(journal, length)  # As after a power cut.
    assert is_in_any_file(payload_of(forgotten[0]), tmp_path)
    disk(role=Role.TOOL).clear(forgotten[0][:12])
    assert not any(is_in_any_file(payload_of(key), tmp_path) for key in forgotten)
    assert all(load(disk(), kept))


def test_a_write_that_lands_after_its_namespace_was_cleared_is_erased(disk, tmp_path, monkeypatch):
    store, keys = disk(), make_keys(2)
    save(store, kept := make_keys(1))
    write_now = store.backend.directories.write

    def write_late(*call):
        disk().clear(keys[0][:12])
        return write_now(*call)

    monkeypatch.setattr(store.backend.directories, "write", write_late)
    with pytest.raises(StoreError, match="refused 2 of 2"):
        save(store, keys)
    assert not any(is_in_any_file(payload_of(key), tmp_path) for key in keys) and all(load(store, kept))


# Drives and copies


def test_a_prompt_is_spread_over_the_drives_and_the_list_may_change(disk, tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    save(store := disk(path=[a, b]), keys := make_keys(200, 100))
    assert all(60 < len(stored_objects(each)) < 140 for each in (a, b))
    assert disk(path=[b, a]).info().place == store.info().place
    assert all(load(wider := disk(path=[c, b, a]), keys)) and save(wider, keys) == 0
    assert load(disk(path=b), keys) == [key in stored_objects(b) for key in keys]


@pytest.mark.parametrize("sparse", ["auto", "never"])
def test_a_copy_gives_the_same_hits(disk, tmp_path, sparse):
    prompts = write(store := disk("4MiB", path=tmp_path / "pool"), 6)
    found = [load(store, keys) for keys in prompts]
    store.close()
    subprocess.run(["cp", "-r", f"--sparse={sparse}", tmp_path / "pool", tmp_path / "copy"], check=True)
    shutil.rmtree(tmp_path / "pool")
    copy = disk("4MiB", path=tmp_path / "copy")
    assert [load(copy, keys) for keys in prompts] == found and all(found[-1])
    assert all(load(copy, write(copy, 3)[-1])) and disk_usage(tmp_path) <= 4 * MIB


@pytest.mark.parametrize("option", ["-r", "-a"])
def test_a_copy_is_another_pool_and_a_second_path_is_not(disk, tmp_path, option):
    place = disk(path=tmp_path / "pool").info().place
    time.sleep(0.02)  # A file's times move in ticks.
    subprocess.run(["cp", option, tmp_path / "pool", tmp_path / "copy"], check=True)
    (tmp_path / "link").symlink_to(tmp_path / "pool")
    assert disk(path=tmp_path / "link").info().place == place != disk(path=tmp_path / "copy").info().place


# Direct I/O


@pytest.mark.parametrize("direct_reads", [True, False])
@pytest.mark.parametrize("misalignment", [0, 64])
def test_values_of_any_length_move_without_touching_their_neighbours(disk, direct_reads, misalignment):
    backend = disk(direct_reads=direct_reads).backend
    sizes = [2**18 + change for change in (-64, -63, 4096 - 136, 4096 - 135, 4096 - 65, 0)] + [1]
    keys = [key for size in sizes for key in make_keys(1, size)]
    memory = memoryview(mmap.mmap(-1, len(keys) * 2**19))
    memory[:] = b"?" * len(memory)
    buffers = [memory[n * 2**19 + misalignment :][: 64 + size] for n, size in enumerate(sizes)]
    for buffer in buffers:
        buffer[:] = os.urandom(len(buffer))
    assert all(backend.put(keys, buffers))
    before = bytes(memory)
    for buffer in buffers:
        buffer[:] = bytes(len(buffer))
    assert backend.get(keys, buffers) == [GetResult.FILLED] * len(keys) and bytes(memory) == before


@pytest.mark.parametrize(("setting", "is_direct"), [(None, True), (True, True), (False, False)])
def test_reads_are_direct_by_default_since_replicas_share_one_fetch(disk, monkeypatch, setting, is_direct):
    store, seen = disk(client={"replicas": 2}, direct_reads=setting), []
    read = store.backend.directories.read
    monkeypatch.setattr(store.backend.directories, "read", lambda *call: seen.append(call[2]) or read(*call))
    assert works(store, 2**18) and set(seen) == {is_direct}


# What the release wrote


def test_released_objects_hit_count_age_out_and_are_cleared(disk, tmp_path):
    oldest, cleared = make_keys(8, MIB // 8), make_keys(8, MIB // 8)
    write_as_released(tmp_path, oldest + cleared)
    (draft := tmp_path / "kvpool-1/drafts/left").parent.mkdir()
    draft.write_bytes(payload_of(cleared[0]))
    store = disk("4MiB")
    assert all(load(store, oldest + cleared)) and save(store, oldest) == 0
    assert store.status()["objects"] == 16 and store.status()["used"] > 2 * MIB
    assert store.clear(cleared[0][:12]) == 8 and not is_in_any_file(payload_of(cleared[0]), tmp_path)
    for _ in range(40):  # They were read, so they outlast several generations of objects that were not.
        assert all(load(store, write(store, 1)[0])) and disk_usage(tmp_path) <= 4 * MIB
    assert not any(store.exists(oldest)) and not list(tmp_path.glob("kvpool-1/objects/*"))


@pytest.mark.slow
def test_a_released_process_and_a_new_one_share_a_directory(disk, tmp_path):
    store = disk("4MiB")
    command = [*released_python(optimised=False), "-c", RELEASED_CLIENT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def released(call, keys):
            print(call, *(key.hex() for key in keys), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        first = make_keys(4)
        assert released("save", first) == 4 and all(load(store, first))
        store.remove(first[3:])
        assert released("hits", first) == 2 * 3
        for _ in range(6):
            theirs = make_keys(8, MIB // 8)
            assert released("save", theirs) == 8
            assert all(load(store, theirs)) and released("hits", theirs) == 2 * 8
            assert all(load(store, write(store, 1)[0]))
            assert disk_usage(tmp_path) <= 4 * MIB
        for namespace in store.status()["namespaces"]:
            store.clear(bytes.fromhex(namespace))
        assert released("hits", theirs) == 0 and released("save", theirs) == 8 and all(load(store, theirs))


# Settings


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({}, "needs disk.path"),
        ({"path": []}, "needs disk.path"),
        ({"path": "s3://x"}, "disk.path: it must be a directory"),
        ({"path": {"a": "b"}}, "disk.path: it must be a directory"),
        ({"path": ["/a", ["/b"]]}, "disk.path: it must be a directory"),
        ({"path": ["/a", " "]}, "disk.path: an entry of the list is empty"),
        ({"path": ["/a", "/b/../a/"]}, "disk.path: the list names one directory twice"),
        ({"path": "/a", "daily_write_limit": "a lot"}, "disk.daily_write_limit"),
    ],
)
def test_bad_settings_name_the_key(opened, section, message):
    with pytest.raises(ConfigError, match=message):
        opened(backend="disk", disk=section)


def test_paths_with_a_comma_between_them_are_a_list(tmp_path):
    (existing := tmp_path / "a,/b").mkdir(parents=True)
    given = ["/a,/b", "/a, /b", "/data/a,b", str(existing)]
    found = [Settings.of({"disk": {"path": path}}).section("disk").paths for path in given]
    assert found == [("/a", "/b"), ("/a", "/b"), ("/data/a,b",), (str(existing),)]


def test_a_path_may_have_any_character(disk, tmp_path):
    assert works(disk(path=tmp_path / os.fsdecode(b"a b,*[c]%s\xc3\xa9\xff")))
