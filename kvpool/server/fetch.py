"""Fetches objects from one lower tier into memory, in order of need. Everything here runs on the event loop.

Callers queue fetches of any size. The queue cuts and joins them into batches that take about a tenth of a
second each, so the order is decided anew that often, and a fetch that is given up costs little more.
"""

import asyncio
import math
import time
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvpool.errors import StoreError
from kvpool.keys import MAX_BATCH_OBJECTS, Key, pop_keys, size_of, sizes_of
from kvpool.server.tier import BatchOutcome, LowerTier

LeaseObjects: TypeAlias = Callable[[list[Key]], list[Key]]
"""Leases for a caller those of these objects that memory has, and returns those that it still wants."""


class Urgency(IntEnum):
    """Why objects are fetched. The lower goes first."""

    AWAITED = 0
    """A load waits for them."""
    AHEAD = 1
    """A queued request will load them."""


@dataclass
class Reservation:
    """Room in memory for some of a batch's objects."""

    keys: list[Key]
    starts: NDArray[np.int64]
    ticket: bytes
    refused: dict[Key, StoreError]
    """The objects that got no room, each with the reason."""


class Destination(Protocol):
    """The memory that a queue fetches into."""

    def reserve(self, keys: list[Key], urgency: Urgency) -> Reservation: ...

    def publish(self, reservation: Reservation, outcome: BatchOutcome, source: LowerTier) -> None: ...

    def give_way_seconds(self) -> float:
        """Returns how long promotions must still leave the link to loads."""


@dataclass(eq=False)
class _Fetch:
    """The objects that one caller wants from the tier."""

    urgency: Urgency
    turn: int
    """Its size plus all that the queue had fetched when it came. So a small fetch passes a large one, and
    a large one is not passed forever."""
    queued: deque[Key]
    lease: LeaseObjects
    under_way: int = 0
    """How many of its objects are in batches that have begun."""
    problem: StoreError | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class FetchQueue:
    """The fetches that wait for one tier. Callers that want the same object share its transfer."""

    def __init__(self, tier: LowerTier, memory: Destination, timeout: float) -> None:
        self._tier, self._memory, self._timeout = tier, memory, timeout
        self._fetches: list[_Fetch] = []
        self._waiting_for: dict[Key, tuple[_Fetch, ...]] = {}
        """The objects under way, each with the fetches that want it."""
        self._batches: set[asyncio.Task[BatchOutcome]] = set()
        self._bytes_fetched = 0
        self._delivered_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    async def fetch(self, keys: list[Key], lease: LeaseObjects, urgency: Urgency, patience: float) -> None:
        """Brings the objects that the tier has into memory, and passes them to `lease` as they arrive.

        Raises `StoreError` if the tier fails, if it delivers nothing to anyone for `patience`, or if memory
        has no room. What has not begun is then dropped, as it is when the caller is cancelled.
        """
        fetch = _Fetch(urgency, self._bytes_fetched + int(sizes_of(keys).sum()), deque(keys), lease)
        insort(self._fetches, fetch, key=lambda each: (each.urgency, each.turn))
        started = time.monotonic()
        try:
            self.start_batches()
            while not fetch.ended.is_set():
                if (left := max(started, self._delivered_at) + patience - time.monotonic()) <= 0:
                    raise StoreError(f"its tier {self._tier.name} has delivered nothing for {patience:g} s")
                with suppress(TimeoutError):
                    await asyncio.wait_for(fetch.ended.wait(), left)
        finally:
            self._end(fetch)
        if fetch.problem:
            raise fetch.problem

    def start_batches(self) -> None:
        """Starts as many batches as may run now."""
        while self._tier.reads.has_room:
            first = next((fetch for fetch in self._fetches if fetch.queued), None)
            if first is None or (first.urgency is Urgency.AHEAD and not self._may_promote()):
                return
            if keys := self._take_batch(first.urgency):
                self._start(keys, first.urgency)

    def _may_promote(self) -> bool:
        """Returns whether a promotion may start. Room stays free for the next load."""
        if self._timer:
            self._timer.cancel()
        if (pause := self._memory.give_way_seconds()) > 0:
            self._timer = asyncio.get_running_loop().call_later(pause, self.start_batches)
            return False
        return self._tier.reads.has_spare_room

    def _take_batch(self, urgency: Urgency) -> list[Key]:
        """Takes the next objects from the fetches in turn, and returns those that nobody is fetching yet."""
        batch: list[Key] = []
        room = self._tier.reads.batch_bytes
        for fetch in [each for each in self._fetches if each.queued and each.urgency is urgency]:
            if len(batch) >= MAX_BATCH_OBJECTS or (batch and size_of(fetch.queued[0]) > room):
                break
            wanted = fetch.lease(pop_keys(fetch.queued, room, MAX_BATCH_OBJECTS - len(batch)))
            new = [key for key in wanted if key not in self._waiting_for]
            batch += new
            room -= int(sizes_of(new).sum())
            for key in wanted:
                self._waiting_for[key] = (*self._waiting_for.get(key, ()), fetch)
            fetch.under_way += len(wanted)
            if fetch.queued:
                break
            if not fetch.under_way:
                self._end(fetch)
        return batch

    def _start(self, keys: list[Key], urgency: Urgency) -> None:
        reservation = self._memory.reserve(keys, urgency)
        if len(reservation.keys) < len(keys):
            self._hand_over(list(set(keys).difference(reservation.keys)), reservation.refused)
        if reservation.keys:
            self._batches.add(batch := self._tier.read_into(reservation.keys, reservation.starts))
            batch.add_done_callback(partial(self._on_batch_ended, reservation, time.monotonic()))

    def _on_batch_ended(
        self, reservation: Reservation, started: float, batch: "asyncio.Task[BatchOutcome]"
    ) -> None:
        self._batches.discard(batch)
        keys, outcome = reservation.keys, batch.result()
        if outcome.problem is None:
            self._delivered_at = time.monotonic()
            self._bytes_fetched += int(sizes_of(keys).sum())
            self._tier.counts["fetched"] += int(outcome.moved.sum())
        elif time.monotonic() - max(started, self._delivered_at) > self._timeout / 2:
            # The tier has gone silent, so each queued batch would wait out a timeout of its own.
            for fetch in list(self._fetches):
                self._end(fetch, outcome.problem)
        self._memory.publish(reservation, outcome, self._tier)
        self._hand_over(keys, dict.fromkeys(keys, outcome.problem) if outcome.problem else {})
        self.start_batches()

    def _hand_over(self, keys: list[Key], problems: Mapping[Key, StoreError]) -> None:
        """Lets the fetches that wait for these objects lease them, before anything can evict them."""
        by_fetch: dict[_Fetch, list[Key]] = defaultdict(list)
        for key in keys:
            for fetch in self._waiting_for.pop(key):
                by_fetch[fetch].append(key)
        for fetch, wanted in by_fetch.items():
            if fetch.ended.is_set():
                continue
            fetch.under_way -= len(wanted)
            problem = next((problems[key] for key in fetch.lease(wanted) if key in problems), None)
            if problem or not (fetch.queued or fetch.under_way):
                self._end(fetch, problem)

    def _end(self, fetch: _Fetch, problem: StoreError | None = None) -> None:
        if not fetch.ended.is_set():
            fetch.problem = problem
            fetch.ended.set()
            self._fetches.remove(fetch)
