"""Tracks what one directory holds, as one process knows it from the journal.

Any thread may call. One thread lock guards the reading of the journal. Changes are made under a file lock,
which one thread of one process holds at a time, and which no lookup or read needs.
"""

import fcntl
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvpool.errors import StoreError
from kvpool.keys import Key, split_keys
from kvpool_backends.disk.journal import DiskJournal, JournalLostError
from kvpool_backends.disk.records import JournalEvent, Records, is_any, stamped
from kvpool_native import _disk

OBJECT_OVERHEAD = 4096 + 640
"""What an object takes beyond its payload, at most: its header, the rest of a page, and its records."""


class DirectoryLockedError(StoreError):
    """A lock was not free in time."""

    def __init__(self) -> None:
        super().__init__("another process keeps the directory locked; it may be frozen")


class DiskIndex(ABC):
    """One process's view of a directory's objects, which it keeps current by reading the journal."""

    def __init__(self, path: Path, journal: DiskJournal) -> None:
        self.path = path
        self.journal = journal
        self.table = _disk.Table()
        self.restarts = 0
        """How often the journal was lost. Until it has been read again, the table lacks objects."""
        self.is_writable = True
        self.needs_repair = False
        """The files and the journal may disagree."""
        self.removed: deque[Key] = deque(maxlen=2**16)
        """The keys that were dropped since the journal was first read."""
        self._reading = threading.Lock()
        self._changing = threading.Lock()

    @abstractmethod
    def drop(self, places: Records, timeout: float) -> None:
        """Removes these objects from the journal and from the files."""

    @property
    def used(self) -> int:
        objects, payload = self.table.totals()
        return payload + objects * OBJECT_OVERHEAD

    def catch_up(self) -> None:
        with self._reading:
            self._catch_up()

    def states(self, places: Records) -> NDArray[np.uint8]:
        """Returns for each record `STORED` or `RESERVED` if its object is in that place, or else `NONE`."""
        return np.frombuffer(self.table.states(places), np.uint8)

    def scan(self) -> Iterator[Records]:
        """Yields, in pieces, the place of each object, with `STORED` or `RESERVED` as its event."""
        with closing(self.journal.new_reader()) as reader:
            for piece in reader.read_new():
                self.catch_up()
                places = piece[is_any(piece, JournalEvent.RESERVED, JournalEvent.STORED)]
                places["event"] = self.states(places)
                yield places[places["event"] != JournalEvent.NONE]

    def hide(self, places: Records) -> None:
        """Stops this process from reporting these objects, for when the journal cannot be written."""
        self.table.apply(stamped(places, JournalEvent.DROPPED))

    @contextmanager
    def locked(self, timeout: float) -> Iterator[None]:
        """Holds the directory's lock, which `record` needs, with the table up to date."""
        deadline = time.monotonic() + timeout
        self.catch_up()  # This can take long, so most of it precedes the lock.
        if not self._changing.acquire(timeout=timeout):
            raise DirectoryLockedError
        try:
            with file_lock(self.path / "lock", deadline):
                self.catch_up()
                if not self.journal.exists:
                    self.empty_journal()
                    self.needs_repair = True
                yield
        finally:
            self._changing.release()

    def record(self, records: Records) -> None:
        if len(records):
            with self._reading:
                self.journal.append(records)
                self._apply(records, is_news=True)

    def empty_journal(self) -> None:
        """Replaces the journal with an empty one. The caller holds the lock."""
        draft = self.path / "journal.new"
        draft.write_bytes(bytes(self.journal.record_bytes))
        self.journal.replace(draft)
        self.catch_up()

    def forget(self) -> None:
        """Empties the table, for when the journal cannot be read."""
        with self._reading:
            self.journal.close()
            self._restart()

    def close(self) -> None:
        with self._reading:
            self.journal.close()

    def _catch_up(self) -> None:
        try:
            self._read_journal()
        except JournalLostError:
            self._restart()
            with suppress(JournalLostError):
                return self._read_journal()
            self._restart()

    def _read_journal(self) -> None:
        is_news = self.journal.exists
        for piece in self.journal.read_new():
            self._apply(piece, is_news)

    def _restart(self) -> None:
        self.restarts += 1
        self.table = _disk.Table()

    def _apply(self, records: Records, is_news: bool) -> None:
        if (dropped := self.table.apply(records)) and is_news:
            self.removed += split_keys(dropped)


@contextmanager
def file_lock(path: Path, deadline: float) -> Iterator[None]:
    """Holds a lock that works between hosts, and that the holder's death frees."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise DirectoryLockedError
            time.sleep(0.0005)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if the process has forked.
    finally:
        os.close(descriptor)
