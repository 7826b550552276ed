import threading
from types import SimpleNamespace

import pytest
import torch

from kvpool.errors import KVPoolError, StoreError
from kvpool.layout import SKIP
from kvpool.transfer import FetchPlan, LoadJob, PrefetchJob, SaveJob
from kvpool.transfer import worker as transfers
from kvpool.transfer.jobs import STALLED
from tests.support.node_server import node_server
from tests.transfer.ranks import LAYERS, NAMES, PATIENCE, PER_CHUNK, Gate, Rank, new_chunk_keys, pages, placed


@pytest.fixture(scope="module")
def server():
    with node_server() as server:
        yield server


@pytest.fixture
def rank(server):
    made = []

    def make(**options):
        made.append(Rank(server.open(), **options))
        return made[-1]

    yield make
    for each in made:
        each.transfers.close()
        assert not each.leases_out()
        each.store.close()


@pytest.fixture
def saved(rank):
    """Eight chunks in the store, and their pages."""
    writer, chunk_keys = rank(), new_chunk_keys(8)
    chunks = placed(chunk_keys, 0)
    writer.transfers.save(SaveJob(0, chunks)).step_computed()
    assert writer.reports() == [(0, True)]
    return chunk_keys, pages(writer, chunks)


def fail(error, after=0):
    calls = iter(range(after))

    def raiser(*_):
        if next(calls, None) is None:
            raise error

    return raiser


def test_a_load_restores_the_bytes_and_touches_no_other_block(rank, saved):
    chunk_keys, expected = saved
    reader, chunks = rank(), placed(chunk_keys, 1)
    wanted = reader.cache.clone()
    wanted[:, chunks[0].blocks.ravel()[1:]] = expected[:, 1:]
    chunks[0].blocks[0, 0] = SKIP
    reader.transfers.load(LoadJob(1, chunks))
    assert reader.reports() == [(1, True)]
    assert torch.equal(reader.cache, wanted)


def test_ranks_with_one_head_each_read_what_one_rank_wrote(rank, saved):
    chunk_keys, expected = saved
    for head in range(2):
        reader, chunks = rank(heads=[head]), placed(chunk_keys, head)
        reader.transfers.load(LoadJob(1, chunks))
        assert reader.reports() == [(1, True)]
        assert torch.equal(pages(reader, chunks), expected[:, :, head : head + 1])


def test_replicas_split_the_keys_when_saving_and_each_loads_all_in_prompt_order(rank):
    replicas = [rank(heads=[0], replica=number, replicas=4) for number in range(4)]
    chunks = placed(new_chunk_keys(8), 0)
    for replica in replicas:
        replica.cache.copy_(replicas[0].cache)
        replica.transfers.save(SaveJob(0, chunks)).step_computed()
        assert replica.reports() == [(0, True)]
    written = [replica.keys_asked("reserve") for replica in replicas]
    assert [len(keys) for keys in written] == [2] * 4
    assert len({key for keys in written for key in keys}) == 8

    readers = [rank(heads=[0], replica=number, replicas=4, threads=1) for number in range(4)]
    for reader in readers:
        reader.transfers.load(LoadJob(1, chunks))
        assert reader.reports() == [(1, True)]
        assert torch.equal(pages(reader, chunks), pages(replicas[0], chunks))
        assert reader.keys_asked("acquire") == reader.share.keys(chunks[0].chunk_keys)


def test_a_rank_with_nothing_to_do_still_reports(rank):
    idle = rank(replica=1, replicas=2)
    idle.transfers.save(SaveJob(0, placed(new_chunk_keys(1), 0))).step_computed()
    assert idle.reports() == [(0, True)]
    assert not idle.keys_asked("reserve")


def test_what_the_store_has_is_not_copied_again(rank, saved):
    writer = rank()
    writer.transfers.save(SaveJob(1, placed(saved[0], 1))).step_computed()
    assert writer.reports() == [(1, True)]
    assert not writer.device.calls["gather"]


@pytest.mark.parametrize("error", [StoreError("down"), MemoryError(), SystemExit()], ids=repr)
@pytest.mark.parametrize("call", ["store.acquire", "device.scatter", "device.fence"])
def test_a_load_reports_once_whatever_fails_and_the_threads_live_on(rank, saved, call, error):
    chunk_keys, expected = saved
    reader, chunks = rank(), placed(chunk_keys, 1)
    owner, method = call.split(".")
    getattr(reader, owner).before[method] = fail(error, after=method != "fence")
    reader.transfers.load(LoadJob(1, chunks))
    assert reader.reports() == [(1, False)]
    getattr(reader, owner).before.clear()
    reader.transfers.load(LoadJob(2, chunks))
    assert reader.reports() == [(2, True)]
    assert torch.equal(pages(reader, chunks), expected)


