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
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from kvpool.config import Settings, format_size
from kvpool.server import arena, endpoint, http
from kvpool.server.cache import TieredCache
from kvpool.server.calls import Call
from kvpool.server.connection import ClientConnection
from kvpool.server.protocol import VERSION, Opcode, WelcomeMessage
from kvpool.server.settings import LocalSettings
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.memory import collapse, populate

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
        self._settings = settings
        self._local: LocalSettings = settings.section("local")
        self._shown_settings = {
            name: settings.section(name).model_dump(mode="json") for name in ("local", *self._local.tiers)
        } | {"encryption": settings.encryption.model_dump(mode="json")}
        self._autostarted = autostarted
        self._id = secrets.token_hex(8)
        self._started = time.monotonic()
        self._namespaces_by_client: dict[str, set[bytes]] = defaultdict(set)
        self.arena_fd, self._memory, self._huge_pages = arena.create(self._local)
        self.cache = TieredCache(settings, self._memory, self.arena_fd)
        self.connections: set[ClientConnection] = set()
        self.stopping = asyncio.Event()
        self._listening = self.warm = False
        self.bad_requests = 0

    async def serve(self, ready: Callable[[], None]) -> bool:
        """Serves until stopped, and flushes the tiers. Returns False if the socket had been removed."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self.stopping.set)
        threading.Thread(target=self._populate, args=[loop], name="populate", daemon=True).start()
        if self._local.metrics_port:
            http.serve(self._local.metrics_host, self._local.metrics_port, self, loop)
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
        socket_inode = endpoint.inode_of(self._local.socket)
        self._listening = True
        ready()
        await self._run_housekeeping(socket_inode)

        log.info("The node server is stopping.")
        if reachable := endpoint.inode_of(self._local.socket) == socket_inode:
            with suppress(OSError):
                self._local.socket.unlink()
        listener.close()
        for connection in self.connections:
            connection.notify(Opcode.STOPPING)
        await self.cache.close(self._local.flush_timeout)
        return reachable

    @property
    def serving(self) -> bool:
        return self._listening and not self.stopping.is_set()

    @property
    def calls(self) -> dict[str, Call]:
        return self.cache.calls

    def welcome(self) -> WelcomeMessage:
        capacity, tiers, cursor = self.cache.capacity, list(self._local.tiers), self.cache.removed.cursor
        return WelcomeMessage(
            self._id,
            os.getpid(),
            capacity,
            tiers,
            self._shown_settings,
            cursor,
            takes_hints=True,
            warnings=self.cache.key_warnings(),
            calls=sorted(self.calls),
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
            "uptime": round(time.monotonic() - self._started, 1),
            "autostarted": self._autostarted,
            "warm": self.warm,
            "huge_pages": self._huge_pages,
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
        idle_timeout = self._local.idle_timeout if self._autostarted else 0
        while not self.stopping.is_set():
            now = time.monotonic()
            clients = self._clients()
            self.cache.tick(now - self._started, clients)
            for connection in self.connections:
                connection.disown_if_older(now - 2 * self._settings.job_timeout)
            for client in self._namespaces_by_client.keys() - clients.keys():
                del self._namespaces_by_client[client]
            if endpoint.inode_of(self._local.socket) != socket_inode:
                # Staying would keep a pool in memory that no new client can reach.
                log.error("The socket %s was removed or replaced.", self._local.socket)
                self.stopping.set()
            if self.connections:
                last_client = now
            elif idle_timeout and now - last_client > idle_timeout:
                log.info("The node server has had no client for %g s.", idle_timeout)
                self.stopping.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), _TICK_SECONDS)

    def _populate(self, loop: asyncio.AbstractEventLoop) -> None:
        """Allocates the arena's pages, on a thread of its own, so that no request waits for a page fault."""
        # Collapsing would undo a NUMA placement, because a huge page lies where its first small page did.
        if self._local.huge_pages == "auto" and not self._huge_pages and not self._local.numa:
            self._huge_pages = collapse(self._memory)
        for _ in populate(self._memory, allocate=True):
            pass
        with suppress(RuntimeError):  # The start failed, and the loop is closed.
            loop.call_soon_threadsafe(self._announce_warm)

    def _announce_warm(self) -> None:
        self.warm = True
        for connection in self.connections:
            connection.notify(Opcode.WARM)
