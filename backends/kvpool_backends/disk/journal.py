"""The file through which the processes that share a directory tell each other what it holds.

Anyone may read. Whoever appends or replaces holds the directory's lock. Not thread-safe.
"""

import os
import struct
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Self

import numpy as np

from kvpool.errors import StoreError
from kvpool_backends.disk.records import RECORD, JournalEvent, Records
from kvpool_native import _disk

__all__ = ["DiskJournal", "JournalEvent", "JournalLostError"]

HEAD = struct.Struct(">9s16s16sQ")
"""The first record: magic, this file's id, the id of the file that it replaces, and the summary's end."""
MAGIC = b"KVJOURNAL"
PIECE_RECORDS = 2**14


class JournalLostError(StoreError):
    """A reader has lost its place. It must forget all that it knew, and read again from the start."""


class DiskJournal:
    """Reads and appends to the journal, and remembers how far it has read."""

    record_bytes = RECORD.itemsize

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._id = b""
        self._offset = self.record_bytes

    @property
    def exists(self) -> bool:
        """Whether the last read found the file."""
        return self._descriptor is not None

    @property
    def records(self) -> int:
        return self._offset // self.record_bytes

    def new_reader(self) -> Self:
        return type(self)(self.path)

    def read_new(self) -> Generator[Records, None, None]:
        """Yields, in pieces, the records that were appended since the last call."""
        try:
            # Opening anew finds a replaced file, and makes a network file system look at the server.
            descriptor = os.open(self.path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return self._lose_place()
        try:
            size = os.fstat(descriptor).st_size
            if size < self.record_bytes:
                return self._lose_place()
            _, identity, previous, summary_end = HEAD.unpack(
                os.pread(descriptor, HEAD.size, 0).ljust(HEAD.size)
            )
            if self.exists and identity != self._id:
                if previous != self._id or summary_end % self.record_bytes:
                    self._lose_place()
                yield from self._rest_of_replaced_file()
                self._offset = max(summary_end, self.record_bytes)
            if size < self._offset:
                self._lose_place()
            self._id = identity
            descriptor, self._descriptor = self._descriptor, descriptor  # type: ignore[assignment]
        finally:
            if descriptor is not None:
                os.close(descriptor)
        yield from self._read_up_to(size)

    def append(self, records: Records) -> None:
        """Appends records, which then count as read.

        The caller holds the lock and has read to the end, so this overwrites any record that a killed writer
        left torn.
        """
        data, done = self._encode(records), 0
        descriptor = os.open(self.path, os.O_WRONLY)
        try:
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], self._offset + done)
        finally:
            os.close(descriptor)
        self._offset += len(data)

    def start_draft(self, draft: Path, pieces: Iterable[Records]) -> None:
        """Writes the start of a file that is to replace the journal. This needs no lock."""
        with draft.open("wb") as file:
            file.write(bytes(self.record_bytes))
            file.writelines(map(self._encode, pieces))
            file.flush()
            os.fsync(file.fileno())

    def replace(self, draft: Path, pieces: Iterable[Records] = ()) -> None:
        """Ends a draft and swaps it in. Readers who are up to date will skip what it has so far."""
        with draft.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.writelines(map(self._encode, pieces))
            head = HEAD.pack(MAGIC, os.urandom(16), self._id or os.urandom(16), file.tell())
            file.seek(0)
            file.write(head)
        draft.replace(self.path)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        self._id, self._offset = b"", self.record_bytes
        if descriptor is not None:
            os.close(descriptor)

    def _encode(self, records: Records) -> bytes:
        _disk.seal(records)
        return records.tobytes()

    def _decode(self, data: bytearray) -> Records:
        records = np.frombuffer(data, RECORD)
        _disk.verify(records)
        return records

    def _lose_place(self) -> None:
        """Goes back to the start, and raises unless nothing was read yet."""
        if self.exists:
            self.close()
            raise JournalLostError(f"{self.path} is gone or damaged")

    def _rest_of_replaced_file(self) -> Generator[Records, None, None]:
        assert self._descriptor is not None
        try:
            yield from self._read_up_to(os.fstat(self._descriptor).st_size)
        except OSError:  # A network file system forgets a file as soon as it is replaced.
            self._lose_place()

    def _read_up_to(self, end: int) -> Generator[Records, None, None]:
        while (count := min((end - self._offset) // self.record_bytes, PIECE_RECORDS)) > 0:
            assert self._descriptor is not None
            data = bytearray(count * self.record_bytes)
            if os.preadv(self._descriptor, [data], self._offset) < len(data):
                self._lose_place()
            self._offset += len(data)
            yield self._decode(data)
