"""The file through which the processes that share a directory tell each other what it holds.

It is a run of 49-byte records: a letter and a key. A capital starts a batch and small letters continue it.
Anyone may read; whoever appends or replaces holds the directory's lock. Not thread-safe.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path

from kvpool.errors import StoreError
from kvpool.keys import KEY_BYTES, Key

RECORD_BYTES = 1 + KEY_BYTES
HEAD = struct.Struct(">9s16s16sQ")
"""The first record: magic, this file's id, the id of the file that it replaces, and the summary's end."""
MAGIC = b"KVJOURNAL"
SUMMARY_BATCH = 256


class JournalEvent(Enum):
    """What a record says has happened to its object."""

    RESERVED = b"W"
    """Counted against the capacity, and being written."""
    STORED = b"S"
    READ = b"R"
    DROPPED = b"D"
    RESTART = b""
    """Never written. It tells a reader that has lost its place to forget all that it knew."""


Batch = tuple[JournalEvent, Sequence[Key]]
_EVENTS = {event.value[0]: event for event in JournalEvent if event.value}


class JournalLostError(StoreError):
    """The journal's file is gone or damaged."""


class DiskJournal:
    """Reads and appends to the journal, and remembers how far this process has read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._id = os.urandom(16)
        self._offset = 0

    @property
    def records(self) -> int:
        return self._offset // RECORD_BYTES

    def read_new(self) -> Iterator[Batch]:
        """Yields the batches that were appended since the last call."""
        try:
            # Opening anew finds a replaced file, and makes a network file system look at the server.
            descriptor = os.open(self._path, os.O_RDWR)
        except FileNotFoundError:
            raise JournalLostError(f"{self._path} is gone") from None
        old, self._descriptor = self._descriptor, descriptor
        try:
            magic, identity, previous, summary_end = HEAD.unpack(
                os.pread(descriptor, HEAD.size, 0).ljust(HEAD.size)
            )
            if (
                magic != MAGIC
                or summary_end % RECORD_BYTES
                or not 0 < summary_end <= os.fstat(descriptor).st_size
            ):
                self._id = os.urandom(16)
                raise JournalLostError(f"{self._path} is damaged")
            if identity != self._id or os.fstat(descriptor).st_size < self._offset:
                rest = self._rest_of(old) if previous == self._id else None
                self._id, self._offset = identity, RECORD_BYTES if rest is None else summary_end
                yield from [(JournalEvent.RESTART, [])] if rest is None else rest
        finally:
            if old is not None:
                os.close(old)
        yield from self._read(descriptor)

    def append(self, event: JournalEvent, keys: Sequence[Key]) -> None:
        """Appends a batch.

        The caller holds the lock and has just called `read_new`, so this overwrites any record that a killed
        writer left torn.
        """
        assert self._descriptor is not None
        data, done = _encode(event, keys), 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], self._offset + done)

    def replace(self, batches: Sequence[Batch]) -> None:
        """Swaps in a file that starts with this summary. Readers who are up to date will skip it."""
        summary = b"".join(
            _encode(event, keys[start : start + SUMMARY_BATCH])
            for event, keys in batches
            for start in range(0, len(keys), SUMMARY_BATCH)
        )
        draft = self._path.with_suffix(".new")
        draft.write_bytes(HEAD.pack(MAGIC, os.urandom(16), self._id, HEAD.size + len(summary)) + summary)
        draft.replace(self._path)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _rest_of(self, old: int | None) -> list[Batch] | None:
        try:
            return None if old is None else list(self._read(old))
        except OSError:  # A network file system forgets a file as soon as it is replaced.
            return None

    def _read(self, descriptor: int) -> Iterator[Batch]:
        while len(data := os.pread(descriptor, 2**14 * RECORD_BYTES, self._offset)) >= RECORD_BYTES:
            batches: list[tuple[int, list[Key]]] = []
            for start in range(0, len(data) - KEY_BYTES, RECORD_BYTES):
                letter = data[start] & ~0x20
                if not batches or letter == data[start] or letter != batches[-1][0]:
                    batches.append((letter, []))
                batches[-1][1].append(data[start + 1 : start + RECORD_BYTES])
            self._offset += len(data) - len(data) % RECORD_BYTES
            yield from ((_EVENTS[letter], keys) for letter, keys in batches if letter in _EVENTS)


def _encode(event: JournalEvent, keys: Sequence[Key]) -> bytes:
    return event.value + event.value.lower().join(keys) if keys else b""
