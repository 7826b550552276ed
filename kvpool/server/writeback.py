"""Writes memory's objects to one lower tier in the background. Everything here runs on the event loop.

One task starts the work, as far as the tier's window has room for it, in this order of priority:

1. The backlog: objects that were just committed.
2. The retry queue: writes that were dropped or failed. An engine never saves such an object again, because it
   sees a hit in memory.
3. The audit, which finds objects in use that the tier has evicted, and adds them to the retry queue.
"""

import asyncio
import math
import time
from asyncio import FIRST_COMPLETED
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np

from kvpool.errors import StoreError
from kvpool.keys import MAX_BATCH_OBJECTS, Key, pop_keys, size_of, sizes_of, split_keys
from kvpool.server.accounting import count_without_probes
from kvpool.server.tier import BatchOutcome, LowerTier
from kvpool.store import MISSING, Store
from kvpool.utils.log import RateLimitedLogger
from kvpool_native._index import Index

log = RateLimitedLogger(__name__)

MAX_BACKLOG_OBJECTS = 2**20
_MAX_RETRY_OBJECTS = 2**18
_RETRY_SECONDS = 2.0
_GIVE_UP_SECONDS = 10.0
"""A stopping server gives up on a tier that has been failing for this long."""
_AUDIT_SECONDS = 5.0
_HANDOVER_AUDIT_SECONDS = 0.25
"""The audit follows an announced hand-over this soon. The prompt's lookup has ended by then."""
_MAX_AUDITED_OBJECTS = 2**16


class _AuditState(Enum):
    PERIODIC = auto()
    """The server is running. Each audit covers what was used since the last."""
    FINAL_DUE = auto()
    """The server is stopping. One more audit covers memory, however long ago it was used."""
    FINISHED = auto()
    """No further audit starts, unless the final one fails."""


class _TierHealth(Enum):
    WORKING = auto()
    FAILING = auto()


class _Pin(NamedTuple):
    """A lease that keeps some objects of the backlog from being evicted before their turn."""

    end: int
    """How many objects had ever entered the backlog, these included."""
    size: int
    ticket: bytes


