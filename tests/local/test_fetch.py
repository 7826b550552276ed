"""Loads and lookups that need a tier: their order, their deadlines and their errors."""

import threading
import time
from contextlib import closing

import numpy as np
import pytest

from kvpool.errors import StoreError
from kvpool.server import tier
from kvpool.server.client_socket import ClientSocket
from kvpool.server.protocol import HelloMessage, Opcode
from kvpool.server.tier import LOOKUP_KEYS, LOOKUP_THREADS
from kvpool.server.window import FIRST_WIDTH
from kvpool.store import MISSING, StoreCapabilities
from kvpool.testing import eventually, load, make_keys
from kvpool.utils.pace import SMALLEST_BATCH_BYTES
from tests.local.gated_tier import BATCH

MEMORY, TIER = b"\1", b"\2"


def start_load(node, keys, client=None):
    return node.threads.submit(load, client or node.client, keys)


def fill_the_link(node, batches):
    """Starts a load whose first batches take every thread, and stay at the gate."""
    node.fetches.shut()
    keys = node.stored(batches * BATCH)
    loading = start_load(node, keys)
    node.fetches.holds(FIRST_WIDTH)
    return keys, loading


def connect(node, **hello):
    return closing(ClientSocket(node.socket, HelloMessage("raw", **hello), time.monotonic() + 60))


def test_a_load_waits_for_as_long_as_its_tier_delivers_to_anyone(start_node):
    node = start_node(timeout=100)
    _, ahead = fill_the_link(node, 16)
    behind = start_load(node, node.stored(16 * BATCH))
    node.has_queued(2)
    for _ in range(14):
        node.skip(90)
        node.fetches.next_call()
    node.fetches.open()
    assert all(ahead.result()) and all(behind.result())
    assert len(node.fetches.keys) == 32 * BATCH


def test_a_client_outwaits_its_timeout_for_a_tier_and_not_for_a_frozen_server(node):
    client, thawed = node.open(timeout=2), threading.Event()
    node.fetches.shut()
    loading = start_load(node, node.stored(1), client)
    node.fetches.holds(1)
    time.sleep(2.5)
    node.fetches.let_through()
    assert loading.result() == [True]

    loading = start_load(node, node.stored(1), client)
    node.fetches.holds(1)
    node.loop.call_soon_threadsafe(thawed.wait)
    try:
        with pytest.raises(StoreError, match="did not answer in time"):
            loading.result(60)
    finally:
        thawed.set()


@pytest.mark.parametrize(("silence", "others_fail"), [(0, False), (100, True)])
def test_a_failed_fetch_names_its_tier_and_a_silent_tier_fails_its_queue(start_node, silence, others_fail):
    node = start_node(timeout=100)
    _, first = fill_the_link(node, 8)
    queued = start_load(node, node.stored(8 * BATCH))
    node.has_queued(2)
    node.skip(silence)
    node.fetches.let_through(StoreError("no answer"))
    with pytest.raises(StoreError, match="its tier disk failed: no answer"):
        first.result(60)
    node.fetches.open()
    assert bool(queued.exception()) == others_fail
    node.has_leased(0)
    assert len(node.fetches.calls) == FIRST_WIDTH + (0 if others_fail else 8)


@pytest.mark.parametrize(
    ("gate", "seconds", "reason"),
    [("lookups", 81, "answered nothing for 80 s"), ("fetches", 801, "delivered nothing for 800 s")],
)
def test_a_store_that_hangs_fails_a_load_with_that_reason(start_node, gate, seconds, reason):
    node = start_node(timeout=100)
    getattr(node, gate).shut()
    loading = start_load(node, node.stored(1))
    getattr(node, gate).holds(1)
    node.skip(seconds)
    with pytest.raises(StoreError, match=f"its tier disk has {reason}"):
        loading.result(60)


