"""Turns the chunks to save into one job per step, and holds their blocks until every rank is done.

A hold is a reference in vLLM's block pool, so it outlasts whatever becomes of the request: preemption, abort,
or a window that slides on.

A save usually travels with the step that computes its KV. It is withheld while the weights are in doubt, and
on engines where a step can turn out to have failed, until the step's output has been accepted.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvpool.connector.config import ConnectorConfig
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import AdapterUse, KVPoolConnectorMetadata
from kvpool.connector.metrics import DropReason
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.keys import NAMESPACE, ChunkKey
from kvpool.transfer import ChunkBlocks, JobResult, SaveJob
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder

log = RateLimitedLogger(__name__)

BlocksByChunk = Mapping[ChunkKey, Sequence[KVCacheBlock]]
SavedCallback = Callable[[Request, Mapping[int, ChunkKey]], None]
"""Hears of a request's chunks, by number, once every rank has committed them."""

_DROP_MESSAGES = {
    DropReason.NOT_FINITE: "The model computed KV with NaN or infinity, which kvpool does not save. The "
    "engine's own prefix cache may still hold it: reset that.",
    DropReason.STEP_FAILED: "A step failed, or a request left before its step ended, so kvpool does not save "
    "that KV.",
}


@dataclass
class RequestChunks:
    """The chunks that one step completes of one request."""

    request: Request
    blocks_by_group: Mapping[int, BlocksByChunk]
    by_number: Mapping[int, ChunkKey]
    """Those to announce once they are saved."""
    tokens: int
    """How far the request must have been computed."""
    preemptions: int
    adapter: AdapterUse | None
    since_step: int
    """The first step that may have computed any of their KV."""

    @cached_property
    def blocks(self) -> list[KVCacheBlock]:
        return [block for chunks in self.blocks_by_group.values() for row in chunks.values() for block in row]


@dataclass
class _JobDraft:
    """A save job that is being put together. Where two requests have one chunk, the first is stored."""

    saved: list[RequestChunks] = field(default_factory=list)
    chunks_by_group: dict[int, dict[ChunkKey, Sequence[KVCacheBlock]]] = field(default_factory=dict)
    blocks: list[KVCacheBlock] = field(default_factory=list)

    def add(self, saved: RequestChunks) -> list[KVCacheBlock]:
        """Takes a request's chunks, and returns the blocks of those that are new to the job."""
        self.saved.append(saved)
        blocks: list[KVCacheBlock] = []
        for group, chunks in saved.blocks_by_group.items():
            known = self.chunks_by_group.setdefault(group, {})
            new = {key: row for key, row in chunks.items() if key not in known} if known else chunks
            known.update(new)
            blocks += [block for row in new.values() for block in row]
        self.blocks += blocks
        return blocks

    def block_ids(self) -> dict[int, ChunkBlocks]:
        """Returns the chunks by cache group, as the ranks take them."""
        by_group = {}
        for group, chunks in self.chunks_by_group.items():
            if chunks:
                ids = np.array([block.block_id for row in chunks.values() for block in row], np.int64)
                by_group[group] = ChunkBlocks(list(chunks), ids.reshape(len(chunks), -1))
        return by_group


