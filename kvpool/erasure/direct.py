"""Erases a store that its clients use with no node server between."""

import time
from collections.abc import Sequence
from contextlib import suppress

from kvpool.erasure.log import GRACE_POLLS, ErasureLog, RecordAccess
from kvpool.erasure.receipts import WAIT_SECONDS, ReceiptBox
from kvpool.erasure.report import CANNOT_LIST_REMEDY, ErasureReport, TierOutcome
from kvpool.erasure.scope import new_erasures, sweep
from kvpool.errors import StoreError, UnsupportedError
from kvpool.store import Store


def erase_directly(store: Store, scopes: Sequence[bytes], poll_seconds: float) -> ErasureReport:
    """Announces the erasure, sweeps the store, and waits for the nodes that have it as a tier."""
    log, records, outcome = ErasureLog(), RecordAccess(store), TierOutcome(store.tiers[0])
    report = ErasureReport([outcome])
    try:
        erasures = new_erasures(scopes, log.read(records))
        try:
            log.add(dict.fromkeys(erasures, False), records)
        except StoreError:  # A full store may have room after a sweep.
            with suppress(UnsupportedError):
                outcome.removed += sweep(erasures, store)
            log.add(dict.fromkeys(erasures, False), records)
        time.sleep(GRACE_POLLS * poll_seconds)
        try:
            outcome.removed += sweep(erasures, store)
        except UnsupportedError:
            outcome.problem = CANNOT_LIST_REMEDY
        log.add(dict.fromkeys(erasures, True), records)

        box, deadline = ReceiptBox(erasures[0]), time.monotonic() + WAIT_SECONDS
        while not box.collect(records) and time.monotonic() < deadline:
            time.sleep(poll_seconds / 2)
        report.nodes = box.receipts
        box.empty(records)
    except StoreError as error:
        outcome.problem = str(error)
    return report