def test_a_load_names_a_lack_of_room_and_misses_only_what_is_absent(start_node):
    node = start_node(memory=16)
    keys = node.stored(2)
    everything = node.client.reserve(make_keys(16))
    assert load(node.client, make_keys(1)) == [False]
    with pytest.raises(StoreError, match="memory has no room"):
        node.client.acquire(keys)
    node.client.release(everything)
    assert load(node.client, keys + make_keys(1)) == [True, True, False]
    assert node.fetches.keys == keys


def test_a_small_load_passes_a_large_one_but_not_forever(node):
    large, loading = fill_the_link(node, 8)
    for passed in range(8):
        small = node.stored(BATCH)
        start_load(node, small)
        node.has_queued(2 + min(passed, FIRST_WIDTH))
        if (call := node.fetches.next_call()) != small:
            break
    assert passed == 7 and set(call) <= set(large)
    node.fetches.open()
    assert all(loading.result())


def test_small_loads_share_a_batch_and_an_object_is_fetched_once(node):
    large, first = fill_the_link(node, FIRST_WIDTH)
    small = [node.stored(1) for _ in range(BATCH)]
    loads = [start_load(node, keys) for keys in (*small, small[0], large)]
    node.has_queued(BATCH + 3)
    assert sorted(node.fetches.next_call()) == sorted(key for (key,) in small)
    node.fetches.open()
    assert all(all(each.result()) for each in (first, *loads))
    assert len(node.fetches.calls) == FIRST_WIDTH + 1


def test_batches_grow_on_a_quick_link_and_shrink_on_a_slow_one(start_node):
    node = start_node(memory=4096)
    node.tier.batch_bytes, size = 2**20, SMALLEST_BATCH_BYTES // 4

    def sizes_of_batches():
        node.fetches.calls.clear()
        assert all(load(node.client, node.stored(16, size)))
        return [len(call) for call in node.fetches.calls]

    assert sizes_of_batches()[:FIRST_WIDTH] == [4] * FIRST_WIDTH
    eventually(lambda: sizes_of_batches() == [16])
    node.fetches.shut()
    loading = start_load(node, node.stored(16, size))
    node.fetches.holds(1)
    node.skip(10)
    node.fetches.open()
    assert all(loading.result())
    assert sizes_of_batches()[:FIRST_WIDTH] == [4] * FIRST_WIDTH


def test_a_closed_connection_cancels_the_fetches_that_have_not_begun(node):
    keys = node.stored(16 * BATCH)
    node.fetches.shut()
    with connect(node, wait=1000, heartbeat=250) as raw:
        raw.send(Opcode.ACQUIRE, b"".join(keys), time.monotonic() + 60)
        node.fetches.holds(FIRST_WIDTH)
    node.has_queued(0)
    node.fetches.open()
    node.has_leased(0)
    assert sorted(node.fetches.keys) == sorted(keys[: FIRST_WIDTH * BATCH])


def test_a_client_that_takes_no_heartbeats_gets_what_has_come_when_its_wait_ends(node):
    keys = node.stored(8 * BATCH)
    node.fetches.shut()
    with connect(node, wait=100) as raw:
        raw.send(Opcode.ACQUIRE, b"".join(keys), time.monotonic() + 60)
        node.fetches.holds(FIRST_WIDTH)
        node.skip(60)
        node.fetches.next_call()
        node.skip(60)
        kind, offsets = raw.receive(time.monotonic() + 60)
    assert kind == Opcode.OK and sum(np.frombuffer(offsets, np.int64) != MISSING) == BATCH


def test_a_load_after_its_lookup_asks_the_tier_no_second_time_and_misses_what_has_gone(node):
    keys = node.stored(4)
    assert node.client.exists(keys) == TIER * 4
    node.tier.remove(keys[3:])
    assert load(node.client, keys) == [True, True, True, False]
    assert node.lookups.calls == [keys]
    assert load(node.client, keys[3:]) == [False]
    assert node.lookups.calls == [keys, keys[3:]] and node.fetches.keys == keys


