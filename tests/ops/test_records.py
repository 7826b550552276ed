"""The table of namespaces in the pool, and how two of them are compared."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from kvpool.namespace import Namespace
from kvpool.namespace import registry as records
from kvpool.namespace.diff import differences
from kvpool.namespace.registry import (
    KEYS,
    RECORD_BYTES,
    NamespacePublisher,
    NamespaceRecord,
    read_records,
    write_record,
)
from kvpool.utils.threads import completed
from tests.ops.commands import config_file, kvpool
from tests.support.node_server import node_server
from tests.support.servers import Master, StorageNode, Valkey

FACTS = {"tag": "", "weights": "w", "dtype": "float16", "hash_algorithm": "sha256"}


def namespace(model="m", **changes):
    return Namespace(FACTS | changes, model)


@pytest.fixture
def disk(tmp_path):
    return {"backend": "disk", "disk": {"path": str(tmp_path / "pool")}}


@pytest.fixture(params=["local", "disk", "valkey", pytest.param("mooncake", marks=pytest.mark.slow)])
def anywhere(request, disk, isolated):
    if request.param == "local":
        with node_server() as server:
            yield server.settings
    elif request.param == "valkey":
        with Valkey() as valkey:
            yield {"backend": "valkey", "valkey": {"url": valkey.url}}
    elif request.param == "mooncake":
        with Master() as master, StorageNode(master, "64MB"):
            yield {"backend": "mooncake", "mooncake": master.section}
    else:
        yield disk


def test_every_store_keeps_renews_and_forgets_records(anywhere, opened):
    store = opened(**anywhere)
    first, second = (NamespaceRecord.of(namespace(tag=tag)) for tag in "ab")
    stale = msgspec.structs.replace(first, written=1)
    for record in (stale, second):
        assert write_record(store, record)
    assert read_records(store) == [second, stale]
    assert write_record(store, first)
    records.remove_record(store, second.id)
    assert read_records(store) == [first]


def test_engines_that_start_together_all_get_a_slot(opened):
    wanted = [NamespaceRecord.of(namespace(tag=str(number))) for number in range(32)]
    with node_server() as server, ThreadPoolExecutor(8) as threads:
        store = opened(**server.settings)
        assert all(threads.map(lambda record: write_record(store, record), wanted))
        assert {record.id for record in read_records(store)} == {record.id for record in wanted}


def test_a_full_table_gives_up_its_oldest_record(disk, opened, monkeypatch):
    monkeypatch.setattr(NamespaceRecord, "keys", KEYS[:2])
    store = opened(**disk)
    written = [
        msgspec.structs.replace(NamespaceRecord.of(namespace(tag=str(n))), written=n) for n in (2, 1, 3)
    ]
    for record in written:
        assert write_record(store, record)
    assert [record.written for record in read_records(store)] == [3, 2]


def test_resets_do_not_fill_the_table(disk, opened):
    store = opened(**disk)
    resets = [NamespaceRecord.of(namespace().private("reset")) for _ in range(20)]
    assert all(write_record(store, record) for record in resets)
    assert len(read_records(store)) == 1


def test_any_text_fits_a_record_and_prints_safely():
    long = "名" * 5000
    one, other = (
        NamespaceRecord.of(
            Namespace({f"fact{n}": long + end for n in range(24)} | {"tag": "a\x1b[2J\n"}, long)
        )
        for end in "ab"
    )
    data = msgspec.json.encode(one)
    assert len(data) <= RECORD_BYTES
    assert NamespaceRecord.parse(data) == one
    assert one.facts["fact0"] != other.facts["fact0"]
    assert (
        NamespaceRecord.of(namespace("s3://key:hunter2@bucket/m?token=hunter2")).model
        == "s3://key:***@bucket/m"
    )


@pytest.mark.parametrize("data", [b"", b"\xff" * 64, b"[" * 4000, b'{"id": "x"}', b"null"], ids=len)
def test_a_slot_that_holds_something_else_is_no_record(data):
    assert NamespaceRecord.parse(data) is None


def test_a_busy_engine_puts_its_record_back_and_names_its_near_match_once(disk, opened, caplog):
    store, ours = opened(**disk), namespace(dtype="bfloat16")
    write_record(store, NamespaceRecord.of(namespace()))
    recorder = NamespacePublisher(store, lambda task: completed(task()))
    recorder.refresh(ours, 0)
    records.remove_record(store, ours.id.hex())
    recorder.refresh(ours, 1)
    assert len(read_records(store)) == 1
    recorder.refresh(ours, records.CHECK_SECONDS)
    assert len(read_records(store)) == 2
    assert caplog.text.count("dtype is bfloat16 here and float16 there") == 1


def test_only_engines_that_look_meant_to_share_are_near_matches():
    ours = NamespaceRecord.of(namespace())
    near_matches = [namespace(weights="retrained"), namespace("renamed", dtype="float32")]
    strangers = [namespace(), namespace(tag="t"), namespace("n", weights="v"), namespace().private("reset")]
    assert [ours.is_near_match(NamespaceRecord.of(other)) for other in near_matches + strangers] == [
        True
    ] * 2 + [False] * 4


@pytest.mark.parametrize(
    ("theirs", "causes"),
    [
        ({"dtype": "b", "kv_cache_dtype": "b", "byte_format": "canonical gqa b", "sections": "2"}, ["dtype"]),
        ({"kv_cache_dtype": "fp8", "byte_format": "opaque cuda X"}, ["kv_cache_dtype", "byte_format"]),
        ({"byte_format": "canonical mla-npu a", "sections": "2"}, ["byte_format"]),
        ({"pipeline_stages": "2", "sections": "2"}, ["pipeline_stages"]),
        ({"sections": "2"}, ["sections"]),
        ({"of_a_later_release": "1"}, ["of_a_later_release"]),
    ],
    ids=str,
)
def test_a_cause_is_named_and_what_follows_from_it_is_not(theirs, causes):
    ours = {"dtype": "a", "kv_cache_dtype": "a", "byte_format": "canonical gqa a", "sections": "1"}
    found = differences(ours, ours | theirs)
    assert [cause.fact for cause in found] == causes
    assert all(all(dataclasses.astuple(cause)) for cause in found)


def test_explain_says_what_an_empty_pool_a_lone_namespace_and_a_dead_store_mean(disk, opened, tmp_path):
    file = config_file(tmp_path, **disk)
    assert "No engine has recorded" in kvpool("explain", "-c", file).out
    write_record(opened(**disk), NamespaceRecord.of(namespace()))
    assert "uses another pool" in kvpool("explain", "-c", file).out
    assert "No namespace on record matches 'x'" in kvpool("explain", "x", "-c", file, code=2).err
    assert "No node server is running" in kvpool("explain", code=1).err


def test_only_namespaces_of_one_kind_are_compared(disk, opened, tmp_path, caplog):
    store, file = opened(**disk), config_file(tmp_path, **disk)
    model = {"tag": "", "weights": "w", "dtype": "float16"}
    encoder = Namespace(model | {"content": "encodings"}, "m")
    for each in (namespace(), encoder, Namespace(model | {"byte_format": "Python API, canonical"}, "m")):
        NamespacePublisher(store, lambda task: completed(task())).refresh(each, 0)
    assert "cannot share" not in caplog.text
    out = kvpool("explain", "-c", file).out
    assert "cannot share" not in out and "uses another pool" in out

    write_record(store, NamespaceRecord.of(Namespace({**encoder.facts, "dtype": "float32"}, "m")))
    (pair,) = kvpool("explain", "-c", file, "--json").json["pairs"]
    assert [cause["fact"] for cause in pair["differences"]] == ["dtype"]
