"""Slow is not dead: the adapter's batches, deadlines and turns, on a clock that the test moves."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from kvpool.errors import StoreError
from kvpool.keys import size_of
from kvpool.remote import breaker, deadline
from kvpool.remote.staging import StagingAllocator
from kvpool.remote.turns import CallKind, TurnQueue
from kvpool.testing import eventually, load, make_keys, save
from kvpool.utils import pace
from tests.stores.memory import Memory

KIB, MIB = 2**10, 2**20
TIMEOUT = 32
READ, WRITE = CallKind.READ, CallKind.WRITE


class Clock:
    """The time of the paces, the deadlines and the breaker."""

    def __init__(self):
        self.now, self.calls_awaited, self._looks = 0.0, [], Counter()

    def wait(self, futures, _):
        """In place of a deadline's pause between two looks at its call."""
        self._looks.update(futures)
        return wait(futures, 0.001)

    def advance(self, seconds):
        """Moves on, and returns once each caller has had a whole look at the new time, or has left."""
        self.now += seconds
        for call in list(self.calls_awaited):
            enough = self._looks[call.result] + 2
            while call in self.calls_awaited and not call.result.done() and self._looks[call.result] < enough:
                time.sleep(0.001)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (pace, deadline, breaker):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(deadline, "wait", clock.wait)
    return clock


class Link(Memory):
    """Takes `seconds_per_mib` for the objects that it moves, and `seconds_per_key` in other calls."""

    def __init__(self, clock, **settings):
        super().__init__(timeout=TIMEOUT, staging_memory="20MiB", **settings)
        self.clock, self.batches = clock, []
        self.seconds_per_mib = self.seconds_per_key = 0

    def _pass(self, seconds):
        if seconds:
            self.clock.advance(seconds)

    def _count(self, method, keys):
        self.batches.append((method, len(keys)))

    def sizes(self, method):
        """The number of keys in each call of this method since the last look."""
        batches, self.batches = self.batches, []
        return [count for name, count in batches if name == method]

    def exists(self, keys):
        self._count("exists", keys)
        self._pass(self.seconds_per_key * len(keys))
        return super().exists(keys)

    def remove(self, keys):
        self._count("remove", keys)
        self._pass(self.seconds_per_key * len(keys))
        super().remove(keys)

    def put(self, keys, buffers):
        self._count("put", keys)
        self._pass(self.seconds_per_mib * sum(map(size_of, keys)) / MIB)
        return super().put(keys, buffers)

    def get(self, keys, buffers):
        self._count("get", keys)
        return super().get(keys, buffers)

    def _read(self, key, buffer):
        self._pass(self.seconds_per_mib * size_of(key) / MIB * (key in self.values))
        return super()._read(key, buffer)


@pytest.fixture
def link(clock):
    return Link(clock)


@pytest.fixture
def store(adapted, link, clock):
    store = adapted(link)
    store.trips, store.probes = [], []
    supervisor = store.supervisor
    clock.calls_awaited = supervisor._awaited
    trip, probe = supervisor._breaker.trip, supervisor._probe
    supervisor._breaker.trip = lambda problem: (store.trips.append(problem), trip(problem))
    supervisor._probe = lambda keys: store.probes.append(probe(keys)) or store.probes[-1]
    return store


@pytest.fixture
def threads(gate):
    with ThreadPoolExecutor(4) as threads:
        yield threads
        gate.set()


def prompt():
    return make_keys(32, 128 * KIB)


def warmed(store, link):
    """Returns stored keys, after a fast link has let the batches grow."""
    keys = prompt()
    assert save(store, keys) == 32 and all(load(store, keys))
    link.batches.clear()
    link.calls.clear()
    return keys


def hang(link, method, gate, threads, work):
    """Starts `work`, and returns its future once a call of `method` hangs in it."""
    entered = threading.Event()
    link.before[method] = lambda: (link.before.pop(method), entered.set(), gate.wait())
    future = threads.submit(work)
    assert entered.wait(60)
    return future


def outlast_timeout(store, clock, is_answered=True):
    """Lets `timeout` pass over a silent call, and in between lets it ask whether the store answers."""
    probes = len(store.probes)
    clock.now += TIMEOUT / 2
    eventually(lambda: len(store.probes) > probes and (store.probes[-1].done() or not is_answered))
    clock.advance(0)
    clock.now += TIMEOUT / 2


