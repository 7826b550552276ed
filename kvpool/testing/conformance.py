"""What the rest of kvpool relies on in a store, as tests.

They write under 64 MiB each, only in namespaces of their own, and remove those afterwards.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from kvpool.config import Settings
from kvpool.errors import KVPoolError, UnsupportedError
from kvpool.keys import AFTER_NAMESPACE, CHUNK, NAMESPACE_BYTES, make_chunk_key, make_shard_suffix
from kvpool.store import MISSING, PRESENT, Role, Store, StoreContext, open_store
from kvpool.testing.objects import eventually, load, make_keys, payload_of, save

Opener = Callable[..., Store]


class StoreConformance:
    """The tests that every store must pass.

    Subclass it, and give `settings` in the YAML's shape, as an attribute or a fixture.
    """

    @pytest.fixture
    def connect(self, request: pytest.FixtureRequest) -> Iterator[Opener]:
        """Opens a client of the store, which is closed after the test."""
        given = getattr(self, "settings", None)
        if not isinstance(given, Mapping):
            given = request.getfixturevalue("settings")
        settings = Settings.of({"timeout": 30, "staging_memory": "64MiB", **given})
        with ExitStack() as stack:

            def connect(role: Role = Role.WORKER) -> Store:
                store = open_store(StoreContext(settings, role))
                stack.callback(store.close)
                eventually(lambda: store.exists(make_keys(1)))
                return store

            yield connect

    @pytest.fixture
    def store(self, connect: Opener) -> Store:
        return connect()

    @pytest.fixture
    def namespace(self, store: Store) -> Iterator[bytes]:
        namespace = os.urandom(NAMESPACE_BYTES)
        yield namespace
        with suppress(KVPoolError):
            store.clear(namespace)

    def test_objects_of_any_size_come_back_exactly(self, store: Store, namespace: bytes) -> None:
        sizes = (1, 63, 64, 65, 300, 4096, 65537, 2**20 + 1, 12 * 2**20)
        keys = [key for size in sizes for key in make_keys(1, size, namespace)]
        assert not any(store.exists(keys))
        assert save(store, keys) == len(keys)
        assert all(0 < found <= len(store.tiers) for found in store.exists(keys))
        assert all(load(store, keys))

    def test_answers_follow_the_order_of_the_keys(self, store: Store, namespace: bytes) -> None:
        keys = make_keys(3000, 300, namespace)
        save(store, keys[::3])
        expected = [index % 3 == 0 for index in range(len(keys))]
        assert list(map(bool, store.exists(keys))) == expected
        assert load(store, keys[::-1]) == expected[::-1]

    def test_a_call_with_no_keys_does_nothing(self, store: Store) -> None:
        assert store.exists([]) == b""
        assert save(store, []) == 0
        assert load(store, []) == []
        store.remove([])

    def test_every_part_of_a_key_tells_objects_apart(self, store: Store, namespace: bytes) -> None:
        chunk_key = namespace + b"\0\xff/*\r\n {}." * 2 + bytes(8)
        key = chunk_key + make_shard_suffix(100)
        others = [chunk_key + make_shard_suffix(100, **{field: 1}) for field in ("stage", "section", "shard")]
        others += [
            chunk_key + make_shard_suffix(101),
            make_chunk_key(namespace, key[CHUNK][:-1] + b"?") + make_shard_suffix(100),
            os.urandom(NAMESPACE_BYTES) + key[AFTER_NAMESPACE],
        ]
        save(store, [key])
        assert load(store, [key, *others]) == [True] + [False] * len(others)

    def test_room_is_lent_only_for_what_the_store_lacks(self, store: Store, namespace: bytes) -> None:
        keys = make_keys(4, 1000, namespace)
        save(store, keys[:2])
        lease = store.reserve(keys)
        assert lease.offsets[:2].tolist() == [PRESENT, PRESENT]
        assert all(offset >= 0 and (lease.arena.address + offset) % 64 == 0 for offset in lease.offsets[2:])
        store.release(lease)

    def test_an_object_is_invisible_until_committed(self, store: Store, namespace: bytes) -> None:
        keys = make_keys(2, 1000, namespace)
        lease = store.reserve(keys)
        assert not any(store.exists(keys)) and not any(load(store, keys))
        store.release(lease)
        store.release(lease)
        assert not any(store.exists(keys))
        assert save(store, keys) == 2

    def test_a_missing_object_leaves_the_loan_incomplete(self, store: Store, namespace: bytes) -> None:
        keys = make_keys(2, 1000, namespace)
        save(store, keys[:1])
        lease = store.acquire(keys)
        assert lease.offsets[1] == MISSING and not lease.complete
        store.release(lease)

    def test_lent_bytes_stay_as_they_are(self, store: Store, namespace: bytes) -> None:
        keys = make_keys(4, 2**18, namespace)
        save(store, keys)
        lease = store.acquire(keys)
        store.remove(keys)
        for _ in range(4):
            others = make_keys(4, 2**18, namespace)
            save(store, others)
            assert all(load(store, others))
        assert all(lease.view(index).tobytes() == payload_of(key) for index, key in enumerate(keys))
        store.release(lease)

    def test_a_removed_object_is_gone_and_can_be_saved_again(self, store: Store, namespace: bytes) -> None:
        keys = make_keys(3, 1000, namespace)
        save(store, keys)
        assert all(store.exists(keys))
        store.remove([keys[2], *make_keys(1, 1000, namespace)])
        assert list(map(bool, store.exists(keys))) == load(store, keys) == [True, True, False]
        assert save(store, keys) == 1
        assert all(load(store, keys))

    def test_clear_removes_one_namespace(self, store: Store, namespace: bytes) -> None:
        other = os.urandom(NAMESPACE_BYTES)
        kept, dropped = make_keys(3, 1000, namespace), make_keys(5, 1000, other)
        save(store, kept)
        save(store, dropped)
        assert all(store.exists(dropped))
        try:
            assert store.clear(other) == len(dropped)
        except UnsupportedError:
            store.remove(dropped)
        assert not any(store.exists(dropped))
        assert all(load(store, kept))

    def test_clients_see_each_other(self, store: Store, connect: Opener, namespace: bytes) -> None:
        scheduler = connect(Role.LOOKUP)
        keys, record = make_keys(4, 2**16, namespace, shards=2), make_keys(1, 500, namespace)
        save(store, keys)
        save(scheduler, record)
        eventually(lambda: all(scheduler.exists(keys)) and all(store.exists(record)))
        assert all(load(scheduler, keys[:1])) and all(load(store, record))
        assert scheduler.info().place == store.info().place

    def test_threads_may_share_a_client_and_race_for_keys(self, store: Store, namespace: bytes) -> None:
        shared = make_keys(8, 2**16, namespace)

        def work(_: int) -> None:
            for _ in range(5):
                own = make_keys(4, 30000, namespace)
                save(store, shared)
                save(store, own)
                load(store, shared)
                assert all(load(store, own))

        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, range(6)))
        assert all(load(store, shared))

    def test_loans_that_end_free_their_memory(self, store: Store, namespace: bytes) -> None:
        keys = make_keys(4, min(store.loan_bytes, 2**24) // 4, namespace)
        for _ in range(20):
            lease = store.reserve(keys)
            assert lease.complete
            store.release(lease)
        save(store, keys)
        for _ in range(6):
            lease = store.acquire(keys)
            assert lease.complete
            store.release(lease)

    def test_it_describes_itself_and_closes_twice(self, store: Store) -> None:
        assert store.info().description and "\n" not in store.info().description
        assert store.tiers and 0 < store.batch_bytes <= store.loan_bytes
        assert isinstance(json.loads(json.dumps(store.status())), dict)
        store.close()
        store.close()
