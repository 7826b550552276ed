"""The node server's process: its start, its clients, its housekeeping and its end.

The main thread runs an event loop that alone touches the index. Other threads populate the arena, call the
tiers and serve metrics, and they reach the loop only through futures.
"""

import asyncio
import logging
import os
import resource
import secrets
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from kvpool.config import Settings, format_size
from kvpool.server import endpoint, http
from kvpool.server.admin_process import AdminProcess
from kvpool.server.arena import ServerArena
from kvpool.server.cache import TieredCache
from kvpool.server.calls import Call
from kvpool.server.connection import ClientConnection
from kvpool.server.default_size import DefaultSize
from kvpool.server.protocol import VERSION, Opcode, WelcomeMessage
from kvpool.server.reload import Reloader
from kvpool.server.settings import LocalSettings
from kvpool.server.traffic import TrafficMonitor
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_TICK_SECONDS = 0.25
_GIL_SECONDS = 0.0005
"""How long a tier's thread may keep the GIL from the event loop, which needs it after each system call."""
_MAX_NAMESPACES_PER_CLIENT = 64


def run(
    settings: Settings, lock: int, autostarted: bool = False, ready: Callable[[], None] = lambda: None
) -> NoReturn:
    """Serves until stopped, then ends the process. The caller has taken `lock`."""
    sys.setswitchinterval(_GIL_SECONDS)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def main() -> NoReturn:
        on_request = await NodeServer(settings, autostarted).serve(ready)
        # Exit without closing any connection or waiting for a thread that is stuck in a tier. The lock goes
        # first, so that whoever sees a connection close can start the next server.
        logging.shutdown()
        os.close(lock)
        os._exit(0 if on_request else 1)

    asyncio.run(main())


