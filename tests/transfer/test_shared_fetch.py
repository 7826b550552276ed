"""Replicas with real threads and a real store that share their fetches, while some are slow or stopped."""

import fcntl
import gc
import os
import random
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

from kvpool.config import Settings
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually, make_keys
from kvpool.transfer import ChunkBlocks, LoadJob, PrefetchJob, SaveJob, shared_fetch
from kvpool.transfer.shared_fetch import ReplicaGroups
from tests.devices.simulated import SimulatedDevice
from tests.transfer.ranks import Gate, Rank, new_chunk_keys, pages, placed

CHUNKS, LEAD = 32, 4
"""The shared memory holds half of the hit."""
PATIENT, IMPATIENT = 120, 0.4


class Host:
    """Four replicas. The store has a hit of `CHUNKS` chunks, which fills a whole cache."""

    def __init__(self, stack, path, timeout, hold_chunks=0, change_offer=lambda offer: offer):
        given = {"backend": "disk", "disk": {"path": path}, "staging_memory": "4MiB", "timeout": PATIENT}
        self.store = stack.enter_context(closing(open_store(StoreContext(Settings.of(given), Role.WORKER))))
        eventually(lambda: self.store.exists(make_keys(1)))
        writer, *self.ranks = ranks = [
            Rank(self.store, heads=[0]),
            *(Rank(self.store, heads=[0], replica=n, replicas=4, batch_chunks=1) for n in range(4)),
        ]
        for rank in ranks:
            stack.callback(rank.transfers.close)
        self.keys = new_chunk_keys(CHUNKS)
        self.chunks = placed(self.keys, 0)
        writer.transfers.save(SaveJob(0, self.chunks)).step_computed()
        assert writer.reports() == [(0, True)]
        self.expected = pages(writer, self.chunks)
        settings = Settings.of(given | {"timeout": timeout, "hold_timeout": PATIENT, "job_timeout": PATIENT})
        hold_bytes = hold_chunks * writer.share.chunk_bytes
        self.groups = [ReplicaGroups([rank.share], rank.store, settings, hold_bytes) for rank in self.ranks]
        self.offers = [change_offer(offer) for group in self.groups for offer in group.offers]
        self.shared = [group.join(self.offers) for group in self.groups]
        for rank, shared in zip(self.ranks, self.shared, strict=True):
            rank.transfers.share_fetches(shared)

    def load(self, job, ranks=None, **options):
        for rank in ranks or self.ranks:
            rank.cache.zero_()
            rank.transfers.load(LoadJob(job, self.chunks, **options))

    def assert_loaded(self, job, ranks=None):
        for rank in ranks or self.ranks:
            assert rank.reports() == [(job, True)]
            assert torch.equal(pages(rank, self.chunks), self.expected)

    def take_fetches(self):
        """By rank, how many objects it has asked the store for since the last call."""
        counts = [len(rank.keys_asked("acquire")) for rank in self.ranks]
        for rank in self.ranks:
            rank.store.calls["acquire"].clear()
        return counts

    def assert_nothing_is_left(self):
        assert not any(rank.leases_out() for rank in self.ranks)
        with self.shared[0][self.ranks[0].share]._locked() as table:
            assert (table.jobs, table.waits) == ({}, {})


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_fetch, "_max_lead", lambda *_: LEAD)
    with ExitStack() as stack:
        yield lambda *arguments, **options: Host(stack, tmp_path, *arguments, **options)


def test_a_hit_that_is_larger_than_the_memory_is_fetched_once_although_one_rank_is_slow_and_late(host):
    host = host(PATIENT)
    *quick, slow = host.ranks
    slow.device.before["scatter"] = lambda *_: time.sleep(0.005)
    host.load(1, quick)
    eventually(lambda: sum(len(rank.keys_asked("acquire")) for rank in quick) == LEAD)
    host.load(1, [slow])
    host.assert_loaded(1)
    assert sum(host.take_fetches()) == CHUNKS
    host.assert_nothing_is_left()


def test_a_small_load_overtakes_a_large_one_for_which_the_quick_ranks_wait(host):
    host, gate = host(PATIENT), Gate()
    small = {0: ChunkBlocks(host.keys[:8], host.chunks[0].blocks[:8])}
    host.ranks[3].device.before["scatter"] = gate
    host.load(1)
    gate.wait_for(2)
    eventually(lambda: sum(len(rank.keys_asked("acquire")) for rank in host.ranks) == 2 + LEAD)
    for rank in host.ranks:
        rank.transfers.load(LoadJob(2, small))
    gate.open()
    assert [sorted(rank.reports()) for rank in host.ranks] == [[(1, True), (2, True)]] * 4
    assert sum(host.take_fetches()) == CHUNKS + 8
    host.assert_nothing_is_left()


@pytest.mark.parametrize("hold_chunks", [CHUNKS, 0])
def test_a_prefetch_is_held_once_for_all_ranks_or_else_by_each(host, hold_chunks):
    host = host(PATIENT, hold_chunks)
    for rank in host.ranks:
        rank.transfers.prefetch(PrefetchJob(1, {0: host.keys}))
    assert [rank.reports() for rank in host.ranks] == [[(1, True)]] * 4
    assert (sum(host.take_fetches()) == CHUNKS) == bool(hold_chunks)
    host.load(2, prefetch=1)
    host.assert_loaded(2)
    assert sum(host.take_fetches()) == 0
    host.assert_nothing_is_left()


