"""Hands the chunks to save to the ranks, no faster than the store takes them, and yields to the engine.

A save usually travels with the step that computes its KV. What a slow store cannot take yet waits here, in
the backlog, which gives its blocks back the moment that vLLM wants them. A job that the ranks have already is
cancelled then, which takes a step. Chunks that are to be compared take the same way.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain
from weakref import WeakKeyDictionary

from vllm import envs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from kvpool.connector.config import ConnectorConfig
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import KVPoolConnectorMetadata
from kvpool.connector.metrics import DropReason
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.scheduler.holds import BlockHolds
from kvpool.connector.scheduler.save_chunks import RequestChunks, block_ids, keys_of
from kvpool.connector.scheduler.withheld import WithheldSaves
from kvpool.keys import NAMESPACE, ChunkKey
from kvpool.transfer.jobs import STALLED, JobResult, SaveJob
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder

log = RateLimitedLogger(__name__)

AHEAD_SECONDS = 0.5
"""The ranks are given work for this long, and for the steps that pass before they can be given more."""
GRACE_SECONDS = 0.05
"""Jobs that should end within this time are not cancelled until vLLM has wanted their blocks as long."""

SavedCallback = Callable[[Request, Mapping[int, ChunkKey]], None]
"""Hears of a request's chunks, by number, once every rank has committed them."""

_DROP_MESSAGES = {
    DropReason.NOT_FINITE: "The model computed KV with NaN or infinity, which kvpool does not save. The "
    "engine's own prefix cache may still hold it: reset that.",
    DropReason.STEP_FAILED: "A step failed, or a request left before its step ended, so kvpool does not save "
    "that KV.",
}


@dataclass(eq=False)
class _OpenSave:
    """A save or a comparison that the ranks have."""

    saved: list[RequestChunks]
    blocks: int
    job: int = -1
    wanted_since: float | None = None
    """When vLLM first lacked blocks that only this job holds."""
    is_cancelled: bool = False


