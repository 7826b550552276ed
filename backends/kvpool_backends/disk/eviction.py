"""Keeps a pool within its capacity.

Each process that must evict replays the journals into an `EvictionPolicy` of its own, so all choose nearly
the same victims. In a large pool that takes long, so it starts in the background once that is nearly full.
One thread at a time evicts or replays.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from itertools import pairwise

import numpy as np

from kvpool.eviction import EvictionPolicy
from kvpool.keys import CHUNK_KEY, MAX_BATCH_OBJECTS, NAMESPACE, Key, size_of, stage_and_shard
from kvpool.utils.threads import completed, run_in_thread
from kvpool_backends.disk.capacity import DiskCapacity
from kvpool_backends.disk.directories import PoolDirectories
from kvpool_backends.disk.index import OBJECT_OVERHEAD, DiskIndex
from kvpool_backends.disk.journal import DiskJournal, JournalLostError
from kvpool_backends.disk.records import (
    BATCH_GAP,
    JournalEvent,
    Records,
    are_erasure_logs,
    are_probes,
    is_any,
    join,
    keys_of,
)

NEARLY_FULL = 0.9
PREPARE_SECONDS = 1.0
"""How often the replay of a nearly full pool is brought up to date, and how long it keeps the lock."""
_SEEN_BY_POLICY = set(JournalEvent) - {JournalEvent.NONE, JournalEvent.COMMITTED, JournalEvent.TAIL}


class DiskEvictor:
    """Drops the policy's victims while the pool is over its capacity."""

    def __init__(self, directories: PoolDirectories, capacity: DiskCapacity) -> None:
        self._directories = directories
        self._capacity = capacity
        self._lock = threading.Lock()
        self._replay: _JournalReplay | None = None
        self._preparing: Future[None] = completed(None)
        self._prepare_at = 0.0
        self._is_closed = False

    def excess(self, slack: int = 0) -> int:
        """Returns by how many bytes the pool is over its capacity and `slack`."""
        if self._directories.used <= self._capacity.for_objects + slack:
            return 0
        self._capacity.refresh()
        allowed = self._capacity.for_objects + slack + self._directories.probe_bytes
        return max(self._directories.used - allowed, 0)

    def prepare_if_due(self) -> None:
        """Starts the replay for a pool that is nearly full, so that no save has to wait for it."""
        is_due = time.monotonic() >= self._prepare_at and self._preparing.done()
        if is_due and self._directories.used > NEARLY_FULL * self._capacity.for_objects:
            self._prepare_at = time.monotonic() + PREPARE_SECONDS
            self._preparing = run_in_thread(self._prepare, "disk-policy")

    def make_room(self, seconds: float, more: int = 0) -> bool:
        """Evicts whole chunks to keep within the capacity, and to free at least `more` bytes.

        The first call on a large pool can take long. So it returns False after about `seconds`, and the next
        call goes on.
        """
        deadline = time.monotonic() + seconds
        if not self._lock.acquire(timeout=seconds):
            return False
        try:
            while more > 0 or self.excess():
                if not (replay := self._caught_up(deadline)):
                    return False
                self._directories.catch_up()
                if not (victims := replay.next_victims(max(self.excess(), more))):
                    break
                self._directories.evict(victims)
                replay.forget(victims)
                more -= sum(map(_cost, victims))
                if time.monotonic() > deadline:
                    return False
            return True
        finally:
            self._lock.release()

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            self._discard_replay()

    def _prepare(self) -> None:
        while True:
            with self._lock:
                if self._is_closed or self._caught_up(time.monotonic() + PREPARE_SECONDS):
                    return

    def _caught_up(self, deadline: float) -> "_JournalReplay | None":
        """Returns the replay, unless time ran out before the ends of the journals."""
        while True:
            basis = [each for each in self._directories.all if each.is_writable], self._capacity.for_objects
            if self._replay is None or self._replay.basis != basis:
                self._discard_replay()
                self._replay = _JournalReplay(*basis)
            try:
                return self._replay if self._replay.advance(deadline) else None
            except (JournalLostError, OSError):
                self._discard_replay()
                self._directories.catch_up()  # This leaves out a drive that has failed.
                if time.monotonic() > deadline:
                    return None

    def _discard_replay(self) -> None:
        if self._replay:
            self._replay.close()
        self._replay = None


