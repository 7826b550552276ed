"""Takes the engines' reports, and answers `kvpool status` and `kvpool record` from them.

Everything here runs on the event loop. A report is counted at once. The estimate follows in the background,
within a share of the loop's time.
"""

import asyncio
import heapq
import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from kvpool.erasure import Erasure
from kvpool.eviction.probes import is_probe
from kvpool.keys import NO_TENANT, TABLE, tenant_id
from kvpool.server.calls import Call
from kvpool.server.settings import LocalSettings
from kvpool.server.traffic.counts import TokenCounts, TrafficCounts
from kvpool.server.traffic.estimate import HitRateEstimator
from kvpool.server.traffic.request_log import MAX_LOG_SECONDS, LogCursor, LogExcerpt, RequestLog
from kvpool.store import MEMORY_TIER
from kvpool.traffic.report import ReportBatch, TenantId
from kvpool_native._index import Index

LISTED_TENANTS = 32
"""The status lists so many of the largest tenants and of the busiest, and all that the settings name."""
ESTIMATE_SHARE = 0.2
"""The most of the loop's time that the estimate takes. If that is too little, it leaves requests out."""
_SLICE_SECONDS = 0.001
_EXCERPT_BYTES = 2**20


class TrafficQuery(msgspec.Struct):
    """The arguments of the call `traffic`."""

    tenant: TenantId | None = None
    """The one tenant to list."""


class LogQuery(msgspec.Struct):
    """The arguments of the call `requests`."""

    cursor: LogCursor | None = None
    """None asks only for the log's present end."""


