"""One store below memory, and the threads that call it.

The event loop owns this object. Calls that may wait for the store run on the tier's own threads, which touch
nothing but the store, arena memory that the loop has leased for them, and the timing of their calls. Lookups,
fetches and writes have separate thread pools, so that none queues behind another kind.

A transfer that fails may still touch the arena. Its outcome says when it no longer can, and whoever leased
that memory keeps it until then.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.backend import Backend
from kvpool.config import Settings
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import NAMESPACE_BYTES, Key, make_chunk_key, make_shard_suffix, sizes_of
from kvpool.remote.tier_store import ArenaInUseError, TierStore
from kvpool.server import transfers
from kvpool.server.fence import ErasureFence
from kvpool.server.settings import LocalSettings
from kvpool.server.window import MAX_WIDTH, TransferWindow, WindowLimits
from kvpool.store import NodeMemory, Role, Store, StoreContext, capabilities_of, open_store
from kvpool.utils import plugins
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)

T = TypeVar("T")

LOOKUP_KEYS = 1024
"""The store is asked for at most so many keys in one call, so that its answers show progress."""
LOOKUP_THREADS = 4
UPKEEP_THREADS = 4
"""For removals and the audit. A `clear` may take minutes, and must not hold up the others."""
_BUSY_LINK_SECONDS = 0.5
"""The most by which a lookup waits longer because its answer shares the link with a transfer."""
_MAX_OPEN_QUERIES = 64
_REOPEN_SECONDS = 2.0
_PROBE = make_chunk_key(bytes(NAMESPACE_BYTES), b"") + make_shard_suffix(1)


@dataclass(frozen=True)
class BatchOutcome:
    """How the transfer of a batch ended."""

    moved: NDArray[np.bool_]
    """Per object, whether it is now where it was to go."""
    problem: StoreError | None = None
    settled: "asyncio.Future[None] | None" = None
    """Set if the store may still touch the batch's memory, and done once it no longer can."""
    written: NDArray[np.float64] | None = None
    """After a read under `max_age`: per object, when it was first written."""

    def when_settled(self, release: Callable[[], object]) -> None:
        """Calls `release` as soon as the batch's memory may be reused."""
        if self.settled:
            self.settled.add_done_callback(lambda _: release())
        else:
            release()


