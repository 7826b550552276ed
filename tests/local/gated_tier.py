"""A real node server on a thread of this process, over a tier whose calls a test lets through one by one."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from time import monotonic as real_clock
from unittest.mock import patch

from kvpool.config import Settings
from kvpool.remote import RemoteStore, TierStore
from kvpool.remote.header import HEADER_BYTES
from kvpool.server import tier
from kvpool.server.server import NodeServer
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually, make_keys, save
from kvpool.utils.threads import run_in_thread
from tests.stores.memory import Memory

OBJECT_BYTES = 4096
OBJECT_ROOM = OBJECT_BYTES + HEADER_BYTES
BATCH = 4
"""So many objects make the tier's largest batch."""


class Gate:
    """Records calls as they begin. While it is shut, each waits until the test lets it through."""

    def __init__(self):
        self.calls = []
        self._held = []
        self._is_shut = False
        self._lock = threading.Lock()

    @property
    def keys(self):
        return [key for call in self.calls for key in call]

    def enter(self, keys):
        outcome, opened = [], threading.Event()
        with self._lock:
            self.calls.append(list(keys))
            if not self._is_shut:
                return
            self._held.append((outcome, opened))
        opened.wait()
        if outcome[0]:
            raise outcome[0]

    def shut(self):
        self._is_shut = True

    def holds(self, count):
        """Waits until so many calls are held."""
        eventually(lambda: len(self._held) == count)

    def let_through(self, error=None):
        """Lets the oldest call go on, or fails it."""
        eventually(lambda: self._held)
        outcome, opened = self._held.pop(0)
        outcome.append(error)
        opened.set()

    def next_call(self):
        """Lets the oldest call go on, and returns the keys of the one that then begins."""
        count = len(self.calls)
        self.let_through()
        return eventually(lambda: self.calls[count:])[0]

    def open(self):
        with self._lock:
            self._is_shut = False
        while self._held:
            self.let_through()


class GatedTier(RemoteStore):
    def __init__(self):
        super().__init__(Memory(timeout=10**6, staging_memory="8MiB"))
        self.batch_bytes = BATCH * OBJECT_BYTES
        self.fetches, self.lookups = Gate(), Gate()

    def exists(self, keys):
        if "-lookup" in threading.current_thread().name:
            self.lookups.enter(keys)
        return super().exists(keys)

    def acquire(self, keys):
        self.fetches.enter(keys)
        return super().acquire(keys)


class GatedNode(ExitStack):
    """`memory` counts objects. `settings` are the server's, and its clients' unless they give their own.

    With a `backend`, the tier is that one, used in place and without gates.
    """

    def __init__(self, directory, memory=256, local=None, backend=None, **settings):
        super().__init__()
        own = {"socket": directory / "node.sock", "memory": memory * OBJECT_ROOM, "huge_pages": "off"}
        local = own | {"tiers": "disk", "tier_wait": 100} | (local or {})
        self._settings = {"local": local, "timeout": 1000, "lookup_timeout": 1000} | settings
        self.socket = own["socket"]
        self.threads = self.enter_context(ThreadPoolExecutor(32))
        self.tier = self.enter_context(closing(GatedTier()))
        self.fetches, self.lookups = self.tier.fetches, self.tier.lookups

        self._skipped = 0.0
        self.enter_context(patch.object(time, "monotonic", self._clock))
        self.enter_context(patch.object(tier, "open_store", partial(self._open_tier, backend)))
        ready = threading.Event()
        self._serving = run_in_thread(lambda: asyncio.run(self._serve(ready)), "test-server")
        eventually(lambda: ready.is_set() or (self._serving.done() and self._serving.result()))
        self.callback(self._stop)
        self.client = self.open()

    def _open_tier(self, backend, context, _):
        if backend is None:
            return self.tier
        backend.client = context
        return TierStore(backend)

    def _clock(self):
        is_server = threading.current_thread().name.startswith(("kvpool-test-server", "kvpool-disk-"))
        return real_clock() + (self._skipped if is_server else 0)

    async def _serve(self, ready):
        self.loop = asyncio.get_running_loop()
        self.loop.add_signal_handler = lambda *_: None  # Only the main thread may have one.
        self._server = NodeServer(Settings.of(self._settings), autostarted=False)
        await self._server.serve(ready.set)
        for connection in list(self._server.connections):
            connection._transport.abort()
        os.close(self._server.arena.fd)

    def _stop(self):
        self.fetches.open()
        self.lookups.open()
        self.loop.call_soon_threadsafe(self._server.stopping.set)
        self._serving.result(120)

    def open(self, role=Role.WORKER, **settings):
        context = StoreContext(Settings.of(self._settings | settings), role)
        return self.enter_context(closing(open_store(context)))

    def stored(self, count, size=OBJECT_BYTES, **options):
        """Returns the keys of a new prompt, which only the tier has."""
        keys = make_keys(count, size, **options)
        for start in range(0, len(keys), 256):
            save(self.tier, keys[start : start + 256])
        return keys

    def on_loop(self, read):
        """Returns `read(cache)`, once the server has done what it can without the tier or a client."""

        async def when_idle():
            for _ in range(100):
                await asyncio.sleep(0)
            return read(self._server.cache)

        return asyncio.run_coroutine_threadsafe(when_idle(), self.loop).result(120)

    def skip(self, seconds):
        """Moves the server's clock on, and lets its timers that are then due run."""
        self.on_loop(lambda _: None)
        self._skipped += seconds
        self.on_loop(lambda _: None)

    def has_queued(self, fetches):
        """Waits until so many fetches are queued or under way."""
        eventually(lambda: self.on_loop(lambda cache: len(cache._chain._queues[0]._fetches)) == fetches)

    def in_memory(self, keys):
        return self.on_loop(lambda cache: sum(cache.index.peek(b"".join(keys))))

    def has_leased(self, objects):
        """Waits until so many objects are leased and no fetch is left."""

        def read(cache):
            usage = cache.index.usage()
            return usage["leased"], usage["reserved"], cache._promoter._under_way

        eventually(lambda: self.on_loop(read) == (objects * OBJECT_ROOM, 0, None))