class WritebackQueue:
    """The writes that wait for one tier, with their retries and the audit of what the tier has lost."""

    def __init__(self, tier: LowerTier, index: Index, max_backlog_bytes: int, max_pinned_bytes: int) -> None:
        self._tier, self._index = tier, index
        self._max_backlog_bytes, self._max_pinned_bytes = max_backlog_bytes, max_pinned_bytes
        self.only_in_memory: OrderedDict[Key, bool] = OrderedDict()
        """For the last tier only: objects in memory that it has not taken yet, or has reported evicted."""
        self._task: asyncio.Task[None] | None = None
        self._batches: set[asyncio.Task[BatchOutcome]] = set()

        self._backlog: deque[Key] = deque()
        self._backlog_bytes = self._ever_queued = self._objects_in_flight = 0
        self._pins: deque[_Pin] = deque()
        self._pinned_bytes = 0

        now = time.monotonic()
        self._retry_queue: deque[Key] = deque(maxlen=_MAX_RETRY_OBJECTS)
        self._retry_at = now
        self._health, self._health_since = _TierHealth.WORKING, now

        self._audit_state = _AuditState.PERIODIC
        self._audit_at = now + _AUDIT_SECONDS
        self._audited_tick = 0

    @property
    def keeps_up(self) -> bool:
        """Whether the tier has, or is about to have, every object that memory can evict."""
        return not self._retry_queue and self._backlog_bytes <= self._pinned_bytes

    def add(self, keys: Sequence[Key]) -> None:
        """Queues objects, and pins them while the limit allows. One evicted before its turn is dropped."""
        totals = np.cumsum(sizes_of(keys))
        fitting = int(np.searchsorted(totals, self._max_backlog_bytes - self._backlog_bytes, "right"))
        accepted = min(fitting, MAX_BACKLOG_OBJECTS - len(self._backlog))
        if accepted < len(keys):
            self._tier.counts["dropped"] += count_without_probes(keys[accepted:])
            self._retry_queue.extend(keys[accepted:])
            log.fault("The tier %s is behind, so writes to it are dropped.", self._tier.name)
        size = int(totals[accepted - 1]) if accepted else 0
        self._backlog.extend(keys[:accepted])
        self._backlog_bytes += size
        self._ever_queued += accepted
        if 0 < size <= self._max_pinned_bytes - self._pinned_bytes:
            self._pinned_bytes += size
            ticket = self._index.acquire(b"".join(keys[:accepted]), is_use=False)[1]
            self._pins.append(_Pin(self._ever_queued, size, ticket))
        self.start_due_work()

    def expect_handover(self) -> None:
        """Tells the tier, and brings the audit forward: a prefill instance saves nothing that memory has.

        Writes wait for an audit, so that of a distant tier would cost a hand-over more than it gains.
        """
        self._tier.expect_handover()
        if not self._tier.is_distant:
            self._audit_at = min(self._audit_at, time.monotonic() + _HANDOVER_AUDIT_SECONDS)

    def start_due_work(self) -> None:
        if self._task is None and (self._write_due() or self._audit_due()):
            self._task = asyncio.create_task(self._work())

    async def flush(self, timeout: float) -> None:
        """Writes whatever the tier lacks, for up to `timeout`, and drops the rest. The server then stops."""
        self._audit_state = _AuditState.FINAL_DUE
        self._retry_at = self._audit_at = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._drain()
        self._audit_state = _AuditState.FINISHED
        if left := len(self._backlog) + len(self._retry_queue) + self._objects_in_flight:
            log.warning("%d objects were not written to the tier %s in time.", left, self._tier.name)
            self._backlog.clear()
            self._retry_queue.clear()
        self._release_finished_pins()

    def status(self) -> dict[str, int]:
        objects = len(self._backlog) + self._objects_in_flight
        refuses = self._health is _TierHealth.FAILING
        return {"backlog": self._backlog_bytes, "backlog_objects": objects, "refuses_writes": refuses}

    async def _work(self) -> None:
        while True:
            if self._write_due():
                self._start_write()
            elif self._audit_due():
                await self._audit()
            else:
                break
            await asyncio.sleep(0)  # Evicted keys need no call, so a run of them would block the loop.
        self._task = None

    async def _drain(self) -> None:
        """Returns once the final audit and all retries are done, or the tier has failed for too long."""
        while True:
            self.start_due_work()
            if self._task or self._batches:
                await asyncio.wait([self._task] if self._task else self._batches, return_when=FIRST_COMPLETED)
            is_busy = self._task or self._batches or self._backlog
            if not (is_busy or self._retry_queue) and self._audit_state is _AuditState.FINISHED:
                return
            now = time.monotonic()
            if self._health is _TierHealth.FAILING and now - self._health_since > _GIVE_UP_SECONDS:
                return
            await asyncio.sleep(0 if is_busy else self._retry_at - now)

    # Writes and retries

    def _write_due(self) -> bool:
        return self._tier.writes.has_room and (bool(self._backlog) or self._retry_due())

    def _start_write(self) -> None:
        """Starts to write those objects of the next batch that memory still has."""
        is_first_try = bool(self._backlog)
        batch = pop_keys(self._backlog or self._retry_queue, self._tier.writes.batch_bytes)
        keys = list(dict.fromkeys(batch))
        offsets, ticket = self._index.acquire(b"".join(keys), is_use=False)
        starts = np.frombuffer(offsets, np.int64)
        present = list(compress(keys, (starts != MISSING).tolist()))
        if is_first_try:
            self._backlog_bytes -= int(sizes_of(batch).sum())
            self._tier.counts["dropped"] += count_without_probes(compress(keys, starts == MISSING))
            self._release_finished_pins()
        if present:
            self._objects_in_flight += len(present)
            written = (
                np.frombuffer(self._index.written_at(b"".join(present))) if self._tier.keeps_dates else None
            )
            self._batches.add(write := self._tier.write_from(present, starts[starts != MISSING], written))
            write.add_done_callback(partial(self._on_write_ended, present, ticket, is_first_try))

    def _on_write_ended(
        self, keys: list[Key], ticket: bytes, is_first_try: bool, write: "asyncio.Task[BatchOutcome]"
    ) -> None:
        self._batches.discard(write)
        self._objects_in_flight -= len(keys)
        outcome = write.result()
        outcome.when_settled(partial(self._index.release, ticket))
        written = list(compress(keys, outcome.moved.tolist()))
        for key in written if self.only_in_memory else ():
            self.only_in_memory.pop(key, None)
        if written:
            self._tier.counts["written"] += count_without_probes(written)
            self._set_health(_TierHealth.WORKING)
        if refused := list(compress(keys, (~outcome.moved).tolist())):
            self._tier.counts["dropped"] += count_without_probes(refused) if is_first_try else 0
            self._retry_queue.extend(refused)
            self._postpone_retries()
        self.start_due_work()

    def _release_finished_pins(self) -> None:
        while self._pins and self._pins[0].end <= self._ever_queued - len(self._backlog):
            pin = self._pins.popleft()
            self._index.release(pin.ticket)
            self._pinned_bytes -= pin.size

    def _retry_due(self) -> bool:
        return bool(self._retry_queue) and time.monotonic() >= self._retry_at

    def _postpone_retries(self) -> None:
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        self._set_health(_TierHealth.FAILING)

    def _set_health(self, health: _TierHealth) -> None:
        if health is not self._health:
            self._health, self._health_since = health, time.monotonic()

    # The audit

    def _audit_due(self) -> bool:
        return (
            self._audit_state is not _AuditState.FINISHED
            and not (self._backlog or self._batches or self._retry_queue)
            and time.monotonic() >= self._audit_at
        )

    async def _audit(self) -> None:
        """Queues recently used objects that the tier no longer has, to be written again.

        Memory hits never reach the tier, so it would otherwise evict the most popular prefixes first.
        """
        if self._audit_state is _AuditState.PERIODIC:
            since, self._audit_at = self._audited_tick, time.monotonic() + _AUDIT_SECONDS
        else:
            since, self._audit_state = 0, _AuditState.FINISHED
        tick = self._index.tick()
        used = self._index.used_since(since, _MAX_AUDITED_OBJECTS)
        try:
            lost = await self._tier.run_after_writes(partial(_find_lost, used)) if used else []
        except StoreError:
            self._postpone_retries()
            if self._audit_state is not _AuditState.PERIODIC:
                self._audit_state, self._audit_at = _AuditState.FINAL_DUE, self._retry_at
            return
        self._retry_queue.extend(lost)
        self._tier.counts["lost"] += count_without_probes(lost)
        self._audited_tick = tick
        self._set_health(_TierHealth.WORKING)


def _find_lost(joined_keys: bytes, store: Store) -> list[Key]:
    """Returns the keys that the store lacks. It runs on one of the tier's threads.

    It checks no more than half the store's capacity, because writing more would evict the first ones again.
    """
    keys = split_keys(joined_keys)
    room = (store.info().capacity or math.inf) / 2
    keys = keys[: sum(total <= room for total in accumulate(map(size_of, keys)))]
    batches = (keys[at : at + MAX_BATCH_OBJECTS] for at in range(0, len(keys), MAX_BATCH_OBJECTS))
    found = b"".join(map(store.exists, batches))
    return [key for key, hit in zip(keys, found, strict=True) if not hit]
