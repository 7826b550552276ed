"""A scheduler's record of the jobs under way. A job ends when every rank has reported its result."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import itemgetter

from kvpool.transfer import JobResult


@dataclass
class _OpenJob:
    on_end: Callable[[JobResult], None]
    results: dict[int, JobResult] = field(default_factory=dict)
    """By rank."""


class JobTracker:
    """Gives out job ids, and merges the ranks' results of each job into one. Its length is the open jobs."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._ids = itertools.count()
        self._open: dict[int, _OpenJob] = {}
        self._to_cancel: list[int] = []

    def __len__(self) -> int:
        return len(self._open)

    def open(self, on_end: Callable[[JobResult], None]) -> int:
        """Returns a new job's id. `on_end` gets one result, with the worst outcome and time of any rank."""
        job = next(self._ids)
        self._open[job] = _OpenJob(on_end)
        return job

    def cancel(self, job: int) -> None:
        """Has the ranks stop a job with the next step. It still ends with a result from each."""
        self._to_cancel.append(job)

    def take_cancelled(self) -> list[int]:
        cancelled, self._to_cancel = self._to_cancel, []
        return cancelled

    def record_all(self, results: Iterable[tuple[int, JobResult]]) -> None:
        for rank, result in results:
            self.record(rank, result)

    def record(self, rank: int, result: JobResult) -> None:
        """Takes one rank's result. One that is repeated, or for a job that has ended, is ignored."""
        if (job := self._open.get(result.job)) is None:
            return
        job.results.setdefault(rank, result)
        if len(job.results) == self._ranks:
            del self._open[result.job]
            results = job.results.values()
            merged = JobResult(
                result.job,
                all(each.ok for each in results),
                max(each.seconds for each in results),
                max(each.reason for each in results),
                not_finite=frozenset().union(*(each.not_finite for each in results)),
                unfinished=frozenset().union(*(each.unfinished for each in results)),
                lost=frozenset().union(*(each.lost for each in results)),
                written=frozenset().union(*(each.written for each in results)),
                link_seconds=max(each.link_seconds for each in results),
                distances=dict(
                    sorted((pair for each in results for pair in each.distances.items()), key=itemgetter(1))
                ),
            )
            job.on_end(merged)
