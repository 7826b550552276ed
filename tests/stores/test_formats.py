"""Stored bytes: those of format 1 must open for ever, and any others must do no harm."""

import contextlib
import shutil
import struct
import tempfile
from pathlib import Path

import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.backend import name_of
from kvpool.config import Settings
from kvpool.keys import make_chunk_keys, make_shard_suffix
from kvpool.remote.header import is_intact, seal
from kvpool.store import Role, StoreContext, get_bytes, open_store
from kvpool.testing import eventually, load, make_keys, save
from tests.stores.conftest import works
from tests.support.disk import stored_objects

SAMPLES = Path(__file__).parent / "samples"
PAYLOADS = [bytes(range(number, number + 100)) for number in range(3)]
KEYS = [
    chunk_key + make_shard_suffix(100, shard=1)
    for chunk_key in make_chunk_keys(b"sample-space", [b"a" * 20, b"b" * 20, b"c" * 20])
]
OBJECT = (SAMPLES / "object-1").read_bytes()

fuzz = settings(deadline=None, derandomize=True, max_examples=150)


def edits(reach):
    """Splices: where, how many bytes go, and what comes in their place."""
    return st.lists(st.tuples(st.integers(0, reach), st.integers(0, 60), st.binary(max_size=60)), max_size=4)


def edited(data, splices):
    for at, length, text in splices:
        data = data[:at] + text + data[at + (len(text) if length % 2 else length) :]
    return data


def disk(directory):
    given = {"backend": "disk", "disk": {"path": directory, "capacity": "1MiB"}, "staging_memory": "1MiB"}
    return contextlib.closing(open_store(StoreContext(Settings.of(given | {"timeout": 30}), Role.WORKER)))


def test_the_sample_object_is_what_the_manual_describes_and_what_is_written_today():
    key = b"sample-space" + b"a" * 20 + bytes(8) + struct.pack(">BBHI", 0, 0, 1, 100)
    assert key == KEYS[0] and is_intact(key, memoryview(OBJECT))
    assert b"KVPOOL\0\1" + xxhash.xxh3_64_digest(key + PAYLOADS[0]) + key + PAYLOADS[0] == OBJECT
    seal(key, written := memoryview(bytearray(64) + PAYLOADS[0]))
    assert written == OBJECT
    assert name_of(key) == f"kvpool1-{key[:12].hex()}-{key[12:].hex()}"


def test_the_sample_directory_opens(tmp_path):
    """Three objects were saved in it, and the last was removed."""
    shutil.copytree(SAMPLES / "disk-1", tmp_path, dirs_exist_ok=True)
    journal = (tmp_path / "kvpool-1/journal").read_bytes()
    with disk(tmp_path) as store:
        assert store.exists(KEYS) == b"\1\1\0"
        assert (tmp_path / "kvpool-1/journal").read_bytes() == journal  # It was understood, not rebuilt.
        lease = store.acquire(KEYS[:2])
        assert [lease.view(index).tobytes() for index in range(2)] == PAYLOADS[:2]
        store.release(lease)


def test_the_sample_of_segments_opens_and_is_what_the_manual_describes(tmp_path):
    """The same was done in it."""
    shutil.copytree(SAMPLES / "disk-2", tmp_path, dirs_exist_ok=True)
    assert [stored.read()[64:] for stored in stored_objects(tmp_path).values()] == PAYLOADS[:2]
    journal = (tmp_path / "kvpool-2/journal").read_bytes()
    assert journal[72 + 64 :: 72] == b"TWWWCCCD"
    for start in range(72, len(journal), 72):
        words = struct.unpack_from("<8QB3xI", journal, start)
        assert hash_words([hash_words(words[:8]), words[8]]) % 2**32 == words[9]
    with disk(tmp_path) as store:
        assert store.exists(KEYS) == b"\1\1\0"
        assert (tmp_path / "kvpool-2/journal").read_bytes() == journal
        assert get_bytes(store, KEYS) == dict(zip(KEYS[:2], PAYLOADS[:2], strict=True))


def hash_words(words):
    state = 0
    for word in words:
        product = (state ^ word ^ 0x2545F4914F6CDD1D) * 0x9E3779B97F4A7C15
        state = (product ^ product >> 64) % 2**64
    return state


def test_every_bit_of_an_object_is_checked():
    for bit in range(8 * len(OBJECT)):
        damaged = bytearray(OBJECT)
        damaged[bit // 8] ^= 1 << bit % 8
        assert not is_intact(KEYS[0], memoryview(damaged))


@fuzz
@given(st.binary(max_size=200) | edits(len(OBJECT)).map(lambda splices: edited(OBJECT, splices)))
def test_only_the_sealed_bytes_are_intact(data):
    assert is_intact(KEYS[0], memoryview(data)) == (data == OBJECT)


RECORDS = st.lists(
    st.builds(
        bytes.__add__,
        st.sampled_from([bytes([letter]) for letter in b"WSRDwsrd?"]),
        st.sampled_from(KEYS)
        | st.binary(min_size=48, max_size=48)
        | st.integers(0, 2**20).map(lambda size: KEYS[0][:44] + size.to_bytes(4)),
    ),
    max_size=8,
)


@settings(fuzz, max_examples=80)
@given(edits(500), RECORDS, st.booleans())
def test_a_damaged_journal_loses_no_use_of_the_directory(splices, records, while_open):
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(SAMPLES / "disk-1", directory, dirs_exist_ok=True)
        journal = Path(directory, "kvpool-1/journal")
        damaged = edited(journal.read_bytes() + b"".join(records), splices)
        if while_open:
            with disk(directory) as store:
                journal.write_bytes(damaged)
                eventually(lambda: works(store), timeout=20)
        else:
            journal.write_bytes(damaged)
        with disk(directory) as store:
            files = {path.name for path in Path(directory).glob("kvpool-1/objects/*/*")}
            assert list(map(bool, store.exists(KEYS))) == [key[12:].hex() in files for key in KEYS]
            assert store.status()["used"] <= 2**20
            keys = make_keys(4)
            assert save(store, keys) == 4 and all(load(store, keys))


@settings(fuzz, max_examples=60)
@given(st.sampled_from(["journal", "segments/*", "capacity", "id"]), edits(600) | edits(13000), st.booleans())
def test_any_damage_to_segments_or_their_journal_gives_right_bytes_or_none(name, splices, while_open):
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(SAMPLES / "disk-2", directory, dirs_exist_ok=True)
        (file,) = Path(directory, "kvpool-2").glob(name)
        with disk(directory) if while_open else contextlib.nullcontext() as earlier:
            file.write_bytes(edited(file.read_bytes(), splices))
            with disk(directory) as later:
                for store in filter(None, [later, earlier]):
                    assert get_bytes(store, KEYS).items() <= dict(zip(KEYS, PAYLOADS, strict=True)).items()
                    assert works(store)
