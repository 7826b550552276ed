"""One entry of `disk.path`: a directory that describes itself, so that drives can be added and lost.

A slot is in the journal before it is written, so a writer that is killed leaves nothing uncounted. It
leaves the journal before it is erased, so a reader that finds it empty can tell an eviction from damage.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvpool.errors import StoreError
from kvpool.keys import KEY_BYTES
from kvpool.utils.memory import PAGE
from kvpool_backends.disk.index import DiskIndex
from kvpool_backends.disk.journal import DiskJournal
from kvpool_backends.disk.records import (
    JournalEvent,
    Mask,
    Records,
    join,
    keys_of,
    make_records,
    pages_of,
    stamped,
)
from kvpool_backends.disk.segments import FULL, SegmentFiles
from kvpool_native import _disk

DIRECTORY = "kvpool-2"
DAY_NANOSECONDS = 86_400 * 10**9
GROWTH_DIVISOR = 4
"""A new segment is at most this fraction of what the drive holds, so a small pool preallocates little."""


class DailyLimitError(StoreError):
    """The drive has had its share of `disk.daily_write_limit`."""


@dataclass(frozen=True)
class SegmentTail:
    """Where the next slot goes, and what was written that day. Segment 0 means a new one."""

    segment: int = 0
    page: int = 0
    day: int = 0
    written: int = 0

    @classmethod
    def of(cls, record: Records) -> "SegmentTail":
        segment, page, at = record[["segment", "page", "time"]].item()
        return cls(segment, page, at // DAY_NANOSECONDS, int.from_bytes(keys_of(record)[0][:8], "little"))

    @property
    def written_today(self) -> int:
        # A host whose clock is a little behind must not start the day again.
        return self.written if self.day - time.time_ns() // DAY_NANOSECONDS in (0, 1) else 0

    def as_record(self) -> Records:
        count = self.written_today.to_bytes(8, "little")
        record = make_records([count.ljust(KEY_BYTES, b"\0")], JournalEvent.TAIL)
        record["segment"], record["page"] = self.segment, self.page
        return record


class DiskDrive(DiskIndex):
    """Gives out, publishes and erases the slots of one directory."""

    def __init__(self, parent: Path) -> None:
        path = parent / DIRECTORY
        super().__init__(path, DiskJournal(path / "journal"))
        self.segments = SegmentFiles(path / "segments")
        self.tail = SegmentTail()
        self._can_punch = True

    def prepare(self) -> None:
        """Creates what is missing, and raises `OSError` if this process cannot write here."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)  # The cache gives away the prompts.
        self.segments.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / "lock", "ab") as lock, suppress(OSError):
            self._can_punch = _disk.punch_hole(lock.fileno(), 0, PAGE)

    def reserve(self, records: Records, segment_bytes: int, daily_bytes: int | None, timeout: float) -> None:
        """Sets the place of each record to a new slot. An earlier reservation of its key is dropped."""
        pages = pages_of(records)
        total = int(pages.sum())
        with self.locked(timeout):
            written = self.tail.written_today + total * PAGE
            if daily_bytes is not None and written > daily_bytes:
                raise DailyLimitError
            earlier = stamped(records, JournalEvent.NONE)
            self.table.locate(earlier, with_reserved=True)
            # Another writer may have finished an object meanwhile. It stays, and gets no second slot.
            is_new = earlier["event"] != JournalEvent.STORED
            pages *= is_new
            if self._can_punch:
                segment, start = self._room_for(int(pages.sum()), segment_bytes) if is_new.any() else (0, 0)
                records["segment"], records["page"] = segment, start + np.cumsum(pages) - pages
                tail = SegmentTail(segment, start + int(pages.sum()))
            else:  # Only deleting a file frees space here, so each object gets its own.
                records["segment"] = [each and self.segments.create(each) for each in pages.tolist()]
                tail = SegmentTail()
            if is_new.any():
                tail = replace(tail, day=time.time_ns() // DAY_NANOSECONDS, written=written)
                self.record(join(tail.as_record(), records[is_new]))
            replaced = earlier[earlier["event"] == JournalEvent.RESERVED]
            empty = self._empty_segments(replaced)
        self._erase(replaced, empty)

    def commit(self, places: Records, outcomes: NDArray[np.uint8], timeout: float) -> Mask:
        """Publishes the written slots that are still reserved, and erases the others.

        Returns for each object whether the drive has it, or will from a writer that took over.
        """
        is_written = outcomes == _disk.MOVED
        with self.locked(timeout):
            is_reserved = self.states(places) == JournalEvent.RESERVED
            is_kept: Mask = is_reserved & is_written
            if is_kept.all():
                self.record(stamped(places, JournalEvent.COMMITTED))
                return is_kept
            self.record(stamped(places[is_kept], JournalEvent.COMMITTED))
            self.record(stamped(places[is_reserved & ~is_written], JournalEvent.DROPPED))
            lost = places[~is_kept & (is_reserved | (outcomes != _disk.SKIPPED))]
            empty = self._empty_segments(lost)
        self._erase(lost, empty)
        self.table.locate(found := stamped(places, JournalEvent.NONE), with_reserved=True)
        return np.asarray(found["event"] != JournalEvent.NONE)

    def drop(self, places: Records, timeout: float) -> None:
        with self.locked(timeout):
            try:
                self.record(stamped(places, JournalEvent.DROPPED))
            except OSError as error:
                if error.errno not in FULL:
                    raise
                self._erase(places, set())  # This makes room for the records.
                self.catch_up()
                self.record(stamped(places, JournalEvent.DROPPED))
            empty = self._empty_segments(places)
        self._erase(places, empty)

    def close_tail(self) -> None:
        """Ends the segment that is being filled, and frees its unused part. The caller holds the lock."""
        if (tail := self.tail).segment:
            self.record(replace(tail, segment=0, page=0).as_record())
            if self.table.uses_segment(tail.segment):
                self.segments.shorten(tail.segment, tail.page)
            else:
                self.segments.delete(tail.segment)

    def _room_for(self, pages: int, segment_bytes: int) -> tuple[int, int]:
        """Returns the segment and the page at which so many pages are free."""
        if self.tail.segment and self.tail.page + pages <= self.segments.length(self.tail.segment):
            return self.tail.segment, self.tail.page
        self.close_tail()
        wanted = min(max(self.used // GROWTH_DIVISOR, 2**20), segment_bytes) // PAGE
        disk = os.statvfs(self.path)
        spare = disk.f_bavail * disk.f_frsize // PAGE // 2  # The journal must be able to grow.
        return self.segments.create(max(min(wanted, spare), pages)), 0

    def _empty_segments(self, places: Records) -> set[int]:
        """Returns their segments that hold no object and will get none. The caller holds the lock."""
        segments = set(places["segment"].tolist()) - {self.tail.segment}
        return {segment for segment in segments if not self.table.uses_segment(segment)}

    def _erase(self, places: Records, empty_segments: set[int]) -> None:
        for segment in set(places["segment"].tolist()):
            if segment in empty_segments:
                self.segments.delete(segment)
            else:
                slots = places[places["segment"] == segment]
                self.segments.erase(segment, slots["page"].astype(np.int64), pages_of(slots))

    def _restart(self) -> None:
        super()._restart()
        self.tail = SegmentTail()

    def _apply(self, records: Records, is_news: bool) -> None:
        super()._apply(records, is_news)
        if (last := records["event"].tobytes().rfind(JournalEvent.TAIL)) >= 0:
            self.tail = SegmentTail.of(records[last : last + 1])
