"""Plans loads: turns a lookup into an answer for vLLM, and the allocation that follows into a load job."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvpool.connector import compat
from kvpool.connector.cache_groups import StoredGroup
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import KVPoolConnectorMetadata
from kvpool.connector.metrics import MissReason
from kvpool.connector.model.content import ContentReader
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.scheduler.cost_model import LoadCostModel
from kvpool.connector.scheduler.lookup import AsyncLookup, RequestLookup, StoreAnswer
from kvpool.connector.scheduler.prefetch import PrefetchManager, PrefetchStatus
from kvpool.connector.scheduler.state import (
    AdmissionState,
    Deferral,
    HitOffer,
    MatchResult,
    Miss,
    PendingPrefetch,
    RequestPhase,
    RequestState,
)
from kvpool.errors import KVPoolError
from kvpool.layout import SKIP
from kvpool.transfer import ChunkBlocks, JobResult, LoadJob
from kvpool.utils.rounding import cdiv
from kvpool.utils.stats import StatsRecorder

STALE_SECONDS = 10.0
"""A lookup made on arrival is made again if the request then queued for this long."""
HANDOVER_POLL_SECONDS = 0.01

BlockTables = Sequence[Sequence[KVCacheBlock]]
"""A request's blocks, by cache group."""


class LoadPlanner:
    """Decides what each waiting request loads, and builds the jobs that load it."""

    def __init__(
        self,
        pool_config: ConnectorConfig,
        model: LoadedModel,
        reader: ContentReader,
        lookups: AsyncLookup,
        jobs: JobTracker,
        stats: StatsRecorder,
    ) -> None:
        self._pool_config, self._chunk_tokens = pool_config, pool_config.cache_groups.chunk_tokens
        self._model, self._reader, self._lookups = model, reader, lookups
        self._jobs, self._stats = jobs, stats
        self.layout: ChunkLayout | None = None
        """None until the workers' handshake. Nothing is looked up before that."""
        self.prefetches = PrefetchManager(pool_config, jobs)
        self.cost_model = LoadCostModel()
        self._loads: list[tuple[str, LoadJob]] = []
        self._layerwise_loads: list[LoadJob] = []

    def start_lookup(self, state: RequestState, local_tokens: int) -> None:
        self.forget_lookup(state.admission)
        if self.layout:
            first, namespace = local_tokens // self._chunk_tokens, self._model.namespace.id
            state.admission.lookup = self._lookups.start(state.request, first, namespace, self.layout)

    def forget_lookup(self, admission: AdmissionState) -> None:
        """Forgets what has been looked up, prefetched or answered for a request that is still waiting."""
        self.prefetches.release(admission)
        if admission.lookup:
            admission.lookup.cancel()
        admission.lookup = admission.answer = admission.first_asked = None

    def match(self, state: RequestState, local_tokens: int) -> MatchResult:
        """Returns what the pool has for a request beyond the `local_tokens` that vLLM's own cache has."""
        admission, now, start = state.admission, time.monotonic(), local_tokens // self._chunk_tokens
        if self._needs_new_lookup(admission, start, now):
            self.start_lookup(state, local_tokens)
        admission.local_tokens = local_tokens
        if admission.first_asked is None:
            admission.first_asked = now
        if compat.skips_external_kv(state.request):
            return Miss(MissReason.SKIPPED)
        if state.no_load:
            return Miss(state.no_load)
        if (lookup := admission.lookup) is None or self._last_boundary(state) <= start:
            return Miss(MissReason.NOT_READY)
        if (answer := lookup.answer) is None:
            is_late = now >= admission.first_asked + self._pool_config.settings.lookup_timeout
            return Miss(MissReason.TIMEOUT) if is_late else Deferral.LOOKUP
        if not (lookup.content and self._reader.adapter_is_as_read(state.request, lookup.content)):
            return Miss(MissReason.ADAPTER)
        hit = self._longest_hit(state, lookup, answer, now)
        return self._secure(state, hit, now) if isinstance(hit, HitOffer) else hit

    def admit(self, state: RequestState, tables: BlockTables, tokens: int) -> None:
        """Follows an allocation in which vLLM wants `tokens` from us: what we offered, or fewer, or none."""
        admission, offer = state.admission, state.admission.offer
        admission.loaded_tokens = tokens
        self._count_lookup(state)
        if not tokens:
            self.prefetches.release(admission)
            return state.move_to(RequestPhase.ADMITTED)
        assert offer is not None, "vLLM allocated for a hit that was never offered"
        job = self._build_load_job(state, offer, tables)
        if offer.layerwise:
            self._layerwise_loads.append(job)
        else:
            self._loads.append((state.request.request_id, job))
        self.cost_model.on_load_started(offer.tier, offer.size, time.monotonic())
        state.move_to(RequestPhase.ADMITTED if offer.layerwise else RequestPhase.LOADING)

    def add_jobs(self, metadata: KVPoolConnectorMetadata) -> None:
        """Hands the new load and prefetch jobs to a step."""
        metadata.loads, self._loads = self._loads, []
        metadata.layerwise_loads, self._layerwise_loads = self._layerwise_loads, []
        self.prefetches.add_jobs(metadata)

    def _needs_new_lookup(self, admission: AdmissionState, start: int, now: float) -> bool:
        if (lookup := admission.lookup) is None or lookup.first > start:
            return True
        answer = lookup.answer if admission.first_asked is None else None
        return answer is not None and now - answer.ended > STALE_SECONDS

    def _last_boundary(self, state: RequestState) -> int:
        """Returns the last chunk boundary that leaves the engine something to compute."""
        computed_anew = max(self._pool_config.cache_groups.lookahead_tokens, 1)
        return max(int(state.request.num_tokens) - computed_anew, 0) // self._chunk_tokens

    def _longest_hit(
        self, state: RequestState, lookup: RequestLookup, answer: StoreAnswer, now: float
    ) -> MatchResult:
        if (found := answer.found) is None:
            return Miss(MissReason.STORE_ERROR)
        local_tokens, limit = state.admission.local_tokens, self._last_boundary(state)
        start = local_tokens // self._chunk_tokens
        end, rest = found.longest(start, limit), MissReason.ABSENT
        handed_over = min(state.options.handover_tokens // self._chunk_tokens, limit)
        if end < handed_over and now < state.arrived + self._pool_config.settings.handover_timeout:
            if now - answer.ended > HANDOVER_POLL_SECONDS:
                self.start_lookup(state, local_tokens)
            return Deferral.HANDOVER
        if self._pool_config.requires_prefetch:
            fits = self.prefetches.longest_hit(lookup.layout, start, end)
            if fits < end:
                end, rest = found.longest(start, fits), MissReason.NOT_PREFETCHED
        if end == start:
            return Miss(rest)
        return HitOffer(
            local_tokens, start, end, found.tier(start, end), lookup.layout.load_bytes(start, end), rest
        )

    def _secure(self, state: RequestState, hit: HitOffer, now: float) -> MatchResult:
        """Declines a hit that is slower than computing it, and prefetches one where the engine needs that."""
        pool_config, tokens = self._pool_config, hit.end * self._chunk_tokens - hit.local_tokens
        may_decline = pool_config.may_decline and not state.admission.prefetch
        if may_decline and not self.cost_model.is_worth_loading(hit.tier, hit.size, tokens, now):
            return Miss(MissReason.DECLINED)
        if not pool_config.uses_prefetch:
            return hit
        match self.prefetches.ensure(state.admission, hit, now):
            case PrefetchStatus.READY:
                return replace(hit, layerwise=pool_config.loads_layerwise)
            case PrefetchStatus.PENDING:
                return Deferral.PREFETCH
            case PrefetchStatus.UNAVAILABLE:
                return Miss(MissReason.NOT_PREFETCHED) if pool_config.requires_prefetch else hit
            case PrefetchStatus.FAILED:
                self._on_failure(state)
                return Miss(MissReason.LOAD_FAILED)

    def _count_lookup(self, state: RequestState) -> None:
        """Counts the tokens that an admitted request could have loaded, and why it does not load them all."""
        if state.is_counted:
            state.is_counted = False
            return
        admission, answer = state.admission, state.admission.answer
        wanted = max(self._last_boundary(state) * self._chunk_tokens - admission.local_tokens, 0)
        if isinstance(answer, HitOffer):
            reason = answer.rest if admission.loaded_tokens else MissReason.UNUSED
        else:
            reason = answer.reason if isinstance(answer, Miss) else MissReason.NOT_READY
        self._stats.count("lookup_tokens", wanted)
        self._stats.count("missed_tokens", wanted - admission.loaded_tokens, reason.value)

    def _build_load_job(self, state: RequestState, offer: HitOffer, tables: BlockTables) -> LoadJob:
        admission = state.admission
        end = cdiv(admission.expected_computed_tokens, self._chunk_tokens)
        if admission.prefetch and admission.prefetch.end != end:
            self.prefetches.release(admission)
        start = admission.prefetch.start if admission.prefetch else offer.start
        if not (chunks := self._chunks_to_load(admission, tables, start, end)):
            if offer.layerwise:
                raise KVPoolError("vLLM allocated blocks for a hit that kvpool has not prefetched.")
            self.prefetches.release(admission)
        prefetch, admission.prefetch = admission.prefetch, None
        job = self._jobs.open(partial(self._on_loaded, state, admission, offer, prefetch))
        return LoadJob(job, chunks, prefetch.job if prefetch else None)

    def _chunks_to_load(
        self, admission: AdmissionState, tables: BlockTables, start: int, end: int
    ) -> Mapping[int, ChunkBlocks]:
        """Returns the chunks and their blocks by cache group, or none if they leave a block unfilled."""
        assert admission.lookup is not None
        tokens, chunks = range(admission.local_tokens, admission.expected_computed_tokens), {}
        for number, chunk_keys in admission.lookup.chunk_keys_to_load(start, end).items():
            span = admission.lookup.layout.requirements[number].chunks(start, end)
            blocks = _target_blocks(
                self._pool_config.cache_groups.by_id[number], tables[number], span, tokens
            )
            if blocks is None:
                return {}
            chunks[number] = ChunkBlocks(chunk_keys, blocks)
        return chunks

    def _on_failure(self, state: RequestState) -> None:
        # The store may go on claiming an object that it cannot deliver, so this request never asks again.
        state.no_load = MissReason.LOAD_FAILED
        self._stats.count("failures", label="load")

    def _on_loaded(
        self,
        state: RequestState,
        admission: AdmissionState,
        offer: HitOffer,
        prefetch: PendingPrefetch | None,
        result: JobResult,
    ) -> None:
        seconds = 0.0 if offer.layerwise else result.seconds
        if prefetch:
            self.prefetches.on_loaded(prefetch)
            seconds += prefetch.result.seconds if prefetch.result else 0
        self.cost_model.on_load_ended(offer.tier, offer.size, seconds, time.monotonic())
        if state.phase is RequestPhase.LOADING and state.admission is admission:
            state.move_to(RequestPhase.ADMITTED if result.ok else RequestPhase.LOAD_FAILED)
        if result.ok:
            self._stats.count("hit_tokens", admission.loaded_tokens, offer.tier)
            self._stats.observe("load_seconds", seconds)
        else:
            self._on_failure(state)
            self._stats.count("missed_tokens", admission.loaded_tokens, MissReason.LOAD_FAILED.value)
            state.is_counted = True


def _target_blocks(
    group: StoredGroup, table: Sequence[KVCacheBlock], chunks: range, tokens: range
) -> NDArray[np.int64] | None:
    """Returns where these chunks' blocks go, or None if they do not cover every block of `tokens`.

    Blocks before those tokens belong to vLLM's own prefix cache, and are never written.
    """
    first, end = tokens.start // group.block_tokens, tokens.stop // group.block_tokens
    if tokens.stop % group.block_tokens or len(table) < end:
        return None
    ids = np.full(chunks.stop * group.blocks_per_chunk, SKIP, np.int64)
    ids[first:end] = [SKIP if block.is_null else block.block_id for block in table[first:end]]
    covered = ids.reshape(-1, group.blocks_per_chunk)[chunks.start :, -group.blocks_per_object :].copy()
    return covered if (covered != SKIP).sum() == (ids != SKIP).sum() else None
