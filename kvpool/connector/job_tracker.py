"""The scheduler's record of jobs under way: each ends when every rank has reported it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from kvpool.transfer import JobResult


@dataclass
class _OpenJob:
    on_end: Callable[[JobResult], None]
    reports: dict[int, JobResult] = field(default_factory=dict)


class JobTracker:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._ids = itertools.count()
        self._open: dict[int, _OpenJob] = {}

    def __len__(self) -> int:
        return len(self._open)

    def open(self, on_end: Callable[[JobResult], None]) -> int:
        """A new job's id. `on_end` gets one report, with the worst outcome and time of any rank."""
        job = next(self._ids)
        self._open[job] = _OpenJob(on_end)
        return job

    def record(self, rank: int, report: JobResult) -> None:
        if (entry := self._open.get(report.job)) is None:
            return
        entry.reports.setdefault(rank, report)
        if len(entry.reports) == self._ranks:
            del self._open[report.job]
            reports = entry.reports.values()
            merged = JobResult(
                report.job,
                all(each.ok for each in reports),
                max(each.seconds for each in reports),
                max(each.reason for each in reports),
                frozenset().union(*(each.not_finite for each in reports)),
            )
            entry.on_end(merged)
