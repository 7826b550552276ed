"""Hits, on the scheduler's side: from a lookup to an offer, and from an allocation to a load job."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvpool.connector import compat
from kvpool.connector.cache_groups import StoredGroup
from kvpool.connector.scheduler.context import Context
from kvpool.connector.scheduler.cost_model import LoadCostModel
from kvpool.connector.scheduler.lookup import AsyncLookup
from kvpool.connector.scheduler.prefetch import PrefetchManager, PrefetchStatus, chunk_keys_to_load
from kvpool.connector.scheduler.state import AdmissionState, HitOffer, PendingPrefetch, RequestState
from kvpool.errors import KVPoolError
from kvpool.layout import SKIP
from kvpool.transfer import ChunkBlocks, JobResult, LoadJob

STALE_SECONDS = 10.0
"""A lookup made on arrival is made again if the request then queued for this long."""
HANDOVER_POLL_SECONDS = 0.01


class LoadPlanner:
    def __init__(self, context: Context, lookups: AsyncLookup) -> None:
        self._context, self._lookups = context, lookups
        self._plan, self._chunk = context.plan, context.plan.geometry.chunk_tokens
        self.holds = PrefetchManager(context)
        self.pace = LoadCostModel()

    def look_up(self, tracked: RequestState, attempt: AdmissionState, local_tokens: int) -> None:
        self.drop(attempt)
        if namespace := self._context.namespace:
            first = local_tokens // self._chunk
            attempt.lookup = self._lookups.start(tracked.request, first, namespace.id, self._context.needs)

    def drop(self, attempt: AdmissionState) -> None:
        """Forgets what has been looked up or held."""
        self.holds.release(attempt)
        if attempt.lookup:
            attempt.lookup.cancelled = True
        attempt.lookup = attempt.offer = attempt.asked = None

    def settle(self, tracked: RequestState, attempt: AdmissionState, local_tokens: int) -> bool:
        """Sets the attempt's offer or the reason for its miss. False if that needs more time."""
        now, start, limit = time.monotonic(), local_tokens // self._chunk, self._limit(tracked)
        old = attempt.lookup
        if (
            old is None
            or old.first > start
            or (attempt.asked is None and now - (old.ended or now) > STALE_SECONDS)
        ):
            self.look_up(tracked, attempt, local_tokens)
        attempt.offer, attempt.local_tokens = None, local_tokens
        if attempt.asked is None:
            attempt.asked = now
        lookup = attempt.lookup
        no_load = "skipped" if compat.skips_external_kv(tracked.request) else tracked.no_load
        if lookup is None or no_load or limit <= start:
            attempt.miss = no_load or "not_ready"
            return True
        if lookup.ended is None:
            attempt.miss = "timeout"
            return now >= attempt.asked + self._plan.settings.lookup_timeout
        if not (lookup.content and self._context.reader.adapter_is_as_read(tracked.request, lookup.content)):
            attempt.miss = "adapter"
            return True
        if lookup.found is None:
            attempt.miss = "store_error"
            return True
        end, attempt.miss = lookup.found.longest(start, limit), "absent"
        expected = min(tracked.handover_tokens // self._chunk, limit)
        if end < expected and now < tracked.arrived + self._plan.settings.handover_timeout:
            if now - lookup.ended > HANDOVER_POLL_SECONDS:
                self.look_up(tracked, attempt, local_tokens)
            return False
        if end > start and self._plan.must_hold and (fits := self.holds.longest(start, end)) < end:
            end, attempt.miss = lookup.found.longest(start, fits), "not_held"
        if end == start:
            return True
        offer = HitOffer(local_tokens, start, end, lookup.found.tier(start, end))
        return self._offer(tracked, attempt, offer, now)

    def admit(
        self,
        tracked: RequestState,
        attempt: AdmissionState,
        tables: Sequence[Sequence[KVCacheBlock]],
        tokens: int,
    ) -> None:
        """vLLM has allocated blocks, and wants `tokens` from us: what we offered, or fewer, or none."""
        stats, offer = self._context.stats, attempt.offer
        wanted = max(self._limit(tracked) * self._chunk - attempt.local_tokens, 0)
        if not tracked.counted:
            stats.count("lookup_tokens", wanted)
            stats.count("missed_tokens", wanted - tokens, "unused" if offer and not tokens else attempt.miss)
        tracked.counted = False
        if not tokens:
            self.holds.release(attempt)
            return
        assert offer is not None, "vLLM allocated for a hit that was never offered"
        last = offer.local_tokens + tokens
        end = -(-last // self._chunk)
        if attempt.hold and attempt.hold.end != end:
            self.holds.release(attempt)
        hold, attempt.hold = attempt.hold, None
        start = hold.start if hold else offer.start
        chunks: dict[int, ChunkBlocks] = {}
        for number, chunk_keys in chunk_keys_to_load(self._context, attempt, start, end).items():
            group, span = self._plan.geometry.groups[number], self._context.needs[number].chunks(start, end)
            blocks = _targets(group, tables[number], span, offer.local_tokens, last)
            if blocks is None:
                if offer.layerwise:
                    raise KVPoolError("vLLM allocated blocks for a hit that kvpool holds no bytes for.")
                chunks = {}
                break
            chunks[number] = ChunkBlocks(chunk_keys, blocks)
        job = self._context.ledger.open(partial(self._loaded, tracked, offer, tokens, hold))
        load = LoadJob(job, chunks, hold.job if hold and chunks else None)
        if hold and not chunks:
            self._context.jobs.releases.append(hold.job)
        if offer.layerwise:
            self._context.jobs.layerwise_loads.append(load)
        else:
            self._context.jobs.loads.append((tracked.request.request_id, load))
        self.pace.loading(offer.tier, self._context.load_bytes(offer.start, offer.end), time.monotonic())

    def _limit(self, tracked: RequestState) -> int:
        """The last chunk boundary that leaves the engine something to compute."""
        computed_anew = max(self._plan.geometry.lookahead_tokens, 1)
        return max(int(tracked.request.num_tokens) - computed_anew, 0) // self._chunk

    def _offer(self, tracked: RequestState, attempt: AdmissionState, offer: HitOffer, now: float) -> bool:
        if self._plan.may_decline and not attempt.hold:
            size, tokens = (
                self._context.load_bytes(offer.start, offer.end),
                offer.end * self._chunk - offer.local_tokens,
            )
            if not self.pace.worth_loading(offer.tier, size, tokens, now):
                attempt.miss = "declined"
                return True
        held = (
            self.holds.secure(attempt, offer.start, offer.end, now) if self._plan.holds else PrefetchStatus.NO
        )
        if held is PrefetchStatus.FAILED:
            self._failed(tracked)
            attempt.miss = "load_failed"
        elif held is PrefetchStatus.NO and self._plan.must_hold:
            attempt.miss = "not_held"
        elif held is not PrefetchStatus.NOT_YET:
            attempt.offer = replace(
                offer, layerwise=held is PrefetchStatus.YES and self._plan.loads_layerwise
            )
        return held is not PrefetchStatus.NOT_YET

    def _failed(self, tracked: RequestState) -> None:
        # The store may go on claiming an object that it cannot deliver, so this request never asks again.
        tracked.no_load = "load_failed"
        self._context.stats.count("failures", label="load")

    def _loaded(
        self,
        tracked: RequestState,
        offer: HitOffer,
        tokens: int,
        hold: PendingPrefetch | None,
        report: JobResult,
    ) -> None:
        stats = self._context.stats
        if hold:
            self.holds.used -= hold.size
        seconds = (hold.seconds if hold else 0) + (0 if offer.layerwise else report.seconds)
        self.pace.loaded(
            offer.tier, self._context.load_bytes(offer.start, offer.end), seconds, time.monotonic()
        )
        if not report.ok:
            self._failed(tracked)
            stats.count("missed_tokens", tokens, "load_failed")
            tracked.counted = True
            return
        stats.count("hit_tokens", tokens, offer.tier)
        stats.observe("load_seconds", seconds)


def _targets(
    group: StoredGroup, table: Sequence[KVCacheBlock], chunks: range, local_tokens: int, last_token: int
) -> NDArray[np.int64] | None:
    """Where these chunks' blocks go, or None if vLLM expects a block filled that they do not cover.

    Blocks before `local_tokens` belong to the engine's own prefix cache, and are never written.
    """
    first, end = local_tokens // group.block_tokens, last_token // group.block_tokens
    if last_token % group.block_tokens or len(table) < end:
        return None
    ids = np.full(chunks.stop * group.blocks_per_chunk, SKIP, np.int64)
    ids[first:end] = [SKIP if block.is_null else block.block_id for block in table[first:end]]
    covered = ids.reshape(-1, group.blocks_per_chunk)[chunks.start :, -group.blocks_per_object :].copy()
    return covered if (covered != SKIP).sum() == (ids != SKIP).sum() else None
