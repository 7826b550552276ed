"""The directory that release 0.1.0 writes, with a file for each object.

Its objects are read, counted, evicted and cleared where they lie, and none is added. It keeps to that
release's lock and journal, so that a released process can go on using it meanwhile.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from kvpool.keys import AFTER_NAMESPACE, KEY_BYTES, NAMESPACE, NAMESPACE_BYTES, Key
from kvpool_backends.disk.index import DiskIndex
from kvpool_backends.disk.journal import DiskJournal
from kvpool_backends.disk.records import (
    BATCH_GAP,
    RECORD,
    JournalEvent,
    Records,
    key_bytes,
    keys_of,
    make_records,
    stamped,
)
from kvpool_backends.disk.segments import FULL

DIRECTORY = "kvpool-1"
DRAFT_SECONDS = 60.0
"""An older draft was left by a writer that died."""
_SMALL_LETTER = 0x20
_DIRECTORY_NAME = re.compile(f"[0-9a-f]{{{2 * NAMESPACE_BYTES}}}")
_FILE_NAME = re.compile(f"[0-9a-f]{{{2 * (KEY_BYTES - NAMESPACE_BYTES)}}}")


class ReleasedJournal(DiskJournal):
    """A journal whose records are a letter and a key. A capital starts a batch, and small letters go on."""

    record_bytes = 1 + KEY_BYTES

    def _encode(self, records: Records) -> bytes:
        letters = records["event"] | np.uint8(_SMALL_LETTER)
        letters[::256] = records["event"][::256]
        return np.column_stack([letters, key_bytes(records)]).tobytes()

    def _decode(self, data: bytearray) -> Records:
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.record_bytes)
        records = np.zeros(len(rows), RECORD)
        key_bytes(records)[:] = rows[:, 1:]
        records["event"] = rows[:, 0] & (0xFF ^ _SMALL_LETTER)
        records["time"] = np.cumsum(rows[:, 0] & _SMALL_LETTER == 0) * BATCH_GAP
        return records


class ReleasedDirectory(DiskIndex):
    """What a released process has stored, or is storing, in one entry of `disk.path`."""

    def __init__(self, parent: Path) -> None:
        path = parent / DIRECTORY
        super().__init__(path, ReleasedJournal(path / "journal"))

    def drop(self, places: Records, timeout: float) -> None:
        keys = keys_of(places)
        with self.locked(timeout):
            for key in keys:
                with suppress(FileNotFoundError):
                    os.unlink(self._path_of(key))
            for namespace in {key[NAMESPACE] for key in keys}:
                with suppress(OSError):
                    os.rmdir(self.path / "objects" / namespace.hex())
            try:
                self.record(stamped(places, JournalEvent.DROPPED))
            except OSError as error:
                if error.errno not in FULL:
                    raise
                self.hide(places)
            if not self.table.totals()[0]:
                self.empty_journal()

    def scan(self) -> Iterator[Records]:
        if self.journal.exists:
            return super().scan()
        self.table.locate(places := make_records(self._list_files()))
        return iter([places[places["event"] != JournalEvent.NONE]])

    def written_at(self, key: Key) -> float:
        """Returns the modification time of an object's file, or 0 if it is gone."""
        try:
            return os.stat(self._path_of(key)).st_mtime
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def repair(self, timeout: float, draft_seconds: float = DRAFT_SECONDS) -> None:
        """Brings the journal into line with the files, and removes older drafts."""
        self.needs_repair = False
        if not self.path.is_dir():
            return
        present = set(self._list_files())
        known = {key for p in self.scan() for key in keys_of(p[p["event"] == JournalEvent.STORED])}
        ages = {key: age for key in present - known if (age := self.written_at(key))}
        found = sorted(ages, key=ages.__getitem__)
        lost = make_records(
            [key for key in known - present if not self.written_at(key)], JournalEvent.DROPPED
        )
        if not self.is_writable:
            self.table.apply(make_records(found, JournalEvent.STORED))
            return self.hide(lost)
        if found or len(lost):
            with self.locked(timeout):
                self.record(lost)
                self.record(make_records(found, JournalEvent.STORED))
                self.needs_repair = False
        for draft in self.path.glob("drafts/*"):
            with suppress(FileNotFoundError):
                if draft.stat().st_mtime <= time.time() - draft_seconds:
                    draft.unlink()

    def _path_of(self, key: Key) -> str:
        return f"{self.path}/objects/{key[NAMESPACE].hex()}/{key[AFTER_NAMESPACE].hex()}"

    def _list_files(self) -> list[Key]:
        keys = []
        for namespace in self.path.glob("objects/*"):
            if _DIRECTORY_NAME.fullmatch(namespace.name):
                with suppress(FileNotFoundError, NotADirectoryError):
                    names = filter(_FILE_NAME.fullmatch, os.listdir(namespace))
                    keys += [bytes.fromhex(namespace.name + name) for name in names]
        return keys
