"""The tiers below memory, taken together: locating objects, fetching them into memory, and removing them.

Everything here runs on the event loop.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress, filterfalse
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.keys import KEY_BYTES, NAMESPACE, Key, split_keys
from kvpool.server.fetch import FetchQueue, LeaseObjects, Reservation, Urgency
from kvpool.server.settings import LocalSettings
from kvpool.server.sightings import Sightings
from kvpool.server.tier import LOOKUP_KEYS, LOOKUP_THREADS, BatchOutcome, LowerTier
from kvpool.server.writeback import WritebackQueue
from kvpool.store import MISSING, PRESENT, Store
from kvpool_native._index import Index

T = TypeVar("T")

_OPEN_SECONDS = 20.0
FIRST_TIER = 2
"""In a lookup's answer, 0 is a miss and 1 is memory. The tiers follow, nearest first."""
_HUNG_FACTOR = 10
"""A store fails a transfer that stalls, and a slow one may outlast any wait. So a fetch ends by the clock
only after so many times its caller's patience, when the store must have hung."""
_GIVE_WAY_SECONDS = 0.05
"""Promotions pause for this long after a load's fetch, since the load is about to ask for more."""
_REFUSALS = {
    MISSING: "its memory has no room for the objects of a tier; raise local.memory, or their tenant's quota",
    PRESENT: "an object that a tier has is still being written to its memory",
}


