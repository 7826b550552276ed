"""Keeps one tier in line with the erasures: follows its log, mends that, and sweeps the tier when it must.

Everything here runs on the event loop, and calls the store on the tier's threads.
"""

import asyncio
import math
import os
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import TypeVar

import numpy as np

from kvpool.config import Settings
from kvpool.erasure.log import GRACE_POLLS, LOG_BYTES, ErasureLog, LogEntries, RecordAccess, poll_seconds
from kvpool.erasure.report import CANNOT_LIST_REMEDY, TierOutcome
from kvpool.erasure.scope import Erasure, sweep, widened
from kvpool.errors import StoreError, UnsupportedError
from kvpool.keys import CHUNK_BYTES, TABLE, make_chunk_key, make_shard_suffix
from kvpool.server.tier import LowerTier
from kvpool.server.transfers import ArenaRecords
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import Backoff
from kvpool_native._index import Index

log = RateLimitedLogger(__name__)

T = TypeVar("T")

STALE_POLLS = 10
"""After so many polls' time without an answer, a write waits for one."""
TAKE_OVER_SECONDS = 600.0
"""How long a node waits for an announcer to sweep, before it does that itself."""


class Stage(Enum):
    """How far one erasure is on one tier."""

    WANTED = "wanted"
    """Another tier has told of it. This node sweeps, unless the log shows that somebody else does."""
    OURS = "ours"
    THEIRS = "theirs"
    SWEPT = "swept"


