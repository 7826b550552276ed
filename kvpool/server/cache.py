"""The server's cache: memory, over any number of lower tiers.

Everything here runs on the event loop. A request that memory can answer returns its answer, and one that
needs a tier returns a coroutine, so a memory hit never waits for anything.
"""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.keys import CHUNK_KEY, NAMESPACE, Key, split_keys
from kvpool.server.accounting import HitCounts, RemovalLog
from kvpool.server.protocol import CURSOR
from kvpool.server.settings import LocalSettings
from kvpool.server.tier import MAX_BACKLOG_OBJECTS, LowerTier
from kvpool.server.tiers import TierChain
from kvpool.store import MISSING, Role, StoreContext
from kvpool_native._index import Index

Answer: TypeAlias = bytes | Coroutine[Any, Any, bytes]

_STATUS_SECONDS = 0.5


@dataclass
class LeaseHandle:
    """Holds a lease's ticket, which grows as objects arrive from the tiers."""

    ticket: bytes = b""


class TieredCache:
    def __init__(self, settings: Settings, memory: NDArray[np.uint8]) -> None:
        self._local: LocalSettings = settings.section("local")
        self.index = Index.over(memory)
        self.index.set_expiry(self._local.expiry)
        for name, rule in self._local.namespaces.items():
            default = 0 if rule.pinned else self._local.expiry
            expiry = default if rule.expiry is None else rule.expiry
            self.index.set_rule(bytes.fromhex(name), rule.quota or 0, expiry, rule.pinned)
        self.capacity = self.index.usage()["capacity"]
        self.removed = RemovalLog()
        self._client = StoreContext(settings, Role.WORKER)
        self._tiers = [LowerTier(name, self._client, self.index, memory) for name in self._local.tiers]
        self._below = TierChain(self._tiers, self.index, self._local.tier_wait, self._note_evictions)
        self._names = ["memory", *self._local.tiers]
        self._hits = HitCounts(self._names)
        self._checksum_rejections = 0
        self._polling: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._below.open()

    async def close(self, flush_timeout: float) -> None:
        await self._below.close(flush_timeout)

    def tick(self, now: float) -> None:
        self.index.expire(now)
        self._note_evictions()
        counters = self._client.stats.take().get("counters", {})
        self._checksum_rejections += sum(counters.get("checksum_rejections", {}).values())
        for tier in self._tiers:
            tier.flush_soon()
        if self._tiers and (self._polling is None or self._polling.done()):
            self._polling = asyncio.create_task(self._note_last_tier())

    # Requests

    def exists(self, keys: bytes, wait: float) -> Answer:
        found = self.index.lookup(keys)
        if self._tiers and 0 in found:
            return self._exists_below(keys, found, wait)
        self._hits.add(keys, found)
        return found

    def reserve(self, keys: bytes, borrower: LeaseHandle) -> bytes:
        has_copies = any(tier.keeps_up for tier in self._tiers)
        offsets, borrower.ticket = self.index.reserve(keys, has_copies)
        self._note_evictions()
        return offsets

    def acquire(self, keys: bytes, borrower: LeaseHandle, wait: float) -> Answer:
        offsets, borrower.ticket = self.index.acquire(keys)
        places = np.frombuffer(offsets, np.int64)
        if self._tiers and MISSING in places:
            return self._acquire_below(split_keys(keys), places.copy(), borrower, wait)
        return offsets

    def give_back(self, borrower: LeaseHandle, commit: bool) -> None:
        ticket, borrower.ticket = borrower.ticket, b""
        if not commit:
            return self.index.release(ticket)
        committed = self.index.commit(ticket)
        if self._tiers:
            keys = split_keys(committed)
            self._note_only_in_memory(keys)
            for tier in self._tiers:
                tier.write_later(keys)

    def remove(self, keys: bytes, wait: float) -> Answer:
        self.index.remove(keys)
        self._note_evictions()
        if not self._tiers:
            return b""
        self.removed.add(keys)
        listed = split_keys(keys)
        return self._finish(self._below.remove(listed, lambda store: store.remove(listed)), wait)

    async def clear(self, namespace: bytes) -> bytes:
        """Counts the objects of the tier that had most, since the tiers hold copies of each other."""
        count = self.index.clear(namespace)
        self.removed.add(self.index.take_evicted(one_per_chunk=True))
        for tier in self._tiers:
            for key in [key for key in tier.only_in_memory if key[NAMESPACE] == namespace]:
                del tier.only_in_memory[key]
        below = self._below.remove([namespace], lambda store: store.clear(namespace))
        self._hits.by_namespace.pop(namespace, None)
        return CURSOR.pack(max([count, *await asyncio.shield(below)]))

    async def status(self) -> dict[str, Any]:
        below = await asyncio.gather(*(tier.status(_STATUS_SECONDS) for tier in self._tiers))
        usage = self.index.usage()
        own = {name: usage[name] for name in ("capacity", "used", "objects")}
        held = {name: (objects, used) for name, objects, used in self.index.namespaces()}
        namespaces = {}
        for name in sorted(held.keys() | self._hits.by_namespace.keys()):
            objects, used = held.get(name, (0, 0))
            counts = self._hits.by_namespace.get(name, Counter())
            hits = {tier: counts[i] for i, tier in enumerate(self._names, 1)}
            namespaces[name.hex()] = {"objects": objects, "used": used, "hits": hits, "misses": counts[0]}
        total = self._hits.total
        return usage | {
            "hits": total.total() - total[0],
            "misses": total[0],
            "tiers": {
                name: tier | {"hits": total[i]}
                for i, (name, tier) in enumerate(zip(self._names, [own, *below], strict=True), 1)
            },
            "checksum_rejections": self._checksum_rejections,
            "namespaces": namespaces,
        }

    # The way up

    async def _exists_below(self, joined: bytes, in_memory: bytes, wait: float) -> bytes:
        keys = split_keys(joined)
        hurry = 1 in in_memory
        absent = [key for key, hit in zip(keys, in_memory, strict=True) if not hit]
        levels = await self._below.locate(absent, min(wait, self._local.tier_wait) if hurry else wait, hurry)
        self._below.prefetch(levels)
        found = bytes(hit or levels.get(key, -2) + 2 for key, hit in zip(keys, in_memory, strict=True))
        self._hits.add(joined, found)
        return found

    async def _acquire_below(
        self, keys: list[Key], offsets: NDArray[np.int64], borrower: LeaseHandle, wait: float
    ) -> bytes:
        """Leases each batch as it arrives. What has not come within `wait` is missing."""
        wanted = {keys[i]: i for i in np.flatnonzero(offsets == MISSING)}

        def lease(batch: list[Key]) -> list[Key]:
            places, ticket = self.index.acquire(b"".join(batch))
            borrower.ticket += ticket
            offsets[[wanted[key] for key in batch]] = np.frombuffer(places, np.int64)
            return [key for key in batch if offsets[wanted[key]] == MISSING]

        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                levels = await self._below.locate(list(wanted), wait / 2, hurry=False)
                for batch in self._below.batches(levels):
                    await self._below.bring(batch, levels, needed=True)
                    # A prefetch that was under way may have found no room.
                    if rest := lease(batch):
                        await self._below.bring(rest, levels, needed=True)
                        lease(rest)
        lease([key for key, i in wanted.items() if offsets[i] == MISSING])
        return offsets.tobytes()

    # The way out

    async def _finish(self, task: "asyncio.Task[Any]", wait: float) -> bytes:
        try:
            await asyncio.wait_for(asyncio.shield(task), wait)
        except TimeoutError:
            raise StoreError("a tier did not answer in time") from None
        return b""

    def _note_evictions(self) -> None:
        gone = self.index.take_evicted(one_per_chunk=not self._tiers)
        if not self._tiers:
            self.removed.add(gone)
        elif only_in_memory := self._tiers[-1].only_in_memory:
            last = {key[CHUNK_KEY]: key for key in split_keys(gone) if only_in_memory.pop(key, False)}
            self.removed.add(b"".join(last.values()))

    def _note_only_in_memory(self, keys: Iterable[Key]) -> None:
        only_in_memory = self._tiers[-1].only_in_memory
        only_in_memory.update(dict.fromkeys(keys, True))
        while len(only_in_memory) > MAX_BACKLOG_OBJECTS:
            only_in_memory.popitem(last=False)

    async def _note_last_tier(self) -> None:
        """With tiers, a chunk has left the store once both the farthest and memory have let go of it."""
        tier = self._tiers[-1]
        if keys := await tier.ask(lambda store: store.take_removed()):
            held = self.index.peek(b"".join(keys))
            self.removed.add(b"".join(key for key, hit in zip(keys, held, strict=True) if not hit))
            self._note_only_in_memory(compress(keys, held))
