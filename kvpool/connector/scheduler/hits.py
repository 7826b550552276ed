"""Chooses how much of a stored prefix to load: as far as each tier is quicker than computing."""

import math
import time
from dataclasses import replace
from functools import partial

from kvpool.connector.config import ConnectorConfig
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import KVPoolConnectorMetadata
from kvpool.connector.metrics import MissReason
from kvpool.connector.scheduler import cost_model
from kvpool.connector.scheduler.cost_model import LoadCostModel
from kvpool.connector.scheduler.lookup import RequestLookup
from kvpool.connector.scheduler.state import HitOffer, Miss
from kvpool.store import MEMORY_TIER
from kvpool.transfer import FetchPlan, JobResult, PrefetchJob
from kvpool.transfer.prefix import ANY_TIER, LookupResult

PROBE_COMPUTE_SECONDS = 0.5
"""A probe fetches at most as many chunks as the engine computes in this time."""


class HitChooser:
    """Turns what a lookup has found into the hit that is worth loading, and probes the tiers that are not."""

    def __init__(self, pool_config: ConnectorConfig, jobs: JobTracker) -> None:
        self._pool_config, self._chunk_tokens = pool_config, pool_config.cache_groups.chunk_tokens
        self._jobs = jobs
        self.cost_model = LoadCostModel()
        self._last_probe: dict[str, float] = {}
        """By tier."""
        self._probes: list[PrefetchJob] = []
        self._trial: RequestLookup | None = None
        """That of the request which last computed a part of its hit, so that a prefill could be timed."""
        self._last_trial = -math.inf
        self._bytes_fetched = 0

    def choose(
        self,
        lookup: RequestLookup,
        found: LookupResult,
        local_tokens: int,
        limit: int,
        rest: MissReason,
        accepted: int,
    ) -> HitOffer | Miss:
        """Returns the hit, which ends at chunk `limit` or before. One that ends by `accepted` is not judged.

        `rest` is the reason to give for the tokens past `limit`.
        """
        start = local_tokens // self._chunk_tokens
        chosen: HitOffer | None = None
        for number, tier in enumerate(found.tier_names, 1):
            tier_start = chosen.end if chosen else start
            end = found.longest(start, limit, number if number < len(found.tier_names) else ANY_TIER)
            if end <= tier_start:
                continue
            hit = HitOffer(
                local_tokens, start, end, tier, tier_start, lookup.layout.load_bytes(start, end), rest
            )
            if end > accepted and not self._accepts(lookup, hit):
                return replace(chosen, rest=MissReason.DECLINED) if chosen else Miss(MissReason.DECLINED)
            if end > accepted and (trial := self._trial_chunks(lookup, hit)):
                end -= trial
                return self.choose(lookup, found, local_tokens, end, MissReason.DECLINED, accepted=end)
            chosen = hit
        return chosen or Miss(rest)

    def is_worth_awaiting(self, lookup: RequestLookup, tier: str, start: int, end: int) -> bool:
        """Returns False if even a hit on all these chunks in the nearest `tier` would be declined."""
        if not self._pool_config.may_decline or self._pool_config.direct or tier == MEMORY_TIER:
            return True
        groups, required = self._pool_config.cache_groups.by_id, lookup.layout.requirements
        blocks = sum(
            len(required[n].chunks(start, end)) * each.blocks_per_object for n, each in groups.items()
        )
        size, tokens = lookup.layout.load_bytes(start, end), (end - start) * self._chunk_tokens
        return self.cost_model.may_be_worth_loading(tier, size, blocks, tokens)

    def on_not_awaited(self, lookup: RequestLookup, tier: str, start: int, end: int) -> None:
        """Hears of a hit that was found after its request went ahead, and probes it if that is due."""
        if self._is_probe_due(tier):
            self._probe(lookup, HitOffer(0, start, end, tier, start, 0, MissReason.DECLINED))

    def plan(self, lookup: RequestLookup, hit: HitOffer, keeps_part: bool) -> FetchPlan:
        """Returns how the ranks fetch a hit."""
        nearer = {
            group: max(hit.tier_start - required.chunks(hit.start, hit.end).start, 0)
            for group, required in lookup.layout.requirements.items()
        }
        seconds = (
            self.cost_model.compute_seconds(self._tier_tokens(hit)) if self._is_judged(hit) else math.inf
        )
        origins = lookup.origins(hit.start, hit.end)
        return FetchPlan(hit.tier, nearer, seconds, keeps_part, origins, self._bytes_fetched)

    def on_fetch_ended(self, lookup: RequestLookup, hit: HitOffer, result: JobResult) -> None:
        self._bytes_fetched += lookup.layout.load_bytes(hit.start, hit.end)
        if self._is_judged(hit):
            self.cost_model.on_fetch_ended(hit.tier, _tier_bytes(lookup, hit), result)

    def add_jobs(self, metadata: KVPoolConnectorMetadata) -> None:
        metadata.prefetches += self._probes
        self._probes = []

    def _is_judged(self, hit: HitOffer) -> bool:
        # No engine computes KV faster than it is copied from its own machine's memory.
        return self._pool_config.may_decline and hit.tier != MEMORY_TIER

    def _tier_tokens(self, hit: HitOffer) -> int:
        return (hit.end - hit.tier_start) * self._chunk_tokens

    def _accepts(self, lookup: RequestLookup, hit: HitOffer) -> bool:
        """Returns whether to load a hit's farthest tier. If not, it has that tier probed now and then."""
        size, tokens = _tier_bytes(lookup, hit), self._tier_tokens(hit)
        if not self._is_judged(hit) or self.cost_model.is_worth_loading(hit.tier, size, tokens):
            return True
        if not self._is_probe_due(hit.tier):
            return False
        if self._pool_config.direct:
            return True  # A direct store can fetch only into blocks, so the load itself is the probe.
        self._probe(lookup, hit)
        return False

    def _is_probe_due(self, tier: str) -> bool:
        """Returns whether to probe a tier, and if so takes that as done."""
        if (
            is_due := (now := time.monotonic())
            >= self._last_probe.get(tier, -math.inf) + cost_model.PROBE_SECONDS
        ):
            self._last_probe[tier] = now
        return is_due

    def _trial_chunks(self, lookup: RequestLookup, hit: HitOffer) -> int:
        """Returns how many of a hit's last chunks to compute, to time a prefill. One hit of a burst does."""
        tokens = self.cost_model.trial_tokens(hit.tier, _tier_bytes(lookup, hit), self._tier_tokens(hit))
        if tokens < self._chunk_tokens:
            return 0
        if (now := time.monotonic()) >= self._last_trial + cost_model.PROBE_SECONDS:
            self._trial, self._last_trial = lookup, now
        return tokens // self._chunk_tokens if lookup is self._trial else 0

    def _probe(self, lookup: RequestLookup, hit: HitOffer) -> None:
        """Has the ranks time a fetch of the hit's last chunks. No request waits for it."""
        chunks = hit.end - hit.tier_start
        seconds = self.cost_model.compute_seconds(self._tier_tokens(hit))
        if seconds > PROBE_COMPUTE_SECONDS:
            chunks = math.ceil(chunks * PROBE_COMPUTE_SECONDS / seconds)
        probed = replace(hit, start=hit.end - chunks, tier_start=hit.end - chunks)
        job = self._jobs.open(partial(self.on_fetch_ended, lookup, probed))
        plan = self.plan(lookup, probed, keeps_part=True)
        self._probes.append(PrefetchJob(job, lookup.chunk_keys_to_load(probed.start, hit.end), plan, True))


def _tier_bytes(lookup: RequestLookup, hit: HitOffer) -> int:
    return lookup.layout.load_bytes(hit.tier_start, hit.end)
