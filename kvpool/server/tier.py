"""One store below memory: its threads, and the writes that wait for it.

The event loop owns this object. The store is called only from the tier's own threads, which touch nothing but
the store and arena memory that the loop holds leased for them. Lookups, fetches and writes have separate
threads, so that none queues behind another kind.
"""

import asyncio
import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.errors import ConfigError, StoreError
from kvpool.keys import NAMESPACE_BYTES, Key, make_chunk_key, make_shard_suffix, size_of, split_keys
from kvpool.store import MISSING, Store, StoreContext, open_store
from kvpool.utils.log import RateLimitedLogger
from kvpool_native._index import Index

log = RateLimitedLogger(__name__)

T = TypeVar("T")

MAX_BACKLOG_OBJECTS = 2**20
_MAX_OWED_OBJECTS = 2**18
_MAX_BATCH_OBJECTS = 4096
_MAX_QUESTIONS = 64
_RETRY_SECONDS = 2.0
_PATIENCE_SECONDS = 10.0
_AUDIT_SECONDS = 5.0
_MAX_AUDITED_OBJECTS = 2**16
_PROBE = make_chunk_key(bytes(NAMESPACE_BYTES), b"") + make_shard_suffix(1)


class LowerTier:
    def __init__(self, name: str, client: StoreContext, index: Index, memory: NDArray[np.uint8]) -> None:
        self.name = name
        self.slow = False
        """Its last lookup came late or failed, so lookups with a hit in memory do not wait for it."""
        self.counts = Counter(dict.fromkeys(("written", "dropped", "lost", "fetched", "errors", "late"), 0))
        self.only_in_memory: OrderedDict[Key, bool] = OrderedDict()
        """Of the last tier: objects in memory that it has yet to take, or was heard to let go of."""
        self._client, self._index, self._memory = client, index, memory
        self._store: Store | None = None
        self._asker = ThreadPoolExecutor(4, f"{name}-lookup")
        self._reader = ThreadPoolExecutor(2, f"{name}-fetch")
        self._writer = ThreadPoolExecutor(1, f"{name}-write")
        self._questions = 0
        self._backlog: deque[Key] = deque()
        self._backlog_bytes = self._writing = self._queued = 0
        self._pins: deque[tuple[int, int, bytes]] = deque()  # end in the queue, bytes, ticket
        local = client.settings.section("local")
        self._pinned_bytes, self._max_pinned_bytes = 0, len(memory) // (4 * len(local.tiers))
        self._max_backlog_bytes = len(memory) if local.backlog is None else local.backlog
        self._owed: deque[Key] = deque(maxlen=_MAX_OWED_OBJECTS)
        """Dropped writes, made up for when idle: engines see a hit in memory, and never save it again."""
        self._retry_at = 0.0
        self._failing_since = math.inf
        self._audit_at = time.monotonic() + _AUDIT_SECONDS
        self._audited = 0  # the index's tick at the last audit
        self._closing = False
        self._flusher: asyncio.Task[None] | None = None

    @property
    def keeps_up(self) -> bool:
        """It has, or is about to have, whatever memory can evict."""
        return not self._owed and self._backlog_bytes <= self._pinned_bytes

    async def open(self) -> None:
        """Raises for bad settings, and otherwise tries until the store opens."""
        loop = asyncio.get_running_loop()
        while self._store is None:
            try:
                self._store = await loop.run_in_executor(self._writer, open_store, self._client, self.name)
            except ConfigError:
                raise
            except Exception as error:
                log.fault("The tier %s did not open: %s", self.name, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def close(self, flush_timeout: float) -> None:
        self._closing, self._retry_at, self._audit_at = True, 0, 0
        with suppress(TimeoutError):
            async with asyncio.timeout(flush_timeout):
                await self._drain()
        self._audit_at = math.inf
        if left := len(self._backlog) + len(self._owed) + self._writing:
            log.warning("%d objects were not written to the tier %s in time.", left, self.name)
            self._backlog.clear()
            self._owed.clear()
        with suppress(StoreError, TimeoutError):
            closing = self._run(self._writer, lambda store: store.close())
            await asyncio.wait_for(closing, 2 * self._client.settings.timeout)

    def batches(self, keys: Sequence[Key]) -> Iterator[list[Key]]:
        rest = deque(keys)
        while rest:
            yield self._take_batch(rest)

    async def ask(self, question: Callable[[Store], T]) -> T | None:
        """A quick call. None if it fails, or if too many are unanswered."""
        if self._questions >= _MAX_QUESTIONS:
            return None
        self._questions += 1
        try:
            return await self._run(self._asker, question)
        except StoreError:
            return None
        finally:
            self._questions -= 1

    async def change(self, work: Callable[[Store], T]) -> T:
        """A removal, which runs after the write that is under way."""
        return await self._run(self._writer, work)

    async def fetch(self, keys: list[Key], offsets: list[int]) -> list[bool]:
        """Fills reserved memory, and says which objects came."""

        def read(store: Store) -> list[bool]:
            lease = store.acquire(keys)
            try:
                for i in np.flatnonzero(lease.offsets >= 0):
                    self._memory[offsets[i] : offsets[i] + size_of(keys[i])] = lease.view(int(i))
                return [offset >= 0 for offset in lease.offsets.tolist()]
            finally:
                store.release(lease)

        try:
            came = await self._run(self._reader, read)
        except StoreError:
            return [False] * len(keys)
        self.counts["fetched"] += sum(came)
        return came

    def write_later(self, keys: Sequence[Key]) -> None:
        """Only so much of the backlog is pinned. An object evicted before its turn is a dropped write."""
        accepted, before = 0, self._backlog_bytes
        for key in keys:
            size = size_of(key)
            if (
                self._backlog_bytes + size > self._max_backlog_bytes
                or len(self._backlog) >= MAX_BACKLOG_OBJECTS
            ):
                self.counts["dropped"] += len(keys) - accepted
                self._owed.extend(keys[accepted:])
                log.fault("The tier %s is behind, so writes to it are dropped.", self.name)
                break
            self._backlog.append(key)
            self._backlog_bytes += size
            accepted += 1
        self._queued += accepted
        if 0 < (size := self._backlog_bytes - before) <= self._max_pinned_bytes - self._pinned_bytes:
            self._pinned_bytes += size
            ticket = self._index.acquire(b"".join(keys[:accepted]), is_use=False)[1]
            self._pins.append((self._queued, size, ticket))
        self.flush_soon()

    def flush_soon(self) -> None:
        if self._flusher is None and (self._due() or self._audit_due()):
            self._flusher = asyncio.create_task(self._flush())

    async def status(self, timeout: float) -> dict[str, Any]:
        def probe(store: Store) -> dict[str, Any]:
            store.exists([_PROBE])  # A store may give its status without asking its server.
            return store.status()

        asking = asyncio.create_task(self.ask(probe))
        await asyncio.wait([asking], timeout=timeout)
        own = asking.result() if asking.done() else None
        return {
            **(own or {}),
            **self.counts,
            "healthy": own is not None,
            "backlog": self._backlog_bytes,
            "backlog_objects": len(self._backlog) + self._writing,
        }

    def _due(self) -> deque[Key]:
        return self._backlog if self._backlog or time.monotonic() < self._retry_at else self._owed

    def _audit_due(self) -> bool:
        return not self._owed and time.monotonic() >= self._audit_at

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        self._failing_since = min(self._failing_since, time.monotonic())

    async def _drain(self) -> None:
        """Until nothing is owed and the last audit is done, or the tier has been failing for too long."""
        while True:
            self.flush_soon()
            if self._flusher:
                await asyncio.wait([self._flusher])
            done = not self._owed and self._audit_at == math.inf
            if done or time.monotonic() - self._failing_since > _PATIENCE_SECONDS:
                return
            await asyncio.sleep(self._retry_at - time.monotonic())

    async def _audit(self) -> None:
        """Owes the tier what was used lately and it lacks, and at the close, whatever else memory has.

        A tier sees no hit in memory, so it would otherwise lose the hottest prefixes first.
        """
        self._audit_at = math.inf if self._closing else time.monotonic() + _AUDIT_SECONDS
        tick = self._index.tick()
        used = self._index.used_since(0 if self._closing else self._audited, _MAX_AUDITED_OBJECTS)

        def find_lost(store: Store) -> list[Key]:
            keys = split_keys(used)
            # More than this would push the first of them out again.
            room = (store.info().capacity or math.inf) / 2
            keys = keys[: sum(total <= room for total in accumulate(map(size_of, keys)))]
            batches = (keys[at : at + _MAX_BATCH_OBJECTS] for at in range(0, len(keys), _MAX_BATCH_OBJECTS))
            found = b"".join(map(store.exists, batches))
            return [key for key, hit in zip(keys, found, strict=True) if not hit]

        try:
            lost = await self._run(self._writer, find_lost) if used else []
        except StoreError:
            self._back_off()
            if self._closing:
                self._audit_at = self._retry_at
            return
        self._owed.extend(lost)
        self.counts["lost"] += len(lost)
        self._audited, self._failing_since = tick, math.inf

    async def _flush(self) -> None:
        while (due := self._due()) or self._audit_due():
            if not due:
                await self._audit()
                continue
            keys = self._take_batch(due)
            if due is self._backlog:
                self._backlog_bytes -= sum(map(size_of, keys))
            keys = list(dict.fromkeys(keys))
            self._writing = len(keys)
            written = await self._write(keys)
            self._writing = 0
            while self._pins and self._pins[0][0] <= self._queued - len(self._backlog):
                _, size, ticket = self._pins.popleft()
                self._index.release(ticket)
                self._pinned_bytes -= size
            self.counts["written"] += written
            if due is self._backlog:
                self.counts["dropped"] += len(keys) - written
            await asyncio.sleep(0)  # A run of evicted keys would otherwise hold the loop.
        self._flusher = None

    async def _write(self, keys: list[Key]) -> int:
        """Writes those that memory still has, and returns how many the tier took."""
        offsets, ticket = self._index.acquire(b"".join(keys), is_use=False)
        starts = np.frombuffer(offsets, np.int64).tolist()
        places = {key: start for key, start in zip(keys, starts, strict=True) if start != MISSING}

        def write(store: Store) -> list[Key]:
            lease = store.reserve(list(places))
            try:
                for i in np.flatnonzero(lease.offsets >= 0):
                    room, start = lease.view(int(i)), places[lease.keys[i]]
                    room[:] = self._memory[start : start + len(room)]
            except BaseException:
                store.release(lease)
                raise
            store.commit(lease)
            return [lease.keys[i] for i in np.flatnonzero(lease.offsets == MISSING)]

        try:
            refused = await self._run(self._writer, write) if places else []
        except StoreError:
            refused = list(places)
        self._index.release(ticket)
        for key in places.keys() - refused if self.only_in_memory else ():
            self.only_in_memory.pop(key, None)
        if len(refused) < len(places):
            self._failing_since = math.inf
        if refused:
            self._owed.extend(refused)
            self._back_off()
        return len(places) - len(refused)

    def _take_batch(self, keys: deque[Key]) -> list[Key]:
        """At least one key. A batch pins memory while the tier works, so it is a small part of the arena."""
        room = len(self._memory) // 8
        if self._store:
            room = min(room, self._store.batch_bytes, self._store.loan_bytes // 2)
        batch = [keys.popleft()]
        room -= size_of(batch[0])
        while keys and len(batch) < _MAX_BATCH_OBJECTS and (room := room - size_of(keys[0])) >= 0:
            batch.append(keys.popleft())
        return batch

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[Store], T]) -> T:
        """Whatever a third party's store raises becomes a `StoreError`."""
        try:
            if self._store is None:
                raise StoreError("It is not open yet.")
            return await asyncio.get_running_loop().run_in_executor(threads, work, self._store)
        except Exception as error:
            self.counts["errors"] += 1
            log.fault("The tier %s failed: %s", self.name, error)
            raise StoreError(f"its tier {self.name} failed: {error}") from None
