"""The native index: what it evicts, where it puts objects, and its guards."""

import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kvpool.eviction import EvictionPolicy
from kvpool.keys import make_chunk_key, make_shard_suffix
from kvpool.testing import make_keys
from kvpool_native._index import Index

SIZE = 1024
ONE, TWO = b"1" * 12, b"2" * 12


def arena(objects):
    return Index.over(np.zeros(objects * SIZE, np.uint8))


def put(index, keys, has_copies=False):
    offsets, ticket = index.reserve(b"".join(keys), has_copies)
    index.commit(ticket)
    return (np.frombuffer(offsets, np.int64) != -1).tolist()


def held(index, keys):
    return list(index.peek(b"".join(keys)))


def reuse(policy, keys):
    assert all(policy.lookup(keys))
    policy.touch(keys)


@pytest.mark.slow
def test_random_calls_keep_every_byte_and_count_under_sanitizers(tmp_path):
    source = Path(__file__).parents[2] / "csrc/index"
    parts = [
        f"-include{source / name}.cpp" for name in ("allocator", "index", "policy", "reuse")
    ]  # One unit is faster.
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-D_GLIBCXX_ASSERTIONS", f"-I{source}"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    driver = tmp_path / "driver"
    subprocess.run(["c++", *flags, *parts, Path(__file__).with_name("driver.cpp"), "-o", driver], check=True)
    result = subprocess.run([driver, "12"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("ok\n", "")


@pytest.mark.parametrize("batch", [1, 3, 8])
def test_pressure_takes_tails_first_and_whole_chunks(batch):
    policy, prompt = EvictionPolicy(32 * SIZE), make_keys(8, SIZE, shards=4)
    for shard in range(4):  # Each rank saves its own shard, in batches.
        own = prompt[shard::4]
        for start in range(0, 8, batch):
            assert policy.insert(own[start : start + batch]) == []
    for left in reversed(range(8)):
        assert sorted(policy.insert(make_keys(1, 4 * SIZE))) == sorted(prompt[4 * left : 4 * left + 4])


@pytest.mark.parametrize("order", ["backwards", "rank by rank"])
def test_a_prompt_saved_out_of_order_evicts_older_ones_before_its_own_tail(order):
    policy = EvictionPolicy(64 * SIZE)
    for _ in range(12):
        keys = make_keys(16, SIZE, shards=2)
        for key in keys[::-1] if order == "backwards" else keys[::2] + keys[1::2]:
            policy.insert([key])
        reuse(policy, keys)


def test_what_was_used_since_a_tick_comes_whole_and_head_first():
    index, old, new = arena(16), make_keys(3, SIZE, shards=2), make_keys(2, SIZE)
    put(index, old)
    tick = index.tick()
    assert index.used_since(tick, 100) == b""
    put(index, new)
    index.release(index.acquire(old[2])[1])
    index.reserve(b"".join(make_keys(1, SIZE)))
    assert index.used_since(tick, 100) == b"".join(old[:4] + new)
    assert index.used_since(0, 100) == b"".join(old[:4] + new + old[4:])
    assert index.used_since(0, 3) == b"".join(old[:4])


def test_a_held_chunk_always_has_its_whole_prefix():
    rng, policy, prompts = random.Random(1), EvictionPolicy(60 * SIZE), [[]]
    for number in range(2000):
        keys = rng.choice(prompts[-40:])[: rng.randrange(12)]
        for step in range(rng.randrange(4)):
            chunk_key = make_chunk_key(ONE, rng.randbytes(20), keys[-1][12:] if keys else bytes(8))
            keys.append(chunk_key + make_shard_suffix(SIZE * (1 + (number + step) % 3)))
        prompts.append(keys)
        local = rng.randrange(3)  # An engine asks only for what its own cache lacks.
        found = [key in policy for key in keys]
        assert found == sorted(found, reverse=True)
        policy.lookup(keys[local:])
        policy.touch(keys[local : sum(found)])
        policy.insert(keys[sum(found) :])


def test_a_reused_prefix_outlasts_newer_ones_seen_once():
    policy, hot = EvictionPolicy(32 * SIZE), make_keys(8, SIZE)
    for _ in range(120):  # A new pool has too little traffic to risk a miss that LRU would not have.
        policy.insert(make_keys(8, SIZE))
    policy.insert(hot)
    reuse(policy, hot)
    for _ in range(12):
        policy.insert(make_keys(8, SIZE))
    assert all(key in policy for key in hot)
    for _ in range(200):
        policy.insert(make_keys(8, SIZE))
    assert not any(key in policy for key in hot), "old fame must fade"


def test_the_history_is_bounded():
    index = arena(64)
    for _ in range(600):
        put(index, make_keys(16, SIZE, ONE))
    assert 0 < index.usage()["history"] <= 16 * 64


def test_a_prompt_larger_than_the_pool_keeps_its_head():
    index, prompt = arena(8), make_keys(12, SIZE)
    for start in range(0, 12, 2):
        put(index, prompt[start : start + 2])
    assert held(index, prompt) == [1] * 8 + [0] * 4
    assert put(index, prompt[8:10], has_copies=True) == [True, True]
    assert held(index, prompt) == [1] * 6 + [0, 0, 1, 1, 0, 0]


def test_an_object_that_can_never_fit_evicts_nothing():
    index, prompt = arena(8), make_keys(8, SIZE)
    put(index, prompt)
    assert put(index, make_keys(1, 8 * SIZE + 1)) == [False]
    assert held(index, prompt) == [1] * 8


@pytest.mark.parametrize("sizes", [(1000, 70_000), (70_000, 1000), (4096, 9000, 33_000, 4096)])
def test_a_new_mix_of_sizes_fills_the_arena_around_what_stays_hot(sizes):
    index, hot = arena(4096), []
    for size in sizes:
        count = 4096 * SIZE // size
        for number in range(2 * count):
            keys = make_keys(1, size, ONE)
            assert put(index, keys) == [True]
            if number < count and number % (count // 30 + 8) == 0:
                hot += keys
            if number % (count // 10) == 0:
                index.lookup(b"".join(hot))
        usage = index.usage()
        assert usage["used"] > 0.93 * usage["capacity"] and all(held(index, hot))
    index.check()


def test_a_quota_makes_a_namespace_evict_its_own():
    index, other = arena(32), make_keys(8, SIZE, TWO)
    index.set_rule(ONE, 8 * SIZE, 0, False)
    put(index, other)
    for _ in range(20):
        assert all(put(index, make_keys(4, SIZE, ONE)))
    assert index.namespaces() == [(ONE, 8, 8 * SIZE), (TWO, 8, 8 * SIZE)]


def test_a_pinned_namespace_gives_way_only_to_itself():
    index, pinned = arena(16), make_keys(8, SIZE, ONE)
    index.set_rule(ONE, 0, 0, True)
    put(index, pinned)
    for _ in range(50):
        assert all(put(index, make_keys(4, SIZE, TWO)))
    assert all(held(index, pinned))
    assert all(put(index, make_keys(12, SIZE, ONE)))
    assert held(index, pinned) == [1] * 4 + [0] * 4
    assert put(index, make_keys(1, SIZE, TWO)) == [False]


def test_expiry_counts_from_the_last_use_and_spares_leases():
    index = arena(16)
    index.set_expiry(10)
    idle, used, lent = (make_keys(2, SIZE) for _ in range(3))
    put(index, idle + used + lent)
    index.acquire(b"".join(lent))
    index.expire(8)
    index.lookup(b"".join(used))
    index.expire(11)
    assert held(index, idle + used + lent) == [0, 0, 1, 1, 1, 1]


def test_namespaces_past_the_limit_are_refused():
    index = Index(2**30)
    assert sum(put(index, make_keys(1, 1))[0] for _ in range(4100)) == 4096


def test_broken_keys_and_ended_leases_are_errors():
    index = arena(4)
    for call in index.peek, index.lookup, index.reserve, index.acquire, index.remove:
        with pytest.raises(ValueError, match="48 bytes"):
            call(bytes(47))
    ticket = index.reserve(make_keys(1, SIZE)[0])[1]
    index.release(ticket)
    for call in index.commit, index.release:
        for bad in ticket, b"\xff" * 4:
            with pytest.raises(ValueError, match="has ended"):
                call(bad)
    index.check()
