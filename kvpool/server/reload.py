"""Applies new settings to a running server. Everything here runs on the event loop.

Quotas change in place. For other tiers the server pauses, and builds a new cache over the same memory. For
another size it also copies the objects into a new arena. Clients see the pause as a restart.
"""

import asyncio
import gc
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, Protocol

import msgspec

from kvpool.config import Settings
from kvpool.config.key_file import read_secrets
from kvpool.config.loading import read_again, settings_from
from kvpool.config.source import SettingsSource, merge
from kvpool.errors import ConfigError, KVPoolError, StoreError
from kvpool.server import relocation
from kvpool.server.admin_process import AdminProcess
from kvpool.server.arena import ServerArena
from kvpool.server.cache import TieredCache, new_index
from kvpool.server.calls import Call
from kvpool.server.changes import Effort, ReloadReport, changes_between
from kvpool.server.connection import ClientConnection
from kvpool.server.settings import LocalSettings
from kvpool.store import check_store
from kvpool.utils.log import RateLimitedLogger
from kvpool_native._index import Index

log = RateLimitedLogger(__name__)

_EVICTED_PER_STEP = 2**9
_POLL_SECONDS = 0.01
_UNMAP_SECONDS = 0.5
_RESTART_ENGINES = (
    "Restart the engines with max_age too. Until then they may save old KV from their own caches as new."
)


class ReloadArguments(msgspec.Struct):
    """The keys of a settings file, and its path. Without keys, the server reads its own file again."""

    path: str | None = None
    content: dict[str, Any] | None = None


class Reloadable(Protocol):
    """What a reload needs from the server."""

    settings: Settings
    admin: AdminProcess
    arena: ServerArena
    cache: TieredCache
    connections: set[ClientConnection]
    stopping: asyncio.Event
    is_paused: bool

    @property
    def uptime(self) -> float: ...

    def adopt(self, settings: Settings) -> None: ...

    def resume(self, settings: Settings, memory: ServerArena, cache: TieredCache) -> None: ...


