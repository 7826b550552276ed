"""The client of the node server.

One watcher thread connects to a server, starts one if need be, prefaults the mapping and waits for the
server's end. Callers' threads use the session that it publishes under `_changed`.
"""

import hashlib
import math
import os
import secrets
import shlex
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
from kvpool.errors import ConfigError, StoreError, UnsupportedError
from kvpool.keys import KEY_BYTES, Key, split_keys
from kvpool.server import endpoint, launch, membership
from kvpool.server.calls import decode_answer, encode_call
from kvpool.server.client_socket import ClientSocket, NoServerError
from kvpool.server.protocol import (
    CURSOR,
    HEARTBEATS_PER_TIMEOUT,
    HINT_NAME_BYTES,
    MAX_KEYS,
    HelloMessage,
    Opcode,
    WelcomeMessage,
)
from kvpool.server.settings import LocalSettings
from kvpool.store import (
    MEMORY_TIER,
    Arena,
    Lease,
    Medium,
    Role,
    Store,
    StoreCapabilities,
    StoreContext,
    StoreInfo,
)
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.rounding import cdiv
from kvpool.utils.threads import Backoff
from kvpool_backends.local.session import ServerSession, SessionEnd

log = RateLimitedLogger(__name__)

_BATCH_BYTES = 2**26
"""Larger batches copy a little faster, but a small hit waits for a batch that is coming from a slow tier."""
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
    """A client of the node server. Its leases lie in the server's shared memory, so a hit is one copy."""

    Settings = LocalSettings
    can_encrypt = keeps_max_age = True

    @classmethod
    def check(cls, settings: config.Settings) -> None:
        launch.check(settings)

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        return StoreCapabilities(
            medium=Medium.MEMORY,
            leases_in_place=True,
            remedy="Start the node server with `kvpool serve`, or set local.autostart; restart one that is "
            "silent. Check that local.socket is its path and that this user may open it.",
        )

    def __init__(self, context: StoreContext) -> None:
        self._context = context
        self._local: LocalSettings = context.settings.section("local")
        self._timeout = context.settings.timeout
        self._closed = False
        self._set_limits(self._local.memory, self._local.tiers)
        self._reset()
        _stores.add(self)

    def _reset(self) -> None:
        """Forgets the session, the watcher and the leases. In a forked child, those belong to the parent."""
        settings = self._context.settings
        self._hello = HelloMessage(
            secrets.token_hex(8),
            self._context.role.value,
            lookup_wait=min(settings.lookup_timeout, settings.timeout) / 2,
            wait=settings.timeout * 0.8,
            heartbeat=settings.timeout / HEARTBEATS_PER_TIMEOUT,
            engine=self._context.engine,
            engine_cache_bytes=self._context.engine_cache_bytes,
        )
        self._changed = threading.Condition()
        self._watcher: threading.Thread | None = None
        self._session: ServerSession | None = None
        self._problem: StoreError | ConfigError = StoreError("The node server is starting.")
        self._attempts_requested = self._attempts_made = 0  # Both count attempts to connect.
        self._next_start = time.monotonic()
        self._start_backoff = Backoff(1.0, _MAX_START_PAUSE_SECONDS)
        self._leases: dict[Lease, tuple[ServerSession, ClientSocket]] = {}

    @classmethod
    def open(cls, client: StoreContext) -> Self:
        store = cls(client)
        try:
            store._wait_for_session(time.monotonic() + launch.START_SECONDS + store._timeout)
        except StoreError:
            if isinstance(store._problem, ConfigError):
                store.close()
                raise store._problem from None
        return store

    def exists(self, keys: Sequence[Key]) -> bytes:
        return b"".join(self._call_in_batches(Opcode.EXISTS, keys))

    def reserve(self, keys: Sequence[Key]) -> Lease:
        return self._begin_lease(Opcode.RESERVE, keys)

    def acquire(self, keys: Sequence[Key]) -> Lease:
        return self._begin_lease(Opcode.ACQUIRE, keys)

    def commit(self, loan: Lease) -> None:
        if (owner := self._leases.pop(loan, None)) is None:
            raise StoreError("The lease has ended already.")
        session, connection = owner
        session.end_lease(Opcode.COMMIT, connection, self._deadline())

    def release(self, loan: Lease) -> None:
        if owner := self._leases.pop(loan, None):
            session, connection = owner
            with suppress(StoreError):  # The connection is closed then, which ends the lease too.
                session.end_lease(Opcode.RELEASE, connection, time.monotonic() + _RELEASE_SECONDS)

    def remove(self, keys: Sequence[Key]) -> None:
        list(self._call_in_batches(Opcode.REMOVE, keys))

    def clear(self, namespace: bytes) -> int:
        session = self._wait_for_session(self._deadline())
        session.call(Opcode.EXISTS, b"", self._deadline())  # A frozen server fails here, and soon.
        return int(CURSOR.unpack(session.call(Opcode.CLEAR, namespace, time.monotonic() + _CLEAR_SECONDS))[0])

    def call(self, name: str, arguments: Any = None) -> Any:
        deadline = self._deadline()
        session = self._wait_for_session(deadline)
        if name not in session.welcome.calls:
            raise UnsupportedError(
                f"The node server at {self._local.socket} is too old for that. Restart it with this kvpool."
            )
        return decode_answer(session.call(Opcode.CALL, encode_call(name, arguments), deadline))

    def promote_ahead(self, hit: str, keys: Sequence[Key]) -> None:
        session = self._session
        if session and session.welcome.tiers and session.welcome.takes_hints:
            name = hashlib.blake2b(hit.encode(errors="surrogatepass"), digest_size=HINT_NAME_BYTES).digest()
            with suppress(StoreError, ValueError):
                # The name takes the place of one key. The load fetches whatever a message cannot hold.
                session.call(Opcode.PROMOTE, name + _join(keys[: MAX_KEYS - 1]), self._deadline())

    def expect_handover(self) -> None:
        with suppress(UnsupportedError, StoreError):
            self.call("expect_handover")

    def take_removed(self) -> list[Key]:
        if (session := self._session) is None:
            return []
        try:
            answer = session.call(Opcode.REMOVED, CURSOR.pack(session.cursor), self._deadline())
        except StoreError:
            return []
        (session.cursor,) = CURSOR.unpack_from(answer)
        return split_keys(bytes(answer[CURSOR.size :]))

    def status(self) -> dict[str, Any]:
        deadline = self._deadline()
        return dict(msgspec.json.decode(self._wait_for_session(deadline).call(Opcode.STATUS, b"", deadline)))

    def arena(self) -> Arena | None:
        session = self._session
        return session.arena if session else None

    def wait_warm(self, timeout: float) -> bool:
        """Waits until the server has populated its memory and this client has prefaulted its mapping."""
        deadline = time.monotonic() + timeout
        try:
            return self._wait_for_session(deadline).warm.wait(max(deadline - time.monotonic(), 0))
        except StoreError:
            return False

    def info(self) -> StoreInfo:
        path, session = self._local.socket, self._session
        if session is None:
            return StoreInfo(
                f"the node server at {path}", None, endpoint.pool_id(path), (str(self._problem),)
            )
        welcome = session.welcome
        size = format_size(welcome.capacity)
        below = f", over {' and '.join(welcome.tiers)}" if welcome.tiers else ""
        return StoreInfo(
            f"the node server at {path} (pid {welcome.pid}): {size} of memory{below}",
            welcome.capacity,
            endpoint.pool_id(path),
            (*self._setting_differences(welcome), *welcome.warnings),
        )

    def close(self) -> None:
        """Ends the session. Open leases stay valid until they are released."""
        with self._changed:
            self._closed = True
            if self._session:
                self._session.interrupt()
            self._changed.notify_all()
        if self._watcher:
            self._watcher.join(self._timeout)

    def _setting_differences(self, welcome: WelcomeMessage) -> Iterator[str]:
        """Yields a warning for each setting given here that differs on the server. Defaults are ignored."""
        joined = membership.read(self._local.socket)
        settings = launch.as_they_are_now(self._context.settings)
        remedy = f"restart it: `{launch.stop_command(self._local)}`"
        if settings.source.path and "reload" in welcome.calls:
            file = shlex.quote(settings.source.path)
            remedy = f"run `kvpool reload -c {file}{launch.socket_option(self._local)}`"
        for name in ("local", *settings.section("local").tiers):
            section = settings.section(name)
            for key, ours in section.model_dump(mode="json", exclude=_CLIENT_KEYS).items():
                theirs = welcome.settings.get(name, {}).get(key, ours)
                if joined and (name, key) == ("local", "tiers") and theirs == [*ours, joined.tier]:
                    continue  # `kvpool serve --join` has added the cluster to these very settings.
                if key in section.model_fields_set and theirs != ours:
                    yield (
                        f"The running node server has {name}.{key} = {theirs}, not {ours}. To apply "
                        f"yours, {remedy}."
                    )

    def _deadline(self) -> float:
        return time.monotonic() + self._timeout

    def _call_in_batches(self, op: Opcode, keys: Sequence[Key]) -> Iterator[bytearray]:
        for start in range(0, len(keys), MAX_KEYS):
            deadline = self._deadline()
            batch = keys if len(keys) <= MAX_KEYS else keys[start : start + MAX_KEYS]
            yield self._wait_for_session(deadline).call(op, _join(batch), deadline)

    def _begin_lease(self, op: Opcode, keys: Sequence[Key]) -> Lease:
        if len(keys) > MAX_KEYS:
            raise StoreError(f"A lease of {len(keys):,} objects is over the limit of {MAX_KEYS:,}.")
        deadline = self._deadline()
        session = self._wait_for_session(deadline)
        lease, connection = session.begin_lease(op, keys, _join(keys), deadline)
        self._leases[lease] = session, connection
        return lease

    def _wait_for_session(self, deadline: float) -> ServerSession:
        """Returns the session. If there is none, waits for one new attempt to connect, or raises."""
        with self._changed:
            if not (self._session or self._closed):
                if self._watcher is None:
                    self._watcher = threading.Thread(target=self._watch, name="kvpool-local", daemon=True)
                    self._watcher.start()
                self._attempts_requested = requested = self._attempts_requested + 1
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: self._session or self._closed or self._attempts_made >= requested,
                    deadline - time.monotonic(),
                )
            if self._closed:
                raise StoreError("The client of the node server is closed.")
            if self._session is None:
                raise StoreError(str(self._problem))
            return self._session

    # The watcher thread

    def _watch(self) -> None:
        end, is_retry = SessionEnd.DISCONNECTED, False
        while not self._closed:
            with self._changed:
                requested = self._attempts_requested
            session = None
            try:
                # After `kvpool stop`, only a caller's need starts another server.
                session = self._connect(
                    may_start=end is not SessionEnd.STOPPED or requested > self._attempts_made
                )
                self._set_limits(session.welcome.capacity, session.welcome.tiers)
                if is_retry and self._context.role is not Role.TOOL:
                    log.info("kvpool has its pool again, in the node server at %s.", self._local.socket)
            except (StoreError, ConfigError) as error:
                self._problem = error.with_traceback(None)
                is_expected = end is SessionEnd.RELOADED and not isinstance(
                    error, NoServerError | ConfigError
                )
                if self._context.role is not Role.TOOL and not is_expected:
                    log.fault("kvpool has no pool, so every lookup misses. %s", error)
            self._context.stats.set("breaker_open", int(session is None))
            is_retry = True
            with self._changed:
                self._session, self._attempts_made = session, requested
                self._changed.notify_all()
                if session is None:
                    self._changed.wait_for(
                        lambda: self._closed or self._attempts_requested > self._attempts_made, _RETRY_SECONDS
                    )
                    continue
                if self._closed:
                    session.interrupt()
            end = session.watch(self._context.role is not Role.LOOKUP and self._context.start_server)
            with self._changed:
                self._session, self._attempts_made = None, self._attempts_requested
                self._problem = StoreError(f"The node server at {self._local.socket} has gone.")
                self._changed.notify_all()
            if end is SessionEnd.RELOADED:
                log.info("The node server is applying new settings. Lookups miss until it has finished.")
            elif not self._closed:
                log.fault("%s Lookups miss until another is running.", self._problem)

    def _connect(self, may_start: bool) -> ServerSession:
        path = self._local.socket
        may_start = may_start and self._local.autostart and self._context.start_server
        give_up = time.monotonic() + launch.START_SECONDS
        try:
            endpoint.check_directory(path)
            while True:
                try:
                    return self._checked(ServerSession(path, self._hello, self._timeout, self._context.stats))
                except NoServerError:
                    if not may_start or self._closed or time.monotonic() > give_up:
                        raise
                if not self._start_server():
                    time.sleep(0.05)  # Another one is starting, or an old one is still flushing.
        except OSError as error:
            raise StoreError(f"Cannot reach or start the node server at {path}: {error.strerror}.") from None

    def _checked(self, session: ServerSession) -> ServerSession:
        """Refuses a server that would not encrypt what the settings here want to, or would keep it longer."""
        welcome = session.welcome
        is_plain = welcome.tiers and not welcome.settings.get("encryption", {}).get("key_file")
        if is_plain and self._context.settings.encryption.key_file:
            session.interrupt()
            session.watch(prefault=False)
            raise ConfigError(
                f"encryption.key_file is set, but the node server at {self._local.socket} writes plain text "
                f"to {' and '.join(welcome.tiers)}. Stop it with `{launch.stop_command(self._local)}`, and "
                "start it with that setting."
            )
        is_bound = self._context.role is not Role.TOOL and self._context.settings.max_age
        most = launch.as_they_are_now(self._context.settings).max_age if is_bound else None
        if most and (welcome.max_age or math.inf) > most:
            session.interrupt()
            session.watch(prefault=False)
            raise ConfigError(
                f"max_age is {most:g} s, but the node server at {self._local.socket} keeps objects longer. "
                "Give it that setting, with `kvpool reload` or a restart."
            )
        return session

    def _start_server(self) -> bool:
        """Starts a server, or returns False if another has the lock. Failed starts back off."""
        if time.monotonic() < self._next_start:
            raise self._problem
        try:
            started = launch.start(self._context.settings, by_tool=self._context.role is Role.TOOL)
        except (StoreError, ConfigError):
            self._next_start = time.monotonic() + self._start_backoff.next_pause()
            raise
        self._start_backoff.reset()
        return started

    def _set_limits(self, capacity: int, tiers: Sequence[str]) -> None:
        self.tiers = (MEMORY_TIER, *tiers)
        self.loan_bytes = cdiv(capacity, 4 * self._context.ranks)
        self.batch_bytes = min(_BATCH_BYTES, cdiv(self.loan_bytes, self._context.settings.threads))


def _join(keys: Sequence[Key]) -> bytes:
    joined = b"".join(keys)
    if len(joined) != len(keys) * KEY_BYTES:
        raise ValueError(f"A key has {KEY_BYTES} bytes.")
    return joined
