"""The client of the node server.

One watcher thread attaches to a server, starts one if need be, prefaults the mapping and waits for the
server's end. Callers' threads use the attachment that it publishes under `_changed`.
"""

import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

import msgspec
import numpy as np

from kvpool import config
from kvpool.config import format_size
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import KEY_BYTES, Key, split_keys
from kvpool.server import endpoint, launch
from kvpool.server.client_socket import ClientSocket, NoServerError
from kvpool.server.protocol import CURSOR, MAX_KEYS, HelloMessage, Opcode
from kvpool.server.settings import LocalSettings
from kvpool.store import Arena, Lease, Role, Store, StoreContext, StoreInfo
from kvpool.utils.log import RateLimitedLogger
from kvpool_backends.local.session import ServerSession

log = RateLimitedLogger(__name__)

_BATCH_BYTES = 2**26
"""Larger ones copy a little faster, but a small hit waits for a batch that is coming from a slow tier."""
_RETRY_SECONDS = 0.25
_MAX_START_PAUSE_SECONDS = 60.0
_RELEASE_SECONDS = 0.25
_CLEAR_SECONDS = 3600.0
_CLIENT_KEYS = {"socket", "autostart"}

_stores: "weakref.WeakSet[LocalStore]" = weakref.WeakSet()


def _reset_inherited() -> None:
    for store in list(_stores):
        # A child that kept the mapping would keep the arena in memory after its server's end.
        if arena := store.arena():
            arena.memory = np.empty(0, np.uint8)
        store._reset()


os.register_at_fork(after_in_child=_reset_inherited)


