"""Each store under an erasure and under `max_age`, used directly and as a tier."""

import os
import threading
import time
from unittest import mock

import pytest

from kvpool.config import Settings
from kvpool.errors import ConfigError
from kvpool.keys import TABLE
from kvpool.remote import RemoteStore
from kvpool.store import Role
from kvpool.testing import eventually, load, make_keys, save
from kvpool_backends.s3.names import Pack
from kvpool_backends.s3.packs import PackedObjects
from tests.erasure.traces import count_in, files_in, memory_files_of, samples_of, tenant_keys, values_in
from tests.ops.commands import config_file, kvpool
from tests.stores.memory import Memory
from tests.support.node_server import node_server

pytestmark = pytest.mark.slow

KINDS = ["disk", "valkey", "mooncake", "s3", "yuanrong"]
HOUR = 3600


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_is_erased_or_says_that_it_is_not(kind, start_store, opened, tmp_path, monkeypatch):
    monkeypatch.setattr("kvpool.erasure.direct.GRACE_POLLS", 0)
    section, server = start_store(kind)
    store, file = opened(backend=kind, **section), config_file(tmp_path, backend=kind, **section)
    gone, kept = tenant_keys("acme"), tenant_keys("zeta") + make_keys(2)
    record = make_keys(1, namespace=TABLE)
    for keys in gone, kept[:4], kept[4:], record:
        eventually(lambda keys=keys: save(store, keys) or all(store.exists(keys)))
    if kind == "yuanrong":
        result = kvpool("clear", "--tenant", "acme", "-y", "-c", file, code=1)
        assert result.out.startswith("No tier is erased") and "cannot list its keys" in result.err
        return
    if kind == "mooncake":
        assert count_in(lent_memory(server), samples_of(gone)) == 12
    assert kvpool("clear", "--tenant", "acme", "-y", "--json", "-c", file).json["removed"] == 4
    assert load(store, gone + kept) == [False] * 4 + [True] * 6
    if kind == "mooncake":
        assert count_in(lent_memory(server), samples_of(gone)) == 0
    assert kvpool("clear", "--all", "-y", "--json", "-c", file).json["removed"] == 6
    assert load(store, kept + record) == [False] * 6 + [True]
    eventually(lambda: count_in(memory_files_of(os.getpid()), samples_of(gone + kept)) == 0)


def lent_memory(node):
    """The mapping in which a Mooncake storage node of 64 MB keeps its objects."""
    with (
        open(f"/proc/{node.process.pid}/maps") as maps,
        open(f"/proc/{node.process.pid}/mem", "rb", 0) as memory,
    ):
        for line in maps.readlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if line.split()[1].startswith("rw") and 2**26 <= end - start < 2**29:
                yield os.pread(memory.fileno(), end - start, start)


@pytest.mark.parametrize("kind", KINDS)
def test_an_object_ages_from_its_first_writing_and_then_leaves(kind, start_store, opened, tmp_path):
    section, server = start_store(kind)
    plain, undated, record = opened(backend=kind, **section), make_keys(2), make_keys(1, namespace=TABLE)
    young, old = tenant_keys("acme"), tenant_keys("acme")
    eventually(lambda: save(plain, make_keys(1, namespace=TABLE)))
    writer = opened(Role.TOOL, backend=kind, max_age="1h", **section)
    with seconds_ago(HOUR + 1):
        with mock.patch.object(time, "time_ns", lambda: int(1e9 * time.time())):
            save(plain, undated)
        save(writer, record)
        assert save(writer, old) == 4 and all(load(writer, old))
    with seconds_ago(0.7 * HOUR):
        save(writer, young)
    assert load(writer, young + record + old + undated) == [True] * 5 + [False] * 6
    assert writer.exists(young + old + undated) == bytes([1] * 4 + [0] * 6)
    with seconds_ago(-0.3 * HOUR):
        assert not any(load(writer, young))

    def objects_left():
        if kind == "disk":
            return count_in(files_in(tmp_path), samples_of(young + old + undated)) / 3
        if kind == "valkey":
            return count_in(values_in(server), samples_of(young + old + undated)) / 3
        if kind == "s3":
            packs = (Pack.parse(name.removeprefix("kvpool1/")) for name in server.sizes(section["s3"]))
            return sum(pack.count for pack in packs if pack)
        return writer.status()["objects"] - 2  # A tool waits for fresh figures.

    if kind != "yuanrong":
        assert objects_left() == 10
        opened(Role.LOOKUP, backend=kind, max_age="1h", **section)
        eventually(lambda: objects_left() == 4)
    assert (save(writer, old), load(writer, old + young + record)) == (4, [True] * 9)

    if kind in ("valkey", "yuanrong"):  # These drop an object with no client running.
        brief = opened(Role.TOOL, backend=kind, max_age="3s", **section)
        keys = tenant_keys("acme")
        with seconds_ago(0):
            assert save(brief, keys) == 4
            eventually(lambda: not any(brief.exists(keys)))


