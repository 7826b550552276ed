"""The slow work on a pool: repairs, compaction and shrinking on a thread of their own, and clearing."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

import numpy as np

from kvpool.errors import StoreBusyError, StoreError
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import completed, run_in_thread
from kvpool_backends.disk.directories import PoolDirectories
from kvpool_backends.disk.drive import DiskDrive
from kvpool_backends.disk.eviction import DiskEvictor
from kvpool_backends.disk.files import ReleasedDirectory
from kvpool_backends.disk.index import DirectoryLockedError, DiskIndex
from kvpool_backends.disk.records import JournalEvent, Mask, Records, are_records, keys_of
from kvpool_backends.disk.segments import sync_path
from kvpool_backends.disk.upkeep import DriveUpkeep

FEW_FILES = 50_000
"""A released directory with at most this many objects is compared with its files when it is opened."""
RETRY_SECONDS = 1.0
CLEAR_WAIT_SECONDS = 600.0
"""How long clearing waits for another process's repair or compaction."""
DROP_BATCH = 1024

log = RateLimitedLogger(__name__)


class DiskMaintenance:
    """Starts the slow work when it is due. Any thread may call."""

    def __init__(self, directories: PoolDirectories, evictor: DiskEvictor, lock_timeout: float) -> None:
        self._directories = directories
        self._evictor = evictor
        self._lock_timeout = lock_timeout
        self._upkeeps = {
            drive: DriveUpkeep(drive, directories.holds, lock_timeout) for drive in directories.drives
        }
        self._lock = threading.Lock()
        self._work: Future[None] = completed(None)
        self._retry_at = 0.0
        self._is_closed = False

    def on_open(self, checks_drives: bool, shrinks: bool, seconds: float) -> None:
        """Mends what a crash has left and shrinks the pool, and waits up to `seconds` for that."""

        def work() -> None:
            for each in self._directories.released:
                each.needs_repair |= each.table.totals()[0] <= FEW_FILES
            for drive, upkeep in self._upkeeps.items():
                if drive.is_writable and (checks_drives or drive.needs_repair):
                    drive.needs_repair = upkeep.finds_fault()
            self._run_due()
            while shrinks and not self._is_closed and not self._evictor.make_room(RETRY_SECONDS):
                pass

        self._start(work, seconds)

    def run_if_due(self, seconds: float) -> None:
        """Waits up to `seconds` for any work that this call starts."""
        directories = self._directories
        is_due = any(map(self._is_due, directories.drives)) or any(
            e.needs_repair for e in directories.released
        )
        if is_due and time.monotonic() >= self._retry_at:
            self._start(self._run_due, seconds)

    def clear(self, matches: Callable[[Records], Mask]) -> int:
        """Drops the objects that match, and returns how many once none of their bytes is in any file."""
        count, problems = 0, []
        self._directories.writable_drives()
        self._directories.catch_up()
        for each in self._directories.all:
            try:
                if isinstance(each, ReleasedDirectory):
                    each.repair(self._lock_timeout, draft_seconds=0)
                    count += self._drop_matching(each, matches)
                elif isinstance(each, DiskDrive):
                    count += self._clear_drive(each, matches)
            except (OSError, StoreError) as error:
                problems.append(f"{each.path} was not cleared: {error}")
        if problems:
            raise StoreBusyError("; ".join(problems))
        return count

    def drop_older(self, cutoff: float) -> None:
        """Drops the objects that were first written by `cutoff`. It goes on past a directory that fails."""
        self._directories.catch_up()
        for each in self._directories.all:
            try:
                self._drop_matching(each, partial(_are_old, each, cutoff))
            except (OSError, StoreError) as error:
                log.fault("%s keeps objects past max_age: %s", each.path, error, subject=each.path)

    def close(self) -> None:
        self._is_closed = True
        wait([self._work])

    def _clear_drive(self, drive: DiskDrive, matches: Callable[[Records], Mask]) -> int:
        if not drive.is_writable:
            if not os.access(drive.path.parent, os.R_OK | os.X_OK):  # What it holds is unknown.
                raise self._directories.problems[drive]
            return self._drop_matching(drive, matches)
        upkeep = self._upkeeps[drive]
        with upkeep.exclusive(CLEAR_WAIT_SECONDS):
            upkeep.adopt_unknown_segments()
            count = self._drop_matching(drive, matches)
            upkeep.erase_unused_space()  # A process that was killed may have dropped some and erased none.
            upkeep.compact()
        drive.segments.sync()
        sync_path(str(drive.path))
        return count

    def _drop_matching(self, directory: DiskIndex, matches: Callable[[Records], Mask]) -> int:
        count = 0
        for piece in directory.scan():
            matching = piece[matches(piece)]
            for start in range(0, len(matching), DROP_BATCH):
                places = matching[start : start + DROP_BATCH]
                count += len(set(keys_of(places[directory.states(places) == JournalEvent.STORED])))
                directory.drop(places, self._lock_timeout)
        return count

    def _start(self, task: Callable[[], None], seconds: float) -> None:
        def work() -> None:
            try:
                task()
            except (OSError, StoreError) as error:
                self._retry_at = time.monotonic() + RETRY_SECONDS
                if not isinstance(error, DirectoryLockedError | FileNotFoundError):
                    log.fault("The disk store could not tidy its files: %s", error)

        with self._lock:
            if self._is_closed or not self._work.done():
                return
            started = self._work = run_in_thread(work, "disk-upkeep")
        wait([started], seconds)

    def _needs_compaction(self, drive: DiskDrive) -> bool:
        # The first drive that can be written has the reads of all.
        is_first = drive is next((each for each in self._directories.drives if each.is_writable), None)
        readable = self._directories.all if is_first else [drive]
        return self._upkeeps[drive].needs_compaction(sum(each.table.totals()[0] for each in readable))

    def _is_due(self, drive: DiskDrive) -> bool:
        return drive.is_writable and (drive.needs_repair or self._needs_compaction(drive))

    def _run_due(self) -> None:
        for each in self._directories.released:
            if each.needs_repair:
                each.repair(self._lock_timeout)
        for drive, upkeep in self._upkeeps.items():
            if self._is_due(drive):
                with upkeep.exclusive(0):
                    drive.catch_up()  # Another process may just have done it.
                    if drive.needs_repair or upkeep.finds_fault():
                        upkeep.adopt_unknown_segments()
                        upkeep.erase_unused_space()
                    if self._needs_compaction(drive):
                        upkeep.compact()


def _are_old(directory: DiskIndex, cutoff: float, places: Records) -> Mask:
    times = places["time"] / 1e9
    if isinstance(directory, ReleasedDirectory):
        times = np.array(list(map(directory.written_at, keys_of(places))))
    is_stored = places["event"] == JournalEvent.STORED
    return np.asarray((times <= cutoff) & is_stored & ~are_records(places))
