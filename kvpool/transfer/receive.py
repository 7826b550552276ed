"""Holds: bytes fetched and verified ahead of a load that must not fail.

Receiving threads add loans, and any thread may release. The lock guards the loans and the released flag.
"""

import threading
from collections.abc import Sequence

from kvpool.errors import StoreError
from kvpool.keys import Key
from kvpool.store import Loan, Store
from kvpool.transfer.progress import Run


def acquire_all(store: Store, keys: Sequence[Key]) -> Loan:
    loan = store.acquire(keys)
    if not loan.complete:
        store.release(loan)
        raise StoreError("an object was evicted or found damaged after its lookup")
    return loan


class Holding:
    """Loans, numbered by the caller, that stay until `release`. If its run fails, it releases itself."""

    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._run = store, run
        self.loans: dict[int, Loan] = {}
        self._released = False
        self._lock = threading.Lock()
        run.before_report(lambda report: None if report.ok else self.release())

    def keep(self, number: int, loan: Loan) -> None:
        with self._lock:
            if not self._released:
                self.loans[number] = loan
                return
        self._store.release(loan)

    def release(self) -> None:
        self._run.cancel()
        with self._lock:
            self._released = True
            loans, self.loans = self.loans, {}
        for loan in loans.values():
            self._store.release(loan)
