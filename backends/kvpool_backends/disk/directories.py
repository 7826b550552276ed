"""All the directories of a pool as one: where an object lies, and which drives can be used now.

Any thread may call. A drive that fails is left out for a while, and the others go on.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from kvpool.eviction.probes import is_probe
from kvpool.keys import Key
from kvpool_backends.disk.drive import DiskDrive
from kvpool_backends.disk.files import ReleasedDirectory
from kvpool_backends.disk.index import OBJECT_OVERHEAD, DirectoryLockedError, DiskIndex
from kvpool_backends.disk.records import JournalEvent, Mask, Records, make_records, stamped
from kvpool_native import _disk

RETRY_SECONDS = 2.0


class PoolDirectories:
    """The drives of `disk.path`, and what release 0.1.0 has stored on them."""

    def __init__(self, paths: Sequence[str], lock_timeout: float) -> None:
        self.drives = [DiskDrive(Path(path)) for path in paths]
        self.released = [ReleasedDirectory(Path(path)) for path in paths]
        self.all: list[DiskIndex] = [*self.drives, *self.released]
        """A record's `directory` is an index into this."""
        self.problems: dict[DiskIndex, OSError] = {}
        """Why each of these cannot be written."""
        self._paths = [bytes(each.path) for each in self.all]
        self._lock_timeout = lock_timeout
        self._retry_at = 0.0

    @property
    def used(self) -> int:
        """The bytes that count against the capacity, which those in a read-only directory do not."""
        return sum(each.used for each in self.all if each.is_writable)

    @property
    def probe_bytes(self) -> int:
        """The part of `used` that diagnostics have stored."""
        totals = [total for name, total in self.namespaces().items() if is_probe(name)]
        return sum(size + count * OBJECT_OVERHEAD for count, size in totals)

    def open(self) -> None:
        """Creates what is missing, and reads the journals. Raises if nothing can be read or written."""
        for drive in self.drives:
            self._prepare(drive)
        for each in self.released:
            each.is_writable = os.access(each.path, os.W_OK) or not os.path.isdir(each.path)
        self.catch_up()
        has_objects = any(each.journal.exists for each in self.drives) or any(
            os.access(each.path / "objects", os.R_OK) for each in self.released
        )
        if not has_objects and not any(drive.is_writable for drive in self.drives):
            raise self.problems[self.drives[0]]

    def close(self) -> None:
        for each in self.all:
            each.close()

    def catch_up(self) -> None:
        for each in self.all:
            try:
                each.catch_up()
            except OSError as error:
                self.fail(each, error)
                each.forget()

    def writable_drives(self) -> list[DiskDrive]:
        """Returns the drives that take writes. Now and then it tries the failed ones again."""
        if self.problems and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            for drive in self.drives:
                if drive in self.problems:
                    self._prepare(drive)
            for each in self.released:
                if each in self.problems and os.access(each.path, os.W_OK):
                    each.is_writable = True
                    self.problems.pop(each, None)
        return [drive for drive in self.drives if drive.is_writable]

    def fail(self, directory: DiskIndex, error: OSError) -> None:
        """Stops writing to a directory for a while. A drive's that was deleted is created again at once."""
        if not isinstance(error, FileNotFoundError):
            self._leave_out(directory, error)
        elif isinstance(directory, DiskDrive):
            directory.needs_repair = True
            self._prepare(directory)

    def locate(self, keys: Sequence[Key]) -> Records:
        """Returns the place of each stored object, as of the last `catch_up`. Others have no event."""
        places = make_records(keys)
        for number, each in enumerate(self.all):
            each.table.locate(places, number)
        return places

    def holds(self, records: Records) -> Mask:
        places = stamped(records, JournalEvent.NONE)
        for each in self.all:
            each.table.locate(places, with_reserved=True)
        return np.asarray(places["event"] != JournalEvent.NONE)

    def namespaces(self) -> dict[bytes, tuple[int, int]]:
        """Returns the number and the bytes of each namespace's stored objects."""
        totals: dict[bytes, tuple[int, int]] = {}
        for each in self.all:
            for name, (count, size) in each.table.namespaces().items():
                earlier_count, earlier_size = totals.get(name, (0, 0))
                totals[name] = earlier_count + count, earlier_size + size
        return totals

    def read(self, places: Records, buffers: Sequence[memoryview], is_direct: bool) -> bytes:
        return _disk.transfer(self._paths, places, buffers, False, is_direct)

    def write(self, places: Records, buffers: Sequence[memoryview]) -> bytes:
        return _disk.transfer(self._paths, places, buffers, True, True)

    def evict(self, keys: Sequence[Key]) -> None:
        """Drops these objects, stored or reserved, from every directory that can be written."""
        for each in self.all:
            if each.is_writable and len(places := self._places_in(each, keys)):
                try:
                    each.drop(places, self._lock_timeout)
                except OSError as error:
                    self.fail(each, error)

    def remove(self, keys: Sequence[Key]) -> None:
        """Drops these objects, or where that fails hides them from this process."""
        for each in self.all:
            places = self._places_in(each, keys)
            self.discard(each, places[places["event"] == JournalEvent.STORED])

    def discard(self, directory: DiskIndex, places: Records) -> None:
        if len(places):
            with suppress(DirectoryLockedError, OSError):
                return directory.drop(places, self._lock_timeout)
            directory.hide(places)

    def pool_id(self) -> str | None:
        """Returns a random id that is equal for clients of the same directories, and not for their copies."""
        ids = []
        for each in self.all:
            path = each.path / "id"
            if each in self.drives and each.is_writable and not _id_in(path):
                with suppress(DirectoryLockedError, OSError), each.locked(self._lock_timeout):
                    if not _id_in(path):
                        path.with_suffix(".new").write_text(os.urandom(16).hex())
                        path.with_suffix(".new").replace(path)
            ids.append(_id_in(path))
        of_drives = ids[: len(self.drives)]
        return min(filter(None, of_drives if any(of_drives) else ids), default=None)

    def _places_in(self, directory: DiskIndex, keys: Sequence[Key]) -> Records:
        directory.table.locate(places := make_records(keys), with_reserved=True)
        return np.asarray(places[places["event"] != JournalEvent.NONE])

    def _prepare(self, drive: DiskDrive) -> None:
        try:
            drive.prepare()
        except OSError as error:
            return self._leave_out(drive, error)
        drive.is_writable = True
        self.problems.pop(drive, None)

    def _leave_out(self, directory: DiskIndex, error: OSError) -> None:
        directory.is_writable = False
        self.problems[directory] = error
        self._retry_at = time.monotonic() + RETRY_SECONDS


def _id_in(path: Path) -> str:
    """Returns the file's text and its change time, which all hosts see alike and no copy can keep."""
    with suppress(OSError), path.open("rb") as file:
        if text := file.read(32).decode(errors="replace"):
            return f"{text}-{os.fstat(file.fileno()).st_ctime_ns}"
    return ""
