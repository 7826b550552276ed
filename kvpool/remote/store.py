"""Leases out staging memory for a backend's objects, and delivers only those that pass their checksum.

Checksums are made and checked on the caller's thread, outside the backend's calls, so they overlap the
transfers of other threads. One lock guards the leases and the bad keys.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, compress
from typing import Any, TypeVar

import numpy as np

from kvpool.backend import Backend, GetResult
from kvpool.errors import StoreError
from kvpool.keys import Key, size_of
from kvpool.remote.bad_objects import BadObjects, ReadFault
from kvpool.remote.batches import BatchedWork, BatchSizer
from kvpool.remote.header import HEADER_BYTES, is_intact, seal
from kvpool.remote.staging import StagingAllocator, StagingBuffer
from kvpool.remote.supervisor import BackendCallError, BackendSupervisor
from kvpool.remote.turns import CallKind
from kvpool.store import MISSING, PRESENT, Arena, Lease, Role, Store, StoreInfo
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.released_paths import keep_released_names

T = TypeVar("T")

LOOKUP_STAGING_BYTES = 8 * 2**20
CLEAR_SECONDS = 3600.0
BYTES_PER_KEY = 256
"""What a key counts as in a call that moves no objects. The first such call then has 1,024 keys."""
MAX_KEYS_PER_CALL = 2**14

log = RateLimitedLogger(__name__)


class RemoteStore(Store):
    """A `Store` over a `Backend`, as `Backend.open` returns it.

    It adds staging memory, a checksum for each object, batches that follow the link's speed, and a
    supervisor that bounds every call.
    """

    def __init__(self, backend: Backend) -> None:
        context = backend.client
        self.backend = backend
        self._stats = context.stats
        self._timeout = context.settings.timeout
        transfer_bytes = (
            LOOKUP_STAGING_BYTES if context.role is Role.LOOKUP else context.settings.staging_memory
        )
        self.staging = StagingAllocator(transfer_bytes, context.hold_bytes)
        self.tiers = (backend.name,)
        self.loan_bytes = self.staging.half * 7 // 8  # The rest is for headers and padding.
        self.batch_bytes = min(backend.batch_bytes, self.loan_bytes // context.settings.threads)
        self._sizers = {
            "get": BatchSizer(self._timeout, self.batch_bytes),
            "put": BatchSizer(self._timeout, self.batch_bytes),
            "exists": BatchSizer(self._timeout, MAX_KEYS_PER_CALL * BYTES_PER_KEY),
            "remove": BatchSizer(self._timeout, MAX_KEYS_PER_CALL * BYTES_PER_KEY),
        }
        self._lock = threading.Lock()
        self._leases: dict[Lease, StagingBuffer] = {}
        self._bad_objects = BadObjects()
        if context.role is Role.WORKER:
            self.staging.prefault()
        backend.register(self.staging.memory, self.staging.descriptor)
        self.supervisor = BackendSupervisor(backend)

    def exists(self, keys: Sequence[Key]) -> bytes:
        found = bytes(self._ask("exists", keys, lambda batch: bytes(map(bool, self.backend.exists(batch)))))
        return self._bad_objects.hide_unreadable(keys, found)

    def reserve(self, keys: Sequence[Key]) -> Lease:
        found = self.exists(keys)
        lacking = [index for index, key in enumerate(keys) if not found[index] or key in self._bad_objects]
        lease = Lease(keys, self.staging.arena, np.full(len(keys), PRESENT, np.int64))
        lease.offsets[lacking] = MISSING
        if lacking and (staged := self._allocate([keys[index] for index in lacking], for_writing=True)):
            lease.offsets[lacking] = np.add(staged.starts, HEADER_BYTES)
            with self._lock:
                self._leases[lease] = staged
        return lease

    def commit(self, loan: Lease) -> None:
        with self._lock:
            staged = self._leases.pop(loan, None)
        if staged is None:
            return
        keys = [key for key, offset in zip(loan.keys, loan.offsets.tolist(), strict=True) if offset >= 0]
        buffers = self._views(keys, (loan.offsets[loan.offsets >= 0] - HEADER_BYTES).tolist())
        for key, buffer in zip(keys, buffers, strict=True):
            seal(key, buffer)

        def put(batch: slice) -> list[bool]:
            if damaged := self._bad_objects.damaged(keys[batch]):
                self.backend.remove(damaged)
            return list(self.backend.put(keys[batch], buffers[batch]))

        stored = self._transfer("put", BatchedWork(self._sizers["put"], keys, _ends(keys), put, bool), staged)
        self.staging.release(staged)
        self._bad_objects.discard(compress(keys, stored))
        if refused := sum(not done for done in stored):
            self._stats.count("store_errors", label="put")
            raise StoreError(
                f"The {self.backend.name} store refused {refused} of {len(keys)} objects. "
                + self.backend.why_refused()
            )

    def acquire(self, keys: Sequence[Key]) -> Lease:
        lease = Lease(keys, self.staging.arena, np.full(len(keys), MISSING, np.int64))
        if not keys:
            return lease
        staged = self._allocate(keys, for_writing=False)
        if staged is None:
            self._stats.count("store_errors", label="get")
            raise StoreError("The staging memory is all leased. If this recurs, raise staging_memory.")
        buffers = self._views(keys, staged.starts)
        good, bad = [], []
        for index, outcome in enumerate(self._read(keys, buffers, staged)):
            if outcome is GetResult.FILLED and is_intact(keys[index], buffers[index]):
                good.append(index)
            elif outcome is GetResult.FAILED:
                self._stats.count("store_errors", label="get")
                self._bad_objects.add([keys[index]], ReadFault.UNREADABLE)
            elif outcome is not GetResult.ABSENT:
                self._stats.count("checksum_rejections")
                bad.append(keys[index])
        lease.offsets[good] = np.add(staged.starts, HEADER_BYTES)[good]
        with self._lock:
            self._leases[lease] = staged
        self._bad_objects.discard(keys[index] for index in good)
        if bad:
            self._remove_bad_objects(bad)
        return lease

    def release(self, loan: Lease) -> None:
        with self._lock:
            staged = self._leases.pop(loan, None)
        if staged is not None:
            self.staging.release(staged)

    def remove(self, keys: Sequence[Key]) -> None:
        def remove(batch: Sequence[Key]) -> Sequence[Key]:
            self.backend.remove(batch)
            return batch

        self._ask("remove", keys, remove)

    def clear(self, namespace: bytes) -> int:
        return self.supervisor.call("clear", lambda: self.backend.clear(namespace), timeout=CLEAR_SECONDS)

    def clear_tenant(self, tenant: bytes) -> int:
        return self.supervisor.call("clear", lambda: self.backend.clear_tenant(tenant), timeout=CLEAR_SECONDS)

    def info(self) -> StoreInfo:
        info = self.backend.info()
        if self.supervisor.up:
            return info
        down = f"The {self.backend.name} store is unavailable: {self.supervisor.problem}"
        return replace(info, warnings=(*info.warnings, down))

    @property
    def moves_objects(self) -> bool:
        return self.backend.moves_objects

    def status(self) -> dict[str, Any]:
        return self.supervisor.call("status", self.backend.status)

    def take_removed(self) -> list[Key]:
        return self.backend.take_removed()

    def arena(self) -> Arena:
        return self.staging.arena

    def close(self) -> None:
        self.supervisor.close()
        self.staging.close()

    def _allocate(self, keys: Sequence[Key], for_writing: bool) -> StagingBuffer | None:
        sizes = [HEADER_BYTES + size_of(key) for key in keys]
        # While the store is down, the memory may be in quarantine, and waiting would only delay the miss.
        return self.staging.allocate(sizes, for_writing, self._timeout if self.supervisor.up else 0)

    def _views(self, keys: Sequence[Key], starts: Sequence[int]) -> list[memoryview]:
        memory = self.staging.memory
        return [memory[at : at + HEADER_BYTES + size_of(key)] for key, at in zip(keys, starts, strict=True)]

    def _call_in_batches(
        self, name: str, work: BatchedWork[T], kind: CallKind, on_failure: Callable[[], None] = lambda: None
    ) -> list[T]:
        """Returns a result for each key. Each batch is a call with its own turn and its own deadline."""
        while not work.is_done:
            work.results += self.supervisor.call(name, work, kind, on_failure)
        return work.results

    def _ask(self, name: str, keys: Sequence[Key], run: Callable[[Sequence[Key]], Sequence[T]]) -> list[T]:
        """Makes the calls for work that moves no objects."""
        ends = range(0, (len(keys) + 1) * BYTES_PER_KEY, BYTES_PER_KEY)
        work = BatchedWork(self._sizers[name], keys, ends, lambda batch: run(keys[batch]))
        return self._call_in_batches(name, work, CallKind.CONTROL)

    def _transfer(self, name: str, work: BatchedWork[T], staged: StagingBuffer) -> list[T]:
        """Runs a put or a get. If that fails, `staged` is released once no late transfer can reach it."""
        kind = CallKind.WRITE if staged.for_writing else CallKind.READ
        with self.staging.transferring(staged):
            return self._call_in_batches(name, work, kind, lambda: self.staging.release(staged))

    def _read(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], staged: StagingBuffer
    ) -> list[GetResult]:
        """Gets the objects into their buffers."""
        work = BatchedWork(
            self._sizers["get"],
            keys,
            _ends(keys),
            lambda batch: self._get(keys[batch], buffers[batch]),
            has_moved=lambda outcome: outcome is GetResult.FILLED,
            progress=self.staging.watch(staged),
        )
        try:
            return self._transfer("get", work, staged)
        except BackendCallError:
            self._bad_objects.add(work.batch_keys, ReadFault.SUSPECT)
            raise

    def _get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        """Gets one batch, and tries the objects that failed once more."""
        outcomes = list(self.backend.get(keys, buffers))
        if again := [index for index, outcome in enumerate(outcomes) if outcome is GetResult.FAILED]:
            second = self.backend.get([keys[i] for i in again], [buffers[i] for i in again])
            for index, outcome in zip(again, second, strict=True):
                outcomes[index] = outcome
        return [GetResult(outcome) for outcome in outcomes]

    def _remove_bad_objects(self, keys: Sequence[Key]) -> None:
        """Removes bad objects at once, so that no process's lookup promises them again."""
        name = self.backend.name
        log.fault("Removing %d damaged objects from the %s store.", len(keys), name, subject=name)
        self._bad_objects.add(keys, ReadFault.DAMAGED)
        with suppress(StoreError):  # The supervisor has counted the error, and the next save removes them.
            self.remove(keys)


def _ends(keys: Sequence[Key]) -> list[int]:
    """Returns the running total of the objects' sizes, from 0."""
    return list(accumulate(map(size_of, keys), initial=0))


keep_released_names(__name__)