def test_a_slow_link_passes_the_first_save_and_load_however_long_they_take(store, link, clock):
    link.seconds_per_mib, keys = TIMEOUT / 2, prompt()
    assert save(store, keys) == 32 and all(load(store, keys))
    assert clock.now == 4 * TIMEOUT and not store.trips


def test_a_fast_link_has_whole_batches_from_the_second_lease_on(store, link):
    keys = warmed(store, link)
    assert all(load(store, keys)) and link.sizes("get") == [32]
    assert save(store, prompt()) == 32 and link.sizes("put") == [32]


def test_misses_do_not_pass_for_a_fast_link(store, link):
    link.seconds_per_mib, keys = TIMEOUT / 2, make_keys(8, 128 * KIB)
    save(store, keys)
    assert not any(load(store, prompt())) and link.sizes("get")
    assert all(load(store, keys)) and link.sizes("get")[0] == 2


def test_a_whole_batch_is_read_to_its_end_on_a_link_that_turns_slow(store, link):
    keys = warmed(store, link)
    link.seconds_per_mib = TIMEOUT
    assert all(load(store, keys)) and link.sizes("get") == [32]
    assert all(load(store, keys[:8])) and link.sizes("get") == [2] * 4
    assert not store.trips


@pytest.mark.parametrize("method", ["get", "put"])
def test_a_large_silent_call_is_lost_alone_while_the_store_answers(store, link, clock, gate, threads, method):
    keys = warmed(store, link)

    def move():
        return sum(load(store, keys)) if method == "get" else save(store, prompt())

    lost = hang(link, method, gate, threads, move)
    outlast_timeout(store, clock)
    assert "no answer" in str(lost.exception())
    link.batches.clear()
    assert move() == 32 and link.sizes(method)[0] == 2
    assert save(store, keys) == 0 and not store.trips


def test_a_frozen_store_opens_the_breaker_at_the_first_timeout(store, link, clock, gate, threads):
    keys = warmed(store, link)
    link.before["exists"] = gate.wait
    lost = hang(link, "get", gate, threads, lambda: load(store, keys))
    outlast_timeout(store, clock, is_answered=False)
    assert "no answer" in str(lost.exception()) and len(store.trips) == 1


def test_one_large_object_has_more_time_to_be_written_while_the_store_answers(
    store, link, clock, gate, threads
):
    saving = hang(link, "put", gate, threads, lambda: save(store, make_keys(1, 2 * MIB)))
    outlast_timeout(store, clock)
    clock.advance(2 * TIMEOUT)
    assert not saving.done()
    clock.now += TIMEOUT
    assert "no answer" in str(saving.exception()) and store.trips


def test_a_load_that_is_broken_off_for_another_calls_fault_is_made_again(store, link, threads):
    keys, entered, shut = warmed(store, link), threading.Event(), threading.Event()

    def broken_off():
        del link.before["get"]
        entered.set()
        shut.wait()
        raise ConnectionResetError

    link.before = {"get": broken_off, "put": lambda: 1 / 0, "disconnect": shut.set}
    loading = threads.submit(load, store, keys)
    assert entered.wait(60)
    with pytest.raises(StoreError):
        save(store, prompt())
    assert all(loading.result()) and save(store, keys) == 0


def test_a_call_behind_one_that_makes_progress_keeps_its_deadline(store, link, clock, gate, threads):
    keys, slow = warmed(store, link), threading.Event()
    ahead = hang(link, "get", slow, threads, lambda: load(store, keys[:16]))
    behind = hang(link, "get", gate, threads, lambda: load(store, keys[16:17]))
    link.seconds_per_mib = TIMEOUT
    slow.set()
    assert all(ahead.result()) and clock.now == 2 * TIMEOUT
    gate.set()
    assert behind.result() == [True]