class LowerTier:
    """Lets the event loop await calls to one store, and moves objects between that store and the arena."""

    def __init__(
        self, name: str, settings: Settings, memory: NDArray[np.uint8], descriptor: int | None = None
    ) -> None:
        local: LocalSettings = settings.section("local")
        self.name = name
        self.slow = False
        """Whether the last lookup was late or failed. Lookups with a hit in memory skip a slow tier."""
        self.counts = Counter(dict.fromkeys(("written", "dropped", "lost", "fetched", "errors", "late"), 0))
        lookup_seconds = capabilities_of(settings, name).lookup_seconds
        self.is_distant = lookup_seconds > 0
        window = partial(TransferWindow, is_distant=self.is_distant)
        # What is under way is pinned in memory, so each direction gets only a share of that.
        self.reads = window(partial(self._limits, calls=3 / 4, memory=3 / 8))
        self.writes = window(partial(self._limits, calls=1 / 2, memory=1 / 4 / len(local.tiers)))
        # A `Store` of another kind may pass its context on to a backend, and then lease from that.
        is_backend = issubclass(plugins.load("stores", name), Backend)
        node = NodeMemory(memory, descriptor) if is_backend and descriptor is not None else None
        if settings.max_age and node is None:
            raise ConfigError(f"max_age is set, but the tier {name} cannot tell how old its objects are.")
        self._context = StoreContext(settings, Role.WORKER, node_memory=node, may_shrink=local.shrink_tiers)
        self.tier_wait = max(local.tier_wait, 0 if "tier_wait" in local.model_fields_set else lookup_seconds)
        self.memory = memory
        self.fence = ErasureFence()
        self.keeps_dates = bool(settings.max_age)
        self._store: Store | None = None
        self._lookup_pool = PriorityThreadPool(f"{name}-lookup", LOOKUP_THREADS)
        self._fetch_pool = PriorityThreadPool(f"{name}-fetch", MAX_WIDTH, on_demand=True)
        self._write_pool = PriorityThreadPool(f"{name}-write", MAX_WIDTH, on_demand=True)
        self._upkeep_pool = PriorityThreadPool(f"{name}-upkeep", UPKEEP_THREADS, on_demand=True)
        self._writes_under_way: set[asyncio.Task[BatchOutcome]] = set()
        self._open_queries = 0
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
                self._store = await _run_on(self._upkeep_pool, partial(open_store, self._context, self.name))
            except ConfigError:
                raise
            except Exception as error:
                log.fault("The tier %s did not open: %s", self.name, error)
                await asyncio.sleep(_REOPEN_SECONDS)
        for warning in self._store.info().warnings:
            log.warning("%s", warning)
        if self._context.settings.encryption.key_file:
            await self.query(lambda store: store.exists([_PROBE]))  # A miss has the key checked.

    @property
    def key_warnings(self) -> tuple[str, ...]:
        return self._store.key_warnings if isinstance(self._store, TierStore) else ()

    def expect_handover(self) -> None:
        if self._store:
            self._store.expect_handover()

    async def close(self) -> None:
        with suppress(StoreError, TimeoutError):
            closing = self.run_after_writes(lambda store: store.close())
            await asyncio.wait_for(closing, 2 * self._context.settings.timeout)
        for pool in self._lookup_pool, self._fetch_pool, self._write_pool, self._upkeep_pool:
            pool.close()
        self._store = None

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
                return (np.frombuffer(answer, np.uint8) * self.fence.may_read(keys)).tobytes()
        self.slow = True
        self.counts["late"] += 1
        raise StoreError(f"its tier {self.name} has answered nothing for {patience:g} s")

    async def run_after_writes(self, work: Callable[[Store], T]) -> T:
        """Runs `work` once the writes now under way have ended, so that a removal overtakes none of them."""
        if self._writes_under_way:
            await asyncio.wait(self._writes_under_way)
        return await self._call(self._upkeep_pool, work)

    async def run_uncounted(self, work: Callable[[Store], T]) -> T:
        """Runs `work` that no client has asked for, and whose failure is therefore not the tier's error."""
        return await self._call(self._upkeep_pool, work, is_counted=False)

    async def run_in_arena(self, work: Callable[[Store], T], release: Callable[[], object]) -> T:
        """Is `run_uncounted` for work on arena memory. It calls `release` once nothing can touch that."""

        def on_end(task: "asyncio.Task[T]") -> None:
            if not task.cancelled():
                BatchOutcome(np.empty(0, np.bool_), None, _settled(task.exception())).when_settled(release)

        task = asyncio.create_task(self.run_uncounted(work))
        task.add_done_callback(on_end)
        return await asyncio.shield(task)

    def read_into(self, keys: Sequence[Key], starts: NDArray[np.int64]) -> "asyncio.Task[BatchOutcome]":
        """Starts to bring objects to these offsets in the arena. The task must not be cancelled."""
        return self._start(self.reads, keys, partial(self._read, keys, starts))

    def write_from(
        self, keys: Sequence[Key], starts: NDArray[np.int64], written: NDArray[np.float64] | None = None
    ) -> "asyncio.Task[BatchOutcome]":
        """Starts to store the objects at these offsets in the arena. The task must not be cancelled.

        Under `max_age`, `written` has their dates.
        """
        task = self._start(self.writes, keys, partial(self._write, keys, starts, written))
        self._writes_under_way.add(task)
        task.add_done_callback(self._writes_under_way.discard)
        return task

    async def status(self, timeout: float) -> dict[str, Any]:
        """Returns the tier's counts, with the store's own status if it answers within `timeout`."""

        def probe(store: Store) -> dict[str, Any]:
            try:
                store.exists([_PROBE])  # A store may give its status without asking its server.
                return store.status()
            except StoreError as error:
                return {"problem": str(error)}

        probing = asyncio.create_task(self.query(probe))
        await asyncio.wait([probing], timeout=timeout)
        own = probing.result() if probing.done() else None
        if own is None:
            own = {
                "problem": f"It has not answered within {timeout:g} s." if self._store else "It is not open."
            }
        return {**own, **self.counts, **self._store_faults(), "healthy": not own.get("problem")}

    def _limits(self, calls: float, memory: float) -> WindowLimits:
        """Returns the limits of a direction that has these shares of the store's calls and of the arena."""
        largest, total = len(self.memory) // 8, int(len(self.memory) * memory)
        if (store := self._store) is None:
            return WindowLimits(1, largest, total)
        batches = int(store.concurrency * calls)
        return WindowLimits(batches, min(store.batch_bytes, largest), min(store.loan_bytes, total))

    def _silent_seconds(self) -> float:
        """Returns how long the store has answered nothing, less the time that a busy link accounts for."""
        busy = (
            min(self._transfer_seconds, _BUSY_LINK_SECONDS)
            if self.reads.batches or self.writes.batches
            else 0
        )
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
            self.slow = self._silent_seconds() > self.tier_wait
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

    async def _read(self, keys: Sequence[Key], starts: NDArray[np.int64]) -> BatchOutcome:
        """What is being erased does not arrive."""
        moved = self.fence.may_read(keys)
        allowed, places = list(compress(keys, moved.tolist())), starts[moved]
        written = np.zeros(len(keys)) if self.keeps_dates else None

        def read(store: Store) -> NDArray[np.bool_]:
            # The date is asked for first. Any other copy that is read in its place is no older.
            if written is not None:
                written[moved] = transfers.written_at(store, allowed)
            with self.reads.pace.moving(int(sizes_of(allowed).sum())):
                return transfers.read_into(store, self.memory, allowed, places)

        if allowed:
            moved[moved] = await self._call(self._fetch_pool, read)
        return BatchOutcome(moved if written is None else moved & (written > 0), written=written)

    async def _write(
        self, keys: Sequence[Key], starts: NDArray[np.int64], written: NDArray[np.float64] | None
    ) -> BatchOutcome:
        """What is being erased counts as written, so that it is not tried again."""
        try:
            is_allowed = await self.fence.may_write(keys)
        except StoreError:
            self.counts["errors"] += 1
            raise
        allowed, moved = list(compress(keys, is_allowed.tolist())), ~is_allowed
        dates = None if written is None else written[is_allowed]

        def write(store: Store) -> NDArray[np.bool_]:
            with self.writes.pace.moving(int(sizes_of(allowed).sum())):
                return transfers.write_from(store, self.memory, allowed, starts[is_allowed], dates)

        if allowed:
            moved[is_allowed] = await self._call(self._write_pool, write)
        return BatchOutcome(moved)

    def _start(
        self, window: TransferWindow, keys: Sequence[Key], move: Callable[[], Awaitable[BatchOutcome]]
    ) -> "asyncio.Task[BatchOutcome]":
        size, started = int(sizes_of(keys).sum()), time.monotonic()

        async def transfer() -> BatchOutcome:
            try:
                outcome = await move()
                self._answered_at = time.monotonic()
                self._transfer_seconds = self._answered_at - started
            except StoreError as error:
                outcome = BatchOutcome(np.zeros(len(keys), np.bool_), error, _settled(error))
            window.end(size, time.monotonic() - started, bool(outcome.moved.any()))
            return outcome

        window.begin(size)
        return asyncio.create_task(transfer())

    async def _call(self, pool: PriorityThreadPool, work: Callable[[Store], T], is_counted: bool = True) -> T:
        """Calls the store on one of the pool's threads. Whatever it raises becomes a `StoreError`."""
        try:
            if self._store is None:
                raise StoreError("It is not open yet.")
            return await _run_on(pool, partial(work, self._store))
        except Exception as error:
            if is_counted:
                self.counts["errors"] += 1
                log.fault("The tier %s failed: %s", self.name, error)
            raise StoreError(f"its tier {self.name} failed: {error}") from error


def _settled(error: BaseException | None) -> "asyncio.Future[None] | None":
    """Returns what tells when a failed call has let go of the arena, if it may not have yet."""
    cause = error.__cause__ if error else None
    return asyncio.wrap_future(cause.settled) if isinstance(cause, ArenaInUseError) else None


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
