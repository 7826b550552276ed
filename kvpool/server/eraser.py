"""Carries out erasures on a node, whether a client asks for one or a tier's log tells of it.

It also keeps memory to `max_age`. Everything here runs on the event loop.
"""

import asyncio
import hashlib
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec

from kvpool.config import Settings
from kvpool.erasure.log import GRACE_POLLS, NEAR_POLL_SECONDS, LogEntries
from kvpool.erasure.receipts import WAIT_SECONDS, NodeReceipt, ReceiptBox, worst_of_each_node
from kvpool.erasure.report import ErasureReport, TierOutcome
from kvpool.erasure.scope import MAX_REMEMBERED, SCOPE_LENGTHS, Erasure, new_erasures, widened
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import Key
from kvpool.server import erasure_file
from kvpool.server.calls import Call
from kvpool.server.tier import LowerTier
from kvpool.server.tier_eraser import Stage, TierEraser
from kvpool.store import MEMORY_TIER, Medium, medium_of
from kvpool.utils.log import RateLimitedLogger
from kvpool_native._index import Index

log = RateLimitedLogger(__name__)

T = TypeVar("T")

_WIPE_STEP_BYTES = 2**22
_OPEN_SECONDS = 10.0
"""How long a starting server waits for its tiers' sweeps. What they cover is not served meanwhile."""
_FINISH_SECONDS = 10.0
_MAX_FORMER_DISKS = 8