class TierEraser:
    """One tier's part in erasures."""

    def __init__(
        self,
        tier: LowerTier,
        settings: Settings,
        index: Index,
        on_read: Callable[["TierEraser", LogEntries], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_read` hears what is new in the tier's log, and `on_change` of each change of `stages`."""
        self.tier, self.poll_seconds = tier, poll_seconds(settings, tier.name)
        self.stages: dict[Erasure, Stage] = {}
        self.has_looked = False
        self._index, self._on_read, self._on_change = index, on_read, on_change
        self._log, self._log_lock = ErasureLog(), asyncio.Lock()
        self._seen: set[Erasure] = set()
        self._being_swept: set[Erasure] = set()
        self._theirs_since: dict[Erasure, float] = {}
        self._look: asyncio.Task[StoreError | None] | None = None
        self._looked_at = self._retry_at = self._doubted_at = -math.inf
        self._known_as_of = -math.inf
        """When the last look that was answered began. The process may have been frozen before it ended."""
        self._backoff = Backoff(self.poll_seconds, 60.0)
        tier.fence.before_write = self._look_if_stale

    def set_stage(self, erasures: Iterable[Erasure], stage: Stage) -> None:
        if changed := [each for each in erasures if self.stages.get(each) is not stage]:
            self.stages.update(dict.fromkeys(changed, stage))
            self.tier.fence.unswept = widened([e for e, at in self.stages.items() if at is not Stage.SWEPT])
            self._on_change()

    async def look(self) -> None:
        """Looks for news in the tier's log, or waits for a look that is under way."""
        if self._look is None or self._look.done():
            self._look = asyncio.create_task(self._look_or_error())
        if error := await asyncio.shield(self._look):
            raise error

    def doubt_log(self) -> None:
        """Has the next write wait for a look that begins from now on."""
        self._doubted_at = time.monotonic()

    async def follow_log(self) -> None:
        while True:
            with suppress(StoreError):  # The store has logged it.
                await self.look()
            await asyncio.sleep(self.poll_seconds)

    async def catch_up(self) -> None:
        """Does what could not be done while the tier was down, and gives it back a log that it has lost."""
        while True:
            await asyncio.sleep(self.poll_seconds)
            now = time.monotonic()
            if now < self._retry_at or now > self._looked_at + 2 * self.poll_seconds:
                continue
            late = [each for each, since in self._theirs_since.items() if now > since + TAKE_OVER_SECONDS]
            self.set_stage([each for each in late if self.stages[each] is Stage.THEIRS], Stage.OURS)
            problem = (await self.erase(self.stages.keys() - self._being_swept)).problem
            try:
                if self._log.lacks(swept := dict.fromkeys(self._at(Stage.SWEPT), True)):
                    await self._add(swept)
            except StoreError as error:
                problem = str(error)
            if problem:
                log.fault("An erasure is not complete on the tier %s: %s", self.tier.name, problem)
                self._retry_at = time.monotonic() + self._backoff.next_pause()
            else:
                self._backoff.reset()

    async def erase(self, erasures: Collection[Erasure]) -> TierOutcome:
        """Announces and sweeps those of these erasures that are up to this node. It never raises."""
        outcome = TierOutcome(self.tier.name)
        if not (taken := self._at(Stage.WANTED, Stage.OURS).intersection(erasures)):
            return outcome
        self._being_swept |= taken
        try:
            await self.look()
            if own := taken & self._at(Stage.WANTED, Stage.OURS):
                self.set_stage(own, Stage.OURS)
                await self._announce_and_sweep(own, outcome)
        except StoreError as error:
            outcome.problem = str(error.__cause__ or error)
        finally:
            self._being_swept -= taken
        return outcome

    async def with_records(self, work: Callable[[RecordAccess], T]) -> T:
        """Runs `work` on a thread of the tier's. Records pass through the arena, as all its objects do."""
        scratch = make_chunk_key(TABLE, os.urandom(CHUNK_BYTES)) + make_shard_suffix(LOG_BYTES)
        offsets, ticket = self._index.reserve(scratch, False)
        if (starts := np.frombuffer(offsets, np.int64))[0] < 0:
            raise StoreError("The node server's memory has no room for the record of an erasure.")
        memory, release = self.tier.memory, partial(self._index.release, ticket)
        return await self.tier.run_in_arena(lambda store: work(ArenaRecords(store, memory, starts)), release)

    def _at(self, *stages: Stage) -> set[Erasure]:
        return {erasure for erasure, stage in self.stages.items() if stage in stages}

    async def _announce_and_sweep(self, own: set[Erasure], outcome: TierOutcome) -> None:
        try:
            await self._add(dict.fromkeys(own, False))
        except StoreError:  # A full store may have room after a sweep.
            await self._sweep(own, outcome)
            await self._add(dict.fromkeys(own, False))
        await asyncio.sleep(GRACE_POLLS * self.poll_seconds)
        await self._sweep(own, outcome)
        await self._add(dict.fromkeys(own, True))
        self.set_stage(own, Stage.SWEPT)

    async def _sweep(self, erasures: set[Erasure], outcome: TierOutcome) -> None:
        try:
            outcome.removed += await self.tier.run_after_writes(partial(sweep, erasures))
        except StoreError as error:
            if not isinstance(error.__cause__, UnsupportedError):
                raise
            outcome.problem = CANNOT_LIST_REMEDY

    async def _add(self, entries: LogEntries) -> None:
        async with self._log_lock:
            await self.with_records(partial(self._log.add, entries))
            self._take_in()

    async def _look_if_stale(self) -> None:
        needed = max(time.monotonic() - STALE_POLLS * self.poll_seconds, self._doubted_at)
        while self._known_as_of < needed:  # A look that is under way may have begun too early.
            await self.look()

    async def _look_or_error(self) -> StoreError | None:
        recent, began = self.tier.fence.recent_writes, time.monotonic()
        ended = [write for write in recent if write.done()]
        try:
            async with self._log_lock:
                if await self.tier.run_uncounted(self._log.may_have_changed):
                    await self.with_records(self._log.read)
                self._take_in()
        except StoreError as error:
            return error
        for write in ended:  # Whatever is announced from now on is swept after them.
            del recent[write]
        self._known_as_of, self._looked_at = began, time.monotonic()
        return None

    def _take_in(self) -> None:
        entries, stages = self._log.entries, self.stages
        new = {erasure: is_swept for erasure, is_swept in entries.items() if erasure not in self._seen}
        self._seen.update(new)
        others = [each for each in entries if stages.get(each, Stage.WANTED) in (Stage.WANTED, Stage.THEIRS)]
        self.set_stage([each for each in others if entries[each]], Stage.SWEPT)
        self.set_stage(theirs := [each for each in others if not entries[each]], Stage.THEIRS)
        self._theirs_since = dict.fromkeys(theirs, time.monotonic()) | {
            erasure: since for erasure, since in self._theirs_since.items() if stages[erasure] is Stage.THEIRS
        }
        if new or not self.has_looked:
            self._on_read(self, new)
            self.has_looked = True
            self._on_change()