@pytest.mark.parametrize("stops_in", ["acquire", "scatter", "its step"])
def test_the_others_go_on_without_a_rank_that_has_stopped_and_take_it_back(host, stops_in):
    host, gate = host(IMPATIENT), Gate()
    *others, stopped = host.ranks
    if stops_in != "its step":
        (stopped.store if stops_in == "acquire" else stopped.device).before[stops_in] = gate
        host.load(1, [stopped])
        gate.wait_for(2)
    host.load(1, others)
    host.assert_loaded(1, others)
    gate.open()  # What it was reading must not have been reused, and what it writes must harm nobody.
    if stops_in == "its step":
        host.load(1, [stopped])
    host.assert_loaded(1, [stopped])
    host.assert_nothing_is_left()
    host.take_fetches()
    for shared, rank in zip(host.shared, host.ranks, strict=True):
        shared[rank.share]._patience = PATIENT
    host.load(2)
    host.assert_loaded(2)
    assert sum(host.take_fetches()) == CHUNKS


@pytest.mark.parametrize("fault", ["is cancelled", "has a broken client"])
def test_nobody_waits_for_a_rank_whose_load_has_ended(host, fault):
    host, gate = host(PATIENT), Gate()
    *others, ended = host.ranks
    ended.store.before["acquire"] = gate if fault == "is cancelled" else lambda _: gate() or 1 / 0
    host.load(1, [ended])
    gate.wait_for(2)
    host.load(1, others)
    if fault == "is cancelled":
        ended.transfers.cancel(1)
    gate.open()
    host.assert_loaded(1, others)
    assert ended.reports() == [(1, False)]
    assert sum(host.take_fetches()) <= CHUNKS + 2
    host.assert_nothing_is_left()


def test_a_chunk_that_the_store_has_lost_ends_the_load_on_every_rank(host):
    host = host(PATIENT)
    host.store.remove(host.ranks[0].share.keys([host.keys[20]]))
    host.load(1)
    for rank in host.ranks:
        assert rank.transfers.wait_idle(PATIENT)
        [result] = rank.transfers.take_results()
        assert not result.ok and result.lost == {host.keys[20]}
    host.assert_nothing_is_left()


@pytest.mark.parametrize("fault", ["keeps the lock", "has died while writing"])
def test_ranks_fetch_alone_when_the_table_cannot_be_used(host, fault):
    host = host(IMPATIENT)
    with open(host.offers[0].file.path, "r+b", buffering=0) as file:
        if fault == "keeps the lock":
            fcntl.flock(file, fcntl.LOCK_EX)
        else:
            os.pwrite(file.fileno(), (100).to_bytes(8, "little"), 0)
        host.load(1)
        host.assert_loaded(1)
    assert host.take_fetches() == [CHUNKS] * 4


def test_ranks_fetch_alone_when_the_offered_descriptor_is_another_file(host):
    host = host(PATIENT, change_offer=lambda offer: offer._replace(file=offer.file._replace(name="other")))
    host.load(1)
    host.assert_loaded(1)
    assert host.take_fetches() == [CHUNKS] * 4


def test_an_accelerator_loads_from_the_pinned_memory_which_ends_with_the_ranks(host, monkeypatch, request):
    monkeypatch.setattr("tests.transfer.ranks.open_device", SimulatedDevice)
    host = host(PATIENT)
    gc.disable()  # An engine makes new memory each time it wakes, and may seldom collect cycles.
    request.addfinalizer(gc.enable)
    for rank, shared in zip(host.ranks, host.shared, strict=True):
        assert rank.device.settle(shared[rank.share].arena) > 0.9
    host.load(1)
    host.assert_loaded(1)
    assert sum(host.take_fetches()) == CHUNKS
    name, maps = host.offers[0].file.name, Path("/proc/self/maps")
    assert name in maps.read_text()
    for rank in host.ranks:
        rank.transfers.close()
        assert not (rank.device.module.violations or rank.device.module.pinned)
        rank.device.calls.clear()
    del shared, host.shared
    assert name not in maps.read_text()


@pytest.mark.parametrize("timeout", [PATIENT, 0.004])
def test_concurrent_loads_with_pauses_and_cancellations_bring_the_right_bytes(host, timeout):
    host, lots, outcomes = host(timeout), random.Random(0), Counter()
    for rank in host.ranks:
        rank.store.before["acquire"] = rank.device.before["scatter"] = lambda *_: time.sleep(
            0.005 * lots.random() ** 4
        )
    for first in range(0, 24, 4):
        cuts = [0, *sorted(lots.sample(range(1, CHUNKS), 3)), CHUNKS]
        rows = {first + n: slice(cuts[n], cuts[n + 1]) for n in range(4)}
        jobs = {
            job: {0: ChunkBlocks(host.keys[own], host.chunks[0].blocks[own])} for job, own in rows.items()
        }
        for rank in lots.sample(host.ranks, 4):
            rank.cache.zero_()
            for job, chunks in jobs.items():
                rank.transfers.load(LoadJob(job, chunks))
                time.sleep(0.002 * lots.random())
        (cancelled := lots.choice(host.ranks)).transfers.cancel(victim := lots.choice(list(jobs)))
        for rank in host.ranks:
            for job, ok in rank.reports():
                assert ok or (rank, job) == (cancelled, victim)
                expected = host.expected[:, 2 * rows[job].start : 2 * rows[job].stop]
                assert not ok or torch.equal(pages(rank, jobs[job]), expected)
                outcomes[ok] += 1
    assert outcomes[True] >= 6 * 15
    assert timeout < 1 or sum(host.take_fetches()) < 2 * 6 * CHUNKS