@pytest.mark.parametrize("call", ["store.reserve", "store.commit", "device.gather", "device.fence"])
def test_a_save_that_fails_reports_once_and_publishes_nothing(rank, call):
    writer, chunk_keys = rank(), new_chunk_keys(8)
    owner, method = call.split(".")
    getattr(writer, owner).before[method] = fail(RuntimeError())
    writer.transfers.save(SaveJob(0, placed(chunk_keys, 0))).step_computed()
    assert writer.reports() == [(0, False)]
    assert not any(
        writer.store.exists([chunk_key + part for chunk_key in chunk_keys for part in writer.share.suffixes])
    )


def test_an_object_that_is_gone_fails_the_load(rank, saved):
    reader = rank()
    reader.store.remove([saved[0][5] + reader.share.suffixes[1]])
    reader.transfers.load(LoadJob(1, placed(saved[0], 1)))
    assert reader.reports() == [(1, False)]


def test_a_failure_is_not_reported_while_another_batch_can_still_write(rank, saved):
    reader, gate, failed = rank(), Gate(), threading.Event()
    first = threading.Lock()

    def scatter(*_):
        if first.acquire(blocking=False):
            return gate()
        raise RuntimeError

    reader.device.before["scatter"] = scatter
    reader.store.before["release"] = lambda _: failed.set()
    reader.transfers.load(LoadJob(1, placed(saved[0], 1)))
    gate.wait_for()
    assert failed.wait(PATIENCE)
    assert not reader.transfers.wait_idle(0.05)
    assert not reader.transfers.take_results()
    gate.open()
    assert reader.reports() == [(1, False)]


