"""Brings objects from the tiers into memory before any request asks. Everything here runs on the event loop.

A server that starts fetches its pinned prompts, and then what its predecessor used last, into whatever memory
is free. All of it goes behind the loads.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.keys import KEY_BYTES, NAMESPACE, NAMESPACE_BYTES, Key, pop_keys, size_of, split_keys
from kvpool.namespace.registry import KEYS, RECORD_BYTES, NamespaceRecord
from kvpool.server.fetch import Urgency
from kvpool.server.pins import PinTable
from kvpool.server.saved_state import SavedState
from kvpool.server.tier import LOOKUP_KEYS
from kvpool.server.tiers import TierChain
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.memory import PAGE
from kvpool.utils.threads import Backoff
from kvpool_native._index import Index

log = RateLimitedLogger(__name__)

HOT_FILE = "hottest"
MAX_HOT_KEYS = 2**18
UPKEEP_SECONDS = 5.0
_HOT_KEYS_PER_SECOND = 1000
"""A longer list is written less often: the longest about every five minutes."""
_TRIES = 8
"""A tier that is down gets about two minutes to come up."""


class Refiller:
    """Refills a new server's memory, and then keeps ready what the next one will need."""

    def __init__(
        self,
        settings: Settings,
        index: Index,
        memory: NDArray[np.uint8],
        chain: TierChain,
        pins: PinTable,
        state: SavedState,
    ) -> None:
        self._index, self._memory, self._chain, self._pins, self._state = index, memory, chain, pins, state
        self._timeout, self._refills = settings.timeout, settings.section("local").refill
        self._tasks: list[asyncio.Task[None]] = []
        self._inherited = b""
        self._listed_tick: int | None = None
        """The index's tick when the list was written. None while the predecessor's list is in use."""

    async def read_list(self) -> None:
        lists = await self._state.read(HOT_FILE) if self._refills and self._chain.tiers else []
        self._inherited = next((data for data in lists if not len(data) % KEY_BYTES), b"")

    def start(self) -> None:
        if self._chain.tiers:
            self._tasks = [asyncio.create_task(self._refill()), asyncio.create_task(self._renew_pins())]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            self._index.lookup(b"".join(self._pins.all_keys()))  # The last audit covers them first.
            self._list_hottest()

    def drop_list(self) -> None:
        """Deletes the list on file, which may name what has been removed. The next is written in its time."""
        self._state.write(HOT_FILE, None)
        if self._listed_tick is not None:
            self._listed_tick = -1

    async def prefetch(self, keys: list[Key]) -> None:
        """Fetches in order those of these objects that memory lacks. Raises at the first that cannot come."""
        for batch in self._batches(keys):
            await self._fetch(batch)

    async def _fetch_all(self, keys: list[Key], may_evict: bool) -> bool:
        """Goes on past a batch that fails, as one tenant's over its quota does. Returns whether none did."""
        is_complete = True
        for batch in self._batches(keys, may_evict):
            try:
                await self._fetch(batch)
            except StoreError:  # The tier has logged and counted it.
                is_complete = False
        return is_complete

    def _batches(self, keys: list[Key], may_evict: bool = True) -> Iterator[list[Key]]:
        """Cuts each batch when the last has arrived, by the room that there is then."""
        waiting = deque(keys if self._chain.tiers else ())
        while waiting:
            usage = self._index.usage()
            room = usage["capacity"] // 8
            if not may_evict:
                if size_of(waiting[0]) + 2 * PAGE > usage["free"]:
                    return
                room = min(room, usage["free"] // 2)  # Each object takes a little more than its size.
            yield pop_keys(waiting, room, LOOKUP_KEYS)

    async def _fetch(self, keys: list[Key]) -> None:
        await asyncio.sleep(0)
        if missing := self._missing(keys):
            await self._chain.fetch(missing, self._missing, Urgency.AHEAD, self._timeout)

    def _missing(self, keys: list[Key]) -> list[Key]:
        self._pins.check(keys)
        return [key for key, found in zip(keys, self._index.peek(b"".join(keys)), strict=True) if not found]

    async def _refill(self) -> None:
        hottest, self._inherited = self._inherited, b""
        backoff, started, before = Backoff(1.0, 60.0), time.monotonic(), self._index.usage()["objects"]
        for _ in range(_TRIES):
            is_complete = await self._fetch_all(self._pins.all_keys(), may_evict=True)
            for part in _in_parts(hottest):
                is_complete &= await self._fetch_all(split_keys(part), may_evict=False)
            if is_complete:
                break
            await asyncio.sleep(backoff.next_pause())
        # They came hottest first, and would be evicted in that order.
        for part in reversed(_in_parts(hottest)):
            self._index.lookup(part)
            await asyncio.sleep(0)
        if hottest or self._pins.pinned_bytes:
            arrived = self._index.usage()["objects"] - before
            log.info("Memory is refilled: %d objects came in %.1f s.", arrived, time.monotonic() - started)
        self._listed_tick, count = -1, 0
        while self._refills:
            await asyncio.sleep(UPKEEP_SECONDS + count / _HOT_KEYS_PER_SECOND)
            count = self._list_hottest()

    async def _renew_pins(self) -> None:
        """Keeps the pinned prompts both in the tiers and in memory, though no request may ask for them."""
        seen_tick, rounds = self._index.tick(), 0
        while True:
            await asyncio.sleep(UPKEEP_SECONDS + self._pins.pinned_objects / _HOT_KEYS_PER_SECOND)
            # A store may charge for each request, so an idle server asks only once a minute.
            is_due = not (rounds := rounds + 1) % 12
            keys = self._pins.all_keys() if is_due or self._index.tick() != seen_tick else []
            for part in _in_parts(b"".join(keys)):
                self._index.lookup(part)  # The audit writes again what was used and a tier has evicted.
                await asyncio.sleep(0)
            if is_due:  # Another node may have saved them, or a tier has come back.
                await self._fetch_all(keys, may_evict=True)
            seen_tick = self._index.tick()

    def _list_hottest(self) -> int:
        """Starts to write the list if it has changed, and returns its length.

        It leaves out namespaces without a record, such as those of commands, for which no engine will ask.
        """
        if not self._refills or self._listed_tick in (None, self._index.tick()):
            return 0
        self._listed_tick = self._index.tick()
        if not (records := self._records()):
            return 0
        rows = np.frombuffer(self._index.used_since(0, MAX_HOT_KEYS), np.uint8).reshape(-1, KEY_BYTES)
        namespaces = rows[:, NAMESPACE].copy().view(f"S{NAMESPACE_BYTES}")[:, 0]
        rows = rows[np.isin(namespaces, list(records.values()))]
        self._state.write(HOT_FILE, b"".join([*records, rows.tobytes()]))
        return len(rows)

    def _records(self) -> dict[Key, bytes]:
        """Returns the key of each record in memory, with its namespace."""
        offsets, ticket = self._index.acquire(b"".join(KEYS), is_use=False)
        starts = np.frombuffer(offsets, np.int64)
        slots = [self._memory[at : at + RECORD_BYTES].tobytes() for at in starts[starts >= 0]]
        self._index.release(ticket)
        records = zip(compress(KEYS, starts >= 0), map(NamespaceRecord.parse, slots), strict=True)
        return {key: bytes.fromhex(record.id) for key, record in records if record}


def _in_parts(keys: bytes) -> list[bytes]:
    step = 4 * LOOKUP_KEYS * KEY_BYTES
    return [keys[at : at + step] for at in range(0, len(keys), step)]