class EraseArguments(msgspec.Struct):
    """The arguments of the call `erase`."""

    scopes: Annotated[list[bytes], msgspec.Meta(min_length=1, max_length=MAX_REMEMBERED // 2)]


class ErasuresArguments(msgspec.Struct):
    """The arguments of the call `erasures`."""

    version: int = 0
    """That of the last answer. If it still holds, the answer lists nothing."""


class Eraser:
    """Erases a node's memory, and has a `TierEraser` look after each tier."""

    def __init__(
        self,
        settings: Settings,
        index: Index,
        tiers: Sequence[LowerTier],
        clear_memory: Callable[[bytes], Awaitable[int]],
    ) -> None:
        """`clear_memory` drops a scope from the index, and returns how many objects that were."""
        self.listeners: list[Callable[[Erasure, float], None]] = []
        """Each hears of an erasure before memory is cleared, and of the time before which data must go."""
        self.calls = {
            "erase": Call(EraseArguments, self._erase),
            "erasures": Call(ErasuresArguments, self._erasures),
        }
        self._settings, self._index, self._clear_memory = settings, index, clear_memory
        self._socket = settings.section("local").socket
        self._tiers = [TierEraser(tier, settings, index, self._on_read, self._on_change) for tier in tiers]
        self._known: set[Erasure] = set()
        self._in_memory: list[Erasure] = []
        """Those of which memory may still have bytes."""
        self._former_disks: dict[str, dict[Erasure, Stage]] = {}
        """The stages of each disk that is no longer a tier. If it comes back, it owes what it has missed."""
        self._version = 0
        self._is_serving = self._must_note = False
        self._loops: set[asyncio.Task[Any]] = set()
        self._under_way: set[asyncio.Task[Any]] = set()
        self._wiping = asyncio.Lock()
        index.set_max_age(settings.retention.lifetime if settings.retention else 0)

    async def open(self) -> None:
        """Catches up with the erasures that the node has missed. The tiers must have been opened."""
        notes = erasure_file.read(self._socket)
        self._add_known(notes.known)
        present = set(map(self._id_of, self._tiers))
        former = [disk for disk in notes.disks if disk not in present][-_MAX_FORMER_DISKS:]
        self._former_disks = {disk: dict(notes.stages.get(disk, ())) for disk in former}
        for tier in self._tiers:
            noted = notes.stages.get(self._id_of(tier), ())
            for stage in Stage:
                # Somebody else's sweep shows in the log, unless the store has lost that.
                at_stage = [erasure for erasure, at in noted if at is stage]
                tier.set_stage(at_stage, Stage.WANTED if stage is Stage.THEIRS else stage)
        self._on_change()
        for tier in self._tiers:
            _spawn(self._loops, tier.follow_log())
            _spawn(self._loops, tier.catch_up())
        if self._settings.retention:
            _spawn(self._loops, self._wipe_old_objects(self._settings.retention.sweep_seconds))
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.timeout):
                await asyncio.gather(*(tier.look() for tier in self._tiers), return_exceptions=True)
        for tier in self._tiers:  # What the last server left undone.
            if tier.has_looked and (owed := tier.stages.keys() & notes.known):
                _spawn(self._under_way, tier.erase(owed))
        if self._under_way:
            await asyncio.wait(self._under_way, timeout=_OPEN_SECONDS)
        if hiding := [tier.tier.name for tier in self._tiers if tier.tier.fence.hides_tenants]:
            log.warning(
                "Until %s answers, the node cannot tell which tenants were erased while it was down, so it "
                "serves no tenant from %s.",
                " and ".join(tier.tier.name for tier in self._tiers if not tier.has_looked),
                " and ".join(hiding),
            )
        self._is_serving = True

    async def finish(self, timeout: float) -> None:
        """Waits a while for the erasures under way. Their commands and the other nodes wait for them too."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(timeout, _FINISH_SECONDS)):
                while self._under_way:
                    await asyncio.wait(self._under_way)
        for tier in self._tiers:  # The flush comes next, and no later look would undo what that writes.
            tier.doubt_log()

    async def close(self) -> None:
        """Stops, once the tiers are closed. The next server sweeps what is left."""
        for task in (tasks := self._loops | self._under_way):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._note()
        if self._in_memory:  # After a reload, another cache takes over this memory.
            for erasure in widened(self._in_memory):
                await self._clear_memory(erasure.scope)
            await self._wipe()

    # The calls

    async def _erase(self, arguments: EraseArguments) -> ErasureReport:
        if any(len(scope) not in SCOPE_LENGTHS for scope in arguments.scopes):
            raise ConfigError("Only a namespace, a tenant or everything can be erased.")
        erasures = new_erasures(arguments.scopes, self._known)
        for tier in self._tiers:
            tier.set_stage(erasures, Stage.OURS)
        erasing = self._begin(erasures, time.time())
        return await asyncio.shield(_spawn(self._under_way, self._report(erasures[0], erasing)))

    async def _report(self, erasure: Erasure, erasing: "asyncio.Task[list[TierOutcome]]") -> ErasureReport:
        outcomes = await erasing
        reached = (tier for tier in self._tiers if tier.stages[erasure] is Stage.SWEPT)
        receipts = await asyncio.gather(*(self._collect_receipts(tier, erasure) for tier in reached))
        return ErasureReport(outcomes, worst_of_each_node(each for own in receipts for each in own))

    def _erasures(self, arguments: ErasuresArguments) -> tuple[int, list[Erasure]]:
        return self._version, [] if arguments.version == self._version else list(self._known)

    async def _collect_receipts(self, tier: TierEraser, erasure: Erasure) -> list[NodeReceipt]:
        box, deadline = ReceiptBox(erasure), time.monotonic() + WAIT_SECONDS
        with suppress(StoreError):
            while not await tier.with_records(box.collect) and time.monotonic() < deadline:
                await asyncio.sleep(tier.poll_seconds / 2)
            await tier.with_records(box.empty)
        return box.receipts

    # News from the tiers

    def _on_read(self, source: TierEraser, entries: LogEntries) -> None:
        for tier in self._tiers:
            if source.has_looked or self._inherits(tier, source):
                tier.set_stage(entries.keys() - tier.stages.keys(), Stage.WANTED)
        if new := list(entries.keys() - self._known):
            erasing = self._begin(new, time.time() if source.has_looked else None)
            if announced := [each for each in new if not entries[each]]:
                _spawn(self._under_way, self._leave_receipts(source, announced, erasing))

    def _inherits(self, tier: TierEraser, source: TierEraser) -> bool:
        """Returns whether a tier takes the erasures that another has at the server's start.

        A node that brings its disk to a new cluster must not have that cluster repeat its old erasures.
        """
        is_nearer = self._tiers.index(tier) < self._tiers.index(source)
        return tier is not source and (is_nearer or self._is_disk(tier))

    def _is_disk(self, tier: TierEraser) -> bool:
        return medium_of(self._settings, tier.tier.name) is Medium.DISK

    async def _leave_receipts(
        self, source: TierEraser, erasures: list[Erasure], erasing: "asyncio.Task[list[TierOutcome]]"
    ) -> None:
        node, boxes = f"{socket.gethostname()}:{self._socket}", list(map(ReceiptBox, erasures))
        with suppress(StoreError):
            for box in boxes:
                await source.with_records(partial(box.leave, NodeReceipt(node)))
            problem = " ".join(f"{each.name}: {each.problem}" for each in await erasing if each.problem)
            for box in boxes:
                await source.with_records(partial(box.leave, NodeReceipt(node, problem)))

    # Erasing

    def _begin(self, erasures: list[Erasure], now: float | None) -> "asyncio.Task[list[TierOutcome]]":
        """Shuts the tiers off from these erasures at once, and starts the rest. Old ones have no `now`."""
        self._add_known(erasures)
        for erasure in erasures:
            for listener in self.listeners:
                listener(erasure, now or erasure.time)
        for disk, stages in self._former_disks.items():
            latest = sorted({*stages, *erasures})[-MAX_REMEMBERED:]
            self._former_disks[disk] = {each: stages.get(each, Stage.WANTED) for each in latest}
        least = widened(erasures)
        self._in_memory += least
        late_writes = [tier.tier.fence.recently_written(least) for tier in self._tiers]
        for tier in self._tiers:
            tier.tier.fence.in_memory += least
        self._on_change()
        return _spawn(self._under_way, self._carry_out(erasures, least, late_writes))

    async def _carry_out(
        self, erasures: list[Erasure], least: list[Erasure], late_writes: list[list[Key]]
    ) -> list[TierOutcome]:
        on_tiers = map(partial(self._erase_tier, erasures), self._tiers, late_writes)
        outcomes = await asyncio.gather(self._erase_memory(least), *on_tiers)
        await self._wipe()
        for erasure in least:
            self._in_memory.remove(erasure)
        return outcomes

    async def _erase_memory(self, erasures: list[Erasure]) -> TierOutcome:
        removed = sum([await self._clear_memory(each.scope) for each in erasures])
        if self._is_serving:  # Engines need a moment to hear of it, and to end the saves that are under way.
            await asyncio.sleep(GRACE_POLLS * NEAR_POLL_SECONDS)
            removed += sum([await self._clear_memory(each.scope) for each in erasures])
        for tier in self._tiers:
            for erasure in erasures:
                tier.tier.fence.in_memory.remove(erasure)
        return TierOutcome(MEMORY_TIER, removed)

    async def _erase_tier(self, erasures: list[Erasure], tier: TierEraser, late: list[Key]) -> TierOutcome:
        if late and any(tier.stages.get(each) is not Stage.OURS for each in erasures):
            try:
                await tier.tier.run_after_writes(lambda store: store.remove(late))
            except StoreError:
                tier.set_stage(erasures, Stage.OURS)
        return await tier.erase(erasures)

    async def _wipe(self) -> None:
        """Zeroes the memory that no object has. What was evicted earlier may be the erased tenant's too."""
        async with self._wiping:
            position = 0
            while position := self._index.wipe_some(position, _WIPE_STEP_BYTES):
                await asyncio.sleep(0)

    async def _wipe_old_objects(self, pause: float) -> None:
        wiped_at = None
        while True:
            usage = self._index.usage()
            if (counts := [usage[name] for name in ("expired", "evicted", "moved", "objects")]) != wiped_at:
                wiped_at = counts
                await self._wipe()
            await asyncio.sleep(pause / 2)

    # The state

    def _add_known(self, erasures: list[Erasure]) -> None:
        self._known.update(erasures)
        self._version = sum(each.serial for each in self._known) % 2**63

    def _on_change(self) -> None:
        for tier in self._tiers:
            unread = (other for other in self._tiers if not other.has_looked)
            tier.tier.fence.hides_tenants = any(self._inherits(tier, other) for other in unread)
        if not self._must_note:
            self._must_note = True
            asyncio.get_running_loop().call_soon(self._note)

    def _note(self) -> None:
        disks = [*self._former_disks, *map(self._id_of, filter(self._is_disk, self._tiers))]
        if self._must_note and (self._known or disks):
            latest = set(known := sorted(self._known)[-MAX_REMEMBERED:])
            by_store = self._former_disks | {self._id_of(tier): tier.stages for tier in self._tiers}
            stages = {
                store: [(each, at) for each, at in own.items() if each in latest or at is not Stage.SWEPT]
                for store, own in by_store.items()
            }
            erasure_file.write(self._socket, erasure_file.ErasureNotes(known, stages, disks))
        self._must_note = False

    def _id_of(self, tier: TierEraser) -> str:
        section = self._settings.section(tier.tier.name).model_dump_json(exclude={"capacity"})
        return hashlib.blake2s(f"{tier.tier.name} {section}".encode(), digest_size=8).hexdigest()


def _spawn(tasks: "set[asyncio.Task[Any]]", work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
    return task