@pytest.fixture
def clock(monkeypatch):
    """The jobs' clock, which moves only when a test adds to `now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in "transfer.progress", "transfer.worker", "utils.pace":
        monkeypatch.setattr(f"kvpool.{module}.time", clock)
    return clock


def test_loads_that_keep_moving_outlast_job_timeout_and_so_does_their_queue(rank, saved, clock):
    reader = rank(threads=1, batch_chunks=1, job_timeout=30)
    reader.store.before["acquire"] = lambda _: setattr(clock, "now", clock.now + 20)
    for job in range(2):
        reader.transfers.load(LoadJob(job, placed(saved[0], job)))
    assert reader.reports() == [(0, True), (1, True)]
    assert clock.now == 16 * 20


def test_a_load_that_stalls_ends_without_the_store_and_its_late_bytes_touch_no_block(rank, saved, clock):
    reader, gate = rank(threads=1, job_timeout=30), Gate()
    reader.store.before["acquire"], before = gate, reader.cache.clone()
    reader.transfers.load(LoadJob(1, placed(saved[0], 1)))
    gate.wait_for()
    clock.now += 31
    assert [(each.ok, each.reason) for each in reader.transfers.take_results()] == [(False, STALLED)]
    gate.open()
    assert reader.reports() == []
    assert len(reader.store.calls["acquire"]) == 1
    assert torch.equal(reader.cache, before)


@pytest.mark.parametrize(("call", "ends_at_once"), [("reserve", True), ("gather", False), ("commit", True)])
def test_a_cancelled_save_waits_for_its_copy_and_never_for_the_store(rank, call, ends_at_once):
    writer, gate, chunk_keys = rank(threads=1), Gate(), new_chunk_keys(8)
    (writer.device if call == "gather" else writer.store).before[call] = gate
    writer.transfers.save(SaveJob(1, placed(chunk_keys, 0))).step_computed()
    gate.wait_for()
    writer.transfers.cancel(1)
    results = writer.transfers.take_results()
    assert len(results) == ends_at_once
    gate.open()
    assert writer.transfers.wait_idle(PATIENCE)
    [result] = results + writer.transfers.take_results()
    assert (result.ok, result.unfinished) == (False, set(chunk_keys))
    assert len(writer.device.calls["gather"]) == (call != "reserve")


@pytest.mark.parametrize("lost", [0, 4, 5, 7])
def test_a_load_fills_every_block_before_a_lost_chunk_and_says_where_it_stopped(rank, saved, lost):
    chunk_keys, expected = saved
    reader, chunks = rank(threads=1), placed(chunk_keys, 1)
    reader.store.remove([chunk_keys[lost] + reader.share.suffixes[1]])
    reader.transfers.load(LoadJob(1, chunks, plan=FetchPlan(keeps_part=True)))
    assert reader.transfers.wait_idle(PATIENCE)
    [result] = reader.transfers.take_results()
    assert (result.ok, result.lost, result.unfinished) == (False, {chunk_keys[lost]}, set(chunk_keys[lost:]))
    assert torch.equal(pages(reader, chunks)[:, : lost * PER_CHUNK], expected[:, : lost * PER_CHUNK])


def test_a_load_from_memory_does_not_wait_for_threads_that_a_slow_tier_has_taken(rank, saved):
    reader, gate = rank(), Gate()
    reader.store.before["acquire"] = gate
    reader.transfers.load(LoadJob(1, placed(saved[0], 1), plan=FetchPlan("disk")))
    gate.wait_for(2)
    reader.store.before.clear()
    reader.transfers.load(LoadJob(2, placed(saved[0], 2), plan=FetchPlan("memory")))
    reader.transfers.wait_for(2, PATIENCE)
    assert [(each.job, each.ok) for each in reader.transfers.take_results()] == [(2, True)]
    gate.open()
    assert reader.reports() == [(1, True)]


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_slow_forward_pass_drops_no_save(rank, clock, layerwise):
    """The first step is slow both to queue and to run, and the second waits behind it on the device."""
    writer, device_is_busy = rank(job_timeout=30), Gate()
    writer.device.fence, writer.device.before["wait"] = object, device_is_busy
    first = writer.transfers.save(SaveJob(0, placed(new_chunk_keys(4), 0)))
    clock.now += 100
    if layerwise:
        first.layer_computed(writer.share, 0)
    first.step_computed()
    writer.transfers.save(SaveJob(1, placed(new_chunk_keys(4), 1))).step_computed()
    device_is_busy.wait_for()
    clock.now += 100
    device_is_busy.open()
    assert sorted(writer.reports()) == [(0, True), (1, True)]
    assert sum(writer.store.exists(writer.keys_asked("reserve"))) == 2 * 4 * len(writer.share.suffixes)


def test_a_save_that_queues_behind_a_stalled_store_runs_out_of_time(rank, clock):
    writer, store_is_stalled = rank(threads=1, job_timeout=30), Gate()
    writer.store.before["commit"] = store_is_stalled
    for job in range(2):
        writer.transfers.save(SaveJob(job, placed(new_chunk_keys(1), job))).step_computed()
    store_is_stalled.wait_for()
    clock.now += 100
    assert writer.transfers._sending.fence_pool.wait_idle(PATIENCE)
    clock.now += 100
    assert [(each.job, each.ok) for each in writer.transfers.take_results()] == [(0, False), (1, False)]
    store_is_stalled.open()


def test_a_job_past_the_bound_fails_and_the_others_go_on(rank, saved, monkeypatch):
    monkeypatch.setattr(transfers, "MAX_JOBS", 2)
    reader = rank()
    for job in range(3):
        reader.transfers.load(LoadJob(job, placed(saved[0][:1], job)))
    assert sorted(reader.reports()) == [(0, True), (1, True), (2, False)]


def test_a_small_load_overtakes_a_large_one(rank, saved):
    reader, gate = rank(threads=1, batch_chunks=1), Gate()
    reader.store.before["acquire"] = gate
    reader.transfers.load(LoadJob(1, placed(saved[0], 1)))
    gate.wait_for()
    reader.transfers.load(LoadJob(2, placed(saved[0][:1], 2)))
    gate.open()
    assert reader.reports() == [(2, True), (1, True)]


def test_a_stalled_load_does_not_delay_a_save(rank, saved):
    both, gate = rank(), Gate()
    both.store.before["acquire"] = gate
    both.transfers.load(LoadJob(1, placed(saved[0], 1)))
    gate.wait_for(2)
    both.transfers.save(SaveJob(2, placed(new_chunk_keys(1), 2))).step_computed()
    both.transfers.wait_for(2, PATIENCE)
    assert [(each.job, each.ok) for each in both.transfers.take_results()] == [(2, True)]
    gate.open()
    assert both.reports() == [(1, True)]


def test_a_stalled_save_does_not_delay_a_load(rank, saved):
    both, gate, loaded = rank(), Gate(), threading.Event()
    both.store.before["commit"] = gate
    both.device.before["scatter"] = lambda *_: loaded.set()
    both.transfers.save(SaveJob(1, placed(new_chunk_keys(8), 2))).step_computed()
    gate.wait_for(2)
    both.transfers.load(LoadJob(2, placed(saved[0][:1], 1)))
    assert loaded.wait(PATIENCE)
    gate.open()
    assert sorted(both.reports()) == [(1, True), (2, True)]


def test_a_layer_wise_save_copies_each_layer_as_it_comes_and_commits_after_the_last(rank):
    writer, chunk_keys = rank(), new_chunk_keys(8)
    chunks, keys = (
        placed(chunk_keys, 0),
        [chunk_key + part for chunk_key in chunk_keys for part in writer.share.suffixes],
    )
    saving, expected = writer.transfers.save(SaveJob(0, chunks)), torch.empty_like(pages(writer, chunks))
    for layer in range(LAYERS):
        writer.cache[layer].random_()
        expected[layer] = pages(writer, chunks)[layer]
        if layer < LAYERS - 1:  # The last layer's hook never fires.
            saving.layer_computed(writer.share, layer)
            assert not writer.reports()
            assert not any(writer.store.exists(keys))
            writer.cache[layer].zero_()
    saving.step_computed()
    assert writer.reports() == [(0, True)]
    writer.transfers.load(LoadJob(1, chunks))
    assert writer.reports() == [(1, True)]
    assert torch.equal(pages(writer, chunks), expected)


def held(reader, chunk_keys):
    reader.transfers.prefetch(PrefetchJob(1, {0: chunk_keys}))
    assert reader.reports() == [(1, True)]
    return LoadJob(2, placed(chunk_keys, 1), prefetch=1)


@pytest.mark.parametrize("call", ["fence", "scatter"])
def test_a_load_that_fails_gives_its_held_bytes_back(rank, saved, call):
    reader = rank()
    load = held(reader, saved[0])
    reader.device.before[call] = fail(RuntimeError())
    reader.transfers.load(load)
    assert reader.reports() == [(2, False)]
    assert reader.transfers.idle and not reader.leases_out()


def test_held_bytes_load_after_their_server_has_died():
    with node_server() as server:
        both, chunk_keys = Rank(server.open()), new_chunk_keys(8)
        both.transfers.save(SaveJob(0, placed(chunk_keys, 0))).step_computed()
        assert both.reports() == [(0, True)]
        expected, load = pages(both, placed(chunk_keys, 0)), held(both, chunk_keys)
        server.kill()
        both.transfers.load(load)
        assert both.reports() == [(2, True)]
        assert torch.equal(pages(both, load.chunks), expected)
        both.transfers.close()


def test_a_hold_that_is_released_while_it_is_fetched_keeps_nothing(rank, saved):
    reader, gate = rank(), Gate()
    reader.store.before["acquire"] = gate
    reader.transfers.prefetch(PrefetchJob(1, {0: saved[0]}))
    gate.wait_for()
    reader.transfers.release_prefetch(1)
    gate.open()
    assert [job for job, _ in reader.reports()] == [1]
    assert reader.transfers.idle
    assert reader.store.leases
    assert not reader.leases_out()


def test_a_layer_wise_load_does_not_wait_for_threads_that_a_slow_store_has_taken(rank, saved):
    chunk_keys, expected = saved
    reader, gate = rank(), Gate()
    load = held(reader, chunk_keys)
    reader.store.before["acquire"] = gate
    reader.transfers.prefetch(PrefetchJob(3, {0: chunk_keys}))
    gate.wait_for(2)
    loading = reader.transfers.load_layerwise(load, NAMES)
    for layer, name in enumerate(NAMES):
        assert not torch.equal(pages(reader, load.chunks)[layer], expected[layer])
        loading.wait(name)
        assert torch.equal(pages(reader, load.chunks)[layer], expected[layer])
    gate.open()
    assert sorted(reader.reports()) == [(2, True), (3, True)]


def test_a_layer_wise_load_whose_copy_fails_stops_the_step(rank, saved):
    reader = rank()
    load = held(reader, saved[0])
    reader.device.before["scatter"] = fail(RuntimeError(), after=1)
    with pytest.raises(KVPoolError, match="could not copy"):
        reader.transfers.load_layerwise(load, NAMES).wait(NAMES[-1])
    assert reader.reports() == [(2, False)]
