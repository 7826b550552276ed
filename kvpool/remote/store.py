"""Leases out staging memory for a backend's objects, and delivers only those that prove intact.

Objects are sealed and opened on the caller's thread, outside the backend's calls, so that overlaps the
transfers of other threads. One lock guards the leases.
"""

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.backend import Backend, GetResult, check_max_age
from kvpool.config.key_file import read_secrets
from kvpool.errors import StoreError
from kvpool.keys import Key, sizes_of
from kvpool.remote import arrival
from kvpool.remote.bad_objects import BadObjects, ReadFault
from kvpool.remote.batches import BatchedWork, BatchSizer
from kvpool.remote.envelope import HEADER_BYTES, Envelope, Locations
from kvpool.remote.header import ChecksumEnvelope
from kvpool.remote.masked_keys import MaskedKeys
from kvpool.remote.max_age import AgeSweeper, YoungObjects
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

    It adds staging memory, a checksum or encryption for each object, batches that follow the link's speed,
    and a supervisor that bounds every call.
    """

    can_encrypt = keeps_max_age = True

    def __init__(self, backend: Backend) -> None:
        context = backend.client
        self.backend = backend
        check_max_age(backend)
        self._envelope, self._objects = _protection(backend)
        self._stats = context.stats
        self._timeout = context.settings.timeout
        transfer_bytes = (
            LOOKUP_STAGING_BYTES if context.role is Role.LOOKUP else context.settings.staging_memory
        )
        self.staging = StagingAllocator(transfer_bytes, context.hold_bytes)
        self.tiers = (backend.name,)
        self.loan_bytes = self.staging.half * 7 // 8  # The rest is for headers and padding.
        self.batch_bytes = min(backend.batch_bytes, self.loan_bytes // context.settings.threads)
        self.concurrency = backend.concurrency
        self._register_memory()
        self._sizers = {
            "get": BatchSizer(self._timeout, self.batch_bytes),
            "put": BatchSizer(self._timeout, self.batch_bytes),
            "exists": BatchSizer(self._timeout, MAX_KEYS_PER_CALL * BYTES_PER_KEY),
            "remove": BatchSizer(self._timeout, MAX_KEYS_PER_CALL * BYTES_PER_KEY),
        }
        self._lock = threading.Lock()
        self._leases: dict[Lease, StagingBuffer] = {}
        self._bad_objects = BadObjects()
        self.supervisor = BackendSupervisor(backend)
        self._age_sweeper = None
        # An engine of several ranks leaves this to its scheduler.
        is_leader = context.role is Role.WORKER and (context.ranks == 1 or context.leads_ranks)
        sweeps = context.role is Role.LOOKUP or is_leader
        if sweeps and (retention := context.settings.retention):
            self._age_sweeper = AgeSweeper(backend, self.supervisor, retention)

    def exists(self, keys: Sequence[Key]) -> bytes:
        found = bytes(self._ask("exists", keys, lambda batch: bytes(map(bool, self._objects.exists(batch)))))
        return self._bad_objects.hide_unreadable(keys, found)

    def reserve(self, keys: Sequence[Key]) -> Lease:
        lacking = self._lacking(keys)
        lease = Lease(keys, self.staging.arena, np.full(len(keys), PRESENT, np.int64))
        lease.offsets[lacking] = MISSING
        if lacking and (buffer := self._allocate([keys[index] for index in lacking], for_writing=True)):
            lease.offsets[lacking] = self._locations(buffer).starts
            with self._lock:
                self._leases[lease] = buffer
        return lease

    def commit(self, loan: Lease) -> None:
        with self._lock:
            buffer = self._leases.pop(loan, None)
        if buffer is None:
            return
        keys, staged = list(compress(loan.keys, loan.offsets >= 0)), self._locations(buffer)
        stored = self._through(buffer, partial(self._write, keys, staged, staged))
        self.staging.release(buffer)
        if not stored.all():
            raise StoreError(self.refusal(int(np.count_nonzero(~stored)), len(keys)))

    def acquire(self, keys: Sequence[Key]) -> Lease:
        if not keys:
            return Lease(keys, self.staging.arena, np.empty(0, np.int64))
        buffer, staged = self._stage(keys, for_writing=False)
        offsets = self._through(buffer, partial(self._read, keys, staged, staged))
        lease = Lease(keys, self.staging.arena, offsets)
        with self._lock:
            self._leases[lease] = buffer
        return lease

    def release(self, loan: Lease) -> None:
        with self._lock:
            staged = self._leases.pop(loan, None)
        if staged is not None:
            self.staging.release(staged)

    def remove(self, keys: Sequence[Key]) -> None:
        def remove(batch: Sequence[Key]) -> Sequence[Key]:
            self._objects.remove(batch)
            return batch

        self._ask("remove", keys, remove)

    def clear(self, namespace: bytes) -> int:
        return self.supervisor.call("clear", lambda: self.backend.clear(namespace), timeout=CLEAR_SECONDS)

    def clear_tenant(self, tenant: bytes) -> int:
        return self.supervisor.call("clear", lambda: self.backend.clear_tenant(tenant), timeout=CLEAR_SECONDS)

    def list_keys(self, namespace: bytes) -> bytes:
        return self.supervisor.call(
            "clear", partial(self._objects.list_keys, namespace), timeout=CLEAR_SECONDS
        )

    def clear_all(self) -> int:
        return self.supervisor.call("clear", self.backend.clear_all, timeout=CLEAR_SECONDS)

    def info(self) -> StoreInfo:
        info = self.backend.info()
        if isinstance(self._objects, MaskedKeys):
            described, warnings = f"{info.description}, encrypted", (*info.warnings, *self.key_warnings)
            info = replace(info, description=described, warnings=warnings)
        if self.supervisor.up:
            return info
        down = f"The {self.backend.name} store is unavailable: {self.supervisor.problem}"
        return replace(info, warnings=(*info.warnings, down))

    @property
    def key_warnings(self) -> tuple[str, ...]:
        """Says that the encryption key is wrong, once a lookup has shown it."""
        return self._objects.warnings if isinstance(self._objects, MaskedKeys) else ()

    @property
    def moves_objects(self) -> bool:
        return self.backend.moves_objects

    def status(self) -> dict[str, Any]:
        return self.supervisor.call("status", self.backend.status)

    def take_removed(self) -> list[Key]:
        return self._objects.take_removed()

    def expect_handover(self) -> None:
        self.backend.expect_handover()

    def arena(self) -> Arena:
        return self.staging.arena

    def close(self) -> None:
        if self._age_sweeper:
            self._age_sweeper.close()
        self.supervisor.close()
        self.staging.close()

    def refusal(self, refused: int, offered: int) -> str:
        """Returns the message for a write of which the store did not take every object."""
        name = self.backend.name
        return f"The {name} store refused {refused} of {offered} objects. {self.backend.why_refused()}"

    # The staging memory

    def _register_memory(self) -> None:
        """Gives the backend the memory in which its buffers will lie."""
        if self.backend.client.role is Role.WORKER:
            self.staging.prefault()
        self.backend.register(self.staging.memory, self.staging.descriptor)

    def _allocate(self, keys: Sequence[Key], for_writing: bool) -> StagingBuffer | None:
        sizes = (sizes_of(keys) + HEADER_BYTES).tolist()
        # While the store is down, the memory may be in quarantine, and waiting would only delay the miss.
        return self.staging.allocate(sizes, for_writing, self._timeout if self.supervisor.up else 0)

    def _stage(self, keys: Sequence[Key], for_writing: bool) -> tuple[StagingBuffer, Locations]:
        if (buffer := self._allocate(keys, for_writing)) is None:
            self._stats.count("store_errors", label="put" if for_writing else "get")
            raise StoreError("The staging memory is all leased. If this recurs, raise staging_memory.")
        return buffer, self._locations(buffer)

    def _locations(self, buffer: StagingBuffer) -> Locations:
        return Locations(self.staging.arena.memory, np.add(buffer.starts, HEADER_BYTES))

    def _through(self, buffer: StagingBuffer, transfer: Callable[[Callable[[], None]], T]) -> T:
        """Runs a read or a write. If that fails, `buffer` is released once no late transfer can reach it."""
        with self.staging.transferring(buffer):
            return transfer(partial(self.staging.release, buffer))

    # The backend's calls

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

    def _lacking(self, keys: Sequence[Key]) -> list[int]:
        """Returns the indices of the objects that are worth writing."""
        found, bad = self.exists(keys), self._bad_objects or ()
        return [index for index, key in enumerate(keys) if not found[index] or key in bad]

    def _write(
        self,
        keys: Sequence[Key],
        plain: Locations,
        stored: Locations,
        on_failure: Callable[[], None],
        written: Sequence[float] | None = None,
    ) -> NDArray[np.bool_]:
        """Seals and puts the objects, and returns for each whether the store took it.

        `written` has the dates of objects that are not new.
        """
        sizes = sizes_of(keys)
        buffers = self._envelope.seal(keys, plain, stored).stored_views(sizes)

        def put(batch: slice) -> list[bool]:
            if damaged := self._bad_objects.damaged(keys[batch]):
                self._objects.remove(damaged)
            if written is None:
                return list(self._objects.put(keys[batch], buffers[batch]))
            return list(self._objects.put_dated(keys[batch], buffers[batch], written[batch]))

        work = BatchedWork(self._sizers["put"], keys, _ends(sizes), put, bool)
        taken = np.array(self._call_in_batches("put", work, CallKind.WRITE, on_failure), np.bool_)
        self._bad_objects.discard(compress(keys, taken))
        if not taken.all():
            self._stats.count("store_errors", label="put")
        return taken

    def _read(
        self, keys: Sequence[Key], plain: Locations, stored: Locations, on_failure: Callable[[], None]
    ) -> NDArray[np.int64]:
        """Gets and opens the objects, and returns where each payload starts, or `MISSING`."""
        sizes = sizes_of(keys)
        buffers = stored.stored_views(sizes)
        work = BatchedWork(
            self._sizers["get"],
            keys,
            _ends(sizes),
            lambda batch: self._get(keys[batch], buffers[batch]),
            has_moved=partial(operator.is_, GetResult.FILLED),
            progress=arrival.watch(stored.memory, stored.starts, sizes),
        )
        try:
            outcomes = self._call_in_batches("get", work, CallKind.READ, on_failure)
        except BackendCallError:
            self._bad_objects.add(work.batch_keys, ReadFault.SUSPECT)
            raise
        is_filled = [outcome is GetResult.FILLED for outcome in outcomes]
        filled, offsets = np.flatnonzero(is_filled), np.full(len(keys), MISSING)
        offsets[filled] = self._envelope.open(
            list(compress(keys, is_filled)), plain.of(filled), stored.of(filled)
        )
        arrived = offsets >= 0
        self._bad_objects.discard(compress(keys, arrived))
        if not arrived.all():
            self._note_faults({keys[index]: outcomes[index] for index in np.flatnonzero(~arrived).tolist()})
        return offsets

    def _get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        """Gets one batch, and tries the objects that failed once more."""
        outcomes = _get_results(self._objects.get(keys, buffers))
        if GetResult.FAILED in outcomes:
            again = [index for index, outcome in enumerate(outcomes) if outcome is GetResult.FAILED]
            second = self._objects.get([keys[i] for i in again], [buffers[i] for i in again])
            for index, outcome in zip(again, _get_results(second), strict=True):
                outcomes[index] = outcome
        return outcomes

    def _note_faults(self, outcomes: Mapping[Key, GetResult]) -> None:
        """Deals with objects that did not arrive intact. Damaged ones go, so that no lookup promises them."""
        if unreadable := [key for key, outcome in outcomes.items() if outcome is GetResult.FAILED]:
            self._stats.count("store_errors", len(unreadable), label="get")
            self._bad_objects.add(unreadable, ReadFault.UNREADABLE)
        proven = GetResult.FILLED, GetResult.WRONG_LENGTH
        if damaged := [key for key, outcome in outcomes.items() if outcome in proven]:
            name = self.backend.name
            log.fault("Removing %d damaged objects from the %s store.", len(damaged), name, subject=name)
            self._stats.count("checksum_rejections", len(damaged))
            self._bad_objects.add(damaged, ReadFault.DAMAGED)
            with suppress(StoreError):  # The supervisor has counted it, and the next save removes them.
                self.remove(damaged)


def _protection(backend: Backend) -> tuple[Envelope, Backend | YoungObjects | MaskedKeys]:
    """Returns the envelope that the settings ask for, and the backend's calls under the keys that suit it."""
    retention = backend.client.settings.retention
    objects = YoungObjects(backend, retention) if retention else backend
    if not (path := backend.client.settings.encryption.key_file):
        return ChecksumEnvelope(), objects
    secrets = read_secrets(path)
    from kvpool.remote.encryption import EncryptedEnvelope

    return EncryptedEnvelope(secrets), MaskedKeys(backend, secrets, objects)


def _get_results(outcomes: Sequence[GetResult]) -> list[GetResult]:
    """Raises if a backend has returned anything else."""
    return [outcome if type(outcome) is GetResult else GetResult(outcome) for outcome in outcomes]


def _ends(sizes: NDArray[np.int64]) -> list[int]:
    """Returns the running total of the objects' sizes, from 0."""
    return [0, *np.cumsum(sizes).tolist()]


keep_released_names(__name__)
