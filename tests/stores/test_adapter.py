"""What the adapter adds to any backend: verification, deadlines, the breaker and the staging memory."""

import ctypes
import itertools
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.errors import BuffersInUseError, StoreBusyError, StoreError
from kvpool.remote import RemoteStore, bad_objects, breaker, supervisor
from kvpool.remote.staging import StagingAllocator
from kvpool.testing import eventually, load, make_keys, payload_of, save
from kvpool.utils.log import RateLimitedLogger
from tests.stores.conftest import counted, works
from tests.stores.memory import Memory


def refuse():
    raise ConnectionRefusedError("refused")


def flipped(value, at):
    return value[:at] + bytes([value[at] ^ 1]) + value[at + 1 :]


DAMAGE = {
    "payload bit": lambda value, _: flipped(value, 500),
    "last bit": lambda value, _: flipped(value, len(value) - 1),
    "version": lambda value, _: flipped(value, 7),
    "truncated": lambda value, _: value[:-1],
    "extended": lambda value, _: value + b"\0",
    "zeroed": lambda value, _: bytes(len(value)),
    "misplaced": lambda _, other: other,
    "another's payload": lambda value, other: value[:64] + other[64:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_object_is_a_miss_and_is_counted_and_replaced(adapted, damage):
    store, keys = adapted(backend := Memory()), make_keys(3)
    save(store, keys)
    assert all(load(store, keys))  # Leaves the right bytes in the staging memory.
    backend.values[keys[1]] = damage(backend.values[keys[1]], backend.values[keys[0]])
    assert load(store, keys) == [True, False, True]
    assert counted(backend.client.stats, "checksum_rejections") == 1
    assert store.exists(keys) == b"\1\0\1"
    assert save(store, keys) == 1
    assert all(load(store, keys))


def test_an_object_that_does_not_read_is_tried_twice_passed_over_for_a_while_and_kept(adapted, monkeypatch):
    store, keys = adapted(backend := Memory()), make_keys(2)
    save(store, keys)
    backend.unreadable.add(keys[0])
    assert load(store, keys) == [False, True]
    assert backend.calls.count("get") == 2
    assert store.exists(keys) == b"\0\1"
    monkeypatch.setattr(bad_objects, "UNREADABLE_SECONDS", 0)
    assert store.exists(keys) == b"\1\1"
    assert save(store, keys) == 1
    assert "remove" not in backend.calls
    backend.unreadable.clear()
    assert all(load(store, keys))


def test_an_object_in_a_call_that_raised_is_written_again_and_not_removed(adapted):
    store, keys = adapted(backend := Memory()), make_keys(2)
    save(store, keys)
    backend.before["get"] = refuse
    with pytest.raises(StoreError):
        load(store, keys)
    assert eventually(lambda: save(store, keys)) == 2
    assert save(store, keys) == 0 and "remove" not in backend.calls


def test_a_busy_store_fails_the_call_and_keeps_its_connection(adapted):
    def throttle():
        raise StoreBusyError("it asks for fewer requests")

    store, keys = adapted(backend := Memory()), make_keys(2)
    backend.before["put"] = throttle
    for _ in range(2 * breaker.ERRORS_TO_OPEN):
        with pytest.raises(StoreError, match="failed in put: it asks for fewer requests"):
            save(store, keys)
    assert "disconnect" not in backend.calls and store.staging.free_bytes == store.staging.size
    backend.before.clear()
    assert save(store, keys) == 2


def test_a_bad_object_that_could_not_be_removed_is_replaced_by_the_next_save(adapted):
    store, keys = adapted(backend := Memory()), make_keys(1)
    save(store, keys)
    backend.values[keys[0]] = flipped(backend.values[keys[0]], 100)
    backend.before["remove"] = refuse
    assert load(store, keys) == [False]
    backend.before.clear()
    assert eventually(lambda: save(store, keys)) == 1
    assert load(store, keys) == [True]
    assert save(store, keys) == 0


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("exported", [True, False], ids=["its C function", "through Python"])
def test_the_checksum_is_the_xxhash_librarys(exported, monkeypatch):
    if not exported:
        monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    header = runpy.run_module("kvpool.remote.header", run_name="copy")
    for size in 1, 80, 193, 5000, 2**18:
        (key,) = make_keys(1, size)
        header["seal"](key, stored := memoryview(bytearray(64) + payload_of(key)))
        assert stored[8:16] == xxhash.xxh3_64_digest(key + payload_of(key)) and header["is_intact"](
            key, stored
        )


@pytest.mark.slow
def test_a_process_ends_cleanly_while_a_thread_is_in_native_code():
    program = """
import threading, time
from kvpool.remote.header import seal
from kvpool.testing.objects import make_keys
(key,), stored = make_keys(1, 2**20), memoryview(bytearray(64 + 2**20))
for _ in range(4):
    threading.Thread(target=lambda: any(seal(key, stored) for _ in iter(int, 1)), daemon=True).start()
time.sleep(0.1)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_lone_error_fails_one_call_and_leaves_the_breaker_shut(adapted):
    store = adapted(backend := Memory())
    backend.before["exists"] = lambda: backend.before.clear() or 1 / 0
    with pytest.raises(StoreError, match="failed in exists: ZeroDivisionError"):
        store.exists(make_keys(1))
    assert works(store)
    assert backend.calls[:4] == ["connect", "exists", "disconnect", "connect"]


def test_too_few_results_are_an_error(adapted):
    store = adapted(backend := Memory())
    backend.exists = lambda keys: [True]
    with pytest.raises(StoreError, match="1 results for 2 keys"):
        store.exists(make_keys(2))


@pytest.fixture
def outages(caplog, monkeypatch):
    """The log, with no outage of an earlier test remembered."""
    monkeypatch.setattr(breaker, "log", RateLimitedLogger(breaker.__name__))
    return caplog


def test_the_outages_of_two_stores_are_both_logged(adapted, outages):
    for name in ("first", "second"):
        backend = Memory()
        backend.name, backend.before["connect"] = name, refuse
        adapted(backend)
        assert outages.text.count(f"The {name} store is unavailable") == 1


def test_a_store_that_is_down_is_not_called_is_logged_once_and_is_found_again(adapted, outages):
    backend = Memory()
    backend.before["connect"] = refuse
    store = adapted(backend)
    for _ in range(50):
        with pytest.raises(StoreError, match="unavailable: refused"):
            load(store, make_keys(1))
    eventually(lambda: backend.calls.count("connect") > 2)
    assert "get" not in backend.calls and outages.text.count("is unavailable") == 1
    assert "refused" in store.info().warnings[0]
    stats = backend.client.stats.take()
    assert (stats["counters"]["store_errors"], stats["gauges"]["breaker_open"]) == ({"get": 50}, {"": 1})
    backend.before.clear()
    eventually(lambda: works(store))
    assert backend.client.stats.take()["gauges"]["breaker_open"] == {"": 0}
    assert store.staging.free_bytes == store.staging.size


def test_a_late_read_lands_in_memory_that_nobody_else_has_leased(adapted, gate):
    store = adapted(backend := Memory(timeout=0.3))
    late, other = make_keys(2, 2**17), make_keys(2, 2**17)
    eventually(lambda: save(store, late + other) == 0)
    backend.before["get"] = gate.wait
    with pytest.raises(StoreError, match=r"no answer within 0\.3 s"):
        store.acquire(late)
    backend.before.clear()
    lease = eventually(lambda: store.acquire(other))
    free = store.staging.free_bytes
    gate.set()
    eventually(lambda: store.staging.free_bytes > free)
    assert [lease.view(index).tobytes() for index in range(2)] == list(map(payload_of, other))
    store.release(lease)
    eventually(lambda: store.staging.free_bytes == store.staging.size)


def test_the_buffer_of_a_failed_call_is_not_reused_until_its_client_is_shut(adapted, gate):
    store = adapted(backend := Memory())
    backend.before = {"put": refuse, "disconnect": gate.wait}
    with pytest.raises(StoreError):
        save(store, make_keys(1))
    eventually(lambda: "disconnect" in backend.calls)
    assert store.staging.free_bytes < store.staging.size
    gate.set()
    eventually(lambda: store.staging.free_bytes == store.staging.size)


def test_a_disconnect_that_raises_still_frees_the_buffers(adapted):
    store = adapted(backend := Memory())
    backend.before = {"put": refuse, "disconnect": refuse}
    with pytest.raises(StoreError):
        save(store, make_keys(1))
    eventually(lambda: store.staging.free_bytes == store.staging.size, timeout=10)
    del backend.before["put"]
    assert works(store)


def still_writing():
    raise BuffersInUseError("a transfer is still under way")


def test_buffers_in_use_stay_quarantined_and_the_breaker_open_until_disconnect_succeeds(adapted):
    store = adapted(backend := Memory())
    backend.before = {"put": refuse, "disconnect": still_writing}
    with pytest.raises(StoreError):
        save(store, make_keys(1))
    eventually(lambda: backend.calls.count("disconnect") > 2, timeout=10)
    assert store.staging.free_bytes < store.staging.size and backend.calls.count("connect") == 1
    assert backend.client.stats.take()["gauges"]["breaker_open"] == {"": 1}
    with pytest.raises(StoreError, match="unavailable: a transfer is still under way"):
        store.exists(make_keys(1))
    backend.before.clear()
    eventually(lambda: works(store))
    assert store.staging.free_bytes == store.staging.size


def test_closing_closes_the_backend_but_never_unmaps_buffers_in_use():
    store = RemoteStore(backend := Memory())
    backend.before = {"put": refuse, "disconnect": still_writing}
    backend.close = (closed := threading.Event()).set
    with pytest.raises(StoreError):
        save(store, make_keys(1))
    store.close()
    assert closed.wait(10) and len(store.staging.arena.memory) == store.staging.size


def test_a_lookup_passes_stuck_writes_and_a_read_passes_waiting_ones(adapted):
    backend, turn = Memory(), threading.Semaphore(0)
    backend.concurrency, backend.before["put"] = 1, turn.acquire
    store = adapted(backend)
    with ThreadPoolExecutor(3) as threads:
        threads.submit(save, store, make_keys(1))
        eventually(lambda: "put" in backend.calls)
        threads.submit(save, store, make_keys(1))
        threads.submit(load, store, make_keys(1))
        try:
            eventually(
                lambda: len(store.supervisor._turns.waiting) == 2 and backend.calls.count("exists") == 2
            )
            assert store.exists(make_keys(1)) == b"\0"
        finally:
            turn.release(2)
    assert [call for call in backend.calls if call in ("put", "get")] == ["put", "get", "put"]


def test_closing_does_not_wait_for_a_backend_that_hangs(gate, monkeypatch):
    monkeypatch.setattr(supervisor, "CLOSE_SECONDS", 0.1)
    store = RemoteStore(backend := Memory())
    backend.before["disconnect"] = gate.wait
    store.close()
    with pytest.raises(StoreError, match="closed"):
        store.exists(make_keys(1))


def test_an_object_larger_than_the_staging_memory_names_a_size_that_works(adapted):
    with pytest.raises(StoreError, match="Set staging_memory to 8MiB"):
        save(adapted(Memory()), make_keys(1, 3 * 2**20))
    store, keys = adapted(Memory(staging_memory="8MiB")), make_keys(1, 3 * 2**20)
    assert save(store, keys) == 1 and load(store, keys) == [True]


TAKE = st.tuples(st.lists(st.integers(1, 2**18) | st.just(2**17 + 64), min_size=1, max_size=3), st.booleans())


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(TAKE | st.integers(0, 50), max_size=40))
def test_rooms_never_overlap_and_writes_leave_the_reads_their_half(steps):
    staging, rooms = StagingAllocator(2**21, 0), []
    for step in steps:
        if isinstance(step, int):
            if rooms:
                staging.release(rooms.pop(step % len(rooms))[0])
        elif room := staging.allocate(*step, timeout=0):
            assert not room.for_writing or min(room.starts) >= staging.half
            sizes = [size + (-size % 4096 if size >= 2**17 else 0) for size in step[0]]
            assert not any(at % 4096 for at, size in zip(room.starts, step[0], strict=True) if size >= 2**17)
            rooms.append((room, sizes))
        spans = sorted(span for room, sizes in rooms for span in zip(room.starts, sizes, strict=True))
        ends = itertools.pairwise([*spans, (staging.size, 0)])
        assert all(start % 64 == 0 and start + size <= after for (start, size), (after, _) in ends)
        assert staging.free_bytes + sum(room.size for room, _ in rooms) == staging.size
    for room, _ in rooms:
        staging.release(room)
    whole = staging.allocate([staging.size], False, 0)
    assert whole
    staging.release(whole)
    staging.close()
