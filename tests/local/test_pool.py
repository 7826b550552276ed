"""The server's cache in this process, over a tier whose faults the test decides."""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from kvpool.config import Settings
from kvpool.erasure.log import SLOTS, ErasureLog, RecordAccess
from kvpool.erasure.scope import new_erasures
from kvpool.keys import CHUNK_KEY, NAMESPACE, split_keys
from kvpool.remote import RemoteStore
from kvpool.remote.header import HEADER_BYTES
from kvpool.server import tier, writeback
from kvpool.server.cache import TieredCache, TierWait
from kvpool.server.lease import LeaseHandle
from kvpool.server.protocol import CURSOR
from kvpool.store import MISSING
from kvpool.testing import make_keys
from tests.stores.memory import Memory


@pytest.fixture
def backend():
    return Memory(timeout=600)


@pytest.fixture
def run(backend, monkeypatch):
    """Runs `scenario(cache)` on a cache that has `backend` as its only tier."""

    def run(scenario, **local):
        async def main():
            cache = TieredCache(
                Settings.of({"local": {"tiers": "disk"} | local}),
                np.zeros(16 * (4096 + HEADER_BYTES), np.uint8),
            )
            await cache.open()
            await asyncio.wait_for(scenario(cache), 120)

        def open_store(context, name):
            backend.client = replace(backend.client, stats=context.stats)
            return stores.enter_context(closing(RemoteStore(backend)))

        with ExitStack() as stores:
            monkeypatch.setattr(tier, "open_store", open_store)
            asyncio.run(main())

    return run


def save(cache, keys):
    lease = LeaseHandle()
    cache.reserve(b"".join(keys), lease)
    cache.end_lease(lease, commit=True)
    return keys


async def until(cache, **expected):
    while not expected.items() <= (await cache.status())["tiers"]["disk"].items():
        await asyncio.sleep(0.01)


def refuse():
    raise ConnectionError("down")


def test_a_tier_is_healthy_again_after_a_late_lookup_without_another(run, backend):
    async def scenario(cache):
        thawed = threading.Event()
        backend.before["exists"] = thawed.wait
        try:
            await cache.exists(make_keys(1)[0], TierWait(0))
            await until(cache, healthy=False, late=1)
        finally:
            thawed.set()
        await until(cache, healthy=True, late=1)

    run(scenario, tier_wait=0)


@pytest.mark.parametrize("lost", ["on its way", "by the tier"])
def test_a_stop_waits_for_a_tier_that_is_briefly_down(run, backend, monkeypatch, lost):
    monkeypatch.setattr(writeback, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(writeback, "_GIVE_UP_SECONDS", 600)

    async def scenario(cache):
        keys = save(cache, make_keys(1))
        if lost == "by the tier":
            await until(cache, written=1)
            backend.values.clear()
        faults = [refuse, refuse]
        backend.before["exists"] = lambda: faults and faults.pop()()
        await cache.close(600)
        assert list(backend.values) == keys

    run(scenario)


@pytest.mark.parametrize("when", ["between two looks at the log", "during a look"])
def test_a_stop_writes_back_nothing_of_an_erasure_that_the_node_has_just_missed(run, backend, when):
    exists, has_answer, is_audited = backend.exists, threading.Event(), threading.Event()

    def answer_late(keys):
        found = exists(keys)
        if SLOTS[0] not in keys:
            is_audited.set()
        elif not has_answer.is_set():
            has_answer.set()
            is_audited.wait(60)
            time.sleep(0.1)  # So that the write-back finds this look under way.
        return found

    async def scenario(cache):
        (key,) = save(cache, make_keys(1))
        await until(cache, written=1)
        if when == "during a look":
            backend.exists = answer_late
            assert await asyncio.to_thread(has_answer.wait, 60)
        (elsewhere := Memory()).values = backend.values
        with closing(RemoteStore(elsewhere)) as store:
            ErasureLog().add(dict.fromkeys(new_erasures([key[NAMESPACE]], ()), True), RecordAccess(store))
            store.remove([key])
        await cache.close(600)
        assert key not in backend.values

    run(scenario)


@pytest.mark.parametrize(("patience", "flush_timeout"), [(0.1, 600), (600, 0.1)])
def test_a_stop_gives_up_on_a_tier_that_stays_down(run, backend, monkeypatch, patience, flush_timeout):
    monkeypatch.setattr(writeback, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(writeback, "_GIVE_UP_SECONDS", patience)

    async def scenario(cache):
        backend.before["put"] = refuse
        save(cache, make_keys(1))
        await cache.close(flush_timeout)
        assert not backend.values

    run(scenario)


@pytest.mark.parametrize("drop", ["past the backlog", "in part", "failed", "before its turn"])
def test_a_chunk_that_the_last_tier_never_got_is_reported_when_memory_evicts_it(
    run, backend, monkeypatch, drop
):
    monkeypatch.setattr(writeback, "_RETRY_SECONDS", 600)

    async def scenario(cache):
        save(cache, make_keys(1))
        await until(cache, written=1)
        if drop == "failed":
            backend.before["put"] = refuse
        elif drop == "in part":
            cache._tiers[0]._store.concurrency = 1
            backend.before["put"] = lambda: backend.before.update(put=refuse)
        # Too large to be pinned while it waits.
        keys = save(cache, make_keys(1, 12 * 1024, shards=2))
        if drop in ("failed", "in part"):
            await until(cache, dropped=2 if drop == "failed" else 1, backlog_objects=0)
        assert not cache.removed.cursor
        cache.reserve(make_keys(1, cache.capacity - HEADER_BYTES)[0], LeaseHandle())
        await until(cache, backlog_objects=0)
        assert [key[CHUNK_KEY] for key in split_keys(cache.removed.since(0)[CURSOR.size :])] == [
            keys[0][CHUNK_KEY]
        ]

    run(scenario, backlog=4096 if drop == "past the backlog" else None)


@pytest.mark.parametrize(("fault", "errors", "rejections"), [("unreadable", 1, 0), ("damaged", 0, 1)])
def test_an_object_that_a_tier_cannot_deliver_is_counted(run, backend, fault, errors, rejections):
    async def scenario(cache):
        (key,) = save(cache, make_keys(1))
        await until(cache, written=1, store_errors=0, checksum_rejections=0, breaker_open=False)
        cache.index.remove(key)
        if fault == "unreadable":
            backend.unreadable.add(key)
        else:
            backend.values[key] = backend.values[key][:-8] + b"damaged!"
        offsets = await cache.acquire(key, LeaseHandle(), TierWait(60))
        assert np.frombuffer(offsets, np.int64).tolist() == [MISSING]
        for _ in range(2):  # Reading the counts must not reset them.
            status = await cache.status()
            disk = status["tiers"]["disk"]
            assert (disk["store_errors"], disk["checksum_rejections"]) == (errors, rejections)
            assert (status["checksum_rejections"], disk["errors"]) == (rejections, 0)

    run(scenario)


def test_a_tiers_breaker_shows_open_while_it_is_down(run, backend):
    async def scenario(cache):
        await until(cache, healthy=True, breaker_open=False)
        backend.before.update(exists=refuse, connect=refuse)
        await until(cache, healthy=False, breaker_open=True)
        backend.before.clear()
        await until(cache, healthy=True, breaker_open=False)

    run(scenario)


def test_a_client_does_not_load_the_servers_index():
    script = "import sys, kvpool_backends.local; assert 'kvpool_native._index' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
