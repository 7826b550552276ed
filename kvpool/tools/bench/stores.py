"""The store that a benchmark runs against."""

import os
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.keys import NAMESPACE_BYTES
from kvpool.store import Store, StoreContext, open_store

WARM_SECONDS = 300.0
IDLE_SECONDS = 5.0
"""A private server that its benchmark could not stop, because that was killed, exits after this long."""


@dataclass(frozen=True)
class BenchTarget:
    """An open store, with a random namespace for a benchmark that makes its own keys."""

    store: Store
    settings: Settings
    namespace: bytes
    server: int | None = None
    """The node server's process, if it is private."""

    def clear(self) -> None:
        """Removes that namespace. The store must implement `clear`, as a private pool does."""
        with suppress(StoreError):
            self.store.clear(self.namespace)


@contextmanager
def configured_store(settings: Settings, device: str = "cpu") -> Iterator[BenchTarget]:
    """Yields the store that the settings name, for a cache on this torch device."""
    with closing(open_store(StoreContext(settings, device=device))) as store:
        yield BenchTarget(store, settings, secrets.token_bytes(NAMESPACE_BYTES))


@contextmanager
def private_pool(settings: Settings, memory: int) -> Iterator[BenchTarget]:
    """Yields a warm node server of its own, whose memory is set up like the configured one's."""
    with TemporaryDirectory(prefix="kvpool-bench-") as directory:
        local = settings.section("local").model_dump(mode="json", include={"huge_pages", "numa"})
        local |= {
            "socket": f"{directory}/node.sock",
            "memory": memory,
            "autostart": True,
            "idle_timeout": IDLE_SECONDS,
        }
        settings = Settings.of({**settings.given, "backend": "local", "local": local})
        with closing(open_store(StoreContext(settings))) as store:
            server = store.status()["pid"]
            try:
                deadline = time.monotonic() + WARM_SECONDS
                while not store.status()["warm"] and time.monotonic() < deadline:
                    time.sleep(0.05)
                yield BenchTarget(store, settings, secrets.token_bytes(NAMESPACE_BYTES), server)
            finally:
                store.close()  # The client closes first, or it would start another server.
                with suppress(ProcessLookupError):
                    os.kill(server, signal.SIGTERM)
