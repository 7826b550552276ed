"""S3 finds objects by their parents, and a hybrid's windows and tails are few and far between."""

import os
import time

import pytest

from kvpool.keys import CHUNK, KEY_FORMAT, NO_PARENT, make_chunk_key, make_shard_suffix
from kvpool.store import Role
from kvpool.testing import eventually, save
from kvpool.transfer.prefix import GroupRequirement, look_up
from kvpool.transfer.tails import TailSearch
from kvpool_backends.s3.packs import TRUST_SECONDS
from tests.stores.test_s3 import client, on_one_server, proxy, section, server  # noqa: F401
from tests.support.node_server import node_server
from tests.support.s3_traffic import NAMESPACE, SUFFIXES, keys_of, new_chunks, save_prompt

pytestmark = [pytest.mark.slow, on_one_server]

OTHER = [make_shard_suffix(500, section=1, shard=head, key_format=KEY_FORMAT) for head in range(2)]
BLOCK, UNIT = 512, 16
FEW = 10


def look(store, chunks, window):
    return look_up(store, {0: GroupRequirement(SUFFIXES), 1: GroupRequirement(OTHER, window)}, 0, chunks, ())


def tails_of(chunks):
    parents = [NO_PARENT, *(chunk[CHUNK] for chunk in chunks)]
    ends = range(UNIT, len(parents) * BLOCK, UNIT)
    return {end: make_chunk_key(NAMESPACE, os.urandom(14), parents[end // BLOCK]) for end in ends}


def tail_of(store, chunks, tails, most_tokens):
    search = TailSearch(store, BLOCK, UNIT, chunks, tails.get, is_distant=True)
    return (hit := search.run(look(store, chunks, 1), most_tokens)) and hit.tokens


def for_the_prompt(requests):
    return [line for line in requests if NAMESPACE.hex() in line]


def test_windows_at_intervals_at_the_end_and_at_another_engines_fork_are_found(client, proxy):  # noqa: F811
    save_prompt([writer := client()], chunks := new_chunks(64))
    for end in 16, 32, 48, 64:
        save(writer, keys_of(chunks[end - 4 : end], OTHER))
    save(client(), keys_of(chunks[54:58], OTHER))
    reader = client(Role.LOOKUP)
    proxy.requests.clear()
    found = look(reader, chunks, 4)
    assert [found.longest(0, limit) for limit in (64, 63, 57, 20)] == [64, 58, 48, 16]
    assert len(for_the_prompt(proxy.requests)) <= FEW


@pytest.mark.parametrize(
    ("length", "end", "most_tokens", "due"), [(8, 4160, 4500, 4160), (0, 416, 416, 416), (0, 16, 500, None)]
)
def test_a_tail_takes_no_request_for_each_length(client, proxy, length, end, most_tokens, due):  # noqa: F811
    save_prompt([writer := client()], chunks := new_chunks(length))
    save(writer, keys_of([(tails := tails_of(chunks))[end]], [*SUFFIXES, *OTHER]))
    reader = client(Role.LOOKUP)
    proxy.requests.clear()
    assert tail_of(reader, chunks, tails, most_tokens) == due
    assert len(for_the_prompt(proxy.requests)) <= 2 * FEW


def test_a_node_server_with_the_attention_asks_little_about_the_rest(client, section, proxy):  # noqa: F811
    chunks = new_chunks(128)
    with node_server(local={"tiers": ["s3"], "tier_wait": 30}, s3=section, timeout=30) as node:
        store = node.open(lookup_timeout=30)
        save(store, keys_of(chunks) + keys_of(chunks[3::4], OTHER))
        eventually(lambda: not store.status()["tiers"]["s3"]["backlog_objects"])
        save(other := client(), keys_of([chunks[101]], OTHER))
        time.sleep(TRUST_SECONDS)  # For so long, a writer takes it that nobody else writes its prompt.
        proxy.requests.clear()
        found = look(store, chunks, 1)
        assert [found.longest(0, limit) for limit in (128, 103)] == [128, 102]
        assert len(for_the_prompt(proxy.requests)) <= 2 * FEW

        other.exists(keys_of(chunks))
        save(other, keys_of([(tails := tails_of(chunks))[end := 128 * BLOCK + 496]], [*SUFFIXES, *OTHER]))
        proxy.requests.clear()
        assert tail_of(store, chunks, tails, end) == end
        assert len(for_the_prompt(proxy.requests)) <= 2 * FEW
