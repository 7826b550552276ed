"""The tiers below memory, taken together: finding objects in them, fetching those, and removing them.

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
_MAX_PREFETCHES = 64


class TierChain:
    def __init__(
        self, tiers: list[LowerTier], index: Index, tier_wait: float, note_evictions: Callable[[], None]
    ) -> None:
        """`note_evictions` is called whenever a fetch has made room in memory."""
        self._tiers, self._index, self._tier_wait = tiers, index, tier_wait
        self._note_evictions = note_evictions
        self._capacity = index.usage()["capacity"]
        self._tasks: set[asyncio.Task[Any]] = set()
        self._fetching: dict[Key, asyncio.Task[None]] = {}
        self._prefetches = 0
        self._leaving: list[frozenset[bytes]] = []
        """The keys and namespaces that are being removed from the tiers, and must not come back up."""

    async def open(self) -> None:
        """A tier that takes very long to open joins later."""
        if opening := [self._spawn(tier.open()) for tier in self._tiers]:
            done, _ = await asyncio.wait(opening, timeout=_OPEN_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()

    async def close(self, flush_timeout: float) -> None:
        await asyncio.gather(*(tier.close(flush_timeout) for tier in self._tiers))

    async def locate(self, keys: list[Key], wait: float, hurry: bool) -> dict[Key, int]:
        """The nearest tier that says within `wait` that it has each key, in the order of the keys."""
        keys = list(dict.fromkeys(self._staying(keys)))
        asking = [self._spawn(self._ask(tier, keys)) for tier in self._tiers]
        levels: dict[Key, int] = {}
        pending = {task for tier, task in zip(self._tiers, asking, strict=True) if not (hurry and tier.slow)}
        deadline = asyncio.get_running_loop().time() + wait
        for level, (tier, task) in enumerate(zip(self._tiers, asking, strict=True)):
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

    async def _ask(self, tier: LowerTier, keys: list[Key]) -> bytes:
        loop = asyncio.get_running_loop()
        started = loop.time()
        found = await tier.ask(lambda store: store.exists(keys))
        tier.slow = found is None or loop.time() - started > self._tier_wait
        return found or b""

    def prefetch(self, levels: dict[Key, int]) -> None:
        """Starts to bring what `locate` found, unless too much is under way."""
        if levels and self._prefetches < _MAX_PREFETCHES:
            self._prefetches += 1
            self._spawn(self._prefetch(levels))

    async def _prefetch(self, levels: dict[Key, int]) -> None:
        room = self._capacity // 2
        try:
            for batch in self.batches(levels):
                if (room := room - sum(map(size_of, batch))) < 0:
                    break
                await self.bring(batch, levels, needed=False)
        finally:
            self._prefetches -= 1

    def batches(self, levels: dict[Key, int]) -> list[list[Key]]:
        return list(self._tiers[max(levels.values())].batches(list(levels))) if levels else []

    async def bring(self, keys: list[Key], levels: dict[Key, int], needed: bool) -> None:
        """Returns when each key is in memory or could not be had. One that is on its way is awaited.

        What is `needed` now may evict its own prompt, so a prompt larger than memory streams through it.
        """
        if new := [key for key in self._staying(keys) if key not in self._fetching]:
            task = self._spawn(self._fetch(new, min(levels[key] for key in new), needed))
            self._fetching.update(dict.fromkeys(new, task))
        if tasks := {self._fetching[key] for key in keys if key in self._fetching}:
            await asyncio.wait(tasks)

    async def _fetch(self, keys: list[Key], nearest: int, needed: bool) -> None:
        """Is never cancelled: a tier's thread writes into the reservation until it returns."""
        wanted = self._staying(keys)
        offsets, ticket = self._index.reserve(b"".join(wanted), has_copies=needed)
        self._note_evictions()
        places = zip(wanted, np.frombuffer(offsets, np.int64).tolist(), strict=True)
        missing = {key: offset for key, offset in places if offset >= 0}
        sources: dict[Key, int] = {}
        try:
            for level, tier in list(enumerate(self._tiers))[nearest:]:
                if missing:
                    came = await tier.fetch(list(missing), list(missing.values()))
                    sources |= {key: level for key, ok in zip(missing, came, strict=True) if ok}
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
        """Does `work` on every tier. Until it is done, these keys or namespaces are not fetched."""

        async def everywhere() -> list[Any]:
            try:
                results = await asyncio.gather(*(t.change(work) for t in self._tiers), return_exceptions=True)
            finally:
                self._leaving.remove(leaving)
            for result in results:
                if isinstance(result, BaseException):
                    raise result
            return results

        leaving = frozenset(names)
        self._leaving.append(leaving)
        return self._spawn(everywhere())

    def _staying(self, keys: list[Key]) -> list[Key]:
        for leaving in self._leaving:
            keys = [key for key in keys if key not in leaving and key[NAMESPACE] not in leaving]
        return keys

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
