"""The disk backend: objects in large files on one or more drives. docs/guides/disk.md describes it.

Lookups and reads need no lock between processes. The index outlives a connection, so a failed call costs no
second reading of the journal.
"""

import errno
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kvpool import config
from kvpool.backend import Backend, GetResult
from kvpool.config import format_size
from kvpool.errors import ConfigError
from kvpool.keys import CHUNK_KEY, KEY_BYTES, NAMESPACE, TENANT, Key, stage_and_shard, tenant_of
from kvpool.store import Medium, Role, StoreCapabilities, StoreContext, StoreInfo
from kvpool_backends.disk.capacity import DiskCapacity
from kvpool_backends.disk.directories import PoolDirectories
from kvpool_backends.disk.eviction import DiskEvictor
from kvpool_backends.disk.files import ReleasedDirectory
from kvpool_backends.disk.index import DirectoryLockedError
from kvpool_backends.disk.maintenance import DiskMaintenance
from kvpool_backends.disk.records import (
    JournalEvent,
    Mask,
    Records,
    are_records,
    join,
    key_field_is,
    keys_of,
    make_records,
)
from kvpool_backends.disk.settings import DiskSettings
from kvpool_backends.disk.writer import DiskWriter
from kvpool_native import _disk

REMEDY = "Check that disk.path is a directory that this user can write, on a disk with room."
RECORD_READS_SECONDS = 0.05
"""Reads that follow each other faster reach the journal together, with a later read or write."""
UPKEEP_WAIT_SECONDS = 0.1
"""How long a write waits for a compaction that it starts. That keeps the journal of a small pool small."""
_GONE = errno.ENOENT, errno.ENOTDIR


