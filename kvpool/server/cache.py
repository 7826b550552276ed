"""The server's cache: memory, over any number of lower tiers.

Everything here runs on the event loop. A request that memory can answer returns its answer, and one that
needs a tier returns a coroutine, so a memory hit never waits for anything.
"""

import asyncio
from collections import Counter
from collections.abc import Container, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.keys import CHUNK_KEY, KEY_BYTES, NAMESPACE, Key, split_keys
from kvpool.remote.envelope import HEADER_BYTES
from kvpool.server.accounting import HitCounts, RemovalLog
from kvpool.server.admission import SaveAdmission
from kvpool.server.announcements import ChunkAnnouncements
from kvpool.server.calls import Call
from kvpool.server.eraser import Eraser
from kvpool.server.fetch import Urgency
from kvpool.server.lease import LeaseHandle
from kvpool.server.promotion import HintName, Promoter
from kvpool.server.prompts import PromptService
from kvpool.server.protocol import CURSOR
from kvpool.server.rules import NamespaceRules
from kvpool.server.settings import LocalSettings
from kvpool.server.tiers import TierChain
from kvpool.server.writeback import MAX_BACKLOG_OBJECTS
from kvpool.store import MEMORY_TIER, MISSING
from kvpool.utils.memory import PAGED_BYTES
from kvpool_native._index import Index

Answer: TypeAlias = bytes | Coroutine[Any, Any, bytes]

_STATUS_SECONDS = 0.5
_CLEAR_STEP = 2**11
"""A `clear` lets other requests in after so many chunks and objects, which take a millisecond or two."""


@dataclass(frozen=True)
class TierWait:
    """How long a request may wait for the tiers."""

    patience: float
    """How long a tier may make no progress."""
    total: float | None = None
    """For a client that takes no heartbeats: when it gets what there is, before its own deadline passes."""


def new_index(settings: LocalSettings, memory: NDArray[np.uint8]) -> Index:
    # A tier moves each object with its header, straight from and to where it lies.
    return Index.over(memory, HEADER_BYTES, PAGED_BYTES) if settings.tiers else Index.over(memory)