def long_prompt(node, slices):
    """Returns the keys of a prompt in the tier, whose first object is in memory too."""
    keys = node.stored(1 + slices * LOOKUP_KEYS, 64)
    assert load(node.client, keys[:1]) == [True]
    node.lookups.calls.clear()
    return keys


def test_a_long_lookup_goes_in_slices_and_waits_while_they_are_answered(start_node):
    node = start_node(local={"tier_wait": 100}, timeout=400)
    keys = long_prompt(node, 6)
    node.lookups.shut()
    lookup = node.threads.submit(node.client.exists, keys)
    for at_once in 1, *range(LOOKUP_THREADS, 0, -1), 1:
        node.lookups.holds(at_once)
        node.skip(80)
        node.lookups.let_through()
    assert lookup.result() == MEMORY + TIER * (len(keys) - 1)
    assert [len(call) for call in node.lookups.calls] == [LOOKUP_KEYS] * 6
    assert node.fetches.keys == keys[:1], "a lookup promotes nothing"


@pytest.mark.parametrize(("given", "answer"), [(None, TIER), (10, b"\0")], ids=["unset", "set"])
def test_a_lookup_waits_as_long_as_a_distant_store_declares(start_node, monkeypatch, given, answer):
    monkeypatch.setattr(tier, "capabilities_of", lambda *_: StoreCapabilities(lookup_seconds=50))
    node = start_node(local={"tier_wait": given})
    keys = long_prompt(node, 1)
    node.lookups.shut()
    lookup = node.threads.submit(node.client.exists, keys)
    node.lookups.holds(1)
    node.skip(20)
    node.lookups.open()
    assert lookup.result() == MEMORY + answer * LOOKUP_KEYS


def test_a_lookup_waits_for_a_tier_that_is_busy_with_fetches(start_node):
    node = start_node(local={"tier_wait": 100})
    keys = long_prompt(node, 1)
    fill_the_link(node, 16)
    node.lookups.shut()
    lookup = node.threads.submit(node.client.exists, keys)
    node.lookups.holds(1)
    for _ in range(4):
        node.skip(80)
        node.fetches.next_call()
    node.lookups.open()
    assert lookup.result() == node.client.exists(keys) == MEMORY + TIER * LOOKUP_KEYS


def test_lookups_pile_up_for_a_busy_tier_and_not_for_a_frozen_one(start_node, monkeypatch):
    monkeypatch.setattr(tier, "_MAX_OPEN_QUERIES", 1)
    node = start_node(timeout=100)
    node.lookups.shut()
    loads = [start_load(node, node.stored(1)) for _ in range(3)]
    node.lookups.holds(3)
    node.skip(81)
    assert all(each.exception(60) for each in loads)
    assert node.client.exists(node.stored(1)) == b"\0"
    node.lookups.open()
    assert len(node.lookups.calls) == 3


def test_a_tier_that_freezes_keeps_its_answers_so_far_and_delays_no_later_lookup(start_node):
    node = start_node(local={"tier_wait": 10}, timeout=400)
    keys = long_prompt(node, 8)
    node.lookups.shut()
    lookup = node.threads.submit(node.client.exists, keys)
    node.lookups.holds(1)
    node.lookups.let_through()
    node.lookups.holds(LOOKUP_THREADS)
    node.skip(201)
    assert lookup.result(60) == MEMORY + TIER * LOOKUP_KEYS + bytes(7 * LOOKUP_KEYS)
    assert len(node.lookups.calls) == 1 + LOOKUP_THREADS
    # The second is a later slice of a prompt whose first slices were in memory.
    for asked, answer in (keys[:2], MEMORY + b"\0"), (keys[1:2], b"\0"):
        assert node.threads.submit(node.client.exists, asked).result(60) == answer
    node.lookups.open()
    eventually(lambda: node.client.exists(keys[:2]) == MEMORY + TIER)
