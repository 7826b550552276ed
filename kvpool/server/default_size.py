"""Grows a pool whose settings give no size, to suit the engines that use it. All here runs on the event loop.

A pool holds a copy of what the engines cache themselves, so only the rest of it adds hits. Each rank states
its engine's cache in its hello, so the server knows which engines are attached, also after its restart.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from kvpool.config import format_size
from kvpool.config.loading import settings_from
from kvpool.errors import KVPoolError
from kvpool.server import host_memory
from kvpool.server.calls import Call, NoArguments
from kvpool.server.protocol import HelloMessage
from kvpool.server.reload import Reloadable
from kvpool.server.settings import MEMORY_STEP, LocalSettings
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

CACHE_MULTIPLE = 4
MIN_GROWTH = 1.25
"""Growing makes every client attach again, which is not worth a small gain."""


def choose_size(caches: int, present: int, allocated: int) -> tuple[int, str]:
    """Returns the size for engines that cache so many bytes, and why. `allocated` is in the pool now."""
    wanted = CACHE_MULTIPLE * caches
    safe = min(host_memory.memory_available() + allocated, host_memory.memory_limit()) // 2
    size = min(wanted, safe) // MEMORY_STEP * MEMORY_STEP
    goal = f"{CACHE_MULTIPLE} times the {format_size(caches)} that the engines here cache themselves"
    if size < MIN_GROWTH * present:
        size = present
    if safe < wanted and size < wanted:
        return size, f"It would have {goal}, but takes at most half of what the host or container has free."
    return size, f"That is {'about' if size < MIN_GROWTH * wanted else 'more than'} {goal}."


def total_caches(hellos: Iterable[HelloMessage | None]) -> int:
    """Returns the bytes that these clients' engines cache on this host."""
    by_engine: dict[str, int] = {}
    for hello in hellos:
        if hello and hello.attach:
            by_engine[hello.engine] = max(by_engine.get(hello.engine, 0), hello.engine_cache_bytes)
    return sum(by_engine.values())


class DefaultSize:
    """Chooses the size again whenever the engines cache more than ever before. It never shrinks the pool."""

    def __init__(self, server: Reloadable, grow: Callable[[int], Awaitable[None]]) -> None:
        self._server, self._grow = server, grow
        self._caches, self._explanation = 0, ""
        self._task: asyncio.Task[None] | None = None
        self.calls = {"settle_size": Call(NoArguments, self._settle)}

    def log_first_size(self) -> None:
        if self._is_unset():
            log.info(
                "local.memory is not set, so the pool starts with an eighth of the free memory, and grows "
                "to suit the engines' own caches."
            )

    def tick(self) -> None:
        caches = total_caches(connection.hello for connection in self._server.connections)
        if caches > self._caches and (self._task is None or self._task.done()):
            self._caches, self._task = caches, asyncio.create_task(self._fit(caches))

    async def _settle(self, _: NoArguments) -> str:
        """Waits until the pool suits the attached engines, and explains a size that is not set."""
        self.tick()
        while self._task and not self._task.done():
            await asyncio.shield(self._task)
            self.tick()
        return self._explanation if self._is_unset() else ""

    async def _fit(self, caches: int) -> None:
        if not self._is_unset():
            return
        arena, local = self._server.arena, self._server.settings.section("local")
        size, reason = choose_size(caches, local.memory, len(arena.memory) * arena.is_warm)
        try:
            if size > local.memory:
                await self._grow(size)
        except KVPoolError as error:
            size, reason = local.memory, f"It could not grow to {format_size(size)}. {error}"
        self._explanation = f"local.memory is not set, so the pool has {format_size(size)}. {reason}"
        log.info("%s", self._explanation)

    def _is_unset(self) -> bool:
        given = settings_from(replace(self._server.settings.source, default_memory=None))
        local: LocalSettings = given.section("local")
        return "memory" not in local.model_fields_set
