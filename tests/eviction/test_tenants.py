"""Tenants in the index: quotas, shares, ages, and what an erasure leaves in memory."""

import time

import numpy as np
import pytest

from kvpool.keys import make_chunk_keys, make_shard_suffix, tenant_id
from kvpool_native._index import Index

SIZE = 1024
MODEL = b"model-model-"


def prompt(salt, number, chunks=4, namespace=MODEL):
    ids = [hash((salt or "", number, at)).to_bytes(14, "little", signed=True) for at in range(chunks)]
    keys = make_chunk_keys(namespace, [each + tenant_id(salt) for each in ids])
    return b"".join(key + make_shard_suffix(SIZE, key_format=2) for key in keys)


def save(index, keys):
    index.commit(index.reserve(keys)[1])
    index.check()


def flood(index, salt, prompts=200):
    for number in range(100, 100 + prompts):
        save(index, prompt(salt, number))


def use(index):
    return {tenant: used // SIZE for tenant, _, used, _ in index.tenants()}


@pytest.mark.parametrize("flooder", ["b", None])
@pytest.mark.parametrize("others", [1, 3, 12])
def test_a_flood_spares_tenants_within_their_share(flooder, others):
    index = Index(160 * SIZE)
    kept = [prompt(f"a{number}", 0, 12) for number in range(others)]
    for keys in kept:
        save(index, keys)
    flood(index, flooder)
    assert all(all(index.peek(keys)) for keys in kept)
    assert use(index)[tenant_id(flooder)] == 160 - 12 * others


def test_a_tenant_over_its_share_gives_way_down_to_it():
    index = Index(100 * SIZE)
    flood(index, "a")
    assert use(index) == {tenant_id("a"): 100}
    flood(index, "b")
    assert abs(use(index)[tenant_id("a")] - 50) <= 1


def test_one_prompt_larger_than_the_pool_is_cut_short_before_it_evicts_another_tenant():
    index = Index(100 * SIZE)
    save(index, prompt("a", 0, 20))
    save(index, prompt("b", 0, 300))
    assert use(index) == {tenant_id("a"): 20, tenant_id("b"): 80}


def test_an_idle_tenant_loses_its_protection():
    index = Index(100 * SIZE)
    index.set_tenant_idle(60)
    save(index, prompt("a", 0))
    index.expire(61)
    flood(index, "b")
    assert use(index) == {tenant_id("b"): 100}


def test_finished_conversations_with_a_salt_each_do_not_crowd_out_one_that_goes_on():
    index = Index(1600 * SIZE)
    for number in range(1000):
        index.commit(index.reserve(prompt(f"short-{number}", 0, 2))[1])
    save(index, prompt("long", 0, 90))
    assert use(index)[tenant_id("long")] == 90


def test_quotas_hold_by_default_and_by_name_and_can_be_lowered():
    index = Index(200 * SIZE)
    index.set_tenant_quotas(20 * SIZE, {tenant_id("big"): 60 * SIZE})
    for salt in ("small", "big"):
        flood(index, salt, 30)
        assert all(index.peek(prompt(salt, 129)))
    flood(index, None, 25)
    assert use(index) == {tenant_id("small"): 20, tenant_id("big"): 60, tenant_id(None): 100}
    index.set_tenant_quotas(8 * SIZE, {})
    while index.enforce_quotas(5):
        index.check()
    assert use(index) == {tenant_id("small"): 8, tenant_id("big"): 8, tenant_id(None): 100}
    assert all(index.peek(prompt("big", 129)))


def test_a_namespace_rule_covers_what_was_written_before_it():
    index = Index(100 * SIZE)
    flood(index, "a", 10)
    save(index, other := prompt("a", 0, namespace=b"other-model-"))
    index.set_rule(MODEL, 8 * SIZE, 0, False)
    assert not index.enforce_quotas(1000)
    assert index.usage()["objects"] == 12 and all(index.peek(other + prompt("a", 109)))


def test_a_clear_and_a_wipe_leave_no_byte_of_a_tenant_even_of_what_was_evicted_or_leased():
    memory = np.zeros(64 * SIZE, np.uint8)
    index = Index.over(memory, 64, 1024)

    def fill(keys, byte):
        offsets, ticket = index.reserve(keys)
        for start in np.frombuffer(offsets, np.int64):
            memory[start - 64 : start + 4096 - 64] = byte if byte == 0xAA else memory[start - 64 :][:4096]
            memory[start : start + SIZE] = byte
        index.commit(ticket)

    for number in range(8):
        fill(prompt("a", number), 0xAA)
    fill(prompt("b", 0), 0xBB)
    _, lease = index.acquire(prompt("a", 7))
    assert index.clear(tenant_id("a")) == 12
    position = 0
    while position := index.wipe_some(position, 3000):
        pass
    assert (memory == 0xAA).sum() == 4 * 4096
    index.release(lease)
    assert not (memory == 0xAA).any() and (memory == 0xBB).sum() == 4 * SIZE


def test_a_chunk_past_max_age_is_not_served_however_often_it_is_used_and_is_then_dropped():
    index = Index(100 * SIZE)
    index.set_max_age(60)
    old, new = prompt("a", 0), prompt("a", 1)
    save(index, old + new)
    index.set_written_at(old, np.full(4, time.time() - 61).tobytes())
    index.set_written_at(old, np.full(4, time.time()).tobytes())
    assert index.lookup(old + new) == bytes(4) + b"\1" * 4 and not index.acquire(old)[1]
    index.expire(1)
    assert index.usage()["objects"] == index.usage()["expired"] == 4
    assert np.frombuffer(index.written_at(new)) == pytest.approx(time.time(), abs=30)


def test_evictions_are_counted_by_their_time_since_the_last_use():
    index = Index(4 * SIZE)
    save(index, prompt("a", 0))
    index.expire(100)
    save(index, prompt("a", 1))
    [(bound, evicted)] = index.evicted_idle()
    assert 100 <= bound < 120 and evicted == 4 * SIZE
