"""The tiers below memory, taken together: locating objects, promoting them to memory, and removing them.

Everything here runs on the event loop. A level is an index into the tiers, nearest first.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import numpy as np

from kvpool.keys import NAMESPACE, Key, size_of, split_keys
from kvpool.server.tier import LowerTier
from kvpool.store import Store
from kvpool_native._index import Index

T = TypeVar("T")

_OPEN_SECONDS = 20.0
_MAX_PROMOTIONS_AHEAD = 64


class TierChain:
    """The lower tiers in order, nearest first."""

    def __init__(
        self, tiers: list[LowerTier], index: Index, tier_wait: float, log_evictions: Callable[[], None]
    ) -> None:
        """`log_evictions` is called whenever a fetch has made room in memory."""
        self._tiers, self._index, self._tier_wait = tiers, index, tier_wait
        self._log_evictions = log_evictions
        self._capacity = index.usage()["capacity"]
        self._tasks: set[asyncio.Task[Any]] = set()
        self._fetching: dict[Key, asyncio.Task[None]] = {}
        self._promotions_ahead = 0
        self._being_removed: list[frozenset[bytes]] = []
        """The keys and namespaces that are being removed from the tiers, and so must not be promoted."""

    async def open(self) -> None:
        """Opens the tiers. One that takes very long goes on opening in the background."""
        if opening := [self._spawn(tier.open()) for tier in self._tiers]:
            done, _ = await asyncio.wait(opening, timeout=_OPEN_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()

    async def close(self, flush_timeout: float) -> None:
        await asyncio.gather(*(tier.close(flush_timeout) for tier in self._tiers))

    async def locate(self, keys: list[Key], wait: float, skip_slow: bool) -> dict[Key, int]:
        """Returns the level of the nearest tier that has each key, in the order of the keys.

        A tier that does not answer within `wait` counts as a miss. `skip_slow` does not wait for slow tiers.
        """
        keys = list(dict.fromkeys(self._not_being_removed(keys)))
        lookups = [self._spawn(self._look_up(tier, keys)) for tier in self._tiers]
        levels: dict[Key, int] = {}
        pending = {
            task for tier, task in zip(self._tiers, lookups, strict=True) if not (skip_slow and tier.slow)
        }
        deadline = asyncio.get_running_loop().time() + wait
        for level, (tier, task) in enumerate(zip(self._tiers, lookups, strict=True)):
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
        found = await tier.ask(lambda store: store.exists(keys))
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
        return list(self._tiers[max(levels.values())].batches(list(levels))) if levels else []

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
            for level, tier in list(enumerate(self._tiers))[nearest:]:
                if missing:
                    fetched = await tier.fetch(list(missing), list(missing.values()))
                    sources |= {key: level for key, ok in zip(missing, fetched, strict=True) if ok}
                    missing = {key: offset for key, offset in missing.items() if key not in sources}
        finally:
            # If a key was removed meanwhile and another client is writing it, that write is lost too.
            self._index.remove(b"".join(missing))
            committed = split_keys(self._index.commit(ticket))
            for key in keys:
                del self._fetching[key]
        for level, tier in enumerate(self._tiers):
            tier.write_later([key for key in committed if sources[key] > level])

    def remove(self, names: list[bytes], work: Callable[[Store], Any]) -> "asyncio.Task[list[Any]]":
        """Starts `work` on every tier. Until it is done, these keys or namespaces are not promoted."""

        async def everywhere() -> list[Any]:
            try:
                results = await asyncio.gather(*(t.change(work) for t in self._tiers), return_exceptions=True)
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
