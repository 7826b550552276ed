"""Sends requests' reports to the node server, in batches, from a thread of its own.

Any thread may add a report. The lock guards the queue and the counts, and a call runs without it.
"""

import math
import threading
import time
from collections import deque

from kvpool.errors import StoreError, UnsupportedError
from kvpool.store import Store
from kvpool.traffic.report import MAX_BATCH_REPORTS, ReportBatch, RequestReport
from kvpool.utils.threads import PriorityThreadPool

PAUSE_SECONDS = 0.1
"""After each batch, so that a busy engine makes few calls."""
MAX_WAITING_REPORTS = 4096
_BATCH_ID_BYTES = 2**20
_ASK_AGAIN_SECONDS = 60.0
"""A store that takes no reports is tried again this often, since a node server may be upgraded."""
_CLOSE_SECONDS = 1.0


class RequestReporter:
    """Tells a node server of each request once. It never waits or raises. Other stores hear nothing."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = PriorityThreadPool("report", 1, on_demand=True)
        self._lock = threading.Lock()
        self._waiting: deque[RequestReport] = deque()
        self._lost = 0
        self._is_send_queued = False
        self._unwanted_until = -math.inf
        self._closing = threading.Event()

    @property
    def is_wanted(self) -> bool:
        """False while the store is known to take no reports, so that a caller need not make one."""
        return time.monotonic() >= self._unwanted_until and not self._closing.is_set()

    def add(self, report: RequestReport) -> None:
        if not self.is_wanted:
            return
        with self._lock:
            if len(self._waiting) < MAX_WAITING_REPORTS:
                self._waiting.append(report)
            else:
                self._lost += 1
            was_queued, self._is_send_queued = self._is_send_queued, True
        if not was_queued:
            self._thread.submit(self._send_waiting)

    def close(self) -> None:
        """Sends what waits, for up to a second. Call it before closing the store."""
        self._closing.set()
        self._thread.wait_idle(_CLOSE_SECONDS)
        self._thread.close()

    def _send_waiting(self) -> None:
        with self._lock:
            waiting, self._waiting, self._is_send_queued = self._waiting, deque(), False
            lost, self._lost = self._lost, 0
        while waiting:
            batch = ReportBatch(_pop_batch(waiting), lost)
            try:
                self._store.call("report", batch)
                lost = 0
            except UnsupportedError:
                self._unwanted_until = time.monotonic() + _ASK_AGAIN_SECONDS
                return
            except StoreError:
                # The server may have counted the batch all the same, so it is not sent again.
                with self._lock:
                    self._lost += lost + len(batch.reports) + len(waiting)
                break
        self._closing.wait(PAUSE_SECONDS)


def _pop_batch(waiting: deque[RequestReport]) -> list[RequestReport]:
    batch: list[RequestReport] = []
    room = _BATCH_ID_BYTES
    while waiting and room > 0 and len(batch) < MAX_BATCH_REPORTS:
        batch.append(waiting.popleft())
        room -= len(batch[-1].chunks)
    return batch
