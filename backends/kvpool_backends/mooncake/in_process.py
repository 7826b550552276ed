"""A Mooncake client in the engine's own process: for `transfer: direct`, and for Ascend's transport.

Both need the process's device context. Such a client cannot be killed, and holds the GIL while it is set up
or closed, so it is replaced only when a failed transfer may still be writing, or its preferred segment has
a new name. Any thread may call; one lock keeps registration apart from the start and end of the client.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kvpool.errors import BuffersInUseError, StoreError
from kvpool.store import StoreContext
from kvpool.utils.log import RateLimitedLogger
from kvpool_backends.mooncake import ascend, options
from kvpool_backends.mooncake.ascend import Span
from kvpool_backends.mooncake.clients import MooncakeClient
from kvpool_backends.mooncake.session import MooncakeSession

log = RateLimitedLogger(__name__)


class InProcessClient(MooncakeClient):
    """Runs a `MooncakeSession` in this process, and keeps the staging memory and the KV cache registered."""

    def __init__(self, context: StoreContext, on_ascend: bool) -> None:
        self._context = context
        self._on_ascend = on_ascend
        self._holder = ascend.process_engine() if on_ascend else None
        self._lock = threading.Lock()
        self._session: MooncakeSession | None = None
        self._wanted: list[Span] = []
        self._registered: list[Span] = []
        self._staging: Span | None = None
        self._refusal = ""
        """Why no client can work here. Each further attempt would stop the engine for nothing."""

    @property
    def started(self) -> bool:
        return self._session is not None

    @property
    def has_staging(self) -> bool:
        return self._staging is not None

    def start(
        self, setup: dict[str, Any], placement: dict[str, Any], taint_seconds: float, staging: Span
    ) -> None:
        """Sets up a session, and registers the memory with it."""
        if self._refusal:
            raise StoreError(self._refusal)
        for name, value in options.tuning(self._context.settings.timeout).items():
            os.environ.setdefault(name, value)
        self._enter_device()
        if self._holder:
            setup = setup | ascend.shared_engine_arguments(self._holder, setup["local_hostname"])
            if not ascend.can_disconnect(self._holder):
                taint_seconds = ascend.GIVE_UP_SECONDS
        with self._lock:
            self._session = session = MooncakeSession(setup, placement, taint_seconds)
            try:
                self._register_staging(session, staging)
                self._register_cache(session)
            except Exception:
                self._close()
                raise

    def call(self, method: str, *arguments: Any, watch: Callable[[], None] | None = None) -> Any:
        if (session := self._session) is None:
            raise StoreError("the connection was shut")
        self._enter_device()
        return getattr(session, method)(*arguments)

    def register(self, spans: Sequence[Span]) -> None:
        """Makes these the ranges of the KV cache that Mooncake can reach, now or once it is connected."""
        wanted = ascend.regions(spans) if self._on_ascend else ascend.merge(spans)
        with self._lock:
            self._wanted = wanted
            if self._session:
                self._register_cache(self._session)

    def disconnect(self) -> None:
        """Waits for the calls under way, and ends any failed transfer. A sound session stays open."""
        if (session := self._session) is None:
            return
        session.drain()
        if not session.tainted:
            return
        if self._holder and not ascend.can_disconnect(self._holder):
            raise BuffersInUseError("a transfer may still be under way, and this Mooncake cannot end it")
        try:
            if self._holder:
                self._enter_device()
                self._holder.disconnect_all_peers()  # The engine outlives the client, and so would its queue.
                session.tainted = False
            else:
                self.close()
        except Exception as error:
            self._session = session  # The next call must find it tainted, and try again.
            raise BuffersInUseError(
                f"a transfer may still be under way, and ending it failed: {error}"
            ) from error

    def close(self) -> None:
        self._enter_device()
        with self._lock:
            self._close()

    def _close(self) -> None:
        session, self._session = self._session, None
        if session:
            if self._holder and self._staging:
                session.unregister(self._staging[0])
            session.close()
        self._registered, self._staging = [], None

    def _register_staging(self, session: MooncakeSession, staging: Span) -> None:
        try:
            session.register(*staging)
            self._staging = staging
        except MemoryError as error:
            if self._context.settings.section("mooncake").transfer == "staged":
                self._refusal = f"{error} of host memory; set mooncake.transfer to direct"
                raise StoreError(self._refusal) from None
            log.warning("%s of host memory, so only KV pages will be stored.", error)

    def _register_cache(self, session: MooncakeSession) -> None:
        if self._holder:
            # The holder registers once for all connectors, and vllm-ascend redoes that after a sleep.
            if self._wanted:
                self._holder.register_buffer(*map(list, zip(*self._wanted, strict=True)))
        elif not (self._on_ascend and ascend.uses_fabric_memory()):
            while self._registered:
                session.unregister(self._registered.pop()[0])
            for span in self._wanted:
                session.register(*span)
                self._registered.append(span)

    def _enter_device(self) -> None:
        kind, _, index = self._context.device.partition(":")
        if kind != "cpu" and index:
            import torch

            torch.get_device_module(kind).set_device(int(index))