def seconds_ago(seconds):
    """Stops the clock there."""
    return mock.patch.object(time, "time", lambda moment=time.time() - seconds: moment)  # noqa: B008


def test_promotion_repair_and_restarts_renew_no_age(start_store, stack, tmp_path):
    section, valkey = start_store("valkey")
    (key_file := tmp_path / "key").write_text(os.urandom(32).hex())
    key_file.chmod(0o600)
    shared = section | {"max_age": "1h", "encryption": {"key_file": str(key_file)}, "staging_memory": "4MiB"}
    disk = {"path": str(tmp_path / "disk")}
    node = stack.enter_context(node_server("8MiB", local={"tiers": ["disk", "valkey"]}, disk=disk, **shared))
    direct, keys = node.open(backend="valkey"), tenant_keys("acme")

    def dates(backend):
        return node.open(backend=backend)._objects.written_at(keys)

    with seconds_ago(1000):
        born = time.time()
        save(direct, keys)
    assert all(load(node.open(), keys))
    node.stop()
    direct.remove(keys)
    node.start()
    assert all(load(node.open(), keys))
    node.stop()  # It gives Valkey what that has lost.
    # A disk rounds a date down to a whole second.
    assert [*dates("disk"), *dates("valkey")] == pytest.approx([int(born)] * 8, rel=0, abs=0.01)

    config_file(tmp_path, **node.settings | {"max_age": 900}).replace(node.config)
    node.start()
    assert not any(load(node.open(max_age=900), keys))
    on_disk = node.open(Role.TOOL, backend="disk", max_age=None)
    eventually(lambda: on_disk.status()["used"] < 10_000 and max(map(len, values_in(valkey))) < 100)
    with pytest.raises(ConfigError, match="keeps objects longer"):
        node.open(max_age="10 min")


def test_memory_forgets_and_zeroes_what_is_old_and_keeps_the_records():
    with node_server("8MiB", max_age="3s") as node:
        store, record = node.open(), make_keys(1, namespace=TABLE)
        save(store, record)

        def saved_and_seen():
            """On a busy machine, objects may be old before anyone has looked."""
            save(store, keys := tenant_keys("acme"))
            return count_in(memory_files_of(node.pid), samples_of(keys)) == 12 and keys

        keys = eventually(saved_and_seen)
        eventually(lambda: not any(load(store, keys)))
        eventually(lambda: count_in(memory_files_of(node.pid), samples_of(keys)) == 0)
        assert load(store, record) == [True]


@pytest.mark.parametrize("late_until", ["the other has ended", "the other has read"])
def test_two_clients_that_remove_keys_of_one_pack_restore_neither(
    start_store, opened, monkeypatch, late_until
):
    section, _ = start_store("s3")
    first, second = (opened(backend="s3", **section) for _ in range(2))
    save(first, keys := make_keys(6))
    write, both_have_read, first_has_ended = PackedObjects._write, threading.Barrier(2), threading.Event()
    waited = set()

    def write_late(packs, *arguments):
        if packs not in waited:
            waited.add(packs)
            both_have_read.wait(60)
            if packs is second.backend._packs and late_until == "the other has ended":
                first_has_ended.wait(60)
        write(packs, *arguments)

    monkeypatch.setattr(PackedObjects, "_write", write_late)
    (other := threading.Thread(target=second.remove, args=[keys[5:]])).start()
    first.remove(keys[4:5])
    first_has_ended.set()
    other.join()
    held = [opened(backend="s3", **section).exists(keys)]
    assert held[0][4:] == bytes(2)
    if late_until == "the other has ended":
        assert held[0][:4] == bytes([1] * 4)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("30d", 720 * HOUR),
        (" 30 Days ", 720 * HOUR),
        ("2 weeks", 336 * HOUR),
        ("1h30m", 1.5 * HOUR),
        ("1 day, 12 hours", 36 * HOUR),
        ("6 months", 180 * 24 * HOUR),
        (86400, 24 * HOUR),
        ("never", None),
        *(
            (bad, ConfigError)
            for bad in (0, "-1d", "1d-1h", "6M", "30 dais", "d", "1.2.3h", "inf", True, [1])
        ),
    ],
)
def test_max_age_as_people_type_it(typed, seconds):
    if seconds is ConfigError:
        with pytest.raises(ConfigError, match="max_age"):
            Settings.of({"max_age": typed})
    else:
        assert Settings.of({"max_age": typed}).max_age == seconds


def test_a_store_that_keeps_no_dates_is_refused():
    with pytest.raises(ConfigError, match="cannot tell how old"):
        RemoteStore(Memory(max_age="1d"))
