"""Has chunks that the pool already holds computed again and compared, to earn trust or to audit it.

A hit that other code has stored is compared once, and the verdict goes into the pool for all to use. An audit
does the same with a share of the ordinary hits, and removes what it finds wrong.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import msgspec
import numpy as np

from kvpool.connector.config import ConnectorConfig
from kvpool.connector.metadata import KVPoolConnectorMetadata
from kvpool.connector.scheduler.computed import ComputedBlocks
from kvpool.connector.scheduler.lookup import RequestLookup
from kvpool.connector.scheduler.pool_search import UnverifiedHit
from kvpool.connector.scheduler.save_chunks import BlocksByChunk, RequestChunks, SaveRecord, block_ids
from kvpool.connector.scheduler.save_queue import SaveQueue
from kvpool.connector.scheduler.state import Miss, RequestState
from kvpool.namespace.verdicts import (
    ComparedPair,
    PromptKind,
    Verdict,
    log_failed_audit,
    log_verdict,
    write_verdict,
)
from kvpool.store import Store
from kvpool.transfer import CompareJob, JobResult
from kvpool.transfer.peer_prefix import PooledPrefix
from kvpool.utils.rounding import cdiv
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool

VERDICT_CHUNKS = 8
"""A verdict rests on at most so many chunks, spread over the hit, and on the one where media begin."""


@dataclass(eq=False)
class _Comparison:
    """One request's comparison. `unverified` is None for an audit."""

    planner: "ComparisonPlanner"
    state: RequestState
    lookup: RequestLookup
    prefix: PooledPrefix
    chunks: range
    unverified: UnverifiedHit | None
    record: SaveRecord = field(default_factory=SaveRecord)
    due: deque[int] = field(default_factory=deque)
    """The chunks that have yet to be computed."""
    unanswered: int = 0
    """How many chunks of any group have been queued and not compared."""
    groups: set[int] = field(default_factory=set)
    """Those of which something has been compared."""
    distance: float = 0.0
    has_verdict: bool = False

    def has(self, group: int, chunk: int) -> bool:
        found = self.prefix.found
        return chunk in self.chunks and bool(found.tiers[group][chunk - found.first])

    def job(self, job: int, chunks: RequestChunks) -> CompareJob:
        numbers = dict.fromkeys(chunks.blocks_by_group, tuple(chunks.by_number))
        origins = self.prefix.origins(self.lookup.all_chunk_keys, numbers)
        return CompareJob(
            job, block_ids([chunks]), origins, math.inf if self.unverified else self.planner.tolerance
        )

    def on_job_ended(self, chunks: RequestChunks, result: JobResult) -> None:
        self.planner.on_compared(self, chunks, result)


