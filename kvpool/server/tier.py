"""One store below memory, and the threads that call it.

The event loop owns this object. The store is called only from the tier's own threads, which touch nothing but
the store, arena memory that the loop has leased for them, and the timing of their calls. Lookups, fetches and
writes have separate thread pools, so that none queues behind another kind.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import NAMESPACE_BYTES, Key, make_chunk_key, make_shard_suffix, pop_keys, size_of
from kvpool.store import MISSING, Role, Store, StoreContext, open_store, reading, writing
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.pace import LinkPace
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)

T = TypeVar("T")

LOOKUP_KEYS = 1024
"""The store is asked for at most so many keys in one call, so that its answers show progress."""
LOOKUP_THREADS = 4
FETCH_THREADS = 3
"""A backend usually runs four transfers at once, so this leaves one for writes."""
_FETCH_SECONDS = 0.1
_BUSY_LINK_SECONDS = 0.5
"""The most by which a lookup waits longer because its answer shares the link with a transfer."""
_MAX_OPEN_QUERIES = 64
_REOPEN_SECONDS = 2.0
_PROBE = make_chunk_key(bytes(NAMESPACE_BYTES), b"") + make_shard_suffix(1)


class LowerTier:
    """Lets the event loop await calls to one store, and copies objects between that store and the arena."""

    def __init__(self, name: str, settings: Settings, memory: NDArray[np.uint8]) -> None:
        self.name = name
        self.slow = False
        """Whether the last lookup was late or failed. Lookups with a hit in memory skip a slow tier."""
        self.counts = Counter(dict.fromkeys(("written", "dropped", "lost", "fetched", "errors", "late"), 0))
        self._context = StoreContext(settings, Role.WORKER)
        self._tier_wait: float = settings.section("local").tier_wait
        self._memory = memory
        self._store: Store | None = None
        self._lookup_pool = PriorityThreadPool(f"{name}-lookup", LOOKUP_THREADS)
        self._fetch_pool = PriorityThreadPool(f"{name}-fetch", FETCH_THREADS)
        self._write_pool = PriorityThreadPool(f"{name}-write", 1)
        self._fetch_pace = LinkPace(_FETCH_SECONDS)
        self._open_queries = self._open_transfers = 0
        self._transfer_seconds = 0.0
        """How long the latest fetch or write took."""
        self._answered_at = self._asked_at = -math.inf
        """When the store last answered a lookup or ended a transfer, and the first lookup since then."""
        self._fault_counts = {"store_errors": 0, "checksum_rejections": 0}
        self._breaker_open = False

    async def open(self) -> None:
        """Opens the store, and retries until that succeeds. Raises `ConfigError` for bad settings."""
        while self._store is None:
            try:
                self._store = await _run_on(self._write_pool, partial(open_store, self._context, self.name))
            except ConfigError:
                raise
            except Exception as error:
                log.fault("The tier %s did not open: %s", self.name, error)
                await asyncio.sleep(_REOPEN_SECONDS)

    async def close(self) -> None:
        with suppress(StoreError, TimeoutError):
            closing = self.run_between_writes(lambda store: store.close())
            await asyncio.wait_for(closing, 2 * self._context.settings.timeout)

    async def query(self, work: Callable[[Store], T]) -> T | None:
        """Returns the result of a quick call, or None if it fails or too many are unanswered."""
        with suppress(StoreError):
            return await self._query(work) if self._open_queries < _MAX_OPEN_QUERIES else None
        return None

    async def exists(self, keys: list[Key], patience: float) -> bytes:
        """Returns a byte for each key. Raises if the store fails, or has answered nobody for `patience`.

        A lookup that is given up goes on, since its answer shows whether the tier has recovered.
        """
        if self._open_queries < _MAX_OPEN_QUERIES or (patience and self._silent_seconds() < patience):
            if self._asked_at <= self._answered_at:
                self._asked_at = time.monotonic()
            lookup = asyncio.create_task(self._look_up(keys))
            while patience and not lookup.done() and (left := patience - self._silent_seconds()) > 0:
                await asyncio.wait([lookup], timeout=left)
            if lookup.done():
                if isinstance(answer := lookup.result(), StoreError):
                    raise answer
                return answer
        self.slow = True
        self.counts["late"] += 1
        raise StoreError(f"its tier {self.name} has answered nothing for {patience:g} s")

    async def run_between_writes(self, work: Callable[[Store], T]) -> T:
        """Runs `work` on the one write thread, so that a removal cannot overtake the write under way."""
        return await self._call(self._write_pool, work)

    async def read_into(self, offsets: Mapping[Key, int]) -> set[Key]:
        """Copies objects to these offsets in the arena. Returns those that the store had, or raises."""
        keys, starts = list(offsets), list(offsets.values())

        def read(store: Store) -> set[Key]:
            with self._fetch_pace.moving(sum(map(size_of, keys))), reading(store, keys) as lease:
                found = np.flatnonzero(lease.offsets >= 0).tolist()
                for i in found:
                    self._memory[starts[i] : starts[i] + size_of(keys[i])] = lease.view(i)
                return {keys[i] for i in found}

        arrived = await self._transfer(self._fetch_pool, read)
        self.counts["fetched"] += len(arrived)
        return arrived

    async def write_from(self, offsets: Mapping[Key, int]) -> list[Key]:
        """Stores the objects at these offsets in the arena. Returns those that the store did not take."""

        def write(store: Store) -> list[Key]:
            with writing(store, list(offsets)) as lease:
                for i in np.flatnonzero(lease.offsets >= 0):
                    target, start = lease.view(int(i)), offsets[lease.keys[i]]
                    target[:] = self._memory[start : start + len(target)]
            return [lease.keys[i] for i in np.flatnonzero(lease.offsets == MISSING)]

        try:
            return await self._transfer(self._write_pool, write) if offsets else []
        except StoreError:
            return list(offsets)

    async def status(self, timeout: float) -> dict[str, Any]:
        """Returns the tier's counts, with the store's own status if it answers within `timeout`."""

        def probe(store: Store) -> dict[str, Any]:
            store.exists([_PROBE])  # A store may give its status without asking its server.
            return store.status()

        probing = asyncio.create_task(self.query(probe))
        await asyncio.wait([probing], timeout=timeout)
        own = probing.result() if probing.done() else None
        return {**(own or {}), **self.counts, **self._store_faults(), "healthy": own is not None}

    def fetch_bytes(self) -> int:
        """Returns the size for the next batch to fetch, which follows the link's speed."""
        return self._fetch_pace.batch_bytes(self._largest_batch(FETCH_THREADS))

    def take_batch(self, keys: deque[Key]) -> list[Key]:
        """Pops the keys of the next batch to write."""
        return pop_keys(keys, self._largest_batch(2))

    def _largest_batch(self, at_once: int) -> int:
        """Returns a batch's limit. It is a small share of the arena, as a batch is pinned while it moves."""
        room = len(self._memory) // 8
        return min(room, self._store.batch_bytes, self._store.loan_bytes // at_once) if self._store else room

    def _silent_seconds(self) -> float:
        """Returns how long the store has answered nothing, less the time that a busy link accounts for."""
        busy = min(self._transfer_seconds, _BUSY_LINK_SECONDS) if self._open_transfers else 0
        return time.monotonic() - max(self._asked_at, self._answered_at) - busy

    def _store_faults(self) -> dict[str, int]:
        """Returns the faults that the store has recorded, which an engine would report as its metrics."""
        recorded = self._context.stats.take()
        for name in self._fault_counts:
            self._fault_counts[name] += sum(recorded.get("counters", {}).get(name, {}).values())
        if breaker := recorded.get("gauges", {}).get("breaker_open"):
            self._breaker_open = any(breaker.values())
        return self._fault_counts | {"breaker_open": self._breaker_open or self._store is None}

    async def _look_up(self, keys: list[Key]) -> bytes | StoreError:
        """Asks in parts, side by side. An error is a result, because nobody may be waiting any more."""

        def ask(part: list[Key], store: Store) -> bytes:
            found = store.exists(part)
            self.slow = self._silent_seconds() > self._tier_wait
            self._answered_at = time.monotonic()
            return found

        parts = (keys[at : at + LOOKUP_KEYS] for at in range(0, len(keys), LOOKUP_KEYS))
        try:
            return b"".join(await asyncio.gather(*(self._query(partial(ask, part)) for part in parts)))
        except StoreError as error:
            self.slow, self._answered_at = True, time.monotonic()
            return error

    async def _query(self, work: Callable[[Store], T]) -> T:
        self._open_queries += 1
        try:
            return await self._call(self._lookup_pool, work)
        finally:
            self._open_queries -= 1

    async def _transfer(self, pool: PriorityThreadPool, work: Callable[[Store], T]) -> T:
        started = time.monotonic()
        self._open_transfers += 1
        try:
            result = await self._call(pool, work)
        finally:
            self._open_transfers -= 1
        self._answered_at = time.monotonic()
        self._transfer_seconds = self._answered_at - started
        return result

    async def _call(self, pool: PriorityThreadPool, work: Callable[[Store], T]) -> T:
        """Calls the store on one of the pool's threads. Whatever it raises becomes a `StoreError`."""
        try:
            if self._store is None:
                raise StoreError("It is not open yet.")
            return await _run_on(pool, partial(work, self._store))
        except Exception as error:
            self.counts["errors"] += 1
            log.fault("The tier %s failed: %s", self.name, error)
            raise StoreError(f"its tier {self.name} failed: {error}") from None


async def _run_on(pool: PriorityThreadPool, task: Callable[[], T]) -> T:
    """Awaits a task. Its error travels as a result, because the pool would log a traceback for it."""

    def result_or_error() -> T | Exception:
        try:
            return task()
        except Exception as error:
            return error

    outcome = await asyncio.wrap_future(pool.submit(result_or_error))
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
