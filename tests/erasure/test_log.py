"""The log of erasures, and what an engine does when one appears there."""

import time
from contextlib import closing
from unittest import mock

import pytest

from kvpool.erasure import EVERYTHING, Erasure
from kvpool.erasure.log import SLOTS, ErasureLog, RecordAccess
from kvpool.erasure.scope import MAX_REMEMBERED, new_erasures, widened
from kvpool.erasure.watch import ErasureWatch
from kvpool.errors import StoreError
from kvpool.keys import tenant_id, tenant_of
from kvpool.remote import RemoteStore
from tests.connector.conftest import world
from tests.rig import Setup, prompt
from tests.stores.memory import Memory

__all__ = ["world"]

ACME, ZETA = tenant_id("acme"), tenant_id("zeta")


@pytest.fixture
def records():
    with closing(RemoteStore(Memory(backend="disk"))) as store:
        yield RecordAccess(store)


def test_a_change_that_overtakes_another_keeps_both(records):
    ours, theirs = new_erasures([ACME, ZETA], ())
    backend = records.store.backend
    backend.before["put"] = lambda: backend.before.pop("put") and ErasureLog().add({theirs: True}, records)
    ErasureLog().add({ours: False}, records)
    assert ErasureLog().read(records) == {ours: False, theirs: True}


def test_a_store_that_drops_the_log_at_once_fails_the_change(records):
    records.store.backend.before["exists"] = records.store.backend.values.clear
    with pytest.raises(StoreError, match="does not keep"):
        ErasureLog().add({Erasure(1, ACME): False}, records)


def test_a_clock_that_is_far_behind_is_heard_and_a_whole_missed_log_means_everything(records):
    log, watch = ErasureLog(), ErasureWatch(records.store, records.store.backend.client.settings)
    assert watch.look() == 0
    log.add(
        dict.fromkeys(new_erasures((n.to_bytes(6) for n in range(MAX_REMEMBERED + 9)), ()), True), records
    )
    assert [each.scope for each in widened(log.entries)] == [EVERYTHING] and watch.look() == 1
    with mock.patch.object(time, "time_ns", lambda: 1):
        (late,) = new_erasures([ACME], log.entries)
    log.add({late: False}, records)
    assert (watch.look(), watch.seen[-1], len(log.entries)) == (2, late, MAX_REMEMBERED)
    assert sum(records.store.exists(SLOTS)) == 1


def test_an_engine_drops_the_saves_that_wait_for_a_slow_store(records, request):
    ErasureLog().add(dict.fromkeys(new_erasures([ACME], ()), False), records)
    world = request.getfixturevalue("world")
    engine = world.engine(Setup(blocks=512))
    engine.generate(prompt(129, seed=9))
    world.pool.rate = world.pool.carried["put"]  # Two chunks in a second.
    engine.generate(prompt(129, seed=8))
    for seed, salt in enumerate(("acme", "zeta")):
        engine.add(prompt(1025, seed), cache_salt=salt)

    def stored(tenant):
        return len({key[:40] for key in world.pool.keys if tenant_of(key) == tenant})

    engine.run(lambda: stored(ACME), steps=10**5)
    world.pool.objects |= records.store.backend.values
    engine.run(steps=10**5)
    assert stored(ZETA) == 16 and stored(ACME) <= 5
