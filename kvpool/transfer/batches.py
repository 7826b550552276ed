"""Cuts a rank's part of a job into batches, each when a thread comes free and as large as the link suits.

So a job can be overtaken, cancelled or given up after any batch, and reports which of its chunks have moved.
The job's lock guards the lists of what is left and what is finished.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from kvpool.keys import ChunkKey
from kvpool.transfer.jobs import JobResult
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.split import KeyBatch, SectionShare
from kvpool.utils.pace import LinkPace
from kvpool.utils.threads import PriorityThreadPool

BATCH_SECONDS = 0.25
"""How long a batch should take. A job waits about that long for the batch of a less urgent one."""


class BatchedJob(JobProgress):
    """A job whose chunks move over one link, in batches."""

    def __init__(
        self, job: int, timeout: float, parts: Sequence[KeyBatch], pace: LinkPace, largest_batch: int
    ) -> None:
        super().__init__(job, timeout)
        self.size = self._link_bytes = sum(part.size for part in parts)
        self._parts, self._pace, self._largest_batch = parts, pace, largest_batch
        self._left = {part.share: part for part in parts if part.rows}
        self._finished: list[KeyBatch] = []
        self._lost: list[ChunkKey] = []
        self._written: list[ChunkKey] = []
        self._not_finite: list[ChunkKey] = []
        self._pace_at_start = pace.read()

    def start_clock(self) -> None:
        self._pace_at_start = self._pace.read()
        super().start_clock()

    def enforce_deadlines(self) -> None:
        """Stops the job if its link has stalled. Waiting behind other jobs that move is no stall."""
        self.note_progress(self._pace.last_moved)
        super().enforce_deadlines()

    def submit_batches(self, pool: PriorityThreadPool, move: Callable[[KeyBatch], None], order: int) -> None:
        """Has the pool's threads call `move` for each batch that is left, several at once."""

        def move_next() -> None:
            if batch := self._take_next():
                if self._left:
                    self.submit_batches(pool, move, order)
                move(batch)

        self.open_tasks(1)
        pool.submit(partial(self.run_and_end, move_next), order)

    def take(self, share: SectionShare, size: int) -> KeyBatch | None:
        """Returns the next batch of one section, of about `size` bytes, for the caller to move."""
        with self._lock:
            return self._cut(self._left[share], size) if share in self._left else None

    def note_finished(self, batch: KeyBatch, written: Iterable[ChunkKey] = ()) -> None:
        with self._lock:
            self._finished.append(batch)
            self._written += written

    def note_not_finite(self, chunk_keys: Iterable[ChunkKey]) -> None:
        with self._lock:
            self._not_finite += chunk_keys

    def _take_next(self) -> KeyBatch | None:
        with self._lock:
            # The section with the most chunks left is the one that is furthest behind in the prompt.
            part = max(self._left.values(), key=lambda each: len(each.rows), default=None)
            return self._cut(part, self._batch_bytes(part)) if part else None

    def _batch_bytes(self, part: KeyBatch) -> int:
        return self._pace.batch_bytes(self._largest_batch)

    def _cut(self, part: KeyBatch, size: int) -> KeyBatch:
        batch, self._left[part.share] = part.cut(max(size // part.share.chunk_bytes, 1))
        if len(batch.rows) == len(part.rows):
            del self._left[part.share]
        return batch

    def _make_result(self) -> JobResult:
        result = super()._make_result()
        unfinished = frozenset() if result.ok and not self._lost else self._unfinished()
        # A job that was stopped just as its last batch ended has done all that it was asked to.
        is_done = not unfinished and (result.ok or self.size > 0)
        return replace(
            result,
            ok=is_done,
            not_finite=frozenset(self._not_finite),
            unfinished=unfinished,
            lost=frozenset(self._lost),
            written=frozenset(self._written),
            link_seconds=self._link_seconds(),
        )

    def _unfinished(self) -> frozenset[ChunkKey]:
        rows = {part.share: set(part.rows) for part in self._parts}
        for batch in self._finished:
            rows[batch.share].difference_update(batch.rows)
        return frozenset(part.chunk_keys[row] for part in self._parts for row in rows[part.share])

    def _link_seconds(self) -> float:
        now, start = self._pace.read(), self._pace_at_start
        busy = now.busy_seconds - start.busy_seconds
        # A batch that is under way, at either end of the job's time, counts as half moved.
        moved = now.bytes_moved - start.bytes_moved + (now.bytes_under_way - start.bytes_under_way) / 2
        moved = moved if moved > 0 else now.bytes_under_way / 2
        return busy * self._link_bytes / moved if moved else busy