class Reloader:
    """Runs one reload at a time. One that has begun goes on if its caller leaves."""

    def __init__(self, server: Reloadable) -> None:
        self._server = server
        self._started_with = server.settings
        self._secrets = _secrets_of(server.settings)
        self._turn = asyncio.Lock()
        self._callers: set[asyncio.Task[Any]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.calls = {"reload": Call(ReloadArguments, self.reload, owner_only=True)}

    async def reload(self, arguments: ReloadArguments) -> ReloadReport:
        def new_settings() -> Settings:
            source = self._server.settings.source
            if arguments.content is not None:
                return self._settings_from(source.with_file(arguments.path or source.path, arguments.content))
            if source.path is None:
                raise ConfigError(
                    "The node server was started without a settings file. Name one with -c FILE."
                )
            return self._settings_from(read_again(source))

        return await self._in_turn(new_settings)

    async def grow(self, memory: int) -> None:
        """Raises the size of a pool whose settings give none. It never shrinks one."""

        def new_settings() -> Settings:
            local: LocalSettings = self._server.settings.section("local")
            return self._settings_from(self._server.settings.source, max(memory, local.memory))

        await self._in_turn(new_settings)

    def on_hangup(self) -> None:
        async def reload_or_log() -> None:
            try:
                await self.reload(ReloadArguments())
            except KVPoolError as error:
                log.error("The node server keeps its settings. %s", error)

        self._spawn(reload_or_log())

    async def finish(self) -> None:
        """Waits for the reload under way, for a server that is stopping."""
        async with self._turn:
            return

    def _settings_from(self, source: SettingsSource, default_memory: int | None = None) -> Settings:
        """An unset size is the present one, since the default follows what the host has free."""
        running: LocalSettings = self._server.settings.section("local")
        source = source.with_inline({"local": {"socket": str(running.socket)}})
        return settings_from(replace(source, default_memory=default_memory or running.memory))

    async def _in_turn(self, new_settings: Callable[[], Settings]) -> ReloadReport:
        async def apply() -> ReloadReport:
            async with self._turn:
                if self._server.stopping.is_set():
                    raise StoreError("The node server is stopping.")
                return await self._apply(new_settings())

        caller = asyncio.current_task()
        assert caller is not None
        self._callers.add(caller)
        try:
            report: ReloadReport = await asyncio.shield(self._spawn(apply()))
            return report
        finally:
            self._callers.discard(caller)

    async def _apply(self, settings: Settings) -> ReloadReport:
        server, local = self._server, settings.section("local")
        changes = changes_between(server.settings, settings)
        if (secrets := _secrets_of(settings)) != self._secrets:
            changes["encryption"] = Effort.REOPEN
        if server.admin.changes_secrets(admin_plan := server.admin.prepare(settings)):
            changes["local.admin"] = Effort.AT_ONCE
        before, had_max_age = server.cache.index.usage()["objects"], bool(server.settings.max_age)
        warnings = []
        if {Effort.REOPEN, Effort.NEW_ARENA} & set(changes.values()):
            try:
                warnings = await self._rebuild(settings, Effort.NEW_ARENA in changes.values())
            except BaseException:
                server.admin.discard(admin_plan)
                raise
        if settings.max_age and not had_max_age:
            warnings.append(_RESTART_ENGINES)
        self._secrets = secrets
        server.adopt(settings)
        server.admin.apply(admin_plan)
        await _apply_rules(server.cache, local)
        kept, since_start = (
            server.cache.index.usage()["objects"],
            changes_between(self._started_with, settings),
        )
        report = ReloadReport(
            settings.source.path,
            applied=[name for name, effort in changes.items() if effort is not Effort.RESTART],
            need_restart=[name for name, effort in since_start.items() if effort is Effort.RESTART],
            memory=local.memory,
            tiers=list(local.tiers),
            kept=kept,
            evicted=max(before - kept, 0),
            warnings=warnings,
        )
        log.info("%s", " ".join(report.sentences()))
        return report

    async def _rebuild(self, settings: Settings, needs_arena: bool) -> list[str]:
        """Replaces the cache, and returns any warnings. Bad settings leave all as it was."""
        server, local = self._server, settings.section("local")
        old, old_arena = server.cache, server.arena
        for name in local.tiers:
            await asyncio.to_thread(check_store, settings, name)
        arena = old_arena
        if needs_arena:
            arena = await asyncio.to_thread(ServerArena, local, len(old_arena.memory) * old_arena.is_warm)
        try:
            await self._pause()
            index = old.index if arena is old_arena else await self._relocate(local, arena)
            try:
                server.resume(settings, arena, await _open_cache(settings, arena, index))
            except ConfigError:  # A tier has refused its settings only as it opened.
                source = server.settings.source
                resized = merge(source.from_file, {"local": {"memory": local.memory}})
                former = self._settings_from(source.with_file(source.path, resized))
                server.resume(former, arena, await _open_cache(former, arena, index))
                raise
        finally:
            if server.is_paused:
                log.error("The node server can serve with neither its new settings nor its old ones.")
                server.stopping.set()
        self._spawn(self._unmap_old_arena())
        tiers = (await server.cache.status())["tiers"]
        warnings = [
            f"The tier {name} does not work yet. `kvpool doctor` says why."
            for name in local.tiers
            if not tiers[name]["healthy"]
        ]
        if count := server.cache.prompts.pins.over_budget:
            warnings.append(
                f"The budget for pins has no room for {count:,} of them, so their prompts can be evicted. "
                "`kvpool pin --list` shows which."
            )
        if old_arena.has_reserved_pages and not arena.has_reserved_pages and local.huge_pages == "auto":
            warnings.append(
                "The reserved huge pages could not hold both sizes. A restart will use them again."
            )
        return warnings

    async def _unmap_old_arena(self) -> None:
        """A cache's parts refer to each other, so only the collector frees one, after its last connection."""
        await asyncio.sleep(_UNMAP_SECONDS)
        while any(connection.is_detached for connection in self._server.connections):
            await asyncio.sleep(_UNMAP_SECONDS)
        gc.collect()

    async def _relocate(self, settings: LocalSettings, arena: ServerArena) -> Index:
        """Moves the objects that fit into the new arena, and returns its index."""
        old, old_arena = self._server.cache, self._server.arena
        await _apply_rules(old, settings)
        index = new_index(settings, arena.memory)
        index.expire(self._server.uptime)  # Sets its clock, or the copies would seem idle since the start.

        def move() -> None:
            old_arena.retire()
            relocation.shrink_to_fit(
                old.index, index.usage()["capacity"], bool(settings.tiers), old.kept_keys()
            )
            relocation.copy_objects(old.index, old_arena, index, arena)

        await asyncio.to_thread(move)
        return index

    async def _pause(self) -> None:
        """Sends the clients away, lets their copies end, and flushes the tiers."""
        server = self._server
        await server.cache.eraser.finish(server.settings.section("local").flush_timeout)
        server.is_paused = True
        for connection in list(server.connections):
            connection.detach(self._callers)
        give_up = time.monotonic() + server.settings.timeout
        while any(each.has_lease for each in server.connections) and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_SECONDS)
        await server.cache.close(server.settings.section("local").flush_timeout)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


async def _open_cache(settings: Settings, arena: ServerArena, index: Index) -> TieredCache:
    cache = TieredCache(settings, arena.memory, arena.fd, index)
    try:
        await cache.open()
    except Exception:
        await cache.close(0)
        raise
    return cache


async def _apply_rules(cache: TieredCache, settings: LocalSettings) -> None:
    cache.rules.replace(settings)
    while cache.index.enforce_quotas(_EVICTED_PER_STEP):
        await asyncio.sleep(0)


def _secrets_of(settings: Settings) -> list[bytes]:
    """A key file may get a new key under its old path."""
    is_used = settings.encryption.key_file and settings.section("local").tiers
    return read_secrets(settings.encryption.key_file) if is_used else []