class TrafficMonitor:
    """Counts the requests since the server's start. It outlives a reload, which calls `watch` again."""

    def __init__(self, index: Index, settings: LocalSettings) -> None:
        self.calls = {
            "report": Call(ReportBatch, self._take_reports),
            "traffic": Call(TrafficQuery, lambda query: self.status(query.tenant)),
            "requests": Call(LogQuery, self._read_log),
        }
        self._counts, self._log = TrafficCounts(), RequestLog()
        self._capacity, self._started = 0, time.time()
        self._erased: set[bytes] = set()
        """The scopes that the estimator has yet to forget."""
        self._estimating: asyncio.Task[None] | None = None
        self.watch(index, settings)

    def watch(self, index: Index, settings: LocalSettings) -> None:
        """Follows the server to this memory and these settings. A new size starts a new estimate."""
        self._index, self._tiers = index, {MEMORY_TIER, *settings.tiers}
        self._default_quota = settings.tenant_quota
        self._named_quotas = {tenant_id(salt): rule.quota for salt, rule in settings.tenants.items()}
        if (capacity := index.usage()["capacity"]) != self._capacity:
            self._capacity, self._estimator = capacity, HitRateEstimator(capacity)
            self._replayed, self._replayed_count, self._skipped_count = self._log.end, 0, 0
            self._earlier_count = self._counts.total.requests

    def on_erased(self, erasure: Erasure, before: float) -> None:
        """Drops an erased tenant's counts, and the ids of what was erased. Models keep their counts."""
        if before < self._started:  # A starting server hears of old erasures again.
            return
        if scope := erasure.scope:
            self._counts.tenants.pop(scope, None)
        else:
            self._counts.tenants.clear()
        self._erased.add(scope)
        self._start_estimate()
        asyncio.get_running_loop().call_later(MAX_LOG_SECONDS + 1, self._log.trim)

    def status(self, tenant: bytes | None = None) -> dict[str, Any]:
        counts, memory = self._counts, self._memory_by_tenant()
        models = {name: model.as_json() for name, model in sorted(counts.models.items())}
        saved = [model["seconds_saved"] for model in models.values()]
        total = counts.total.as_json() | {
            "seconds_saved": None if None in saved and not any(saved) else sum(filter(None, saved)),
            "unreported_requests": self._log.unreported,
            "tenants": len(memory.keys() | counts.tenants.keys()),
        }
        listed = self._tenants_to_list(memory) if tenant is None else [tenant]
        return {
            "token_hit_rate": total["token_hit_rate"],
            "traffic": total,
            "models": models,
            "tenants": {each.hex(): self._tenant_status(each, *memory.get(each, (0, 0))) for each in listed},
            "estimate": self._estimate_status(),
            "eviction": {
                "idle_seconds": _quantiles(self._index.evicted_idle()),
                "age_seconds": _quantiles(self._index.evicted_age()),
            },
        }

    def _take_reports(self, batch: ReportBatch) -> None:
        self._log.unreported += batch.lost
        for report in batch.reports:
            if not is_probe(report.model.namespace):
                self._counts.add(report, self._tiers)
                self._log.add(report)
        self._start_estimate()

    def _read_log(self, query: LogQuery) -> LogExcerpt:
        return self._log.read(query.cursor or self._log.end, _EXCERPT_BYTES)

    # The estimate

    def _start_estimate(self) -> None:
        if self._estimating is None or self._estimating.done():
            self._estimating = asyncio.create_task(self._estimate())

    async def _estimate(self) -> None:
        """Brings the estimator up to date, and pauses after each slice of work."""
        since = time.thread_time()
        for _ in self._estimate_steps():
            if (worked := time.thread_time() - since) > _SLICE_SECONDS:
                await asyncio.sleep(worked * (1 / ESTIMATE_SHARE - 1))
                since = time.thread_time()

    def _estimate_steps(self) -> Iterator[None]:
        while self._erased or self._replayed.position < self._log.end.position:
            excerpt = self._log.read(self._replayed, room=1)
            self._replayed, self._skipped_count = excerpt.cursor, self._skipped_count + excerpt.lost
            for request in excerpt.requests:
                yield from self._estimator.replay(request.report, request.milliseconds / 1000)
                self._replayed_count += bool(request.report.prompt_tokens)
            if self._erased:
                yield from self._estimator.forget(self._erased.pop())

    def _estimate_status(self) -> dict[str, Any]:
        estimator = self._estimator
        return {
            "requests": self._replayed_count,
            "skipped_requests": self._skipped_count,
            "earlier_requests": self._earlier_count,
            "lookup_tokens": estimator.lookup_tokens,
            "points": [
                {
                    "factor": shadow.factor,
                    "capacity": shadow.capacity,
                    "missed_tokens": shadow.missed_tokens,
                    "token_hit_rate": estimator.hit_rate(shadow),
                }
                for shadow in estimator.shadows
            ],
        }

    # Tenants

    def _memory_by_tenant(self) -> dict[bytes, tuple[int, int]]:
        """Returns each tenant's objects and bytes. The pool's records and probes are nobody's."""
        memory = {tenant: (objects, used) for tenant, objects, used, _ in self._index.tenants()}
        objects, used = memory.pop(NO_TENANT, (0, 0))
        for namespace, its_objects, its_bytes in self._index.namespaces():
            if namespace == TABLE or is_probe(namespace):
                objects, used = objects - its_objects, used - its_bytes
        return memory | ({NO_TENANT: (objects, used)} if objects > 0 else {})

    def _tenants_to_list(self, memory: dict[bytes, tuple[int, int]]) -> Iterable[bytes]:
        counts = self._counts.tenants
        largest = heapq.nlargest(LISTED_TENANTS, memory, key=lambda tenant: memory[tenant][1])
        busiest = heapq.nlargest(LISTED_TENANTS, counts, key=lambda tenant: counts[tenant].lookup_tokens)
        return dict.fromkeys([*largest, *busiest, *self._named_quotas])

    def _tenant_status(self, tenant: bytes, objects: int, used: int) -> dict[str, Any]:
        quota = self._named_quotas.get(tenant, None if tenant == NO_TENANT else self._default_quota)
        use = {"objects": objects, "used": used, "quota": quota, "in_settings": tenant in self._named_quotas}
        return use | self._counts.tenants.get(tenant, TokenCounts()).as_json()


def _quantiles(buckets: list[tuple[float, int]]) -> dict[str, float] | None:
    """Returns the ages below which a tenth, half and nine tenths of a histogram's bytes lie."""
    if not buckets:
        return None
    totals = np.cumsum([size for _, size in buckets], dtype=float)
    return {f"p{share}": buckets[totals.searchsorted(totals[-1] * share / 100)][0] for share in (10, 50, 90)}
