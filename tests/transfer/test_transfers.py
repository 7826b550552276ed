import threading
from types import SimpleNamespace

import pytest
import torch

from kvpool.errors import KVPoolError, StoreError
from kvpool.layout import SKIP
from kvpool.transfer import LoadJob, PrefetchJob, SaveJob
from kvpool.transfer import worker as transfers
from kvpool.utils.threads import PriorityThreadPool
from tests.support.node_server import node_server
from tests.transfer.ranks import LAYERS, NAMES, PATIENCE, Gate, Rank, new_chunk_keys, pages, placed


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


def test_replicas_split_the_keys_when_saving_and_rotate_them_when_loading(rank):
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
    assert len({reader.keys_asked("acquire")[0] for reader in readers}) == 4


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


def test_a_job_past_its_deadline_starts_no_more_batches(rank, saved):
    reader = rank(threads=1, job_timeout=0.05)
    reader.store.before["acquire"] = lambda _: threading.Event().wait(0.06)
    reader.transfers.load(LoadJob(1, placed(saved[0], 1)))
    assert reader.reports() == [(1, False)]
    assert len(reader.store.calls["acquire"]) <= 1


@pytest.fixture
def clock(monkeypatch):
    """The jobs' clock, which moves only when a test adds to `now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("kvpool.transfer.progress.time", clock)
    return clock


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
    store_is_stalled.open()
    assert writer.reports() == [(0, True), (1, False)]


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


def test_a_save_gives_way_to_a_load(rank, saved, monkeypatch):
    monkeypatch.setattr(PriorityThreadPool, "GIVE_WAY_SECONDS", PATIENCE)
    both, gate = rank(), Gate()
    both.store.before["acquire"] = gate
    both.transfers.load(LoadJob(1, placed(saved[0][:1], 1)))
    gate.wait_for()
    both.transfers.save(SaveJob(2, placed(new_chunk_keys(1), 2))).step_computed()
    threading.Event().wait(0.05)
    assert not both.store.calls["reserve"]
    gate.open()
    assert both.reports() == [(1, True), (2, True)]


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
