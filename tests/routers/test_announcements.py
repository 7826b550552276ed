"""The bounds on what a node server and an engine keep for KV events."""

import asyncio

import msgspec
import numpy as np
import pytest

from kvpool.config import Settings
from kvpool.connector.request_options import TierKind
from kvpool.connector.scheduler import announced
from kvpool.connector.scheduler.announced import AnnouncedChunks, ChunkDescription, ChunkRecord
from kvpool.errors import StoreError
from kvpool.keys import CHUNK_KEY, NO_TENANT, make_chunk_key, make_shard_suffix
from kvpool.server import announcements
from kvpool.server.cache import TieredCache
from kvpool.server.calls import answer_call, decode_answer, encode_call


def key(number, tenant=NO_TENANT, parent=None):
    own, before = (bytes(20) if n is None else (b"%4d" % n).ljust(14) + tenant for n in (number, parent))
    return make_chunk_key(b"n" * 12, own, before) + make_shard_suffix(64, key_format=2)


def test_a_server_keeps_only_what_it_has_within_its_bound_and_for_one_style(monkeypatch):
    monkeypatch.setattr(announcements, "MAX_BYTES", 300)
    cache = TieredCache(Settings.of({}), np.zeros(2**20, np.uint8))
    cache.index.commit(cache.index.reserve(b"".join(map(key, range(5))))[1])

    def call(reader, numbers=(), style=b"s", **more):
        chunks = [(key(number)[CHUNK_KEY], key(number), bytes(100)) for number in numbers]
        body = encode_call("announce", {"reader": reader, "style": style, "chunks": chunks} | more)
        answer = decode_answer(asyncio.run(answer_call(cache.calls, body, is_owner=False)))
        return {int(name[12:16]): tier for name, tier, _, _ in answer["changes"]}

    assert call(b"a", [0, 1, 9]) == {0: "memory", 1: "memory", 9: ""}
    assert call(b"b") == {0: "memory", 1: "memory"}
    assert call(b"b") == call(b"c", style=b"other") == {}
    assert call(b"a", [2, 3]) == call(b"b") == {0: "", 2: "memory", 3: "memory"}
    for chunks in [(b"name", b"short key", b"")], [(b"name", key(1), b"")] * 2000, "text":
        with pytest.raises(StoreError, match="cannot read"):
            call(b"a", chunks=chunks)
    assert set(call(b"d")) == {1, 2, 3}


def add(chunks, number, parent=None, tenant=NO_TENANT):
    description = msgspec.msgpack.encode(ChunkDescription(parent, [number], [7], [None], [], None, None))
    record = ChunkRecord(key(number, tenant, parent), number, description, False, TierKind.MEMORY)
    chunks.add(name := record.key[CHUNK_KEY], record)
    return name


def test_an_engine_withdraws_what_it_can_no_longer_follow(monkeypatch):
    monkeypatch.setattr(announced, "MAX_ANNOUNCED", 2)
    chunks = AnnouncedChunks(0, 1, 1, None, None)
    for number in range(3):
        chunks.announce([add(chunks, number)])
    events = [(type(each).__name__, each.block_hashes) for each in chunks.take_events(1)]
    assert events == [("BlockStored", [0]), ("BlockStored", [1]), ("BlockRemoved", [0]), ("BlockStored", [2])]


def test_a_large_pool_is_announced_in_small_batches_with_salts_apart_and_parents_first():
    chunks = AnnouncedChunks(0, 1, 1, None, None)
    for number in reversed(range(600)):
        add(chunks, number, number - 1 if number else None)
    add(chunks, 1000, tenant=b"tenant")
    chunks.announce_all_again()
    batches = [[each.block_hashes for each in batch] for batch in iter(lambda: chunks.take_events(256), [])]
    assert batches == [[[1000]], *([list(range(600)[start : start + 256])] for start in (0, 256, 512))]