def test_reads_that_keep_stalling_are_tried_ever_more_rarely_and_recover(store, link, clock):
    keys = warmed(store, link)[:1]
    shut = threading.Semaphore(0)
    link.before = {"get": lambda: (clock.advance(TIMEOUT), shut.acquire()), "disconnect": shut.release}
    tried = []
    for request in range(12):  # One comes a `timeout` after the last has ended.
        eventually(lambda: store.exists(keys) and save(store, make_keys(1)))
        with pytest.raises(StoreError, match=r"no answer|reads keep stalling"):
            load(store, keys)
        tried += [request] * len(link.sizes("get"))
        clock.now += TIMEOUT
    assert tried == [0, 1, 3, 7]
    assert link.client.stats.take()["gauges"]["breaker_open"] == {"": 1}
    link.before.clear()
    clock.now += breaker.LONGEST_SUSPENSION_TIMEOUTS * TIMEOUT
    assert load(store, keys) == [True] and link.client.stats.take()["gauges"]["breaker_open"] == {"": 0}


def test_very_many_keys_are_looked_up_and_removed_however_long_that_takes(store, link, clock):
    keys = make_keys(2**17, 8)
    save(store, keys[::1000])
    link.seconds_per_key = 2 * TIMEOUT / len(keys)
    assert store.exists(keys) == bytes(index % 1000 == 0 for index in range(len(keys)))
    store.remove(keys)
    assert not link.values and clock.now == 4 * TIMEOUT


def start(turns, *kinds):
    """Has calls of these kinds wait, and starts all that may. Returns the kinds that started."""
    started = []
    for kind in kinds:
        turns.join(kind)
    while due := [turn for turn in turns.waiting if turns.is_due(turn, may_keep_places=True)]:
        turns.leave(due[0])
        turns.start(due[0].kind)
        started.append(due[0].kind)
    return started


@pytest.mark.parametrize("concurrency", [1, 2, 4])
@pytest.mark.parametrize(("busy", "other"), [(READ, WRITE), (WRITE, READ)])
def test_a_direction_with_a_long_queue_gets_half_of_the_turns(concurrency, busy, other):
    turns = TurnQueue(concurrency)
    started = start(turns, *[busy] * 50)
    assert started == [busy] * concurrency and not start(turns, *[other] * 50)
    for oldest in range(40):
        turns.end(started[oldest])
        started += start(turns)
        assert len(started) - oldest - 1 == concurrency
    assert started[concurrency:].count(other) == 20


def test_places_are_kept_for_a_direction_between_its_calls_but_not_for_ever():
    turns = TurnQueue(4)
    assert start(turns, WRITE, WRITE) + start(turns, *[READ] * 20) == [WRITE, WRITE, READ, READ]
    turns.end(WRITE)
    assert start(turns) == [] and start(turns, WRITE) == [WRITE]
    turns.end(WRITE), turns.end(WRITE)
    reads = 2
    for _ in range(8):
        turns.end(READ)
        reads += len(start(turns)) - 1
    assert reads == 4


def test_a_call_that_was_given_up_on_still_counts_against_concurrency(adapted, gate):
    backend = Memory(timeout=0.1)
    backend.concurrency, backend.before["get"] = 1, gate.wait
    store = adapted(backend)
    while "get" not in backend.calls or "given up" not in store.supervisor.problem:
        with pytest.raises(StoreError):
            load(store, make_keys(1))
        eventually(lambda: store.supervisor.up)
    assert backend.calls.count("get") == 1
    gate.set()
    assert eventually(lambda: load(store, make_keys(1))) == [False]


@pytest.mark.parametrize("scarce", ["turns", "staging"])
def test_a_wait_behind_a_transfer_under_way_fails_no_call(adapted, clock, gate, threads, scarce):
    # The clock of the transfer's deadline stands still, while the waiting call's runs.
    backend = Memory(timeout=0.2)
    backend.concurrency = 1 if scarce == "turns" else 2
    store, keys = adapted(backend), make_keys(6, 128 * KIB)
    eventually(lambda: save(store, keys) == 0)
    ahead = hang(backend, "get", gate, threads, lambda: load(store, keys + make_keys(6, 128 * KIB)))
    behind = threads.submit(load, store, keys if scarce == "staging" else keys[:1])
    assert not wait([behind], 0.6).done
    gate.set()
    assert sum(ahead.result()) == 6 and all(behind.result())


def test_a_wait_for_staging_memory_that_nothing_will_free_ends():
    staging = StagingAllocator(2 * MIB, 0)
    leased = staging.allocate([staging.size], False, 0)
    assert staging.allocate([1], False, 0.01) is None
    staging.release(leased)
    staging.close()
