"""The disk backend: a file for each object. docs/object-format.md describes the directory.

An object is counted before its file is written and forgotten after its file is gone, so a process that is
killed at any point leaves no object uncounted. Only its drafts can outlast their reservation, until they are
swept. Reads need no lock.
"""

import errno
import os
import re
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from kvpool import config
from kvpool.backend import Backend, GetResult, PathText
from kvpool.config import SettingsSection, Size, format_size
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import AFTER_NAMESPACE, CHUNK_KEY, FORMAT_VERSION, KEY_BYTES, NAMESPACE, NAMESPACE_BYTES, Key
from kvpool.store import Medium, Role, StoreCapabilities, StoreContext, StoreInfo
from kvpool.utils.log import RateLimitedLogger
from kvpool_backends.disk import files
from kvpool_backends.disk.index import DirectoryLockedError, DiskIndex
from kvpool_backends.disk.journal import JournalEvent

REMEDY = "Check that disk.path is a directory that this user can write, on a disk with room."
FULL = (errno.ENOSPC, errno.EDQUOT)
DRAFT_SECONDS = 60.0
"""An older draft was left by a writer that died."""
RECORD_READS_SECONDS = 0.05
"""Reads that follow each other faster reach the journal together, with a later read or write."""
_DIRECTORY_NAME = re.compile(f"[0-9a-f]{{{2 * NAMESPACE_BYTES}}}")
_FILE_NAME = re.compile(f"[0-9a-f]{{{2 * (KEY_BYTES - NAMESPACE_BYTES)}}}")

log = RateLimitedLogger(__name__)


class DiskSettings(SettingsSection):
    """The settings of the disk store."""

    path: PathText = Field(
        "", description="A directory, local or shared. It is created if need be. Required."
    )
    capacity: Annotated[Size, Field(ge=2**20)] = Field(
        100 * 2**30, description="The limit for the whole directory, however many processes use it."
    )

    direct_reads: bool | None = Field(
        None,
        description="Read uncached files past the page cache. Unset: unless several ranks load the same.",
    )

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: str) -> str:
        if "\0" in path or "://" in path.removeprefix("file://"):
            raise ValueError("it must be a directory's path")
        return path.strip() and os.path.abspath(os.path.expanduser(re.sub(r"^file:(//)?", "", path)))


