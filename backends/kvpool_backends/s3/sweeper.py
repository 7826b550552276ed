"""Keeps the pool within its capacity, and deletes namespaces and tenants.

Clients do not coordinate. Each sweeps after it has written a share of the capacity, and two that sweep at
once choose the same folders. A sweep runs on a thread of its own, and a lock guards the count of bytes.
"""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Annotated

import msgspec

from kvpool.errors import StoreError
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import run_in_thread
from kvpool_backends.s3.bucket import PAGE, Bucket, Listed
from kvpool_backends.s3.catalog import Catalog
from kvpool_backends.s3.names import LINKS, PACKS, Pack, folder_of, use_mark
from kvpool_backends.s3.settings import DEFAULT_CAPACITY

log = RateLimitedLogger(__name__)

USAGE = "usage"
SWEEPS_PER_CAPACITY = 32
HIGH_WATER, LOW_WATER = 0.95, 0.9
"""A sweep that finds more than the first share of the capacity evicts down to the second."""
ORPHAN_SECONDS = 3600.0
"""A link is written before its pack. If its folder still has none after this long, that write has failed."""
RETRY_SECONDS = 5.0
CLEAR_ROUNDS = 3


class Usage(msgspec.Struct, frozen=True):
    """What the latest sweep found. It is kept in the bucket."""

    capacity: Annotated[int, msgspec.Meta(ge=2**20)]
    used: int


class Sweeper:
    """Evicts whole folders, the least recently used first. It deletes only names that kvpool makes."""

    def __init__(self, bucket: Bucket, catalog: Catalog, capacity: int | None, may_shrink: bool) -> None:
        self._bucket, self._catalog, self._given = bucket, catalog, capacity
        self._may_shrink = may_shrink
        self.capacity = capacity or DEFAULT_CAPACITY
        self._lock = threading.Lock()
        self._is_running = self._has_read_usage = False
        self._retry_at = 0.0
        self._progress = random.random()
        """A sweep is due at 1. With a random start, clients that write little still sweep their share."""

    def note_written(self, size: int) -> None:
        """Counts bytes that the client tried to write, and starts a sweep if one is due."""
        with self._lock:
            self._progress += size * SWEEPS_PER_CAPACITY / self.capacity
            is_due = self._progress >= 1 or not self._has_read_usage
            if is_due and not self._is_running and time.monotonic() >= self._retry_at:
                self._is_running = True
                run_in_thread(self._sweep_while_due, "s3-sweep")

    def read_usage(self) -> Usage | None:
        try:
            usage = msgspec.json.decode(self._bucket.read(USAGE) or b"", type=Usage)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None
        self.capacity = max(self._given or usage.capacity, 0 if self._may_shrink else usage.capacity)
        return usage

    def clear(self, scope: str) -> int:
        """Deletes a namespace, or a tenant within one. Returns how many values that were."""
        count = 0

        def count_own(each: Listed) -> bool:
            nonlocal count
            count += pack.count if (pack := Pack.parse(each.name)) else 0
            return folder_of(each.name) is not None

        try:
            self._delete(filter(count_own, self._bucket.listing(f"{LINKS}/{scope}")))
            # A client that removes keys may have written a pack's rest meanwhile, under another name.
            for _ in range(CLEAR_ROUNDS):
                before = count
                self._delete(filter(count_own, self._bucket.listing(f"{PACKS}/{scope}")))
                if count == before:
                    break
        finally:
            self._catalog.forget(lambda folder: folder.startswith(f"{scope}/"))
        return count

    def delete_older(self, cutoff: float) -> None:
        """Deletes the packs that were first written by `cutoff`, and what leads to folders with no other."""
        old, in_use = list[Pack](), set[str]()
        for each in self._bucket.listing(PACKS):
            if pack := Pack.parse(each.name):
                if pack.written <= cutoff:
                    old.append(pack)
                else:
                    in_use.add(pack.folder)
        self._bucket.delete([pack.name for pack in old])
        for pack in old:
            self._catalog.drop(pack)
        if emptied := {pack.folder for pack in old} - in_use:
            # A link that is this new belongs to a pack that is being written.
            latest = max(cutoff, time.time() - ORPHAN_SECONDS)
            self._bucket.delete(list(map(use_mark, emptied)))
            links = self._bucket.listing(LINKS)
            self._delete(each for each in links if folder_of(each.name) in emptied and each.modified < latest)

    def _sweep_while_due(self) -> None:
        try:
            if not self._has_read_usage:
                usage = self.read_usage()
                self._has_read_usage = True
                if usage is None or usage.capacity != self.capacity:
                    self._sweep()
            while self._take_due():
                self.read_usage()
                self._sweep()
        except Exception as error:
            self._stop_after(error)

    def _take_due(self) -> bool:
        with self._lock:
            self._is_running = self._progress >= 1
            self._progress %= 1
            return self._is_running

    def _stop_after(self, error: Exception) -> None:
        with self._lock:
            self._is_running, self._progress = False, 1.0
            self._retry_at = time.monotonic() + RETRY_SECONDS
        is_bug = not isinstance(error, StoreError)
        if is_bug or self._bucket.is_connected:
            log.fault(
                "The s3 store could not evict, and may outgrow its capacity: %s", error, exc_info=is_bug
            )

    def _sweep(self) -> None:
        sizes, last_use = Counter[str](), dict[str, float]()
        for each in self._bucket.listing(PACKS):
            if folder := folder_of(each.name):
                sizes[folder] += each.size
                last_use[folder] = max(last_use.get(folder, 0), each.modified)
        used, victims = sizes.total(), set[str]()
        if used > HIGH_WATER * self.capacity:
            for folder in sorted(last_use, key=last_use.__getitem__):
                if used > LOW_WATER * self.capacity:
                    victims.add(folder)
                    used -= sizes[folder]
            self._evict(victims, last_use.__contains__)
        self._bucket.write(USAGE, msgspec.json.encode(Usage(self.capacity, used)))

    def _evict(self, victims: set[str], has_packs: Callable[[str], bool]) -> None:
        def is_victim(each: Listed) -> bool:
            folder = folder_of(each.name)
            is_orphan = folder and not has_packs(folder) and each.modified < time.time() - ORPHAN_SECONDS
            return folder in victims or bool(is_orphan)

        try:
            self._delete(filter(is_victim, self._bucket.listing(PACKS)))
        finally:
            self._catalog.forget(victims.__contains__)
        self._delete(filter(is_victim, self._bucket.listing(LINKS)))

    def _delete(self, listed: Iterable[Listed]) -> None:
        names: list[str] = []
        for each in listed:
            names.append(each.name)
            if len(names) == PAGE:
                self._bucket.delete(names)
                names = []
        self._bucket.delete(names)
