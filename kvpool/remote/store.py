"""Lends staging memory for the objects of a backend, and lets through only those that verify.

Checksums are made and checked on the caller's thread, outside the backend's calls, so they overlap the
transfers of other threads. One lock guards the leases and the suspects.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np

from kvpool.backend import Backend, GetResult
from kvpool.errors import StoreError
from kvpool.keys import Key, size_of
from kvpool.remote.header import HEADER_BYTES, is_intact, seal
from kvpool.remote.staging import StagingAllocator, StagingBuffer
from kvpool.remote.supervisor import BackendSupervisor, CallKind
from kvpool.store import MISSING, PRESENT, Arena, Lease, Role, Store, StoreContext, StoreInfo
from kvpool.utils.log import RateLimitedLogger

T = TypeVar("T")

LOOKUP_STAGING_BYTES = 8 * 2**20
MAX_SUSPECTS = 2**16
CLEAR_SECONDS = 3600.0

log = RateLimitedLogger(__name__)


class RemoteStore(Store):
    def __init__(self, backend: Backend) -> None:
        client = backend.client
        self.backend = backend
        self._stats = client.stats
        self._timeout = client.settings.timeout
        transfer_bytes = (
            LOOKUP_STAGING_BYTES if client.role is Role.LOOKUP else client.settings.staging_memory
        )
        self.staging = StagingAllocator(transfer_bytes, client.hold_bytes)
        self.tiers = (backend.name,)
        self.loan_bytes = self.staging.half * 7 // 8  # The rest is for headers and padding.
        self.batch_bytes = min(backend.batch_bytes, self.loan_bytes // client.settings.threads)
        self._lock = threading.Lock()
        self._leases: dict[Lease, StagingBuffer] = {}
        self._suspects: dict[Key, None] = {}
        """Objects that could not be read, oldest first. The next save replaces them even if they exist."""
        if client.role is Role.WORKER:
            self.staging.prefault()
        backend.register(self.staging.memory, self.staging.descriptor)
        self.link = BackendSupervisor(backend)

    @classmethod
    def open(cls, client: StoreContext) -> Self:
        raise TypeError("A RemoteStore is opened through its backend: call `Backend.open`.")

    def exists(self, keys: Sequence[Key]) -> bytes:
        if not keys:
            return b""
        return self.link.call("exists", lambda: bytes(map(bool, _one_each(keys, self.backend.exists(keys)))))

    def reserve(self, keys: Sequence[Key]) -> Lease:
        found = self.exists(keys)
        lacking = [index for index, key in enumerate(keys) if not found[index] or key in self._suspects]
        lease = Lease(keys, self.staging.arena, np.full(len(keys), PRESENT, np.int64))
        lease.offsets[lacking] = MISSING
        if lacking and (room := self._take([keys[index] for index in lacking], for_writing=True)):
            lease.offsets[lacking] = np.add(room.starts, HEADER_BYTES)
            with self._lock:
                self._leases[lease] = room
        return lease

    def commit(self, loan: Lease) -> None:
        with self._lock:
            room = self._leases.pop(loan, None)
        if room is None:
            return
        keys = [key for key, offset in zip(loan.keys, loan.offsets.tolist(), strict=True) if offset >= 0]
        buffers = self._buffers(keys, (loan.offsets[loan.offsets >= 0] - HEADER_BYTES).tolist())
        for key, buffer in zip(keys, buffers, strict=True):
            seal(key, buffer)
        suspects = [key for key in keys if key in self._suspects]

        def put() -> list[bool]:
            if suspects:
                self.backend.remove(suspects)
            return _one_each(keys, self.backend.put(keys, buffers))

        stored = self._transfer("put", put, room)
        self.staging.give_back(room)
        self._acquit(suspects)
        if refused := sum(not done for done in stored):
            self._stats.count("store_errors", label="put")
            raise StoreError(
                f"The {self.backend.name} store refused {refused} of {len(keys)} objects. It may be full."
            )

    def acquire(self, keys: Sequence[Key]) -> Lease:
        lease = Lease(keys, self.staging.arena, np.full(len(keys), MISSING, np.int64))
        if not keys:
            return lease
        room = self._take(keys, for_writing=False)
        if room is None:
            self._stats.count("store_errors", label="get")
            raise StoreError("The staging memory is all leased. If this recurs, raise staging_memory.")
        buffers = self._buffers(keys, room.starts)
        good, bad = [], []
        for index, outcome in enumerate(self._read(keys, buffers, room)):
            if outcome is GetResult.FILLED and is_intact(keys[index], buffers[index]):
                good.append(index)
            elif outcome is GetResult.FAILED:
                self._stats.count("store_errors", label="get")
                bad.append(keys[index])
            elif outcome is not GetResult.ABSENT:
                self._stats.count("checksum_rejections")
                bad.append(keys[index])
        lease.offsets[good] = np.add(room.starts, HEADER_BYTES)[good]
        with self._lock:
            self._leases[lease] = room
        if self._suspects:
            self._acquit([keys[index] for index in good])
        if bad:
            self._discard(bad)
        return lease

    def release(self, loan: Lease) -> None:
        with self._lock:
            room = self._leases.pop(loan, None)
        if room is not None:
            self.staging.give_back(room)

    def remove(self, keys: Sequence[Key]) -> None:
        if keys:
            self.link.call("remove", lambda: self.backend.remove(keys))

    def clear(self, namespace: bytes) -> int:
        return self.link.call("clear", lambda: self.backend.clear(namespace), timeout=CLEAR_SECONDS)

    def info(self) -> StoreInfo:
        info = self.backend.info()
        if self.link.up:
            return info
        down = f"The {self.backend.name} store is unavailable: {self.link.problem}"
        return replace(info, warnings=(*info.warnings, down))

    @property
    def moves_objects(self) -> bool:
        return self.backend.moves_objects

    def status(self) -> dict[str, Any]:
        return self.link.call("status", self.backend.status)

    def take_removed(self) -> list[Key]:
        return self.backend.take_removed()

    def arena(self) -> Arena:
        return self.staging.arena

    def close(self) -> None:
        self.link.close()
        self.staging.close()

    def _take(self, keys: Sequence[Key], for_writing: bool) -> StagingBuffer | None:
        sizes = [HEADER_BYTES + size_of(key) for key in keys]
        # While the store is down, the room may be in quarantine: waiting for it would only delay the miss.
        return self.staging.take(sizes, for_writing, self._timeout if self.link.up else 0)

    def _buffers(self, keys: Sequence[Key], starts: Sequence[int]) -> list[memoryview]:
        memory = self.staging.memory
        return [memory[at : at + HEADER_BYTES + size_of(key)] for key, at in zip(keys, starts, strict=True)]

    def _transfer(self, name: str, work: Callable[[], T], room: StagingBuffer) -> T:
        """If this raises, the room is given back, once a late transfer can no longer reach it."""
        lane = CallKind.WRITE if room.for_writing else CallKind.READ
        return self.link.call(name, work, lane, on_failure=lambda: self.staging.give_back(room))

    def _read(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], room: StagingBuffer
    ) -> list[GetResult]:
        def get() -> list[GetResult]:
            try:
                outcomes = _one_each(keys, self.backend.get(keys, buffers))
            except Exception:
                self._suspect(keys)  # One of them may be the cause.
                raise
            if again := [index for index, outcome in enumerate(outcomes) if outcome is GetResult.FAILED]:
                second = self.backend.get([keys[i] for i in again], [buffers[i] for i in again])
                for index, outcome in zip(again, second, strict=True):
                    outcomes[index] = outcome
            return [GetResult(outcome) for outcome in outcomes]

        return self._transfer("get", get, room)

    def _discard(self, keys: Sequence[Key]) -> None:
        """Removes bad objects at once, so that no process's lookup promises them again."""
        log.fault(
            "Removing %d damaged or unreadable objects from the %s store.", len(keys), self.backend.name
        )
        self._suspect(keys)
        with suppress(StoreError):  # The link has counted it, and the next save removes them.
            self.remove(keys)

    def _suspect(self, keys: Sequence[Key]) -> None:
        with self._lock:
            self._suspects.update(dict.fromkeys(keys))
            if len(self._suspects) > MAX_SUSPECTS:
                self._suspects = dict.fromkeys(list(self._suspects)[-MAX_SUSPECTS // 2 :])

    def _acquit(self, keys: Sequence[Key]) -> None:
        with self._lock:
            for key in keys:
                self._suspects.pop(key, None)


def _one_each(keys: Sequence[Key], results: Sequence[T]) -> list[T]:
    if len(results) != len(keys):
        raise StoreError(f"it gave {len(results)} results for {len(keys)} keys")
    return list(results)
