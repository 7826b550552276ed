"""The work on a drive that grows with its contents: repairing it, and compacting its journal.

One process at a time does either, under a lock of its own. It takes the directory's lock only for moments, so
saves and loads go on meanwhile.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from itertools import pairwise

import numpy as np

from kvpool.errors import StoreError
from kvpool.eviction.probes import PROBE_SECONDS, is_probe
from kvpool.utils.memory import PAGE
from kvpool_backends.disk.drive import DiskDrive
from kvpool_backends.disk.index import file_lock
from kvpool_backends.disk.journal import PIECE_RECORDS, DiskJournal
from kvpool_backends.disk.records import (
    JournalEvent,
    Mask,
    Records,
    are_probes,
    is_any,
    join,
    pages_of,
    stamped,
)
from kvpool_native import _disk

RECORDS_PER_OBJECT, SPARE_RECORDS = 3, 512
"""A journal with more records than this, besides one for each read object, is compacted."""
SLACK_BYTES = 2**16
"""What a segment may take beyond its slots, for the file system's map of it."""


class DriveUpkeep:
    """Keeps one drive's files and journal in line with each other."""

    def __init__(self, drive: DiskDrive, is_held: Callable[[Records], Mask], lock_timeout: float) -> None:
        """`is_held` tells whether any directory has an object, since reads are all recorded in one."""
        self._drive = drive
        self._is_held = is_held
        self._lock_timeout = lock_timeout

    def needs_compaction(self, read_objects: int) -> bool:
        most = RECORDS_PER_OBJECT * self._drive.table.totals()[0] + read_objects + SPARE_RECORDS
        return self._drive.journal.records > most

    def finds_fault(self) -> bool:
        """Returns whether the segments differ from what the journal says, by a quick look at their sizes."""
        drive = self._drive
        present = drive.segments.numbers()
        drive.catch_up()
        pages, tail = drive.table.segments(), drive.tail
        if pages.keys() - present or any(map(is_probe, drive.table.namespaces())):
            return True
        for segment in set(present) - {tail.segment}:
            if not (stat := drive.segments.stat(segment)):
                continue
            used = pages.get(segment, 0) * PAGE
            if not 0 < used <= stat.st_size or 512 * stat.st_blocks > used + used // 64 + SLACK_BYTES:
                return True
        return False

    def exclusive(self, seconds: float) -> AbstractContextManager[None]:
        """Returns the lock that the methods below need. It waits so long for another process's upkeep."""
        return file_lock(self._drive.path / "upkeep", time.monotonic() + seconds)

    def adopt_unknown_segments(self) -> None:
        """Records the objects of the segments that the journal lacks, unless they were saved again."""
        drive = self._drive
        with drive.locked(self._lock_timeout):
            unknown = set(drive.segments.numbers()) - drive.table.segments().keys() - {drive.tail.segment}
            drive.needs_repair = False
        if not unknown:
            return
        with closing(drive.journal.new_reader()) as reader:
            for piece in reader.read_new():  # What was dropped must not come back.
                unknown -= set(piece["segment"][piece["event"] == JournalEvent.DROPPED].tolist())
        places = join(*map(drive.segments.recover, unknown))
        places = places[np.argsort(places["time"])]
        for start, end in pairwise(range(0, len(places) + PIECE_RECORDS, PIECE_RECORDS)):
            with drive.locked(self._lock_timeout):
                known = stamped(places[start:end], JournalEvent.NONE)
                drive.table.locate(known, with_reserved=True)
                drive.record(places[start:end][known["event"] == JournalEvent.NONE])

    def erase_unused_space(self) -> None:
        """Erases every byte that belongs to no object, and drops the objects that the files lack."""
        drive = self._drive
        with drive.locked(self._lock_timeout):
            drive.close_tail()  # The segments in the list then get no further slot.
            present, restarts = drive.segments.numbers(), drive.restarts
            if drive.needs_repair:
                raise StoreError(f"{drive.journal.path} was lost meanwhile")
        lengths = {segment: drive.segments.length(segment) for segment in drive.table.segments()}
        found = [np.zeros((3, 0), np.int64)]
        for places in drive.scan():
            is_lost = self._is_lost(places, lengths)
            if is_lost.any():
                drive.drop(places[is_lost], self._lock_timeout)
            found.append(np.stack([places["segment"], places["page"], pages_of(places)])[:, ~is_lost])
        if drive.restarts != restarts:
            raise StoreError(f"{drive.journal.path} was lost meanwhile")

        slots = np.concatenate(found, axis=1)
        slots = slots[:, np.argsort(slots[0])]
        for segment in present:
            first, end = np.searchsorted(slots[0], [segment, segment + 1])
            if first == end:
                drive.segments.delete(segment)
            else:
                drive.segments.erase_all_but(segment, *slots[1:, first:end])

    def compact(self) -> None:
        """Replaces the journal with a record of each object, and of each one's last read."""
        drive, draft = self._drive, self._drive.path / "journal.compacted"
        drive.catch_up()
        restarts = drive.restarts
        try:
            with closing(drive.journal.new_reader()) as reader:
                reader.start_draft(draft, self._summary(reader))
                with drive.locked(self._lock_timeout):
                    if drive.restarts == restarts:
                        reader.replace(draft, [*reader.read_new(), drive.tail.as_record()])
        finally:
            draft.unlink(missing_ok=True)
        drive.catch_up()

    def _is_lost(self, places: Records, lengths: dict[int, int]) -> Mask:
        """Returns which objects lie beyond their file's end, or were left by a diagnostic that was killed."""
        segments, which = np.unique(places["segment"], return_inverse=True)
        ends = np.array([lengths.get(segment, 2**32) for segment in segments.tolist()], np.int64)[which]
        is_old = places["time"] < time.time_ns() - int(PROBE_SECONDS * 1e9)
        is_left = is_old & are_probes(places)
        return np.asarray((places["page"] + pages_of(places) > ends) | is_left)

    def _summary(self, reader: DiskJournal) -> Iterator[Records]:
        is_superseded, reads_so_far = self._superseded_reads(), 0
        for piece in reader.read_new():
            self._drive.catch_up()
            is_place = is_any(piece, JournalEvent.RESERVED, JournalEvent.STORED)
            reads = np.flatnonzero(piece["event"] == JournalEvent.READ)
            is_stale = ~self._is_held(piece[reads])
            known = is_superseded[reads_so_far : reads_so_far + len(reads)]
            is_stale[: len(known)] |= known
            reads_so_far += len(reads)

            piece["event"] = self._drive.states(piece) * is_place
            piece["event"][reads[~is_stale]] = JournalEvent.READ
            yield piece[piece["event"] != JournalEvent.NONE]

    def _superseded_reads(self) -> Mask:
        """Returns for each read in the journal whether a later one is of the same object."""
        with closing(self._drive.journal.new_reader()) as reader:
            pieces = [_disk.fingerprints(p[p["event"] == JournalEvent.READ]) for p in reader.read_new()]
        latest_first = np.frombuffer(b"".join(pieces), np.uint64)[::-1]
        is_superseded = np.ones(len(latest_first), np.bool_)
        is_superseded[np.unique(latest_first, return_index=True)[1]] = False
        return is_superseded[::-1]