class LocalStore(Store):
    """Lends the node server's shared memory, so a hit is one copy."""

    Settings = LocalSettings

    @classmethod
    def check(cls, settings: config.Settings) -> None:
        launch.check(settings)

    def __init__(self, client: StoreContext) -> None:
        self._client = client
        self._local: LocalSettings = client.settings.section("local")
        self._timeout = client.settings.timeout
        self._closed = False
        self._adopt(self._local.memory, self._local.tiers)
        self._reset()
        _stores.add(self)

    def _reset(self) -> None:
        """Starts with no server and no thread. A forked child does too: the leases are its parent's."""
        settings = self._client.settings
        self._hello = HelloMessage(
            secrets.token_hex(8),
            self._client.role.value,
            lookup_wait=min(settings.lookup_timeout, settings.timeout) / 2,
            wait=settings.timeout * 0.8,
        )
        self._changed = threading.Condition()
        self._watcher: threading.Thread | None = None
        self._attachment: ServerSession | None = None
        self._problem: StoreError | ConfigError = StoreError("The node server is starting.")
        self._asked = self._answered = 0  # attempts to attach that callers asked for, and those made
        self._next_start, self._start_pause = 0.0, 1.0
        self._leases: dict[Lease, tuple[ServerSession, ClientSocket]] = {}

    @classmethod
    def open(cls, client: StoreContext) -> Self:
        store = cls(client)
        try:
            store._attached(time.monotonic() + launch.START_SECONDS + store._timeout)
        except StoreError:
            if isinstance(store._problem, ConfigError):
                store.close()
                raise store._problem from None
        return store

    def exists(self, keys: Sequence[Key]) -> bytes:
        return b"".join(self._call_in_batches(Opcode.EXISTS, keys))

    def reserve(self, keys: Sequence[Key]) -> Lease:
        return self._borrow(Opcode.RESERVE, keys)

    def acquire(self, keys: Sequence[Key]) -> Lease:
        return self._borrow(Opcode.ACQUIRE, keys)

    def commit(self, loan: Lease) -> None:
        if (lent := self._leases.pop(loan, None)) is None:
            raise StoreError("The lease has ended already.")
        lent[0].give_back(Opcode.COMMIT, lent[1], self._deadline())

    def release(self, loan: Lease) -> None:
        if lent := self._leases.pop(loan, None):
            with suppress(StoreError):  # The channel is closed then, which says the same.
                lent[0].give_back(Opcode.RELEASE, lent[1], time.monotonic() + _RELEASE_SECONDS)

    def remove(self, keys: Sequence[Key]) -> None:
        list(self._call_in_batches(Opcode.REMOVE, keys))

    def clear(self, namespace: bytes) -> int:
        attachment = self._attached(self._deadline())
        attachment.call(Opcode.EXISTS, b"", self._deadline())  # A frozen server fails here, and soon.
        return int(
            CURSOR.unpack(attachment.call(Opcode.CLEAR, namespace, time.monotonic() + _CLEAR_SECONDS))[0]
        )

    def take_removed(self) -> list[Key]:
        if (attachment := self._attachment) is None:
            return []
        try:
            answer = attachment.call(Opcode.REMOVED, CURSOR.pack(attachment.cursor), self._deadline())
        except StoreError:
            return []
        (attachment.cursor,) = CURSOR.unpack_from(answer)
        return split_keys(bytes(answer[CURSOR.size :]))

    def status(self) -> dict[str, Any]:
        deadline = self._deadline()
        return dict(msgspec.json.decode(self._attached(deadline).call(Opcode.STATUS, b"", deadline)))

    def arena(self) -> Arena | None:
        attachment = self._attachment
        return attachment.arena if attachment else None

    def wait_warm(self, timeout: float) -> bool:
        """Waits until the server has populated its memory and this client has prefaulted its mapping."""
        deadline = time.monotonic() + timeout
        try:
            return self._attached(deadline).warm.wait(max(deadline - time.monotonic(), 0))
        except StoreError:
            return False

    def info(self) -> StoreInfo:
        path, attachment = self._local.socket, self._attachment
        if attachment is None:
            return StoreInfo(f"the node server at {path}", None, endpoint.place(path), (str(self._problem),))
        welcome = attachment.welcome
        size = format_size(welcome.capacity)
        below = f", over {' and '.join(welcome.tiers)}" if welcome.tiers else ""
        return StoreInfo(
            f"the node server at {path} (pid {welcome.pid}): {size} of memory{below}",
            welcome.capacity,
            endpoint.place(path),
            tuple(self._differences(welcome.settings)),
        )

    def close(self) -> None:
        """Leases that are out stay valid until they are given back."""
        with self._changed:
            self._closed = True
            if self._attachment:
                self._attachment.interrupt()
            self._changed.notify_all()
        if self._watcher:
            self._watcher.join(self._timeout)

    def _differences(self, running: dict[str, Any]) -> Iterator[str]:
        """Compares what was set here. Defaults say nothing about a server that was set up elsewhere."""
        for name in ("local", *self._local.tiers):
            section = self._client.settings.section(name)
            for key, ours in section.model_dump(mode="json", exclude=_CLIENT_KEYS).items():
                theirs = running.get(name, {}).get(key, ours)
                if key in section.model_fields_set and theirs != ours:
                    yield (
                        f"The running node server has {name}.{key} = {theirs}, not {ours}. To apply "
                        f"yours, restart it: `{launch.stop_command(self._local)}`."
                    )

    def _deadline(self) -> float:
        return time.monotonic() + self._timeout

    def _call_in_batches(self, op: Opcode, keys: Sequence[Key]) -> Iterator[bytearray]:
        deadline = self._deadline()
        for start in range(0, len(keys), MAX_KEYS):
            batch = keys if len(keys) <= MAX_KEYS else keys[start : start + MAX_KEYS]
            yield self._attached(deadline).call(op, _join(batch), deadline)

    def _borrow(self, op: Opcode, keys: Sequence[Key]) -> Lease:
        if len(keys) > MAX_KEYS:
            raise StoreError(f"A lease of {len(keys):,} objects is over the limit of {MAX_KEYS:,}.")
        deadline = self._deadline()
        attachment = self._attached(deadline)
        lease, channel = attachment.borrow(op, keys, _join(keys), deadline)
        self._leases[lease] = attachment, channel
        return lease

    def _attached(self, deadline: float) -> ServerSession:
        """The attachment. If there is none, waits for one fresh attempt."""
        with self._changed:
            if not (self._attachment or self._closed):
                if self._watcher is None:
                    self._watcher = threading.Thread(target=self._watch, name="kvpool-local", daemon=True)
                    self._watcher.start()
                self._asked = asked = self._asked + 1
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: self._attachment or self._closed or self._answered >= asked,
                    deadline - time.monotonic(),
                )
            if self._closed:
                raise StoreError("The client of the node server is closed.")
            if self._attachment is None:
                raise StoreError(str(self._problem))
            return self._attachment

    # The watcher thread

    def _watch(self) -> None:
        stopped = False  # After `kvpool stop`, only a caller's need starts another server.
        while not self._closed:
            with self._changed:
                asked = self._asked
            attachment = None
            try:
                attachment = self._attach(may_start=not stopped or asked > self._answered)
                self._adopt(attachment.welcome.capacity, attachment.welcome.tiers)
            except (StoreError, ConfigError) as error:
                self._problem = error.with_traceback(None)
                if self._client.role is not Role.TOOL:
                    log.fault("kvpool has no pool, so every lookup misses. %s", error)
            self._client.stats.set("breaker_open", int(attachment is None))
            with self._changed:
                self._attachment, self._answered = attachment, asked
                self._changed.notify_all()
                if attachment is None:
                    self._changed.wait_for(
                        lambda: self._closed or self._asked > self._answered, _RETRY_SECONDS
                    )
                    continue
                if self._closed:
                    attachment.interrupt()
            stopped = attachment.watch(self._client.role is not Role.LOOKUP and self._client.start_server)
            with self._changed:
                self._attachment, self._answered = None, self._asked
                self._problem = StoreError(f"The node server at {self._local.socket} has gone.")
                self._changed.notify_all()
            if not self._closed:
                log.fault("%s Lookups miss until another is running.", self._problem)

    def _attach(self, may_start: bool) -> ServerSession:
        path = self._local.socket
        may_start = may_start and self._local.autostart and self._client.start_server
        give_up = time.monotonic() + launch.START_SECONDS
        try:
            endpoint.check_directory(path)
            while True:
                try:
                    return ServerSession(path, self._hello, self._timeout, self._client.stats)
                except NoServerError:
                    if not may_start or self._closed or time.monotonic() > give_up:
                        raise
                if not self._start_server():
                    time.sleep(0.05)  # Another one is starting, or an old one is still flushing.
        except OSError as error:
            raise StoreError(f"Cannot reach or start the node server at {path}: {error.strerror}.") from None

    def _start_server(self) -> bool:
        """After a start that failed the next one waits, longer each time."""
        if time.monotonic() < self._next_start:
            raise self._problem
        try:
            started = launch.start(self._client.settings)
        except (StoreError, ConfigError):
            self._next_start = time.monotonic() + self._start_pause
            self._start_pause = min(self._start_pause * 2, _MAX_START_PAUSE_SECONDS)
            raise
        self._start_pause = 1.0
        return started

    def _adopt(self, capacity: int, tiers: Sequence[str]) -> None:
        self.tiers = ("memory", *tiers)
        self.loan_bytes = math.ceil(capacity / (4 * self._client.ranks))
        self.batch_bytes = min(_BATCH_BYTES, math.ceil(self.loan_bytes / self._client.settings.threads))


def _join(keys: Sequence[Key]) -> bytes:
    joined = b"".join(keys)
    if len(joined) != len(keys) * KEY_BYTES:
        raise ValueError(f"A key has {KEY_BYTES} bytes.")
    return joined
