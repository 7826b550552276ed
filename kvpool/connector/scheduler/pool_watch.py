"""Keeps an engine's announced chunks in step with the pool: what has moved, left, expired or been erased.

A node server follows the chunks itself, and also knows those of the node's other engines, past ones too. Any
other store tells what it can. `poll` runs on the events' thread, and every other call holds the lock.
"""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec

from kvpool.config import Settings
from kvpool.connector.request_options import TierKind
from kvpool.connector.scheduler.announced import AnnouncedChunks, ChunkRecord, decode_description
from kvpool.erasure.log import poll_seconds
from kvpool.erasure.watch import ErasureWatch
from kvpool.errors import StoreError, UnsupportedError
from kvpool.keys import CHUNK_KEY, NAMESPACE, ChunkKey, Key
from kvpool.store import MEMORY_TIER, Store, medium_of

CHUNKS_PER_CALL = 1024
BYTES_PER_CALL = 2**21
MAX_AGE_CHECK_SECONDS = 60.0


class PoolWatch:
    """Asks the store what has become of the announced chunks, and changes the table to match."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        chunks: AnnouncedChunks,
        lock: threading.Lock,
        hash_style: Callable[[], object],
    ) -> None:
        self._settings, self._store, self._chunks, self._lock = settings, store, chunks, lock
        self._hash_style = hash_style
        self._reader = secrets.token_bytes(16)
        self._namespace: bytes | None = None
        self._asks_server = False
        self._unreported: dict[ChunkKey, None] = {}
        self._kinds: dict[str, TierKind] = {}
        self._erasures = ErasureWatch(store, settings)
        self._poll_seconds = poll_seconds(settings, settings.backend)
        self._next_poll = self._next_age_check = 0.0
        self._is_server_answering = False

    def enter_namespace(self, namespace: bytes, asks_server: bool) -> None:
        self._namespace, self._asks_server, self._unreported = namespace, asks_server, {}

    def kind_of(self, tier: str) -> TierKind:
        if tier not in self._kinds:
            self._kinds[tier] = TierKind.of(medium_of(self._settings, tier))
        return self._kinds[tier]

    def style(self) -> bytes | None:
        """Returns a name that engines have in common if they can use each other's descriptions."""
        hashes = self._hash_style()
        return hashlib.sha256(repr((self._namespace, hashes)).encode()).digest() if hashes else None

    def report(self, names: Iterable[ChunkKey]) -> None:
        """Has the node server follow these chunks. One that is new to us gets them all anyway."""
        if self._is_server_answering:
            self._unreported.update(dict.fromkeys(names))

    def poll(self) -> None:
        """Asks the store, if that is due or the node server has yet to hear of some chunks."""
        now, namespace = time.monotonic(), self._namespace
        if namespace is None or not (self._unreported or now >= self._next_poll):
            return
        self._next_poll = now + self._poll_seconds
        with suppress(StoreError):  # Lookups report a store that is down.
            self._remove(key[CHUNK_KEY] for key in self._store.take_removed())
            if self._store.tiers[0] == MEMORY_TIER:
                self._follow_server(namespace)
            else:
                self._remove_erased()
        if not self._is_server_answering:
            self._remove_expired(now)

    def _follow_server(self, namespace: bytes) -> None:
        if not (self._asks_server and (style := self.style())):
            return
        arguments = {"reader": self._reader, "style": style}
        changed: list[ChunkKey] = []
        try:
            has_more = True
            while has_more and namespace == self._namespace:
                answer = self._store.call("announce", arguments | {"chunks": self._take_unreported()})
                with self._lock:
                    self._is_server_answering = True
                    if answer["is_new_reader"]:
                        self.report(self._chunks.records)
                    changed += [change[0] for change in answer["changes"] if self._apply(*change)]
                    has_more = answer["has_more"] or len(self._unreported) >= CHUNKS_PER_CALL
        except (StoreError, UnsupportedError):
            with self._lock:  # An answer may be lost, so the next call starts afresh.
                self._reader, self._unreported, self._is_server_answering = secrets.token_bytes(16), {}, False
        with self._lock:
            self._chunks.announce_soon(changed)

    def _take_unreported(self) -> list[tuple[ChunkKey, Key, bytes]]:
        """Takes the latest ones first, so that the server's bound drops a tail before its head."""
        chunks: list[tuple[ChunkKey, Key, bytes]] = []
        size = 0
        with self._lock:
            while self._unreported and len(chunks) < CHUNKS_PER_CALL and size < BYTES_PER_CALL:
                name, _ = self._unreported.popitem()
                if record := self._chunks.records.get(name):
                    chunks.append((name, record.key, b"" if record.is_private else record.description))
                    size += len(record.description)
        return chunks

    def _apply(self, name: ChunkKey, tier: str, key: Key, description: bytes) -> bool:
        """Takes in where the node server has a chunk, and returns whether routers must hear of that."""
        if not tier:
            self._chunks.remove(name)
        elif record := self._chunks.records.get(name):
            was, record.tier = record.tier, self.kind_of(tier)
            return record.tier is not was
        elif description and name[NAMESPACE] == self._namespace:
            with suppress(msgspec.DecodeError, IndexError):  # Any client of the server can leave one.
                chunk = decode_description(description)
                record = ChunkRecord(key, chunk.hashes[-1], description, False, self.kind_of(tier))
                self._chunks.add(name, record)
                return True
        return False

    def _remove_erased(self) -> None:
        """Reads the store's own log of erasures, which a node server would read for us."""
        known = len(self._erasures.seen)
        if self._erasures.look() > known:
            new = self._erasures.seen[known:]
            self._remove_where(lambda record: any(each.covers(record.key) for each in new))

    def _remove_expired(self, now: float) -> None:
        """A chunk was written before the engine came to know it, so this may be late, but is never early."""
        if (max_age := self._settings.max_age) and now >= self._next_age_check:
            self._next_age_check = now + min(max_age / 16, MAX_AGE_CHECK_SECONDS)
            self._remove_where(lambda record: record.since < now - max_age)

    def _remove_where(self, is_gone: Callable[[ChunkRecord], bool]) -> None:
        with self._lock:
            records = dict(dict.items(self._chunks.records))
        self._remove(name for name, record in records.items() if is_gone(record))

    def _remove(self, names: Iterable[ChunkKey]) -> None:
        for name in list(names):
            with self._lock:
                self._chunks.remove(name)