class DiskBackend(Backend):
    """Stores objects in directories that several processes and hosts may share."""

    name = "disk"
    Settings = DiskSettings
    settings: DiskSettings

    batch_bytes = 32 * 2**20
    concurrency = 8
    keeps_dates = True

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        directory = next(iter(settings.section(cls.name).paths), None)
        return StoreCapabilities(medium=Medium.DISK, remedy=REMEDY, directory=directory)

    def __init__(self, client: StoreContext) -> None:
        super().__init__(client)
        if not self.settings.paths:
            raise ConfigError("The disk store needs disk.path, such as /var/cache/kvpool.")
        if client.node_memory is not None:
            self.concurrency = 32
        self._patience = client.settings.timeout / 4
        self.directories = PoolDirectories(self.settings.paths, self._patience)
        self._capacity = DiskCapacity(self.settings, client, self.directories)
        self._evictor = DiskEvictor(self.directories, self._capacity)
        self._writer = DiskWriter(client, self.directories, self._capacity, self._evictor, self._patience)
        self._maintenance = DiskMaintenance(self.directories, self._evictor, client.settings.timeout)
        self._reads_directly = self.settings.direct_reads is not False
        self._has_connected = False
        self._pool_id: str | None = None
        self._reads_recorded_at = 0.0
        self._reads: deque[Records] = deque(maxlen=256)
        """The reads that are not in the journal yet."""
        self._has_handover_to_record = False

    def connect(self) -> None:
        self.directories.open()
        self._pool_id = self.directories.pool_id()
        self._capacity.settle()
        if not self._has_connected:
            self._has_connected = True
            is_worker = self.client.role is Role.WORKER
            self._maintenance.on_open(is_worker, is_worker and self._capacity.may_shrink, self._patience / 3)
            if self.client.node_memory is not None:
                self._evictor.prepare_if_due()

    def close(self) -> None:
        self._record_reads()
        self._maintenance.close()
        self._evictor.close()
        self.directories.close()

    def exists(self, keys: Sequence[Key]) -> list[bool]:
        self.directories.catch_up()
        found: list[bool] = (self.directories.locate(keys)["event"] != JournalEvent.NONE).tolist()
        return found

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        return self.put_dated(keys, buffers, None)

    def put_dated(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float] | None
    ) -> list[bool]:
        self._record_reads()
        self._record_handover()
        stored: list[bool] = self._writer.put(keys, buffers, written).tolist()
        self._maintenance.run_if_due(min(self._patience, UPKEEP_WAIT_SECONDS))
        if self.client.role is Role.WORKER:
            self._evictor.prepare_if_due()
        return stored

    def why_refused(self) -> str:
        return self._writer.why_refused

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        results, filled = [GetResult.FILLED] * len(keys), keys
        # The journal is read only if something is amiss. A slot that was erased meanwhile shows by itself.
        places = self.directories.locate(keys)
        outcomes = self.directories.read(places, buffers, self._reads_directly)
        if failed := np.flatnonzero(np.frombuffer(outcomes, np.uint8) != _disk.MOVED).tolist():
            again = self._read_again([keys[row] for row in failed], [buffers[row] for row in failed])
            for row, result in zip(failed, again, strict=True):
                results[row] = result
            filled = [key for key, result in zip(keys, results, strict=True) if result is GetResult.FILLED]
        self._reads.append(make_records(_first_of_each_chunk(filled), JournalEvent.READ))
        if time.monotonic() - self._reads_recorded_at > RECORD_READS_SECONDS:
            self._record_reads()
            self._maintenance.run_if_due(0)
        return results

    def remove(self, keys: Sequence[Key]) -> None:
        self.directories.catch_up()
        self.directories.remove(keys)

    def clear(self, namespace: bytes) -> int:
        return self._maintenance.clear(lambda places: key_field_is(places, NAMESPACE, namespace))

    def clear_tenant(self, tenant: bytes) -> int:
        def matches(places: Records) -> Mask:
            mask = key_field_is(places, TENANT, tenant)
            mask[mask] = [tenant_of(key) == tenant for key in keys_of(places[mask])]
            return mask

        return self._maintenance.clear(matches)

    def clear_all(self) -> int:
        return self._maintenance.clear(lambda places: ~are_records(places))

    def remove_older(self, cutoff: float) -> None:
        self._maintenance.drop_older(cutoff)

    def written_at(self, keys: Sequence[Key]) -> list[float | None]:
        self.directories.catch_up()
        places = self.directories.locate(keys)[["event", "directory", "time"]].tolist()
        times: list[float | None] = []
        for key, (event, number, nanoseconds) in zip(keys, places, strict=True):
            if isinstance(directory := self.directories.all[number], ReleasedDirectory):
                times.append(directory.written_at(key) or None)
            else:
                times.append(nanoseconds / 1e9 if event else None)
        return times

    def list_keys(self, namespace: bytes) -> bytes:
        self.directories.catch_up()
        pieces = (piece for directory in self.directories.all for piece in directory.scan())
        return b"".join(piece["key"][key_field_is(piece, NAMESPACE, namespace)].tobytes() for piece in pieces)

    def info(self) -> StoreInfo:
        limit, problems = self._capacity.limit, list(self.directories.problems.items())
        warnings = [f"{each.path.parent} takes no saves: {error}" for each, error in problems]
        description = f"{format_size(limit)} on disk in {', '.join(self.settings.paths)}"
        return StoreInfo(description, limit, self._pool_id, tuple(warnings) if self._has_connected else ())

    def status(self) -> dict[str, Any]:
        self.directories.catch_up()
        totals = self.directories.namespaces()
        return {
            "used": sum(each.used for each in self.directories.all),
            "capacity": self._capacity.limit,
            "objects": sum(count for count, _ in totals.values()),
            "namespaces": {
                name.hex(): {"objects": count, "used": size} for name, (count, size) in totals.items()
            },
            "written_today": sum(drive.tail.written_today for drive in self.directories.drives),
            "evicts_for_probes": False,
        }

    def take_removed(self) -> list[Key]:
        # It reads no journal, since that may hang on the disk.
        keys = [each.removed.popleft() for each in self.directories.all for _ in range(len(each.removed))]
        is_back = self.directories.holds(make_records(keys)).tolist()
        return list(
            {key[CHUNK_KEY]: key for key, back in zip(keys, is_back, strict=True) if not back}.values()
        )

    def expect_handover(self) -> None:
        self._has_handover_to_record = True

    def _read_again(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        """Reads objects at the places that the journal names now, and tells why each one fails."""
        self.directories.catch_up()
        places = self.directories.locate(keys)
        outcomes = np.frombuffer(self.directories.read(places, buffers, self._reads_directly), np.uint8)
        self.directories.catch_up()
        results = np.where(outcomes == _disk.MOVED, GetResult.FILLED, GetResult.ABSENT)  # type: ignore[call-overload]
        for number in set(places["directory"].tolist()):
            directory = self.directories.all[number]
            is_listed = (places["directory"] == number) & (directory.states(places) == JournalEvent.STORED)
            is_amiss = is_listed & ~np.isin(outcomes, [_disk.MOVED, _disk.SKIPPED])
            is_gone = is_amiss & np.isin(outcomes, _GONE)
            results[is_amiss & ~is_gone] = GetResult.FAILED
            results[is_amiss & (outcomes == _disk.DAMAGED)] = GetResult.WRONG_LENGTH
            if is_gone.any():
                self.directories.discard(directory, places[is_gone])
                directory.needs_repair |= not isinstance(directory, ReleasedDirectory)
        return list(results)

    def _record_reads(self) -> None:
        """Tells the processes that evict of this one's reads. That is not worth waiting or failing for."""
        self._reads_recorded_at = time.monotonic()
        if self._reads and (drives := self.directories.writable_drives()):
            with suppress(DirectoryLockedError, OSError), drives[0].locked(0):
                drives[0].record(join(*(self._reads.popleft() for _ in range(len(self._reads)))))

    def _record_handover(self) -> None:
        """Tells the processes that evict of an announced hand-over. After a fault, the next write does."""
        if self._has_handover_to_record and (drives := self.directories.writable_drives()):
            with suppress(DirectoryLockedError, OSError), drives[0].locked(self._patience):
                drives[0].record(make_records([bytes(KEY_BYTES)], JournalEvent.HANDOVER))
                self._has_handover_to_record = False


def _first_of_each_chunk(keys: Sequence[Key]) -> list[Key]:
    """Returns each chunk's key of the lowest stage and shard. A node server's batch mixes several ranks."""
    firsts: dict[bytes, Key] = {}
    for key in keys:
        first = firsts.setdefault(key[CHUNK_KEY], key)
        if first is not key and stage_and_shard(key) < stage_and_shard(first):
            firsts[key[CHUNK_KEY]] = key
    return list(firsts.values())
