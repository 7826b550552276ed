"""Holds: bytes fetched and verified ahead of a load that must not fail.

Receiving threads add leases, and any thread may release. The lock guards the leases and the released flag.
"""

import threading
from collections.abc import Sequence

from kvpool.errors import StoreError
from kvpool.keys import Key
from kvpool.store import Lease, Store
from kvpool.transfer.progress import JobProgress


def acquire_all(store: Store, keys: Sequence[Key]) -> Lease:
    lease = store.acquire(keys)
    if not lease.complete:
        store.release(lease)
        raise StoreError("an object was evicted or found damaged after its lookup")
    return lease


class PrefetchedData:
    """Leases, numbered by the caller, that stay until `release`. If its run fails, it releases itself."""

    def __init__(self, store: Store, run: JobProgress) -> None:
        self._store, self._run = store, run
        self.leases: dict[int, Lease] = {}
        self._released = False
        self._lock = threading.Lock()
        run.before_report(lambda report: None if report.ok else self.release())

    def keep(self, number: int, lease: Lease) -> None:
        with self._lock:
            if not self._released:
                self.leases[number] = lease
                return
        self._store.release(lease)

    def release(self) -> None:
        self._run.cancel()
        with self._lock:
            self._released = True
            leases, self.leases = self.leases, {}
        for lease in leases.values():
            self._store.release(lease)
