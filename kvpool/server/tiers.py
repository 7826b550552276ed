"""The tiers below memory, taken together: locating objects, promoting them to memory, and removing them.

Everything here runs on the event loop. A level is an index into the tiers, nearest first.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.keys import NAMESPACE, Key, size_of, split_keys
from kvpool.server.settings import LocalSettings
from kvpool.server.tier import LowerTier
from kvpool.server.writeback import WritebackQueue
from kvpool.store import Store
from kvpool_native._index import Index

T = TypeVar("T")

_OPEN_SECONDS = 20.0
_MAX_PROMOTIONS_AHEAD = 64


class TierChain:
    """The lower tiers in order, nearest first."""

    def __init__(
        self, settings: Settings, index: Index, memory: NDArray[np.uint8], log_evictions: Callable[[], None]
    ) -> None:
        """`log_evictions` is called whenever a fetch has made room in memory."""
        local: LocalSettings = settings.section("local")
        self.tiers = [LowerTier(name, settings, memory) for name in local.tiers]
        max_backlog_bytes = len(memory) if local.backlog is None else local.backlog
        # Together, the queues pin at most a quarter of memory.
        self.writebacks = [
            WritebackQueue(tier, index, max_backlog_bytes, len(memory) // (4 * len(self.tiers)))
            for tier in self.tiers
        ]
        self._index, self._tier_wait = index, local.tier_wait
        self._log_evictions = log_evictions
        self._capacity = index.usage()["capacity"]
        self._tasks: set[asyncio.Task[Any]] = set()
        self._fetching: dict[Key, asyncio.Task[None]] = {}
        self._promotions_ahead = 0
        self._being_removed: list[frozenset[bytes]] = []
        """The keys and namespaces that are being removed from the tiers, and so must not be promoted."""

    async def open(self) -> None:
        """Opens the tiers. One that takes very long goes on opening in the background."""
        if opening := [self._spawn(tier.open()) for tier in self.tiers]:
            done, _ = await asyncio.wait(opening, timeout=_OPEN_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()

    async def close(self, flush_timeout: float) -> None:
        async def flush_and_close(tier: LowerTier, writeback: WritebackQueue) -> None:
            await writeback.flush(flush_timeout)
            await tier.close()

        await asyncio.gather(*map(flush_and_close, self.tiers, self.writebacks))

    async def status(self, timeout: float) -> list[dict[str, Any]]:
        """Returns the status of each tier and its write-back queue."""

        async def status_of(tier: LowerTier, writeback: WritebackQueue) -> dict[str, Any]:
            return await tier.status(timeout) | writeback.status()

        return await asyncio.gather(*map(status_of, self.tiers, self.writebacks))

    async def locate(self, keys: list[Key], wait: float, skip_slow: bool) -> dict[Key, int]:
        """Returns the level of the nearest tier that has each key, in the order of the keys.

        A tier that does not answer within `wait` counts as a miss. `skip_slow` does not wait for slow tiers.
        """
        keys = list(dict.fromkeys(self._not_being_removed(keys)))
        lookups = [self._spawn(self._look_up(tier, keys)) for tier in self.tiers]
        levels: dict[Key, int] = {}
        pending = {
            task for tier, task in zip(self.tiers, lookups, strict=True) if not (skip_slow and tier.slow)
        }
        deadline = asyncio.get_running_loop().time() + wait
        for level, (tier, task) in enumerate(zip(self.tiers, lookups, strict=True)):
            if len(levels) == len(keys):
                break
            if task in pending:
                await asyncio.wait([task], timeout=max(deadline - asyncio.get_running_loop().time(), 0))
            if task.done():
                levels = {key: level for key, hit in zip(keys, task.result(), strict=False) if hit} | levels
            else:
                tier.slow = True
                tier.counts["late"] += 1
        return {key: levels[key] for key in keys if key in levels}

    async def _look_up(self, tier: LowerTier, keys: list[Key]) -> bytes:
        loop = asyncio.get_running_loop()
        started = loop.time()
        found = await tier.query(lambda store: store.exists(keys))
        tier.slow = found is None or loop.time() - started > self._tier_wait
        return found or b""

    def promote_ahead(self, levels: dict[Key, int]) -> None:
        """Starts to promote what `locate` found, ahead of its load, unless too much is under way."""
        if levels and self._promotions_ahead < _MAX_PROMOTIONS_AHEAD:
            self._promotions_ahead += 1
            self._spawn(self._promote_ahead(levels))

    async def _promote_ahead(self, levels: dict[Key, int]) -> None:
        room = self._capacity // 2
        try:
            for batch in self.batches(levels):
                if (room := room - sum(map(size_of, batch))) < 0:
                    break
                await self.promote(batch, levels, needed=False)
        finally:
            self._promotions_ahead -= 1

    def batches(self, levels: dict[Key, int]) -> list[list[Key]]:
        return list(self.tiers[max(levels.values())].batches(list(levels))) if levels else []

    async def promote(self, keys: list[Key], levels: dict[Key, int], needed: bool) -> None:
        """Copies objects into memory, and returns when each is there or has failed. Callers share a fetch.

        Objects that are `needed` now may evict the head of their own prompt, so a prompt that is larger
        than memory streams through it.
        """
        if new := [key for key in self._not_being_removed(keys) if key not in self._fetching]:
            task = self._spawn(self._fetch(new, min(levels[key] for key in new), needed))
            self._fetching.update(dict.fromkeys(new, task))
        if tasks := {self._fetching[key] for key in keys if key in self._fetching}:
            await asyncio.wait(tasks)

    async def _fetch(self, keys: list[Key], nearest: int, needed: bool) -> None:
        """Reserves memory, and fills it from the nearest tier that delivers.

        This task must never be cancelled, because a tier's thread writes into the reservation.
        """
        wanted = self._not_being_removed(keys)
        offsets, ticket = self._index.reserve(b"".join(wanted), needed)
        self._log_evictions()
        starts = zip(wanted, np.frombuffer(offsets, np.int64).tolist(), strict=True)
        missing = {key: offset for key, offset in starts if offset >= 0}
        sources: dict[Key, int] = {}
        try:
            for level, tier in list(enumerate(self.tiers))[nearest:]:
                if missing:
                    fetched = await tier.read_into(missing)
                    sources |= {key: level for key, ok in zip(missing, fetched, strict=True) if ok}
                    missing = {key: offset for key, offset in missing.items() if key not in sources}
        finally:
            # If a key was removed meanwhile and another client is writing it, that write is lost too.
            self._index.remove(b"".join(missing))
            committed = split_keys(self._index.commit(ticket))
            for key in keys:
                del self._fetching[key]
        for level, writeback in enumerate(self.writebacks):
            writeback.add([key for key in committed if sources[key] > level])

    def remove(self, names: list[bytes], work: Callable[[Store], Any]) -> "asyncio.Task[list[Any]]":
        """Starts `work` on every tier. Until it is done, these keys or namespaces are not promoted."""

        async def everywhere() -> list[Any]:
            try:
                calls = [tier.run_between_writes(work) for tier in self.tiers]
                results = await asyncio.gather(*calls, return_exceptions=True)
            finally:
                self._being_removed.remove(removed)
            for result in results:
                if isinstance(result, BaseException):
                    raise result
            return results

        removed = frozenset(names)
        self._being_removed.append(removed)
        return self._spawn(everywhere())

    def _not_being_removed(self, keys: list[Key]) -> list[Key]:
        for removed in self._being_removed:
            keys = [key for key in keys if key not in removed and key[NAMESPACE] not in removed]
        return keys

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
