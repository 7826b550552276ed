"""Writes a batch: reserves slots, evicts for them, fills them without a lock, and publishes them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from kvpool.eviction.probes import is_probe
from kvpool.keys import Key
from kvpool.store import Role, StoreContext
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.memory import PAGE
from kvpool_backends.disk.capacity import DiskCapacity
from kvpool_backends.disk.directories import PoolDirectories
from kvpool_backends.disk.drive import DailyLimitError, DiskDrive
from kvpool_backends.disk.eviction import DiskEvictor
from kvpool_backends.disk.index import DirectoryLockedError
from kvpool_backends.disk.records import JournalEvent, Mask, are_records, make_records, pages_of
from kvpool_backends.disk.segments import FULL
from kvpool_native import _disk

LOOKUP_SLACK_BYTES = 2**20
"""A scheduler's few records may exceed the capacity by this much, which spares it an eviction policy."""

log = RateLimitedLogger(__name__)


class DiskWriter:
    """Spreads objects over the drives that take writes. Any thread may call."""

    def __init__(
        self,
        client: StoreContext,
        directories: PoolDirectories,
        capacity: DiskCapacity,
        evictor: DiskEvictor,
        lock_timeout: float,
    ) -> None:
        self.why_refused = ""
        self._directories = directories
        self._capacity = capacity
        self._evictor = evictor
        self._lock_timeout = lock_timeout
        is_scheduler = client.role is Role.LOOKUP
        self._slack = LOOKUP_SLACK_BYTES if is_scheduler else 0
        limit = client.settings.section("disk").daily_write_limit
        self._daily_bytes = limit // len(directories.drives) if limit and not is_scheduler else None

    def put(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float] | None = None
    ) -> Mask:
        """Returns for each object whether it is stored. What a fault of a drive stopped is tried again."""
        may_evict = not all(map(is_probe, keys))
        self._directories.catch_up()
        is_stored: Mask = self._directories.locate(keys)["event"] != JournalEvent.NONE
        for is_last in (False, True):
            if is_stored.all():
                break
            faults: list[Exception] = []
            is_stored |= self._write(keys, buffers, written, ~is_stored, may_evict, faults)
            if is_last or not any(isinstance(fault, OSError) for fault in faults):
                break
            if may_evict and any(isinstance(fault, OSError) and fault.errno in FULL for fault in faults):
                with self._noting(None, faults):
                    self._evictor.make_room(self._lock_timeout, more=2 * sum(map(len, buffers)) + 2**16)
        return is_stored

    def _write(
        self,
        keys: Sequence[Key],
        buffers: Sequence[memoryview],
        written: Sequence[float] | None,
        is_wanted: Mask,
        may_evict: bool,
        faults: list[Exception],
    ) -> Mask:
        is_stored = np.zeros(len(keys), np.bool_)
        if not (drives := self._directories.writable_drives()):
            problem = self._directories.problems.get(self._directories.drives[0])
            self.why_refused = f"disk.path cannot be written: {problem}"
            return is_stored
        places = make_records(keys, JournalEvent.RESERVED)
        if written is not None:
            places["time"] = np.multiply(written, 1e9).astype(np.int64) + np.arange(len(keys))
        # An erasure must get through to the directory's other users, however much they have written.
        daily_bytes = None if are_records(places).all() else self._daily_bytes
        if may_evict:
            is_wanted = is_wanted & (pages_of(places) * PAGE <= self._capacity.for_objects)
        # By the key, so that writers who race for an object meet on one drive.
        choices = np.frombuffer(_disk.fingerprints(places), np.uint32)[1::2] % len(drives)
        shares = {}
        for number, drive in enumerate(drives):
            if len(rows := np.flatnonzero(is_wanted & (choices == number))):
                with self._noting(drive, faults):
                    share = places[rows]
                    drive.reserve(share, self._capacity.segment_bytes, daily_bytes, self._lock_timeout)
                    share["directory"] = self._directories.all.index(drive)
                    places[rows], shares[drive] = share, rows

        places["event"] = JournalEvent.NONE
        with self._noting(None, faults):
            if shares and may_evict and self._evictor.excess(self._slack):
                self._evictor.make_room(self._lock_timeout)
            for drive, rows in shares.items():  # The policy may have chosen some of these as its victims.
                is_reserved = drive.states(places[rows]) == JournalEvent.RESERVED
                places["event"][rows[is_reserved]] = JournalEvent.RESERVED
        outcomes = np.frombuffer(self._directories.write(places, buffers), np.uint8)

        for drive, rows in shares.items():
            with self._noting(drive, faults):
                is_stored[rows] = drive.commit(places[rows], outcomes[rows], self._lock_timeout)
                if errors := set(outcomes[rows[~is_stored[rows]]].tolist()) - {_disk.MOVED, _disk.SKIPPED}:
                    raise OSError(error := min(errors), os.strerror(error))
        if not faults and not is_stored.all():
            self.why_refused = "disk.capacity has no room for them, or they were cleared meanwhile."
        return is_stored

    @contextmanager
    def _noting(self, drive: DiskDrive | None, faults: list[Exception]) -> Iterator[None]:
        """Turns a fault into a refusal, so that the store stays up and goes on giving hits."""
        where = drive.path.parent if drive else "disk.path"
        try:
            yield
        except DailyLimitError as error:
            faults.append(error)
            self.why_refused = f"{where} has had its share of disk.daily_write_limit for this UTC day."
        except DirectoryLockedError as error:
            faults.append(error)
            self.why_refused = f"Another process keeps {where} locked; it may be frozen."
        except OSError as error:
            faults.append(error)
            if error.errno in FULL:
                self.why_refused = f"The disk of {where} is full before disk.capacity is reached."
            else:
                self.why_refused = f"{where} cannot be written: {error}"
                if drive:
                    self._directories.fail(drive, error)
            log.fault("%s", self.why_refused, subject=(where, error.errno))
