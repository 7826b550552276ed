"""Tracks what a directory holds and what to evict next, as one process knows it from the journal.

Any thread may call. A thread lock guards the memory and is held briefly, so a lookup never waits for a write.
Changes are made under a file lock, which one thread of one process holds at a time.
"""

import fcntl
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kvpool.errors import StoreError
from kvpool.eviction import EvictionPolicy
from kvpool.keys import CHUNK_KEY, NAMESPACE, Key, is_first_stage_and_shard, size_of
from kvpool_backends.disk.journal import DiskJournal, JournalEvent, JournalLostError

OBJECT_OVERHEAD = 4096 + 640
"""What an object takes beyond its payload, at most: header, rest of a block, directory entry and records."""
FIXED_OVERHEAD = 64 * 2**10
RECORDS_PER_OBJECT, SPARE_RECORDS = 6, 512
"""A journal with more records than this is compacted."""


class DirectoryLockedError(StoreError):
    """The directory's lock was not free in time."""

    def __init__(self) -> None:
        super().__init__("another process keeps the directory locked; it may be frozen")


class DiskIndex:
    """One process's view of a directory's objects, which it keeps current by reading the journal."""

    def __init__(self, directory: Path, capacity: int) -> None:
        self._lock_path = directory / "lock"
        self._journal = DiskJournal(directory / "journal")
        self._capacity = capacity - FIXED_OVERHEAD
        self._lock = threading.Lock()
        self._removed: deque[Key] = deque(maxlen=2**16)
        self._restart()

    def _restart(self) -> None:
        self.used = 0
        self._objects: dict[Key, bool] = {}
        """Whether each object is stored or only reserved, the least recently used first."""
        self._totals: dict[bytes, tuple[int, int]] = {}
        self._policy = EvictionPolicy(self._capacity, OBJECT_OVERHEAD)
        self._victims: OrderedDict[Key, None] = OrderedDict()
        """The policy's victims. Other processes choose their own, so these are evicted only for room."""

    def stored(self, keys: Sequence[Key]) -> list[bool]:
        with self._lock:
            self._catch_up()
            return [self._objects.get(key, False) for key in keys]

    def objects(self) -> dict[Key, bool]:
        with self._lock:
            self._catch_up()
            return self._objects.copy()

    def totals(self) -> dict[bytes, tuple[int, int]]:
        """Returns the number and the bytes of each namespace's stored objects."""
        with self._lock:
            self._catch_up()
            return self._totals.copy()

    def __contains__(self, key: Key) -> bool:
        return key in self._objects

    def take_removed(self) -> list[Key]:
        """Returns a key of each chunk that was dropped, as of the last read of the journal.

        It takes no lock, since a thread that holds the lock may hang on the disk.
        """
        keys = [self._removed.popleft() for _ in range(len(self._removed))]
        return list({key[CHUNK_KEY]: key for key in keys if key not in self}.values())

    def hide(self, keys: Sequence[Key]) -> None:
        """Stops this process from reporting these objects, for when the journal cannot be written."""
        with self._lock:
            self._mark(keys, stored=False)

    @contextmanager
    def locked(self, timeout: float) -> Iterator[None]:
        """Holds the directory's lock, which `record` and `keys_to_evict` need."""
        descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor, timeout)
            try:
                self.stored([])
            except JournalLostError:
                self._journal.replace([])
                self.stored([])
            yield
            if self._journal.records > RECORDS_PER_OBJECT * len(self._objects) + SPARE_RECORDS:
                self._compact()
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if the process has forked.
            os.close(descriptor)

    def record(self, event: JournalEvent, keys: Sequence[Key]) -> None:
        if keys:
            with self._lock:
                self._catch_up()
                self._journal.append(event, keys)
                self._catch_up()

    def keys_to_evict(self, more: int = 0) -> list[Key]:
        """Returns the keys of whole chunks to evict, to keep within the capacity or to free `more` bytes."""
        with self._lock:
            if more:
                self._victims.update(dict.fromkeys(self._policy.evict(more)))
            need = max(self.used - self._capacity, more)
            keys: list[Key] = []
            for key in self._victims:
                if need <= 0 and not (keys and key[CHUNK_KEY] == keys[-1][CHUNK_KEY]):
                    break
                keys.append(key)
                need -= _cost(key)
            return keys

    def close(self) -> None:
        with self._lock:
            self._journal.close()

    def _compact(self) -> None:
        """Replaces the journal with a summary of the present objects."""
        objects = self.objects()
        stored = [key for key, done in objects.items() if done]
        reserved = [key for key, done in objects.items() if not done]
        self._journal.replace([(JournalEvent.RESERVED, reserved), (JournalEvent.STORED, stored)])
        self.stored([])

    def _catch_up(self) -> None:
        for event, keys in self._journal.read_new():
            if event is JournalEvent.RESTART:
                self._restart()
            elif event is JournalEvent.DROPPED:
                self._on_dropped(keys)
            elif event is JournalEvent.READ:
                self._on_read([key for key in keys if key in self._objects])
            else:
                self._on_added(keys, event is JournalEvent.STORED)

    def _on_added(self, keys: Sequence[Key], stored: bool) -> None:
        new = [key for key in dict.fromkeys(keys) if key not in self._objects and size_of(key)]
        self.used += sum(map(_cost, new))
        self._objects.update(dict.fromkeys(new, False))
        if stored:
            self._mark(keys, stored=True)
        self._insert(new)

    def _on_read(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._objects[key] = self._objects.pop(key)
        self._insert([key for key in keys if self._victims.pop(key, False) is None])
        # The policy counts a reuse for each lookup that is followed by a load. Every rank reads, so only
        # the one with the first stage and shard stands for the request.
        self._policy.lookup([key for key in keys if is_first_stage_and_shard(key)])
        self._policy.touch(keys)

    def _on_dropped(self, keys: Sequence[Key]) -> None:
        self._mark(keys, stored=False)
        gone = [key for key in keys if self._objects.pop(key, None) is not None]
        self.used -= sum(map(_cost, gone))
        self._removed += gone
        self._policy.remove([key for key in gone if self._victims.pop(key, False) is not None])

    def _mark(self, keys: Sequence[Key], stored: bool) -> None:
        step = 1 if stored else -1
        for key in keys:
            if self._objects.get(key, stored) != stored:
                self._objects[key] = stored
                count, size = self._totals.pop(key[NAMESPACE], (0, 0))
                if count + step:
                    self._totals[key[NAMESPACE]] = count + step, size + step * size_of(key)

    def _insert(self, keys: Sequence[Key]) -> None:
        if keys:
            self._victims.update(dict.fromkeys(self._policy.insert(keys)))


def _cost(key: Key) -> int:
    return size_of(key) + OBJECT_OVERHEAD


def _lock(descriptor: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise DirectoryLockedError from None
            time.sleep(0.0005)