class SaveQueue:
    """Holds the blocks of the chunks to save, from when they are picked until their job has ended."""

    def __init__(
        self,
        pool_config: ConnectorConfig,
        block_pool: BlockPool,
        model: LoadedModel,
        jobs: JobTracker,
        stats: StatsRecorder,
        on_saved: SavedCallback | None,
    ) -> None:
        self._pool_config, self._block_pool, self._model = pool_config, block_pool, model
        self._jobs, self._stats, self._on_saved = jobs, stats, on_saved
        self._most_blocks = block_pool.num_gpu_blocks * pool_config.settings.max_held_fraction
        self._blocks_in_jobs = 0
        self._next_job = _JobDraft()
        self._withheld: list[RequestChunks] = []
        self._withheld_blocks: Counter[int] = Counter()
        """By block id, how many withheld saves hold it. Each holds its own, since any may be dropped."""

    @property
    def held_blocks(self) -> int:
        return self._blocks_in_jobs + len(self._withheld_blocks)

    @property
    def has_room(self) -> bool:
        return bool(self.held_blocks < self._most_blocks)

    def add(self, chunks: RequestChunks) -> None:
        if self._pool_config.confirms_steps or self._model.in_doubt:
            self._block_pool.touch(chunks.blocks)
            self._withheld_blocks.update(block.block_id for block in chunks.blocks)
            self._withheld.append(chunks)
        else:
            self._add_to_next_job(chunks)

    def drop_withheld(self) -> None:
        """Forgets the withheld saves, whose KV may not be what their keys say."""
        withheld, self._withheld = self._withheld, []
        for chunks in reversed(withheld):
            self._free_withheld(chunks)

    def add_job(self, metadata: KVPoolConnectorMetadata) -> None:
        """Gives a step its save job, if it has one. Any check of the model must be in `metadata` already."""
        if self._withheld:
            self._release_withheld()
        if not (saved := self._next_job.saved):
            return
        job, self._next_job = self._next_job, _JobDraft()
        self._stats.set("held_blocks", self.held_blocks)
        metadata.save = SaveJob(self._jobs.open(partial(self._on_job_ended, job)), job.block_ids())
        metadata.save_adapters = {each.adapter for each in saved if each.adapter}
        metadata.save_since_step = min(each.since_step for each in saved)

    def count_dropped(self, chunks: int, reason: DropReason) -> None:
        self._stats.count(
            "dropped_tokens", chunks * self._pool_config.cache_groups.chunk_tokens, reason.value
        )
        if message := _DROP_MESSAGES.get(reason):
            log.fault(message)

    def _release_withheld(self) -> None:
        """Moves to the next job what has been confirmed, and drops what no longer can be."""
        if self._model.in_doubt and not self._model.is_being_checked:
            # Only a request brings a check, and none may come. Held blocks would keep a pause waiting.
            return self.drop_withheld()
        withheld, self._withheld = self._withheld, []
        for chunks in withheld:
            request = chunks.request
            is_accepted = request.num_computed_tokens - request.num_in_flight_tokens >= chunks.tokens
            if request.num_preemptions != chunks.preemptions or (request.is_finished() and not is_accepted):
                self._free_withheld(chunks)
                self.count_dropped(len(_distinct_keys([chunks])), DropReason.STEP_FAILED)
            elif is_accepted and not self._model.in_doubt:
                self._add_to_next_job(chunks)
                self._free_withheld(chunks)
            else:
                self._withheld.append(chunks)

    def _add_to_next_job(self, chunks: RequestChunks) -> None:
        blocks = self._next_job.add(chunks)
        self._block_pool.touch(blocks)
        self._blocks_in_jobs += len(blocks)

    def _free_withheld(self, chunks: RequestChunks) -> None:
        for block in chunks.blocks:
            self._withheld_blocks[block.block_id] -= 1
            if not self._withheld_blocks[block.block_id]:
                del self._withheld_blocks[block.block_id]
        self._free(chunks.blocks)

    def _free(self, blocks: Sequence[KVCacheBlock]) -> None:
        # Tails go first, as vLLM frees them, so that its own cache keeps the heads longest.
        self._block_pool.free_blocks(reversed(blocks))
        self._stats.set("held_blocks", self.held_blocks)

    def _on_job_ended(self, job: _JobDraft, result: JobResult) -> None:
        self._blocks_in_jobs -= len(job.blocks)
        self._free(job.blocks)
        if result.not_finite:
            self.count_dropped(len(result.not_finite), DropReason.NOT_FINITE)
        chunks = len(_distinct_keys(job.saved) - result.not_finite)
        if not result.ok:
            self._stats.count("failures", int(not result.reason), "save")
            return self.count_dropped(chunks, DropReason(result.reason or DropReason.SAVE_FAILED))
        self._stats.count("saved_tokens", chunks * self._pool_config.cache_groups.chunk_tokens)
        self._stats.observe("save_seconds", result.seconds)
        if self._on_saved:
            for each in job.saved:
                stored = {
                    number: key for number, key in each.by_number.items() if key not in result.not_finite
                }
                # The weights, and so the namespace, may have changed meanwhile.
                if stored and next(iter(stored.values()))[NAMESPACE] == self._model.namespace.id:
                    self._on_saved(each.request, stored)


def _distinct_keys(saved: Sequence[RequestChunks]) -> set[ChunkKey]:
    return set().union(*(chunks for each in saved for chunks in each.blocks_by_group.values()))
