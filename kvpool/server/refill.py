"""Brings objects from the tiers into memory before any request asks. Everything here runs on the event loop.

A server that starts fetches its pinned prompts, and then what its predecessor used last, into whatever memory
is free. All of it goes behind the loads.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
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

    async def fetch(self, keys: list[Key], room: Callable[[], int] | None = None) -> None:
        """Fetches in order those of these objects that memory lacks, for as long as they fit in `room()`."""
        waiting = deque(keys)
        while waiting and self._chain.tiers:
            step = self._index.usage()["capacity"] // 8
            if (missing := deque(self._missing(pop_keys(waiting, step, LOOKUP_KEYS)))) and room:
                if size_of(missing[0]) > room():
                    return
                batch = pop_keys(missing, room() // 2)  # Each takes a little more than its size.
                waiting.extendleft(reversed(missing))
            else:
                batch = list(missing)
            if batch:
                await self._chain.fetch(batch, self._missing, Urgency.AHEAD, self._timeout)
            await asyncio.sleep(0)

    def _missing(self, keys: list[Key]) -> list[Key]:
        self._pins.check(keys)
        return [key for key, found in zip(keys, self._index.peek(b"".join(keys)), strict=True) if not found]

    async def _refill(self) -> None:
        hottest, self._inherited = self._inherited, b""
        backoff, started, before = Backoff(1.0, 60.0), time.monotonic(), self._index.usage()["objects"]
        for _ in range(_TRIES):
            with suppress(StoreError):  # The tier has logged and counted it.
                await self.fetch(self._pins.all_keys())
                for part in _in_parts(hottest):
                    await self.fetch(split_keys(part), lambda: self._index.usage()["free"] - 2 * PAGE)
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
                with suppress(StoreError):
                    await self.fetch(keys)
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
