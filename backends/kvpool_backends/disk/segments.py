"""The large files in which objects lie, each in a slot of whole pages.

A slot is given out once and never again, so a late write or a late erasure cannot reach another object.
Erasing one punches a hole, which gives its space back to the file system. Any thread may call.
"""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvpool.utils.memory import PAGE
from kvpool_backends.disk.records import RECORD, JournalEvent, Records, copy_of, join, pages_of
from kvpool_native import _disk

FULL = (errno.ENOSPC, errno.EDQUOT)
_NAME = re.compile("(?!0{8})[0-9a-f]{8}")
_ZEROS_BYTES = 2**20


class SegmentFiles:
    """The segments of one directory. Places and lengths are in pages."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def numbers(self) -> list[int]:
        return [int(name, 16) for name in os.listdir(self.path) if _NAME.fullmatch(name)]

    def stat(self, segment: int) -> os.stat_result | None:
        try:
            return os.stat(self._path_of(segment))
        except FileNotFoundError:
            return None

    def length(self, segment: int) -> int:
        """Returns 0 for a segment that is gone."""
        return stat.st_size // PAGE if (stat := self.stat(segment)) else 0

    def create(self, pages: int) -> int:
        """Returns the number of a new segment. It is preallocated, so that writes to it can overlap."""
        while True:
            segment = 1 + secrets.randbelow(2**32 - 1)
            with suppress(FileExistsError):
                descriptor = os.open(self._path_of(segment), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                break
        try:
            if not _disk.preallocate(descriptor, pages * PAGE):
                os.ftruncate(descriptor, pages * PAGE)
        except OSError:
            self.delete(segment)
            raise
        finally:
            os.close(descriptor)
        return segment

    def delete(self, segment: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path_of(segment))

    def shorten(self, segment: int, pages: int) -> None:
        if self.length(segment) > pages:
            with suppress(FileNotFoundError):
                os.truncate(self._path_of(segment), pages * PAGE)

    def erase(self, segment: int, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> None:
        """Erases these slots."""
        order = np.argsort(starts)
        starts, ends = starts[order], (starts + lengths)[order]
        apart = starts[1:] > ends[:-1]
        runs = zip(
            starts[np.append(True, apart)].tolist(), ends[np.append(apart, True)].tolist(), strict=True
        )
        with suppress(FileNotFoundError), self._opened(segment) as descriptor:
            for start, end in runs:
                _erase(descriptor, start * PAGE, end * PAGE)

    def erase_all_but(self, segment: int, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> None:
        """Erases whatever lies outside these slots."""
        order = np.argsort(starts)
        with suppress(FileNotFoundError), self._opened(segment) as descriptor:
            firsts = np.append(0, np.maximum.accumulate((starts + lengths)[order])) * PAGE
            ends = np.append(starts[order] * PAGE, os.fstat(descriptor).st_size)
            for start, end in zip(firsts[firsts < ends].tolist(), ends[firsts < ends].tolist(), strict=True):
                _erase(descriptor, start, end)

    def sync(self) -> None:
        """Waits until every erasure is on the device."""
        for segment in self.numbers():
            with suppress(FileNotFoundError):
                sync_path(self._path_of(segment))
        sync_path(str(self.path))

    def recover(self, segment: int) -> Records:
        """Returns the records that end a segment's slots, for when the journal has lost them."""
        found = []
        with suppress(FileNotFoundError), self._opened(segment) as descriptor:
            for first, end in _data_ranges(descriptor):
                while end > first:
                    trailer = os.pread(descriptor, RECORD.itemsize, end * PAGE - RECORD.itemsize)
                    _disk.verify(record := copy_of(trailer.ljust(RECORD.itemsize)))
                    start = end - int(pages_of(record)[0])
                    if record[["segment", "page", "event"]].item() == (segment, start, JournalEvent.STORED):
                        found.append(record)
                        end = start
                    else:
                        end -= 1
        return join(*found)

    def _path_of(self, segment: int) -> str:
        return f"{self.path}/{segment:08x}"

    @contextmanager
    def _opened(self, segment: int) -> Iterator[int]:
        descriptor = os.open(self._path_of(segment), os.O_RDWR)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _erase(descriptor: int, start: int, end: int) -> None:
    if not _disk.punch_hole(descriptor, start, end - start):
        end = min(end, os.fstat(descriptor).st_size)
        while start < end:
            start += os.pwrite(descriptor, bytes(min(end - start, _ZEROS_BYTES)), start)


def _data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    """Yields the first and the end page of each part of a file that is no hole."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start // PAGE, end // PAGE
