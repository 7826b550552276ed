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
from kvpool.server.tiers import TierChain
from kvpool.server.writeback import MAX_BACKLOG_OBJECTS
from kvpool.store import MEMORY_TIER, MISSING
from kvpool_native._index import Index

Answer: TypeAlias = bytes | Coroutine[Any, Any, bytes]

_STATUS_SECONDS = 0.5


@dataclass
class LeaseHandle:
    """One lease on the server. The index's ticket for it grows as objects arrive from the tiers."""

    ticket: bytes = b""


class TieredCache:
    """Answers clients' requests from memory, and from the lower tiers where memory misses."""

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
        self._chain = TierChain(settings, self.index, memory, self._log_evictions)
        self._tiers, self._writebacks = self._chain.tiers, self._chain.writebacks
        self._tier_names = [MEMORY_TIER, *self._local.tiers]
        self._hits = HitCounts(self._tier_names)
        self._polling: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._chain.open()

    async def close(self, flush_timeout: float) -> None:
        await self._chain.close(flush_timeout)

    def tick(self, now: float) -> None:
        """Does the periodic work: expiry, write-back, and asking the last tier what it has evicted."""
        self.index.expire(now)
        self._log_evictions()
        for writeback in self._writebacks:
            writeback.start_due_work()
        if self._tiers and (self._polling is None or self._polling.done()):
            self._polling = asyncio.create_task(self._log_last_tier_removals())

    # Requests

    def exists(self, keys: bytes, wait: float) -> Answer:
        found = self.index.lookup(keys)
        if self._tiers and 0 in found:
            return self._exists_in_tiers(keys, found, wait)
        self._hits.add(keys, found)
        return found

    def reserve(self, keys: bytes, lease: LeaseHandle) -> bytes:
        backed_by_tier = any(writeback.keeps_up for writeback in self._writebacks)
        offsets, lease.ticket = self.index.reserve(keys, backed_by_tier)
        self._log_evictions()
        return offsets

    def acquire(self, keys: bytes, lease: LeaseHandle, wait: float) -> Answer:
        offsets, lease.ticket = self.index.acquire(keys)
        starts = np.frombuffer(offsets, np.int64)
        if self._tiers and MISSING in starts:
            return self._acquire_from_tiers(split_keys(keys), starts.copy(), lease, wait)
        return offsets

    def end_lease(self, lease: LeaseHandle, commit: bool) -> None:
        """Releases a lease, or commits it and queues its objects for the tiers."""
        ticket, lease.ticket = lease.ticket, b""
        if not commit:
            return self.index.release(ticket)
        committed = self.index.commit(ticket)
        if self._tiers:
            keys = split_keys(committed)
            self._note_only_in_memory(keys)
            for writeback in self._writebacks:
                writeback.add(keys)

    def remove(self, keys: bytes, wait: float) -> Answer:
        self.index.remove(keys)
        self._log_evictions()
        if not self._tiers:
            return b""
        self.removed.add(keys)
        listed = split_keys(keys)
        return self._await_removal(self._chain.remove(listed, lambda store: store.remove(listed)), wait)

    async def clear(self, namespace: bytes) -> bytes:
        """Removes a namespace, and returns the largest count of any tier, since the tiers hold copies."""
        count = self.index.clear(namespace)
        self.removed.add(self.index.take_evicted(one_per_chunk=True))
        for writeback in self._writebacks:
            for key in [key for key in writeback.only_in_memory if key[NAMESPACE] == namespace]:
                del writeback.only_in_memory[key]
        removal = self._chain.remove([namespace], lambda store: store.clear(namespace))
        self._hits.by_namespace.pop(namespace, None)
        return CURSOR.pack(max([count, *await asyncio.shield(removal)]))

    async def status(self) -> dict[str, Any]:
        lower = await self._chain.status(_STATUS_SECONDS)
        usage = self.index.usage()
        own = {name: usage[name] for name in ("capacity", "used", "objects")}
        in_memory = {name: (objects, used) for name, objects, used in self.index.namespaces()}
        namespaces = {}
        for name in sorted(in_memory.keys() | self._hits.by_namespace.keys()):
            objects, used = in_memory.get(name, (0, 0))
            counts = self._hits.by_namespace.get(name, Counter())
            hits = {tier: counts[i] for i, tier in enumerate(self._tier_names, 1)}
            namespaces[name.hex()] = {"objects": objects, "used": used, "hits": hits, "misses": counts[0]}
        total = self._hits.total
        return usage | {
            "hits": total.total() - total[0],
            "misses": total[0],
            "tiers": {
                name: tier | {"hits": total[i]}
                for i, (name, tier) in enumerate(zip(self._tier_names, [own, *lower], strict=True), 1)
            },
            "checksum_rejections": sum(tier["checksum_rejections"] for tier in lower),
            "namespaces": namespaces,
        }

    # Reading from the tiers

    async def _exists_in_tiers(self, joined: bytes, in_memory: bytes, wait: float) -> bytes:
        keys = split_keys(joined)
        skip_slow = 1 in in_memory
        absent = [key for key, hit in zip(keys, in_memory, strict=True) if not hit]
        levels = await self._chain.locate(
            absent, min(wait, self._local.tier_wait) if skip_slow else wait, skip_slow
        )
        self._chain.promote_ahead(levels)
        # Memory is 1, so the tier at level 0 is 2. A key in no tier gives 0.
        found = bytes(hit or levels.get(key, -2) + 2 for key, hit in zip(keys, in_memory, strict=True))
        self._hits.add(joined, found)
        return found

    async def _acquire_from_tiers(
        self, keys: list[Key], offsets: NDArray[np.int64], lease: LeaseHandle, wait: float
    ) -> bytes:
        """Promotes the missing objects, and leases each batch as it arrives. After `wait`, the rest miss."""
        wanted = {keys[i]: i for i in np.flatnonzero(offsets == MISSING)}

        def lease_batch(batch: list[Key]) -> list[Key]:
            starts, ticket = self.index.acquire(b"".join(batch))
            lease.ticket += ticket
            offsets[[wanted[key] for key in batch]] = np.frombuffer(starts, np.int64)
            return [key for key in batch if offsets[wanted[key]] == MISSING]

        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                levels = await self._chain.locate(list(wanted), wait / 2, skip_slow=False)
                for batch in self._chain.batches(levels):
                    await self._chain.promote(batch, levels, needed=True)
                    # A promotion that was already under way may have found no room.
                    if rest := lease_batch(batch):
                        await self._chain.promote(rest, levels, needed=True)
                        lease_batch(rest)
        lease_batch([key for key, i in wanted.items() if offsets[i] == MISSING])
        return offsets.tobytes()

    # Removals

    async def _await_removal(self, task: "asyncio.Task[Any]", wait: float) -> bytes:
        try:
            await asyncio.wait_for(asyncio.shield(task), wait)
        except TimeoutError:
            raise StoreError("a tier did not answer in time") from None
        return b""

    def _log_evictions(self) -> None:
        """Logs as removed the chunks that memory has evicted and the last tier does not have."""
        gone = self.index.take_evicted(one_per_chunk=not self._tiers)
        if not self._tiers:
            self.removed.add(gone)
        elif only_in_memory := self._writebacks[-1].only_in_memory:
            last = {key[CHUNK_KEY]: key for key in split_keys(gone) if only_in_memory.pop(key, False)}
            self.removed.add(b"".join(last.values()))

    def _note_only_in_memory(self, keys: Iterable[Key]) -> None:
        only_in_memory = self._writebacks[-1].only_in_memory
        only_in_memory.update(dict.fromkeys(keys, True))
        while len(only_in_memory) > MAX_BACKLOG_OBJECTS:
            only_in_memory.popitem(last=False)

    async def _log_last_tier_removals(self) -> None:
        """Logs as removed the chunks that the last tier has evicted and memory does not have."""
        tier = self._tiers[-1]
        if keys := await tier.query(lambda store: store.take_removed()):
            in_memory = self.index.peek(b"".join(keys))
            self.removed.add(b"".join(key for key, hit in zip(keys, in_memory, strict=True) if not hit))
            self._note_only_in_memory(compress(keys, in_memory))