class _JournalReplay:
    """A policy that has seen what the journals say, in the order in which it happened."""

    def __init__(self, directories: list[DiskIndex], capacity: int) -> None:
        self.basis = directories, capacity
        self._readers = [each.journal.new_reader() for each in directories]
        self._policy = EvictionPolicy(capacity, OBJECT_OVERHEAD)
        self._victims: OrderedDict[Key, None] = OrderedDict()
        """The policy's victims. Other processes choose their own, so these are evicted only for room."""
        self._pieces: Generator[Records, None, None] | None = None
        self._first_ranks: dict[bytes, tuple[int, int]] = {}
        """For each namespace, the lowest stage and shard that was read from this pool."""

    def advance(self, deadline: float) -> bool:
        """Returns whether it has reached what are now the ends of the journals."""
        if self._pieces and not self._take_pieces(self._pieces, deadline):
            return False
        self._pieces = _merge_by_time([_news_for_policy(reader) for reader in self._readers])
        if not self._take_pieces(self._pieces, deadline):
            return False
        self._pieces = None
        return True

    def next_victims(self, size: int) -> list[Key]:
        """Returns the keys of whole chunks that take `size` bytes, or of a batch's worth of them."""
        if size and not self._victims:
            self._victims.update(dict.fromkeys(self._policy.evict(size)))
        keys: list[Key] = []
        for key in self._victims:
            is_enough = size <= 0 or len(keys) >= MAX_BATCH_OBJECTS
            if is_enough and not (keys and key[CHUNK_KEY] == keys[-1][CHUNK_KEY]):
                break
            keys.append(key)
            size -= _cost(key)
        return keys

    def forget(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._victims.pop(key, None)

    def close(self) -> None:
        if self._pieces:
            self._pieces.close()
        for reader in self._readers:
            reader.close()

    def _take_pieces(self, pieces: Iterator[Records], deadline: float) -> bool:
        for number, piece in enumerate(pieces):
            for event, keys in _batches(piece):
                self._take(event, keys)
            if number and time.monotonic() > deadline:
                return False
        return True

    def _take(self, event: int, keys: list[Key]) -> None:
        if event == JournalEvent.DROPPED:
            self.forget(keys)
            self._policy.remove(keys)
        elif event == JournalEvent.READ:
            self._insert([key for key in keys if key in self._victims])
            # The policy counts a reuse for each lookup that is followed by a load.
            self._policy.lookup(list(filter(self._stands_for_request, keys)))
            self._policy.touch(keys)
        elif event == JournalEvent.HANDOVER:
            self._policy.expect_handover()
        else:
            self._insert(keys)

    def _stands_for_request(self, key: Key) -> bool:
        """Every rank reads, so only the first counts. On an engine's second host that is not rank 0."""
        rank = stage_and_shard(key)
        if rank > self._first_ranks.get(key[NAMESPACE], rank):
            return False
        self._first_ranks[key[NAMESPACE]] = rank
        return True

    def _insert(self, keys: Sequence[Key]) -> None:
        if keys:
            if self._victims:
                self.forget(keys)
            self._victims.update(dict.fromkeys(self._policy.insert(keys)))


def _news_for_policy(reader: DiskJournal) -> Iterator[Records]:
    for piece in reader.read_new():
        is_never_evicted = are_probes(piece) | are_erasure_logs(piece)
        if len(seen := piece[is_any(piece, *_SEEN_BY_POLICY) & ~is_never_evicted]):
            yield seen


def _merge_by_time(journals: Sequence[Iterator[Records]]) -> Generator[Records, None, None]:
    """Yields the journals' records by time, since each has only its drive's share of a prompt.

    Each journal's own order is kept, whatever the clocks of its writers said.
    """
    waiting = {journal: piece for journal in journals if (piece := next(journal, None)) is not None}
    while waiting:
        times = [np.maximum.accumulate(piece["time"]) for piece in waiting.values()]
        horizon = min(each[-1] for each in times)
        times = [each[each <= horizon] for each in times]
        due = [piece[: len(each)] for piece, each in zip(waiting.values(), times, strict=True)]
        yield join(*due)[np.argsort(np.concatenate(times), kind="stable")] if len(due) > 1 else due[0]
        for journal, taken in zip(list(waiting), due, strict=True):
            rest = waiting.pop(journal)[len(taken) :]
            if (piece := rest if len(rest) else next(journal, None)) is not None:
                waiting[journal] = piece


def _batches(piece: Records) -> Iterator[tuple[int, list[Key]]]:
    """Yields the event and the keys of each call."""
    events, times, keys = piece["event"], piece["time"].astype(np.int64), keys_of(piece)
    is_new_call = (events[1:] != events[:-1]) | (np.abs(times[1:] - times[:-1]) >= BATCH_GAP)
    for start, end in pairwise([0, *(np.flatnonzero(is_new_call) + 1).tolist(), len(keys)]):
        yield int(events[start]), keys[start:end]


def _cost(key: Key) -> int:
    return size_of(key) + OBJECT_OVERHEAD