class NodeServer:
    """Owns the arena, the cache and the clients' connections, from the server's start to its end."""

    def __init__(self, settings: Settings, autostarted: bool) -> None:
        self.settings = settings
        self._autostarted = autostarted
        self._id = secrets.token_hex(8)
        self._started = time.monotonic()
        self._namespaces_by_client: dict[str, set[bytes]] = defaultdict(set)
        self.arena = ServerArena(self._local)
        self.cache = TieredCache(settings, self.arena.memory, self.arena.fd)
        self._reloader = Reloader(self)
        self.admin = AdminProcess()
        self._default_size = DefaultSize(self, self._reloader.grow)
        self.traffic = TrafficMonitor(self.cache.index, self._local)
        self.cache.eraser.listeners.append(self.traffic.on_erased)
        self.connections: set[ClientConnection] = set()
        self.stopping = asyncio.Event()
        self._listening = self.is_paused = False
        self.bad_requests = 0

    async def serve(self, ready: Callable[[], None]) -> bool:
        """Serves until stopped, and flushes the tiers. Returns False if the socket had been removed."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self.stopping.set)
        loop.add_signal_handler(signal.SIGHUP, self._reloader.on_hangup)
        self._populate()
        if self._local.metrics_port:
            http.serve(self._local.metrics_host, self._local.metrics_port, self, loop)
        admin_plan = self.admin.prepare(self.settings)
        await self.cache.open()
        listener = await loop.create_unix_server(
            lambda: ClientConnection(self), sock=endpoint.listen(self._local), backlog=4096
        )
        log.info(
            "The node server (pid %d) serves %s of memory%s at %s.",
            os.getpid(),
            format_size(self._local.memory),
            "".join(f", then {name}" for name in self._local.tiers),
            self._local.socket,
        )
        self._default_size.log_first_size()
        socket_inode = endpoint.inode_of(self._local.socket)
        self._listening = True
        self.admin.apply(admin_plan)
        ready()
        await self._run_housekeeping(socket_inode)

        log.info("The node server is stopping.")
        await self._reloader.finish()
        self.admin.apply(None)
        if reachable := endpoint.inode_of(self._local.socket) == socket_inode:
            with suppress(OSError):
                self._local.socket.unlink()
        listener.close()
        for connection in self.connections:
            connection.notify(Opcode.STOPPING)
        await self.cache.close(self._local.flush_timeout)
        return reachable

    @property
    def _local(self) -> LocalSettings:
        local: LocalSettings = self.settings.section("local")
        return local

    @property
    def serving(self) -> bool:
        return self._listening and not self.stopping.is_set()

    @property
    def calls(self) -> dict[str, Call]:
        return self.cache.calls | self.traffic.calls | self._reloader.calls | self._default_size.calls

    def adopt(self, settings: Settings) -> None:
        self.settings = settings
        self.traffic.watch(self.cache.index, self._local)

    def resume(self, settings: Settings, memory: ServerArena, cache: TieredCache) -> None:
        """Serves from another cache after a reload's pause. To clients, that is another run of the server."""
        is_new = memory is not self.arena
        cache.keep_counts_of(self.cache)
        self.arena, self.cache = memory, cache
        cache.eraser.listeners.append(self.traffic.on_erased)
        self.adopt(settings)
        self._id, self.is_paused = secrets.token_hex(8), False
        if is_new:
            self._populate()

    @property
    def uptime(self) -> float:
        """In seconds. It is also the clock by which an index tells how long an object has been idle."""
        return time.monotonic() - self._started

    def welcome(self) -> WelcomeMessage:
        capacity, tiers, cursor = self.cache.capacity, list(self._local.tiers), self.cache.removed.cursor
        shown = {name: self.settings.section(name) for name in ("local", *tiers)}
        shown["encryption"] = self.settings.encryption
        return WelcomeMessage(
            self._id,
            os.getpid(),
            capacity,
            tiers,
            {name: section.model_dump(mode="json") for name, section in shown.items()},
            cursor,
            takes_hints=True,
            warnings=self.cache.key_warnings(),
            calls=sorted(self.calls),
            max_age=self.settings.max_age,
        )

    def note_use(self, client: str, namespace: bytes) -> None:
        """Records that a client has used a namespace, for the status."""
        if len(self._namespaces_by_client[client]) < _MAX_NAMESPACES_PER_CLIENT:
            self._namespaces_by_client[client].add(namespace)

    async def status(self) -> dict[str, Any]:
        cache = await self.cache.status()
        clients = self._clients()
        users = Counter(
            namespace.hex() for client in clients for namespace in self._namespaces_by_client.get(client, ())
        )
        for name, namespace in cache["namespaces"].items():
            namespace["clients"] = users[name]
        return {
            "pid": os.getpid(),
            "socket": str(self._local.socket),
            "protocol": VERSION,
            "uptime": round(self.uptime, 1),
            "autostarted": self._autostarted,
            "warm": self.arena.is_warm,
            "huge_pages": self.arena.has_huge_pages,
            "clients": len(clients),
            "clients_by_role": Counter(clients.values()),
            "bad_requests": self.bad_requests,
        } | cache

    def _clients(self) -> dict[str, str]:
        """Returns the role of each client by its id. A client with two control connections counts once."""
        return {c.hello.client: c.hello.role for c in self.connections if c.hello and c.hello.attach}

    async def _run_housekeeping(self, socket_inode: tuple[int, int] | None) -> None:
        """Does the periodic work until the server is stopping."""
        last_client = time.monotonic()
        while not self.stopping.is_set():
            idle_timeout = self._local.idle_timeout if self._autostarted else 0
            now = time.monotonic()
            clients = self._clients()
            if not self.is_paused:
                self.cache.tick(self.uptime, clients)
                self._default_size.tick()
            for connection in self.connections:
                connection.disown_if_older(now - 2 * self.settings.job_timeout)
            for client in self._namespaces_by_client.keys() - clients.keys():
                del self._namespaces_by_client[client]
            if endpoint.inode_of(self._local.socket) != socket_inode:
                # Staying would keep a pool in memory that no new client can reach.
                log.error("The socket %s was removed or replaced.", self._local.socket)
                self.stopping.set()
            if self.connections or self.is_paused:
                last_client = now
            elif idle_timeout and now - last_client > idle_timeout:
                log.info("The node server has had no client for %g s.", idle_timeout)
                self.stopping.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), _TICK_SECONDS)

    def _populate(self) -> None:
        loop = asyncio.get_running_loop()

        def announce() -> None:
            with suppress(RuntimeError):  # The start failed, and the loop is closed.
                loop.call_soon_threadsafe(self._announce_warm)

        self.arena.populate(announce)

    def _announce_warm(self) -> None:
        for connection in self.connections:
            connection.notify(Opcode.WARM)
