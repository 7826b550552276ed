"""What the KV connector and the encoder connector share."""

import atexit
from typing import Generic, Protocol, TypeVar
from weakref import WeakSet

from kvpool.connector.metrics import KVPoolStats
from kvpool.utils.stats import StatsRecorder

LOOKUP_THREADS = 4

waiting_for_encodings: WeakSet[object] = WeakSet()
"""The requests that the encoder connector defers. The KV connector must not take them for lacking room."""


class _SchedulerSide(Protocol):
    def shutdown(self) -> None: ...


class _WorkerSide(Protocol):
    rank: int

    def shutdown(self) -> None: ...


SchedulerT = TypeVar("SchedulerT", bound=_SchedulerSide)
WorkerT = TypeVar("WorkerT", bound=_WorkerSide)


class ConnectorSides(Generic[SchedulerT, WorkerT]):
    """A connector's two sides, of which each instance has one, with their statistics and their shutdown."""

    scheduler: SchedulerT
    """Set only in the scheduler's process."""
    worker: WorkerT | None = None
    """Set on a rank, once there is work for it."""
    _stats: StatsRecorder

    def shutdown(self) -> None:
        if worker := self.worker:
            self.worker = None
            atexit.unregister(self.shutdown)
            worker.shutdown()
        elif hasattr(self, "scheduler"):
            self.scheduler.shutdown()

    def _start_worker(self, worker: WorkerT) -> None:
        self.worker = worker
        # An engine in the caller's own process is often never shut down, and its last saves still count.
        atexit.register(self.shutdown)

    def _take_stats(self) -> KVPoolStats | None:
        data = self._stats.take()
        return KVPoolStats.of(data, self.worker.rank if self.worker else None) if data else None