class TierChain:
    """The lower tiers in order, nearest first."""

    def __init__(
        self,
        settings: Settings,
        index: Index,
        memory: NDArray[np.uint8],
        reserve: Callable[[bytes, Urgency], tuple[bytes, bytes]],
        descriptor: int | None = None,
    ) -> None:
        """`reserve` makes room in memory for a fetch, and returns the offsets and the ticket."""
        local: LocalSettings = settings.section("local")
        self.tiers = [LowerTier(name, settings, memory, descriptor) for name in local.tiers]
        max_backlog_bytes = len(memory) if local.backlog is None else local.backlog
        # Together, the queues pin at most a quarter of memory.
        self.writebacks = [
            WritebackQueue(tier, index, max_backlog_bytes, len(memory) // (4 * len(self.tiers)))
            for tier in self.tiers
        ]
        self._queues = [FetchQueue(tier, self, settings.timeout) for tier in self.tiers]
        self._index, self._reserve = index, reserve
        self._tasks: set[asyncio.Task[Any]] = set()
        self._opening: list[asyncio.Task[None]] = []
        self._sightings = Sightings()
        self._awaited_fetches = 0
        self._awaited_until = -math.inf
        self._being_removed: list[frozenset[bytes]] = []
        """The keys and namespaces that are being removed from the tiers, and so must not be promoted."""

    async def open(self) -> None:
        """Opens the tiers. One that takes very long goes on opening in the background."""
        self._opening = [self._spawn(tier.open()) for tier in self.tiers]
        if opening := self._opening:
            done, _ = await asyncio.wait(opening, timeout=_OPEN_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()

    async def close(self, flush_timeout: float) -> None:
        async def flush_and_close(tier: LowerTier, writeback: WritebackQueue) -> None:
            await writeback.flush(flush_timeout)
            await tier.close()

        await asyncio.gather(*map(flush_and_close, self.tiers, self.writebacks))
        for opening in self._opening:
            opening.cancel()

    async def status(self, timeout: float) -> list[dict[str, Any]]:
        """Returns the status of each tier and its write-back queue."""

        async def status_of(tier: LowerTier, writeback: WritebackQueue) -> dict[str, Any]:
            status = await tier.status(timeout) | writeback.status()
            if status["healthy"] and status["refuses_writes"]:
                status |= {"healthy": False, "problem": "It refuses writes."}
            return status

        return await asyncio.gather(*map(status_of, self.tiers, self.writebacks))

    async def locate(
        self, keys: bytes, found: bytearray, patience: float, has_hits: bool = False, remember: bool = True
    ) -> StoreError | None:
        """Fills in the nearest tier of each key that `found` has as a miss, slice by slice in prompt order.

        A tier that fails, or answers nobody for `patience`, counts as a miss from there on, and its error is
        returned. A lookup that `has_hits` has something to lose by waiting. Until a tier has answered it, it
        waits only `tier_wait`, and not at all for a slow tier. With `remember`, the next fetch of these
        objects need not ask again.
        """
        waits = {
            tier: (0 if tier.slow else min(patience, tier.tier_wait)) if has_hits else patience
            for tier in self.tiers
        }
        problem, end = None, 0
        while waits and (start := found.find(0, end)) >= 0:
            # The first slice soon shows that a tier is alive. Larger ones then save round trips.
            end = start + (LOOKUP_KEYS * LOOKUP_THREADS if end else LOOKUP_KEYS)
            in_slice = split_keys(keys[start * KEY_BYTES : end * KEY_BYTES])
            in_slice_found = np.frombuffer(found, np.uint8)[start:end]
            for place, tier in enumerate(self.tiers, FIRST_TIER):
                absent = np.flatnonzero(in_slice_found == 0)
                if self._being_removed:
                    absent = absent[[not self._is_being_removed(in_slice[at]) for at in absent]]
                if tier in waits and absent.size:
                    try:
                        asked = [in_slice[at] for at in absent.tolist()]
                        answer = await tier.exists(asked, waits[tier])
                        if remember:
                            self._sightings.add(compress(asked, answer), place)
                        in_slice_found[absent[np.frombuffer(answer, np.uint8) > 0]] = place
                        waits[tier] = patience
                    except StoreError as error:
                        problem = error
                        del waits[tier]
        return problem

    async def fetch(self, keys: list[Key], lease: LeaseObjects, urgency: Urgency, patience: float) -> bool:
        """Fetches each object from the nearest tier that delivers it, and passes it to `lease`.

        Returns whether all came. Raises `StoreError` if one did not, and may be in a tier all the same.
        """
        keys = list(dict.fromkeys(keys))
        missing = set(keys)

        def lease_and_note(batch: list[Key]) -> list[Key]:
            rest = lease(batch)
            if len(rest) < len(batch):
                missing.difference_update(set(batch).difference(rest))
            return rest

        found = self._sightings.take(keys)
        with self._ahead_of_promotions() if urgency is Urgency.AWAITED else nullcontext():
            problem = await self.locate(b"".join(keys), found, patience, remember=False)
            for place, queue in enumerate(self._queues, FIRST_TIER):
                located = zip(keys, found, strict=True)
                if wanted := [key for key, nearest in located if 0 < nearest <= place and key in missing]:
                    try:
                        await queue.fetch(wanted, lease_and_note, urgency, _HUNG_FACTOR * patience)
                    except StoreError as error:
                        problem = error
        # Another client may have saved them meanwhile.
        is_complete = not (missing and lease([key for key in keys if key in missing]))
        if problem and not is_complete:
            raise problem
        return is_complete

    @contextmanager
    def _ahead_of_promotions(self) -> Iterator[None]:
        self._awaited_fetches += 1
        try:
            yield
        finally:
            self._awaited_fetches -= 1
            self._awaited_until = time.monotonic() + _GIVE_WAY_SECONDS

    # What the fetch queues call

    def give_way_seconds(self) -> float:
        return _GIVE_WAY_SECONDS if self._awaited_fetches else self._awaited_until - time.monotonic()

    def reserve(self, keys: list[Key], urgency: Urgency) -> Reservation:
        if self._being_removed:
            keys = list(filterfalse(self._is_being_removed, keys))
        offsets, ticket = self._reserve(b"".join(keys), urgency)
        starts = np.frombuffer(offsets, np.int64)
        refused = {keys[at]: StoreError(_REFUSALS[int(starts[at])]) for at in np.flatnonzero(starts < 0)}
        return Reservation(list(compress(keys, (starts >= 0).tolist())), starts[starts >= 0], ticket, refused)

    def publish(self, reservation: Reservation, outcome: BatchOutcome, source: LowerTier) -> None:
        """Commits the objects that arrived, and queues them for the tiers that are nearer than their own."""
        if outcome.problem:
            # Others may write these keys at once, but elsewhere: a late answer may still land here.
            self._index.disown(reservation.ticket)
            return outcome.when_settled(partial(self._index.release, reservation.ticket))
        # If a key was removed meanwhile and another client is writing it, that write is lost too.
        self._index.remove(b"".join(compress(reservation.keys, (~outcome.moved).tolist())))
        if outcome.written is not None:
            arrived = b"".join(compress(reservation.keys, outcome.moved.tolist()))
            self._index.set_written_at(arrived, outcome.written[outcome.moved].tobytes())
        committed = self._index.commit(reservation.ticket)
        for writeback in self.writebacks[: self.tiers.index(source)]:
            writeback.add(split_keys(committed))

    # Removals

    def remove(
        self, names: list[bytes], work: Callable[[Store], Any], first: Awaitable[Any] | None = None
    ) -> "asyncio.Task[list[Any]]":
        """Starts `work` on every tier, once `first` is done. The task returns all of their results.

        Until it is done, these keys or namespaces are not promoted.
        """

        async def everywhere() -> list[Any]:
            try:
                results = [await first] if first else []
                calls = [tier.run_after_writes(work) for tier in self.tiers]
                results += await asyncio.gather(*calls, return_exceptions=True)
            finally:
                self._being_removed.remove(removed)
            for result in results:
                if isinstance(result, BaseException):
                    raise result
            return results

        removed = frozenset(names)
        self._being_removed.append(removed)
        return self._spawn(everywhere())

    def _is_being_removed(self, key: Key) -> bool:
        return any(key in removed or key[NAMESPACE] in removed for removed in self._being_removed)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