class ComparisonPlanner:
    """Picks the chunks to compare in each step, and draws the conclusions."""

    def __init__(
        self,
        pool_config: ConnectorConfig,
        computed: ComputedBlocks,
        queue: SaveQueue,
        store: Store,
        threads: PriorityThreadPool,
        stats: StatsRecorder,
    ) -> None:
        self._groups, self.tolerance = pool_config.cache_groups, pool_config.tolerance
        self._computed, self._queue, self._store, self._threads = computed, queue, store, threads
        self._stats = stats
        self._under_way: dict[str, _Comparison] = {}
        """By request that has more to compare."""
        self._for_a_rank: list[tuple[ComparedPair, Verdict]] = []
        self.has_other_pools = False
        """Other hosts have pools of their own, where a rank records each verdict too."""

    @property
    def has_verdicts_to_send(self) -> bool:
        return bool(self._for_a_rank)

    def on_answer(self, state: RequestState) -> None:
        """Has vLLM keep the recurrent state where a hit to compare ends, as at a shared prefix's end."""
        if self._groups.has_state and (comparison := self._plan(state)):
            state.request.shared_prefix_boundary = comparison.chunks.stop * self._groups.chunk_tokens

    def begin(self, state: RequestState) -> None:
        """Starts the comparison of a request that has just been admitted, if it has one."""
        self.stop(state)
        if comparison := self._plan(state):
            self._under_way[state.request.request_id], state.admission.is_compared = comparison, True

    def stop(self, state: RequestState) -> None:
        self._under_way.pop(state.request.request_id, None)

    def on_first_step(self, state: RequestState) -> None:
        """Chooses among the chunks that this engine computes. Earlier ones may come from anywhere."""
        if (comparison := self._under_way.get(state.request.request_id)) is None:
            return
        request, size = state.request, self._groups.chunk_tokens
        start = max(comparison.chunks.start, cdiv(request.num_computed_tokens, size))
        chunks = comparison.chunks = range(start, comparison.chunks.stop)
        if comparison.unverified and len(chunks) > VERDICT_CHUNKS:
            spread = np.linspace(chunks[0], chunks[-1], VERDICT_CHUNKS, dtype=int).tolist()
            media = [each.mm_position.offset // size for each in request.mm_features]
            comparison.due.extend(sorted({*spread, *[chunk for chunk in media if chunk in chunks][:1]}))
        else:
            comparison.due.extend(chunks)

    def on_step(self, scheduled: Mapping[str, int]) -> None:
        """Queues the chunks that this step completes. `scheduled` has its requests' tokens."""
        for name, comparison in list(self._under_way.items()):
            if name in scheduled and comparison.due and self._queue.has_room:
                computed = comparison.state.request.num_computed_tokens + scheduled[name]
                self._add_attention_chunks(comparison, computed // self._groups.chunk_tokens)

    def add_state(self, state: RequestState, group: int, block_id: int, tokens: int) -> None:
        """Queues a block with the recurrent state after `tokens` tokens, if the pool has that state too."""
        comparison = self._under_way.get(state.request.request_id)
        if comparison and (found := self._computed.state(group, block_id, tokens)):
            chunk, blocks = found
            if comparison.has(group, chunk):
                self._add(comparison, {group: {comparison.lookup.chunk_key(chunk): blocks}}, [chunk])

    def add_jobs(self, metadata: KVPoolConnectorMetadata) -> None:
        metadata.verdicts, self._for_a_rank = self._for_a_rank, []

    def on_compared(self, comparison: _Comparison, chunks: RequestChunks, result: JobResult) -> None:
        compared = chunks.keys() - result.unfinished
        tokens = comparison.record.count_once(compared) * self._groups.chunk_tokens
        if comparison.unverified is None:
            self._stats.count("audited_tokens", tokens)
            return self._report_audit(result.distances)
        comparison.distance = max([comparison.distance, *result.distances.values()])
        for group, rows in chunks.blocks_by_group.items():
            if count := len(compared.intersection(rows)):
                comparison.unanswered -= count
                comparison.groups.add(group)
        is_whole = not (comparison.due or comparison.unanswered) and comparison.groups == set(
            self._groups.by_id
        )
        if not comparison.has_verdict and (is_whole or comparison.distance > self.tolerance):
            comparison.has_verdict = True
            self._record_verdict(comparison, comparison.unverified)

    def _plan(self, state: RequestState) -> _Comparison | None:
        given, lookup = state.admission.answer, state.admission.lookup
        if lookup is None or (answer := lookup.answer) is None or answer.prefix is None or state.no_load:
            return None
        if isinstance(given, Miss) and given.audited:
            return _Comparison(self, state, lookup, answer.prefix, given.audited, None)
        if hit := answer.unverified:
            return _Comparison(self, state, lookup, hit.prefix, range(lookup.first, hit.end), hit)
        return None

    def _add_attention_chunks(self, comparison: _Comparison, end: int) -> None:
        chunks = [comparison.due.popleft() for _ in range(sum(chunk < end for chunk in comparison.due))]
        blocks: dict[int, BlocksByChunk] = defaultdict(dict)
        for group in self._groups.by_id if chunks else ():
            stored = [chunk for chunk in chunks if comparison.has(group, chunk)]
            for chunk, row in self._computed.attention(comparison.state.request, group, stored):
                blocks[group][comparison.lookup.chunk_key(chunk)] = row
        if blocks:
            self._add(comparison, blocks, chunks)

    def _add(self, comparison: _Comparison, blocks: dict[int, BlocksByChunk], numbers: list[int]) -> None:
        by_number = {chunk: comparison.lookup.chunk_key(chunk) for chunk in numbers}
        tokens = (numbers[-1] + 1) * self._groups.chunk_tokens
        chunks = self._computed.chunks(comparison.state, comparison.record, blocks, by_number, tokens)
        if chunks is None:
            return self.stop(comparison.state)
        chunks.comparison = comparison
        comparison.unanswered += sum(map(len, blocks.values()))
        self._queue.add(chunks)

    def _report_audit(self, distances: Mapping[bytes, float]) -> None:
        if wrong := [each for each in distances.values() if each > self.tolerance]:
            self._stats.count("audit_mismatches", len(wrong))
            log_failed_audit(max(wrong), self.tolerance)

    def _record_verdict(self, comparison: _Comparison, hit: UnverifiedHit) -> None:
        assert hit.peer.pair is not None
        tokens = len(comparison.record.counted) * self._groups.chunk_tokens
        verdict = Verdict(hit.kind, comparison.distance, self.tolerance, tokens)
        starts = (
            each.mm_position.offset // self._groups.chunk_tokens
            for each in comparison.state.request.mm_features
        )
        if verdict.is_match and not any(chunk in comparison.chunks for chunk in starts):
            # The match holds for text alone, since no media began in the compared chunks.
            verdict = msgspec.structs.replace(verdict, kind=hit.kind & ~PromptKind.MEDIA)
        comparison.lookup.directory.note_verdict(hit.peer.pair, verdict.kind, verdict.is_match)
        if self._store.moves_objects:
            self._threads.submit(partial(write_verdict, self._store, hit.peer.pair, verdict))
        if self.has_other_pools or not self._store.moves_objects:
            self._for_a_rank.append((hit.peer.pair, verdict))
        self._stats.count("comparisons", label="match" if verdict.is_match else "mismatch")
        log_verdict(hit.peer.id, verdict)