class DiskBackend(Backend):
    """Stores each object as a file in a directory that several processes may share."""

    name = "disk"
    Settings = DiskSettings
    settings: DiskSettings

    batch_bytes = 32 * 2**20
    concurrency = 8

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        return StoreCapabilities(medium=Medium.DISK, remedy=REMEDY)

    def __init__(self, client: StoreContext) -> None:
        super().__init__(client)
        if not self.settings.path:
            raise ConfigError("The disk store needs disk.path, such as /var/cache/kvpool.")
        self._root = Path(self.settings.path, f"kvpool-{FORMAT_VERSION}")
        self._objects, self._drafts = f"{self._root}/objects", f"{self._root}/drafts"
        self._index = DiskIndex(self._root, self.settings.capacity)
        self._lock_timeout = client.settings.timeout / 4
        direct = self.settings.direct_reads
        self._direct = client.replicas == 1 if direct is None else direct
        self._pool_id: str | None = None
        self._swept_at = self._reads_recorded_at = 0.0
        self._reads: deque[Sequence[Key]] = deque(maxlen=256)
        """The reads that are not in the journal yet."""

    def connect(self) -> None:
        """Creates the directory if need be, and brings the index into line with the files in it."""
        self._root.parent.mkdir(0o700, parents=True, exist_ok=True)  # The cache gives away the prompts.
        for directory in (self._objects, self._drafts):
            os.makedirs(directory, exist_ok=True)
        first, self._pool_id = self._pool_id is None, self._read_pool_id()
        with suppress(StoreError):
            self._index.stored([])  # The first read of the journal is long, so it precedes the lock.
        if first:
            self._index.take_removed()  # These were removed before this client started.
        present = set(self._scan())
        with suppress(DirectoryLockedError), self._index.locked(self._lock_timeout):
            known = self._index.objects()
            self._forget([key for key, stored in known.items() if stored and key not in present])
            ages = {
                key: age for key in present if not known.get(key) and (age := files.modified(self._path(key)))
            }
            for key in sorted(ages, key=ages.__getitem__):
                self._index.record(JournalEvent.STORED, [key])
            if self.client.role is Role.WORKER:  # A command that only looks must not shrink the pool.
                self._drop(self._index.keys_to_evict())
        self._sweep_drafts()

    def close(self) -> None:
        self._index.close()

    def exists(self, keys: Sequence[Key]) -> list[bool]:
        return self._index.stored(keys)

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        self._sweep_drafts()
        try:
            try:
                return self._write(keys, buffers)
            except OSError as error:
                if error.errno not in FULL:
                    raise
                log.fault("The disk of %s is full before disk.capacity is reached.", self.settings.path)
                with self._index.locked(self._lock_timeout):
                    self._drop(self._index.keys_to_evict(more=2 * sum(map(len, buffers)) + 2**16))
                return self._write(keys, buffers)
        except DirectoryLockedError:
            log.fault("Another process keeps %s locked, so saves are dropped.", self._root)
        except OSError as error:
            if error.errno not in FULL:
                raise
        return [False] * len(keys)

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        outcomes = files.read_all(list(map(self._path, keys)), buffers, self._direct)
        pairs = list(zip(keys, outcomes, strict=True))
        chunks = {key[CHUNK_KEY]: key for key, outcome in reversed(pairs) if outcome is GetResult.FILLED}
        self._reads.append(list(reversed(chunks.values())))
        absent = [key for key, outcome in pairs if outcome is GetResult.ABSENT and key in self._index]
        if absent or time.monotonic() - self._reads_recorded_at > RECORD_READS_SECONDS:
            self._update_journal(absent, self._lock_timeout if absent else 0)
        return outcomes

    def remove(self, keys: Sequence[Key]) -> None:
        for key in keys:
            files.unlink(self._path(key))
        self._update_journal(keys, self._lock_timeout)

    def clear(self, namespace: bytes) -> int:
        keys = [
            key for key, stored in self._index.objects().items() if stored and key[NAMESPACE] == namespace
        ]
        for start in range(0, len(keys), 1024):
            self.remove(keys[start : start + 1024])
        return len(keys)

    def info(self) -> StoreInfo:
        capacity = self.settings.capacity
        return StoreInfo(f"{format_size(capacity)} on disk in {self.settings.path}", capacity, self._pool_id)

    def status(self) -> dict[str, Any]:
        totals = self._index.totals()
        return {
            "used": self._index.used,
            "capacity": self.settings.capacity,
            "objects": sum(count for count, _ in totals.values()),
            "namespaces": {
                name.hex(): {"objects": count, "used": size} for name, (count, size) in totals.items()
            },
        }

    def take_removed(self) -> list[Key]:
        return self._index.take_removed()

    def _path(self, key: Key) -> str:
        return f"{self._objects}/{key[NAMESPACE].hex()}/{key[AFTER_NAMESPACE].hex()}"

    def _write(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        """Reserves capacity, writes drafts without the lock, and renames those that are still reserved."""
        with self._index.locked(self._lock_timeout):
            self._record_reads()
            self._index.record(JournalEvent.RESERVED, keys)
            self._drop(self._index.keys_to_evict())
        drafts: dict[Key, str] = {}
        draft_prefix = f"{self._drafts}/{os.urandom(8).hex()}"
        try:
            for key, buffer in zip(keys, buffers, strict=True):
                if key in self._index:
                    drafts[key] = f"{draft_prefix}-{len(drafts)}"
                    files.write(drafts[key], buffer)
            with self._index.locked(self._lock_timeout):
                kept = [key for key in drafts if key in self._index]  # The others were evicted meanwhile.
                for namespace in {key[NAMESPACE] for key in kept}:
                    os.makedirs(f"{self._objects}/{namespace.hex()}", exist_ok=True)
                for key in kept:
                    os.rename(drafts[key], self._path(key))
                    del drafts[key]
                self._index.record(JournalEvent.STORED, kept)
        finally:
            for draft in drafts.values():
                files.unlink(draft)
        return list(map(set(kept).__contains__, keys))

    def _drop(self, keys: Sequence[Key]) -> None:
        for key in keys:
            files.unlink(self._path(key))
        self._index.record(JournalEvent.DROPPED, keys)
        self._remove_empty_directories(keys)

    def _forget(self, keys: Sequence[Key]) -> None:
        """Drops from the index those of these objects that were stored and have no file."""
        stored = [key for key, found in zip(keys, self._index.stored(keys), strict=True) if found]
        self._drop([key for key in stored if not os.path.lexists(self._path(key))])

    def _update_journal(self, gone: Sequence[Key], timeout: float) -> None:
        """Records reads and lost files in the journal if it can. Neither is worth failing a call for."""
        try:
            with self._index.locked(timeout):
                self._forget(gone)
                self._record_reads()
        except (DirectoryLockedError, OSError):
            self._index.hide(gone)

    def _record_reads(self) -> None:
        self._reads_recorded_at = time.monotonic()
        while self._reads:
            self._index.record(JournalEvent.READ, self._reads.popleft())

    def _remove_empty_directories(self, keys: Sequence[Key]) -> None:
        for namespace in {key[NAMESPACE] for key in keys}:
            with suppress(OSError):
                os.rmdir(f"{self._objects}/{namespace.hex()}")

    def _scan(self) -> list[Key]:
        keys = []
        for namespace in filter(_DIRECTORY_NAME.fullmatch, os.listdir(self._objects)):
            with suppress(FileNotFoundError, NotADirectoryError):
                names = filter(_FILE_NAME.fullmatch, os.listdir(f"{self._objects}/{namespace}"))
                keys += [bytes.fromhex(namespace + name) for name in names]
        return keys

    def _sweep_drafts(self) -> None:
        if time.time() - self._swept_at > DRAFT_SECONDS:
            self._swept_at = time.time()
            for path in Path(self._drafts).iterdir():
                if files.modified(str(path)) < self._swept_at - DRAFT_SECONDS:
                    files.unlink(str(path))

    def _read_pool_id(self) -> str:
        """Returns the directory's random id, which its first client writes."""
        path = self._root / "id"
        if not (path.exists() and path.stat().st_size):
            with self._index.locked(self._lock_timeout):
                if not (path.exists() and path.stat().st_size):
                    path.with_suffix(".new").write_text(os.urandom(16).hex())
                    path.with_suffix(".new").replace(path)
        return path.read_bytes()[:32].decode(errors="replace")
