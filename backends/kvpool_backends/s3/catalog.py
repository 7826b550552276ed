"""What one client has seen of the bucket's folders. Any thread may call; one lock guards every change."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvpool_backends.s3.bucket import Bucket
from kvpool_backends.s3.names import PACKS, Entry, Pack

MAX_ENTRIES = 2**18
"""Those of 16 prompts of 128k tokens, in about 30 MiB."""
MAX_FOLDERS = 2**14
KEEP_SECONDS = 10.0
"""Those limits spare a folder that was needed so recently, since its call may be under way."""
USE_SECONDS = 60.0
"""A folder that is read is marked as used at most this often."""


@dataclass(eq=False, slots=True)
class KnownFolder:
    """One folder's packs, as far as this client knows them."""

    listed: float = -math.inf
    """When its latest listing began, by the monotonic clock."""
    needed: float = 0.0
    used: float = 0.0
    """When it was last written to or marked as used, in seconds since the epoch."""
    packs: dict[Pack, float] = field(default_factory=dict)
    """Each with the time at which this client learned of it."""
    size: int = 0
    listing: threading.Lock = field(default_factory=threading.Lock)
    """Held during a listing, so that lookups which run side by side share it."""


class Catalog:
    """The packs of the folders that this client has used last."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._lock = threading.Lock()
        self._folders = OrderedDict[str, KnownFolder]()
        self._holders: dict[Entry, Pack] = {}

    def holder(self, entry: Entry) -> Pack | None:
        return self._holders.get(entry)

    def packs(self, folder: str) -> list[Pack]:
        with self._lock:
            return list(self._known(folder).packs)

    def extent(self, folder: str) -> tuple[int, int]:
        """Returns how many packs and bytes a folder has."""
        known = self._folders.get(folder)
        return (len(known.packs), known.size) if known else (0, 0)

    def is_listed(self, folder: str, since: float) -> bool:
        known = self._folders.get(folder)
        return known is not None and known.listed >= since

    def refresh(self, folder: str, since: float, is_needed: Callable[[], bool] = lambda: True) -> None:
        """Lists a folder, unless a listing has begun since then or has made this one needless."""
        with self._lock:
            known = self._known(folder)
        with known.listing:
            if known.listed >= since or not is_needed():
                return
            started = time.monotonic()
            listing = list(self._bucket.listing(f"{PACKS}/{folder}"))
            packs = [pack for each in listing if (pack := Pack.parse(each.name)) and pack.folder == folder]
            with self._lock:
                known = self._known(folder)
                there = set(packs)
                self._drop(
                    [pack for pack, seen in known.packs.items() if seen < started and pack not in there]
                )
                self._add(known, packs)
                known.listed = started
                known.used = max([known.used, *(each.modified for each in listing)])

    def add(self, pack: Pack) -> None:
        """Takes in a pack that this client has written."""
        with self._lock:
            known = self._known(pack.folder)
            if not known.packs:
                known.listed = time.monotonic()
            known.used = time.time()
            self._add(known, [pack])

    def drop(self, pack: Pack) -> None:
        """Takes note that a pack is gone, and doubts the rest of its folder."""
        with self._lock:
            known = self._known(pack.folder)
            known.listed = -math.inf
            if pack in known.packs:
                self._drop([pack])

    def forget(self, is_gone: Callable[[str], bool]) -> None:
        with self._lock:
            for folder in list(filter(is_gone, self._folders)):
                self._forget(folder)

    def note_use(self, folder: str) -> bool:
        """Returns whether the caller should mark the folder as used."""
        with self._lock:
            known = self._known(folder)
            if is_due := known.used < time.time() - USE_SECONDS:
                known.used = time.time()
            return is_due

    def _known(self, folder: str) -> KnownFolder:
        if folder not in self._folders:
            self._folders[folder] = KnownFolder()
        self._folders.move_to_end(folder)
        self._folders[folder].needed = now = time.monotonic()
        while len(self._folders) > MAX_FOLDERS or len(self._holders) > MAX_ENTRIES:
            oldest = next(iter(self._folders))
            if self._folders[oldest].needed >= now - KEEP_SECONDS:
                break
            self._forget(oldest)
        return self._folders[folder]

    def _add(self, known: KnownFolder, packs: Iterable[Pack]) -> None:
        now = time.monotonic()
        for pack in packs:
            known.size += 0 if pack in known.packs else pack.size
            known.packs[pack] = now
            for entry in pack.entries():  # Under `max_age`, an old pack must not hide its successor.
                if (holder := self._holders.get(entry)) is None or holder.written <= pack.written:
                    self._holders[entry] = pack

    def _drop(self, packs: Iterable[Pack]) -> None:
        for pack in packs:
            known = self._folders[pack.folder]
            del known.packs[pack]
            known.size -= pack.size
            for entry in pack.entries():
                if self._holders.get(entry) == pack:
                    del self._holders[entry]

    def _forget(self, folder: str) -> None:
        self._drop(list(self._folders[folder].packs))
        del self._folders[folder]
