"""Promotes what queued requests will load, as their clients' hints say. Everything runs on the event loop.

Hints are served one after the other, oldest first. A hint leases its objects, whether they were fetched or
were in memory already, so no promotion evicts what it or an earlier one has brought.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvpool.errors import StoreError
from kvpool.keys import KEY_BYTES, NAMESPACE, Key, pop_keys, size_of, split_keys
from kvpool.server.fetch import Urgency
from kvpool.server.lease import LeaseHandle
from kvpool.server.tier import LOOKUP_KEYS
from kvpool.server.tiers import TierChain
from kvpool_native._index import Index

EXPIRY_SECONDS = 600.0
MAX_HINTS = 2**12
MAX_HINTED_KEYS = 2**21


class HintName(NamedTuple):
    """Identifies a hint. Each client has names of its own for its hits."""

    client: str
    hit: bytes


@dataclass(eq=False)
class _Hint:
    keys: bytes
    lease: LeaseHandle
    expires_at: float
    position: int = 0
    """Where in `keys` its promotion goes on. It is their end if there is nothing more to promote."""


class Promoter:
    """Keeps the clients' hints, and promotes them while less than half of unpinned memory is in use."""

    def __init__(
        self, chain: TierChain, index: Index, timeout: float, pinned: Callable[[], int] = lambda: 0
    ) -> None:
        """`pinned` returns the bytes that are leased for pins."""
        self._chain, self._index, self._timeout, self._pinned = chain, index, timeout, pinned
        self._capacity = index.usage()["capacity"]
        self._hints: dict[HintName, _Hint] = {}
        self._hinted_keys = 0
        self._under_way: tuple[_Hint, asyncio.Task[None]] | None = None

    def __len__(self) -> int:
        return len(self._hints)

    def hint(self, name: HintName, keys: bytes) -> None:
        """Adds a hint, or replaces one, which keeps its turn. No keys withdraw it."""
        if old := self._hints.get(name):
            self._end(old)
        fits = self._hinted_keys + len(keys) // KEY_BYTES <= MAX_HINTED_KEYS
        if keys and fits and (old or len(self._hints) < MAX_HINTS):
            self._hints[name] = _Hint(keys, LeaseHandle(), time.monotonic() + EXPIRY_SECONDS)
            self._hinted_keys += len(keys) // KEY_BYTES
        elif old:
            del self._hints[name]
        self.resume()

    def drop_stale(self, clients: Container[str]) -> None:
        """Drops the hints that have expired, and those of any other than these clients."""
        now = time.monotonic()
        for name, hint in list(self._hints.items()):
            if name.client not in clients or now >= hint.expires_at:
                self._end(self._hints.pop(name))
        self.resume()

    def give_room(self, namespace: bytes) -> bool:
        """Drops the newest hint that may be in the way of a load or a save. False if there is none.

        While half of memory is not leased, only the namespace's own hints can be, by filling its quota.
        """
        is_crowded = self._room() < 0
        for name, hint in reversed(self._hints.items()):
            if hint.lease.ticket and (is_crowded or hint.keys[NAMESPACE] == namespace):
                self._end(self._hints.pop(name))
                return True
        return False

    def resume(self) -> None:
        """Goes on with the oldest unfinished hint, if there is room for its next object."""
        if self._under_way:
            return
        hint = next((hint for hint in self._hints.values() if hint.position < len(hint.keys)), None)
        if hint and (keys := self._next_keys(hint)):
            task = asyncio.create_task(self._promote(hint, keys))
            task.add_done_callback(self._go_on)
            self._under_way = hint, task

    def _room(self) -> int:
        usage = self._index.usage()
        return (self._capacity + self._pinned()) // 2 - usage["leased"] - usage["reserved"]

    def _next_keys(self, hint: _Hint) -> list[Key]:
        room = self._room()
        if size_of(hint.keys[hint.position : hint.position + KEY_BYTES]) > room:
            return []
        rest = split_keys(hint.keys[hint.position : hint.position + LOOKUP_KEYS * KEY_BYTES])
        # Loads may lease memory meanwhile, so the room is measured again after a small share of it.
        return pop_keys(deque(rest), min(room, self._capacity // 8))

    async def _promote(self, hint: _Hint, keys: list[Key]) -> None:
        """Promotes a hint's next objects. If one cannot be had, the rest are left to the load."""
        lease = partial(hint.lease.extend, self._index, is_use=False)
        end, hint.position = hint.position + len(keys) * KEY_BYTES, len(hint.keys)
        with suppress(StoreError):  # The tier has logged and counted it.
            if await self._chain.fetch(lease(keys), lease, Urgency.AHEAD, self._timeout):
                hint.position = end

    def _go_on(self, _: "asyncio.Task[None]") -> None:
        self._under_way = None
        self.resume()

    def _end(self, hint: _Hint) -> None:
        self._hinted_keys -= len(hint.keys) // KEY_BYTES
        self._index.release(hint.lease.end())
        if self._under_way and self._under_way[0] is hint:
            self._under_way[1].cancel()