class SaveQueue:
    """Holds the blocks of the chunks to save, from when they are picked until they are stored or dropped."""

    def __init__(
        self,
        pool_config: ConnectorConfig,
        manager: KVCacheManager,
        model: LoadedModel,
        jobs: JobTracker,
        stats: StatsRecorder,
        on_saved: SavedCallback | None,
        on_timed: Callable[[float], None],
    ) -> None:
        """`on_timed` hears how many seconds the store takes for each block, as each job shows."""
        self._on_timed = on_timed
        self._pool_config, self._settings, self._model = pool_config, pool_config.settings, model
        self._jobs, self._stats, self._on_saved = jobs, stats, on_saved
        self._most_blocks = manager.block_pool.num_gpu_blocks * self._settings.max_held_fraction
        self._withheld = WithheldSaves(manager.block_pool)
        self._holds = BlockHolds(manager, pool_config.wrapped)
        self._holds.on_shortage(self._give_back)
        self._backlog: deque[RequestChunks] = deque()
        self._open: dict[int, _OpenSave] = {}
        self._blocks_in_jobs = 0
        self._seconds_per_block: deque[float] = deque(maxlen=3)
        """How fast the last jobs drained."""
        self._step_seconds: deque[float] = deque([0.0], maxlen=3)
        self._last_step: float | None = None
        self._promised_until: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        self.last_failure = -math.inf
        """When the store last failed a save."""
        # An engine in its caller's process stops with its last request, and would never send its backlog.
        self._keeps_stepping = bool(envs.VLLM_ENABLE_V1_MULTIPROCESSING)

    @property
    def held_blocks(self) -> int:
        return self._holds.count + self._withheld.held_blocks

    @property
    def has_room(self) -> bool:
        """Whether saves hold less than their share of the cache, and less than drains in `job_timeout`."""
        held = self.held_blocks
        return bool(held < self._most_blocks and self._drain_seconds(held) < self._settings.job_timeout)

    @property
    def frees_blocks_soon(self) -> bool:
        """Whether blocks that vLLM has wanted are about to come back, so that it need preempt nothing."""
        return any(each.wanted_since is not None for each in self._open.values())

    @property
    def is_comparing(self) -> bool:
        return any(save.saved[0].comparison for save in self._open.values())

    def add(self, chunks: RequestChunks) -> None:
        if self._pool_config.confirms_steps or self._model.in_doubt:
            self._withheld.add(chunks)
        else:
            self._add_to_backlog(chunks)

    def promise(self, request: Request) -> None:
        """Keeps a request's chunks from vLLM for as long as a decode instance may wait for them."""
        self._promised_until[request] = time.monotonic() + self._settings.handover_timeout

    def drop_withheld(self) -> None:
        """Forgets the withheld saves, whose KV may not be what their keys say."""
        self._withheld.drop_all()
        self._report_held_blocks()

    def drop_backlog(self, reason: DropReason) -> None:
        while self._backlog:
            self._drop(self._backlog.pop(), reason)

    def drop_requests(self, is_meant: Callable[[Request], bool]) -> None:
        """Forgets what these requests have in the backlog, and calls back their jobs, which return to it."""
        for chunks in [each for each in self._backlog if is_meant(each.request)]:
            self._holds.release(chunks)
            chunks.give_up()
        self._backlog = deque(each for each in self._backlog if not is_meant(each.request))
        for save in self._open.values():
            if not save.is_cancelled and any(is_meant(each.request) for each in save.saved):
                save.is_cancelled = True
                self._jobs.cancel(save.job)
        self._report_held_blocks()

    def add_job(self, metadata: KVPoolConnectorMetadata, now: float) -> None:
        """Gives a step its save job, if it has one. Any check of the model must be in `metadata` already."""
        if self._last_step is not None:
            self._step_seconds.append(now - self._last_step)
        if self._withheld.held_blocks:
            self._settle_withheld()
        if self._backlog and self._model.weights_in_doubt:
            self.drop_backlog(DropReason.BLOCKS_NEEDED)  # The engine may have slept, which empties its cache.
        if self._backlog and (saved := self._take_from_backlog()):
            if to_save := [each for each in saved if not each.comparison]:
                metadata.save = SaveJob(self._open_job(to_save, self._on_job_ended), block_ids(to_save))
            for each in saved:
                if each.comparison:
                    job = self._open_job([each], self._on_comparison_ended)
                    metadata.comparisons.append(each.comparison.job(job, each))
            metadata.save_adapters = {each.adapter for each in saved if each.adapter}
            metadata.save_since_step = min(each.since_step for each in saved)
            self._report_held_blocks()
        self._last_step = now if self._open else None

    def count_dropped(self, chunks: int, reason: DropReason) -> None:
        self._stats.count(
            "dropped_tokens", chunks * self._pool_config.cache_groups.chunk_tokens, reason.value
        )
        if chunks and (message := _DROP_MESSAGES.get(reason)):
            log.fault(message)

    def _open_job(self, saved: list[RequestChunks], on_end: Callable[[_OpenSave, JobResult], None]) -> int:
        save = _OpenSave(saved, sum(each.block_count() for each in saved))
        save.job = self._jobs.open(partial(on_end, save))
        self._open[save.job] = save
        self._blocks_in_jobs += save.blocks
        return save.job

    def _settle_withheld(self) -> None:
        if self._model.in_doubt and not self._model.is_being_checked:
            # Only a request brings a check, and none may come. Held blocks would keep a pause waiting.
            return self.drop_withheld()
        if dropped := self._withheld.settle(self._model.in_doubt, self._add_to_backlog):
            self.count_dropped(dropped, DropReason.STEP_FAILED)
            self._report_held_blocks()

    def _add_to_backlog(self, chunks: RequestChunks) -> None:
        if new := self._holds.hold(chunks):
            self._backlog.append(new)

    def _drain_seconds(self, blocks: int) -> float:
        """Returns how long the store would take for so many blocks. Until a job has ended, that is 0."""
        return blocks * min(self._seconds_per_block, default=0.0)

    def _take_from_backlog(self) -> list[RequestChunks]:
        """Returns the oldest chunks, as many as keep the ranks busy until a later step can bring more."""
        room, ahead = math.inf, AHEAD_SECONDS + 3 * max(self._step_seconds)
        if self._keeps_stepping and (block_seconds := self._drain_seconds(1)):
            room = ahead / block_seconds - self._blocks_in_jobs
        saved = []
        while self._backlog and room > 0:
            if (blocks := self._backlog[0].block_count()) > room:
                saved.append(self._backlog[0].take_first(int(room)))
            if not self._backlog[0].block_count():
                self._backlog.popleft()
            elif blocks <= room:
                saved.append(self._backlog.popleft())
            room -= blocks
        return saved

    # Yielding to the engine.

    def _give_back(self, blocks: int) -> bool:
        """Frees about so many blocks of the backlog, newest first. If it has none, jobs are called back.

        It gives up nothing if all that it has would not do. In a full engine, the first request of the queue
        lacks blocks in every step.
        """
        now, before = time.monotonic(), self._holds.count
        held = chain(self._backlog, *(save.saved for save in self._open.values()))
        if not self._holds.can_spare((each for each in held if self._may_give_back(each, now)), blocks):
            return False
        for chunks in reversed(self._backlog):
            if (lacking := blocks - (before - self._holds.count)) <= 0:
                break
            if self._may_give_back(chunks, now):
                self._drop(self._holds.take_spare(chunks, lacking), DropReason.BLOCKS_NEEDED)
        if self._holds.count == before:
            self._call_back_jobs(now)
            return False
        self._backlog = deque(each for each in self._backlog if each.block_count())
        return True

    def _may_give_back(self, chunks: RequestChunks, now: float) -> bool:
        return self._holds.has_spare(chunks) and now >= self._promised_until.get(chunks.request, now)

    def _call_back_jobs(self, now: float) -> None:
        is_quick = self._seconds_per_block and self._drain_seconds(self._blocks_in_jobs) <= GRACE_SECONDS
        for save in self._open.values():
            if save.is_cancelled or not any(self._may_give_back(each, now) for each in save.saved):
                continue
            if save.wanted_since is None:
                save.wanted_since = now
            if not is_quick or now >= save.wanted_since + GRACE_SECONDS:
                save.is_cancelled = True
                self._jobs.cancel(save.job)

    def _drop(self, chunks: RequestChunks, reason: DropReason) -> None:
        self._holds.release(chunks)
        self.count_dropped(chunks.give_up(), reason)
        self._report_held_blocks()

    def _report_held_blocks(self) -> None:
        self._stats.set("held_blocks", self.held_blocks)

    # A job's end.

    def _close_job(self, save: _OpenSave) -> None:
        del self._open[save.job]
        self._blocks_in_jobs -= save.blocks

    def _on_comparison_ended(self, save: _OpenSave, result: JobResult) -> None:
        self._close_job(save)
        [chunks] = save.saved
        self._holds.release(chunks)
        self._report_held_blocks()
        if chunks.comparison:
            chunks.comparison.on_job_ended(chunks, result)

    def _on_job_ended(self, save: _OpenSave, result: JobResult) -> None:
        self._close_job(save)
        if result.link_seconds and (result.ok or save.is_cancelled or result.reason == STALLED):
            self._seconds_per_block.append(result.link_seconds / save.blocks)
            self._on_timed(self._drain_seconds(1))
        if result.not_finite:
            self.count_dropped(_count_once(save.saved, result.not_finite), DropReason.NOT_FINITE)
        unfinished = result.unfinished - result.not_finite
        if not result.ok and save.is_cancelled and not result.reason:
            # The job may have had other requests' chunks too, and the backlog gives back only what it must.
            returned = [each.take(unfinished) for each in save.saved]
            for each in returned:
                each.record.called_back |= each.keys()
            self._backlog.extendleft(each for each in reversed(returned) if each.block_count())
        elif not result.ok:
            self._on_failure(_count_once(save.saved, unfinished), result.reason)
        for chunks in reversed(save.saved):
            self._holds.release(chunks)
        self._report_held_blocks()
        if result.ok:
            self._stats.observe("save_seconds", result.seconds)
        unsaved = result.unfinished | result.not_finite
        written = result.written.union(*(each.record.called_back for each in save.saved))
        tokens = _count_once(save.saved, written - unsaved) * self._pool_config.cache_groups.chunk_tokens
        self._stats.count("saved_tokens", tokens)
        if tokens:
            log.first(
                "kvpool has saved its first %d tokens to the pool. This engine will load them only when its "
                "own cache lacks them, as after a restart.",
                tokens,
            )
        if self._on_saved:
            self._announce(self._on_saved, save.saved, keys_of(save.saved) - unsaved)

    def _on_failure(self, chunks: int, reason: str) -> None:
        if reason not in ("", STALLED):
            return self.count_dropped(chunks, DropReason(reason))
        self.last_failure = time.monotonic()
        self._stats.count("failures", label="save")
        self.count_dropped(chunks, DropReason.SAVE_FAILED)

    def _announce(self, on_saved: SavedCallback, saved: list[RequestChunks], keys: set[ChunkKey]) -> None:
        for each in saved:
            stored = {number: key for number, key in each.by_number.items() if key in keys}
            # The weights, and so the namespace, may have changed meanwhile.
            if stored and next(iter(stored.values()))[NAMESPACE] == self._model.namespace.id:
                on_saved(each.request, stored)


def _count_once(saved: list[RequestChunks], keys: Set[ChunkKey]) -> int:
    return sum(each.record.count_once(each.keys() & keys) for each in saved)