class TieredCache:
    """Answers clients' requests from memory, and from the lower tiers where memory misses."""

    def __init__(
        self,
        settings: Settings,
        memory: NDArray[np.uint8],
        descriptor: int | None = None,
        index: Index | None = None,
    ) -> None:
        """Without the `descriptor` of the memory's file, tiers cannot work in place.

        `index` is that of the objects which the memory has already.
        """
        self._local: LocalSettings = settings.section("local")
        self.index = index or new_index(self._local, memory)
        self.rules = NamespaceRules(self._local, self.index, memory)
        self.capacity = self.index.usage()["capacity"]
        self.removed = RemovalLog()
        self._chain = TierChain(settings, self.index, memory, self._reserve_for_fetch, descriptor)
        self.prompts = PromptService(settings, self.index, memory, self._chain, self.remove)
        self._promoter = Promoter(self._chain, self.index, settings.timeout, self.prompts.held_bytes)
        self._tiers, self._writebacks = self._chain.tiers, self._chain.writebacks
        self.eraser = Eraser(settings, self.index, self._tiers, self._clear_memory)
        self.eraser.listeners.append(lambda erasure, before: self.prompts.on_erased(erasure.scope, before))
        self._announcements = ChunkAnnouncements(settings, self.index, self._chain, self.removed)
        self.eraser.listeners.append(self._announcements.on_erasure)
        self._admission = SaveAdmission(self.index, self._writebacks)
        self._tier_names = [MEMORY_TIER, *self._local.tiers]
        self._hits = HitCounts(self._tier_names)
        self._polling: asyncio.Task[None] | None = None
        self.is_closed = False
        self.calls: dict[str, Call] = {}
        """What clients can ask by name. Each part adds its own."""
        self.calls |= self.prompts.calls | self._admission.calls
        self.calls |= self.eraser.calls
        self.calls |= self._announcements.calls

    async def open(self) -> None:
        await self.prompts.restore()
        await self._chain.open()
        await self.eraser.open()
        self.prompts.start_refill()

    async def close(self, flush_timeout: float) -> None:
        await self.eraser.finish(flush_timeout)
        self.is_closed = True
        self._promoter.drop_stale(clients=())
        await self.prompts.close()
        await self._chain.close(flush_timeout)
        await self.eraser.close()

    def keep_counts_of(self, earlier: "TieredCache") -> None:
        self._hits.continue_from(earlier._hits)

    def kept_keys(self) -> bytes:
        """Returns the keys that a smaller pool must keep before any others."""
        return b"".join(self.prompts.pins.all_keys())

    def key_warnings(self) -> list[str]:
        return [warning for tier in self._tiers for warning in tier.key_warnings]

    def tick(self, now: float, clients: Container[str]) -> None:
        """Does the periodic work: expiry, write-back, and asking the last tier what it has evicted."""
        self._promoter.drop_stale(clients)
        self.index.expire(now)
        self.prompts.pins.tick()
        self._admission.tick()
        self._log_evictions()
        self._announcements.tick()
        for writeback in self._writebacks:
            writeback.start_due_work()
        if self._tiers and (self._polling is None or self._polling.done()):
            self._polling = asyncio.create_task(self._log_last_tier_removals())

    # Requests

    def exists(self, keys: bytes, wait: TierWait) -> Answer:
        found = self.index.lookup(keys)
        if self._tiers and 0 in found:
            return self._exists_in_tiers(keys, found, wait)
        self._hits.add(keys, found)
        return found

    def reserve(self, keys: bytes, lease: LeaseHandle) -> bytes:
        self.rules.before_write(keys[NAMESPACE])
        backed_by_tier = any(writeback.keeps_up for writeback in self._writebacks)
        may_decline = self._admission.may_decline(keys) and not self.prompts.awaits(keys)
        offsets, lease.ticket = self._reserve_ahead_of_hints(keys, backed_by_tier, may_decline)
        return offsets

    def acquire(self, keys: bytes, lease: LeaseHandle, wait: TierWait) -> Answer:
        offsets, lease.ticket = self.index.acquire(keys)
        starts = np.frombuffer(offsets, np.int64)
        if self._tiers and MISSING in starts:
            return self._acquire_from_tiers(split_keys(keys), starts.tolist(), lease, wait)
        return offsets

    def promote_ahead(self, name: HintName, keys: bytes) -> None:
        if self._tiers:
            self._promoter.hint(name, keys)

    def end_lease(self, lease: LeaseHandle, commit: bool) -> None:
        """Releases a lease, or commits it and queues its objects for the tiers."""
        if not commit:
            self.index.release(lease.end())
        elif committed := self.index.commit(lease.end()):
            self.prompts.on_committed(committed)
            if self._tiers:
                keys = split_keys(committed)
                self._note_only_in_memory(keys)
                for writeback in self._writebacks:
                    writeback.add(keys)
        self._promoter.resume()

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
        self.prompts.on_erased(namespace)
        in_memory = self._clear_memory(namespace)
        removal = self._chain.remove([namespace], lambda store: store.clear(namespace), first=in_memory)
        return CURSOR.pack(max(await asyncio.shield(removal)))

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
            "hints": len(self._promoter),
            "tiers": {
                name: tier | {"hits": total[i]}
                for i, (name, tier) in enumerate(zip(self._tier_names, [own, *lower], strict=True), 1)
            },
            "checksum_rejections": sum(tier["checksum_rejections"] for tier in lower),
            "namespaces": namespaces,
        }

    # Reading from the tiers

    async def _exists_in_tiers(self, keys: bytes, in_memory: bytes, wait: TierWait) -> bytes:
        found = bytearray(in_memory)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait.total):
                await self._chain.locate(keys, found, wait.patience, has_hits=1 in in_memory)
        self._hits.add(keys, bytes(found))
        return bytes(found)

    async def _acquire_from_tiers(
        self, keys: list[Key], starts: list[int], lease: LeaseHandle, wait: TierWait
    ) -> bytes:
        """Fetches the missing objects, and leases each batch as it arrives."""
        offsets = dict(zip(keys, starts, strict=True))
        missing = [key for key, offset in offsets.items() if offset == MISSING]
        extend = partial(lease.extend, self.index, is_use=True, offsets=offsets)
        try:
            async with asyncio.timeout(wait.total):
                await self._chain.fetch(missing, extend, Urgency.AWAITED, wait.patience)
        except (TimeoutError, StoreError):
            if wait.total is None:
                raise
        return np.array([offsets[key] for key in keys], np.int64).tobytes()

    # Making room

    def _reserve_for_fetch(self, keys: bytes, urgency: Urgency) -> tuple[bytes, bytes]:
        """A load may evict the head of its own prompt, so one that is larger than memory streams through."""
        self.rules.before_write(keys[NAMESPACE])
        if urgency is Urgency.AWAITED:
            return self._reserve_ahead_of_hints(keys, has_copies=True)
        reserved = self.index.reserve(keys, False)
        self._log_evictions()
        return reserved

    def _reserve_ahead_of_hints(
        self, keys: bytes, has_copies: bool, may_decline: bool = False
    ) -> tuple[bytes, bytes]:
        """Returns the offsets and the ticket of a reservation. If nothing else makes room, hints give it."""
        reserved, ticket = self.index.reserve(keys, has_copies, may_decline)
        offsets = np.frombuffer(reserved, np.int64).copy()
        while (lacking := np.flatnonzero(offsets == MISSING)).size:
            again = np.frombuffer(keys, np.uint8).reshape(-1, KEY_BYTES)[lacking].tobytes()
            if not self._promoter.give_room(again[NAMESPACE]):
                break
            reserved, more = self.index.reserve(again, has_copies)
            offsets[lacking] = np.frombuffer(reserved, np.int64)
            ticket += more
        self._log_evictions()
        return offsets.tobytes(), ticket

    # Removals

    async def _clear_memory(self, namespace: bytes) -> int:
        count, position = 0, 1
        while position:
            dropped, position = self.index.clear_some(namespace, position, _CLEAR_STEP)
            count += dropped
            self._log_evictions(from_every_tier=True)
            await asyncio.sleep(0)
        self._hits.by_namespace.pop(namespace, None)
        return count

    async def _await_removal(self, task: "asyncio.Task[Any]", wait: float) -> bytes:
        try:
            await asyncio.wait_for(asyncio.shield(task), wait)
        except TimeoutError:
            raise StoreError("a tier did not answer in time") from None
        return b""

    def _log_evictions(self, from_every_tier: bool = False) -> None:
        """Logs as removed the chunks that memory has evicted and the last tier does not have."""
        gone = self.index.take_evicted(one_per_chunk=not self._tiers)
        if not self._tiers:
            self.removed.add(gone)
        elif (only_in_memory := self._writebacks[-1].only_in_memory) or from_every_tier:
            lost = [key for key in split_keys(gone) if only_in_memory.pop(key, False) or from_every_tier]
            self.removed.add(b"".join({key[CHUNK_KEY]: key for key in lost}.values()))

    def _note_only_in_memory(self, keys: Iterable[Key]) -> None:
        only_in_memory = self._writebacks[-1].only_in_memory
        only_in_memory.update(dict.fromkeys(keys, True))
        while len(only_in_memory) > MAX_BACKLOG_OBJECTS:
            only_in_memory.popitem(last=False)

    async def _log_last_tier_removals(self) -> None:
        """Logs as removed the chunks that the last tier has evicted and memory does not have."""
        tier = self._tiers[-1]
        removed = await tier.query(lambda store: store.take_removed()) or []
        for start in range(0, len(removed), _CLEAR_STEP):
            keys = removed[start : start + _CLEAR_STEP]
            in_memory = self.index.peek(b"".join(keys))
            self.removed.add(b"".join(key for key, hit in zip(keys, in_memory, strict=True) if not hit))
            self._note_only_in_memory(compress(keys, in_memory))
            await asyncio.sleep(0)
