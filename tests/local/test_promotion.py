"""Hints: what the server promotes for queued requests, in which order, and when it stops."""

import pytest

from kvpool.errors import StoreError
from kvpool.server import promotion
from kvpool.server.window import FIRST_WIDTH
from kvpool.store import Role
from kvpool.testing import eventually, load, make_keys, save
from tests.local.gated_tier import BATCH, OBJECT_ROOM

PROMOTION_THREADS = FIRST_WIDTH - 1


def hint_at(client, prompts):
    for number, keys in enumerate(prompts):
        client.promote_ahead(str(number), keys)


def test_a_queue_larger_than_memory_is_promoted_in_order_and_fetched_once(start_node):
    node = start_node(memory=64)
    prompts = [node.stored(8) for _ in range(24)]
    hint_at(node.client, prompts)
    for number, keys in enumerate(prompts):
        ahead = prompts[number : number + 4]  # Half of memory.
        node.has_leased(8 * len(ahead))
        assert [node.in_memory(each) for each in ahead] == [8] * len(ahead)
        assert set(node.fetches.keys) == {key for each in prompts[: number + 4] for key in each}
        assert all(load(node.client, keys))
        node.client.promote_ahead(str(number), [])
    node.has_leased(0)
    assert len(node.fetches.keys) == 24 * 8


def test_what_a_hint_finds_in_memory_stays_there(start_node):
    node = start_node(memory=64)
    keys = node.stored(16)
    load(node.client, keys[:8])
    hint_at(node.client, [keys])
    node.has_leased(16)
    for other in [node.stored(16) for _ in range(8)]:
        assert all(load(node.client, other) + load(node.client, other))
    assert node.in_memory(keys) == 16 and len(node.fetches.keys) == 9 * 16


def test_a_load_goes_ahead_of_promotions_and_has_the_link_to_itself(node):
    hinted, awaited = node.stored(8 * BATCH), node.stored(4 * BATCH)
    node.fetches.shut()
    hint_at(node.client, [hinted])
    node.fetches.holds(PROMOTION_THREADS)
    loading = node.threads.submit(load, node.client, awaited)
    node.fetches.holds(FIRST_WIDTH)
    for _ in range(3):
        node.fetches.next_call()
    assert node.fetches.keys[PROMOTION_THREADS * BATCH :] == awaited
    for _ in range(2):
        node.fetches.let_through()
    eventually(lambda: node.in_memory(awaited) == 3 * BATCH)
    node.skip(1)
    assert node.on_loop(lambda cache: cache.index.usage()["reserved"]) == BATCH * OBJECT_ROOM
    node.fetches.open()
    assert all(loading.result())
    node.has_leased(len(hinted))


def test_a_load_takes_over_its_own_promotion(node):
    keys = node.stored(8 * BATCH)
    node.fetches.shut()
    hint_at(node.client, [keys])
    node.fetches.holds(PROMOTION_THREADS)
    loading = node.threads.submit(load, node.open(), keys)
    node.fetches.holds(FIRST_WIDTH)
    node.fetches.open()
    assert all(loading.result())
    node.has_leased(len(keys))
    assert sorted(node.fetches.keys) == sorted(keys)


@pytest.mark.parametrize("end", ["withdrawn", "replaced", "its client goes", "expired"])
def test_a_promotion_ends_with_its_hint(node, end):
    scheduler, keys = node.open(Role.LOOKUP), node.stored(8 * BATCH)
    node.fetches.shut()
    hint_at(scheduler, [keys])
    node.fetches.holds(PROMOTION_THREADS)
    node.fetches.next_call()
    node.client.promote_ahead("0", [])  # Another client's name for another hit.
    assert node.client.status()["hints"] == 1
    kept = keys[:1] if end == "replaced" else []
    if end == "its client goes":
        scheduler.close()
    elif end == "expired":
        node.skip(promotion.EXPIRY_SECONDS)
    else:
        hint_at(scheduler, [kept])
    node.has_queued(0)
    node.fetches.open()
    node.has_leased(len(kept))
    assert len(node.fetches.calls) == PROMOTION_THREADS + 1
    assert node.client.status()["hints"] == len(kept)


@pytest.mark.parametrize("fault", ["absent", "failed"])
def test_a_hint_that_cannot_be_met_does_not_hold_up_the_next(start_node, fault):
    node = start_node(memory=8 * BATCH)
    broken, sound = node.stored(3 * BATCH), node.stored(BATCH)
    node.fetches.shut()
    if fault == "absent":
        node.tier.remove(broken[:BATCH])
    hint_at(node.client, [broken, sound])
    if fault == "failed":
        node.fetches.let_through(StoreError("no answer"))
    node.fetches.open()
    node.has_leased(BATCH)
    assert (node.in_memory(broken), node.in_memory(sound)) == (0, BATCH)


@pytest.mark.parametrize("need", ["load", "save"])
@pytest.mark.parametrize("limit", ["memory", "quota"])
def test_the_newest_hint_gives_its_room_to_a_load_or_a_save(start_node, need, limit):
    namespace = b"n" * 12
    rules = {"namespaces": {namespace.hex(): {"quota": 64 * OBJECT_ROOM}}}
    node = start_node(memory=64) if limit == "memory" else start_node(local=rules)
    older, newer = (node.stored(16, namespace=namespace) for _ in range(2))
    hint_at(node.client, [older, newer])
    node.has_leased(32)
    own = namespace if limit == "quota" else None
    if need == "load":
        assert all(load(node.client, node.stored(48, namespace=own)))
    else:
        assert save(node.client, make_keys(48, namespace=own)) == 48
    node.has_leased(16)
    assert (node.in_memory(older), node.in_memory(newer)) == (16, 0)


def test_a_save_past_its_own_quota_takes_nothing_from_the_hints_of_others(start_node):
    namespace = b"n" * 12
    node = start_node(local={"namespaces": {namespace.hex(): {"quota": 4 * OBJECT_ROOM}}})
    hint_at(node.client, [node.stored(16)])
    node.has_leased(16)
    assert save(node.client, make_keys(8, namespace=namespace)) == 4
    assert node.client.status()["hints"] == 1


@pytest.mark.parametrize(("limit", "value"), [("MAX_HINTS", 2), ("MAX_HINTED_KEYS", 8)])
def test_hints_past_the_limit_are_ignored(node, monkeypatch, limit, value):
    monkeypatch.setattr(promotion, limit, value)
    prompts = [node.stored(4) for _ in range(3)]
    for _ in range(2):  # A replacement takes no more room.
        hint_at(node.client, prompts)
        node.has_leased(8)
    assert [node.in_memory(keys) for keys in prompts] == [4, 4, 0]


def test_a_hint_that_the_server_refuses_raises_nothing(node):
    def refuse(*_):
        raise StoreError("it is stopping")

    node.on_loop(lambda cache: setattr(cache, "promote_ahead", refuse))
    node.client.promote_ahead("0", node.stored(1))
    assert node.client.status()["hints"] == 0
