"""Plans loads: turns a lookup into an answer for vLLM, and the allocation that follows into a load job."""

import math
import random
import time
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kvpool.connector import compat
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import KVPoolConnectorMetadata
from kvpool.connector.metrics import MissReason
from kvpool.connector.model.content import ContentReader
from kvpool.connector.request_options import TierKind
from kvpool.connector.scheduler.chunk_keys import UNLIMITED
from kvpool.connector.scheduler.hit_counts import HitCounter
from kvpool.connector.scheduler.hits import HitChooser
from kvpool.connector.scheduler.load_targets import BlockTables, chunks_to_load
from kvpool.connector.scheduler.lookup import AsyncLookup, RequestLookup, StoreAnswer
from kvpool.connector.scheduler.prefetch import PrefetchManager, PrefetchStatus
from kvpool.connector.scheduler.promotions import Promotions
from kvpool.connector.scheduler.shared_loads import SharedLoads
from kvpool.connector.scheduler.state import (
    WAITING,
    AdmissionState,
    Deferral,
    HitLimit,
    HitOffer,
    MatchResult,
    Miss,
    PendingPrefetch,
    RequestPhase,
    RequestState,
)
from kvpool.errors import KVPoolError
from kvpool.namespace.peers import PeerDirectory
from kvpool.store import Store, medium_of
from kvpool.transfer import JobResult, LoadJob
from kvpool.transfer.jobs import STALLED, TOO_SLOW, chunks_before
from kvpool.transfer.prefix import LookupResult
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.rounding import cdiv
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)

STALE_SECONDS = 10.0
"""A lookup made on arrival is made again if the request then queued for this long."""
HANDOVER_POLL_SECONDS = 0.01
MAX_FAILED_FETCHES = 2
"""After its first failed fetch a request may try a shorter hit. After this many it is computed."""


@dataclass(frozen=True)
class _Load:
    """A load job under way."""

    admission: AdmissionState
    lookup: RequestLookup
    hit: HitOffer
    """As far as vLLM has taken it."""
    prefetch: PendingPrefetch | None
    keeps_part: bool
    wanted_tokens: int


class LoadPlanner:
    """Decides what each waiting request loads, and builds the jobs that load it."""

    def __init__(
        self,
        pool_config: ConnectorConfig,
        store: Store,
        threads: PriorityThreadPool,
        reader: ContentReader,
        jobs: JobTracker,
        stats: StatsRecorder,
    ) -> None:
        self._pool_config, self._chunk_tokens = pool_config, pool_config.cache_groups.chunk_tokens
        self._store, self._reader, self._jobs = store, reader, jobs
        self.layout: ChunkLayout | None = None
        """None until the workers' handshake. Nothing is looked up before that."""
        self.directory: PeerDirectory
        """That of the model's present namespace. It is set with the layout."""
        self.lookups = AsyncLookup(store, pool_config, reader, threads, stats)
        self.hits = HitChooser(pool_config, jobs)
        self.counter = HitCounter(stats, self.hits, self._chunk_tokens)
        self.prefetches = PrefetchManager(pool_config, store, jobs)
        self._shared = SharedLoads(pool_config.has_prefix_cache)
        self._promotions = Promotions(store, threads)
        self._loads: list[tuple[str, LoadJob]] = []
        self._layerwise_loads: list[LoadJob] = []
        self._open_loads: dict[int, LoadJob] = {}

    def start_lookup(self, state: RequestState, local_tokens: int) -> None:
        self.forget_lookup(state)
        if self.layout:
            first = local_tokens // self._chunk_tokens
            state.admission.lookup = self.lookups.start(state.request, first, self.directory, self.layout)
            self._promotions.watch(state, state.admission.lookup)

    def forget_lookup(self, state: RequestState) -> None:
        """Forgets what has been looked up, prefetched or answered for a request that is still waiting."""
        admission = state.admission
        self.prefetches.release(admission)
        self.end_fetch(state)
        if admission.lookup:
            admission.lookup.cancel()
        admission.lookup = admission.answer = admission.first_asked = None

    def end_fetch(self, state: RequestState) -> None:
        """Cancels whatever is still being fetched for a request, which no longer needs it."""
        self._shared.forget(state)
        self._promotions.withdraw(state)
        if state.phase is RequestPhase.LOADING and state.admission.load_job is not None:
            self._jobs.cancel(state.admission.load_job)
            state.admission.was_aborted = True

    def match(self, state: RequestState, local_tokens: int, own_tokens: int) -> MatchResult:
        """Returns what the pool has for a request beyond the `local_tokens` that vLLM's own cache has.

        `own_tokens` are those with any partial tail, which vLLM gives up only for a longer hit.
        """
        admission, now, start = state.admission, time.monotonic(), local_tokens // self._chunk_tokens
        admission.own_tokens = own_tokens
        if self._shared.is_waiting(state):
            return Deferral.SHARED_LOAD
        if self._needs_new_lookup(admission, start, now):
            self.start_lookup(state, local_tokens)
        admission.local_tokens, is_first_time = local_tokens, admission.first_asked is None
        if admission.first_asked is None:
            admission.first_asked = now
        if (lookup := admission.lookup) is None:
            return Miss(self._reason_not_to_load(state, start) or MissReason.NOT_READY)
        early = self._miss_without_answer(state, lookup, start)
        # Even so the request's content must be known, to tell whether vLLM's own caches are sound for it.
        awaited = lookup.keys_future if early else lookup.answer_future
        if is_first_time:
            self.lookups.wait_briefly(awaited)
        if not awaited.done():
            since = max(admission.first_asked, lookup.progress.last_answer)
            is_late = now >= since + self._pool_config.settings.lookup_timeout
            return (early or Miss(MissReason.TIMEOUT)) if is_late else Deferral.LOOKUP
        if early or (answer := lookup.answer) is None:
            return early or Miss(MissReason.NOT_READY)
        if not (lookup.content and self._reader.adapter_is_as_read(state.request, lookup.content)):
            return Miss(MissReason.ADAPTER)
        if answer.found is None:
            return Miss(MissReason.STORE_ERROR if lookup.keys and lookup.keys.builder else MissReason.SKIPPED)
        if self._awaits_handover(state, answer, now):
            if now - answer.ended > HANDOVER_POLL_SECONDS:
                self.start_lookup(state, local_tokens)
            return Deferral.HANDOVER
        hit = self._best_hit(state, lookup, answer, local_tokens)
        if isinstance(hit, Miss):
            return hit
        if (tokens := lookup.tokens_at(hit.end)) <= admission.own_tokens:
            return Miss(hit.rest)
        if (whole := range(hit.start, tokens // self._chunk_tokens)) and self._is_audited(state, lookup):
            return Miss(MissReason.AUDITED, audited=whole)
        return self._secure(state, lookup, hit, now)

    def admit(self, state: RequestState, tables: BlockTables, tokens: int) -> None:
        """Follows an allocation in which vLLM wants `tokens` from us: what we offered, or fewer, or none."""
        admission, answer = state.admission, state.admission.answer
        admission.loaded_tokens = tokens
        if not tokens:
            reason = MissReason.UNUSED if isinstance(answer, HitOffer) else MissReason.NOT_READY
            wanted = self._wanted_tokens(state)
            if isinstance(answer, Miss) and answer.is_early and admission.lookup:
                chunks = range(admission.local_tokens // self._chunk_tokens, self._last_boundary(state))
                self.counter.count_when_answered(wanted, admission.lookup, chunks)
            else:
                self.counter.count_miss(wanted, answer.reason if isinstance(answer, Miss) else reason)
            self.prefetches.release(admission)
            self.end_fetch(state)
            return state.move_to(RequestPhase.ADMITTED)
        assert isinstance(answer, HitOffer), "vLLM allocated for a hit that was never offered"
        job = self._build_load_job(state, answer, tables)
        self._open_loads[job.id] = job
        if answer.layerwise:
            self._layerwise_loads.append(job)
        else:
            self._loads.append((state.request.request_id, job))
        state.move_to(RequestPhase.ADMITTED if answer.layerwise else RequestPhase.LOADING)

    def add_jobs(self, metadata: KVPoolConnectorMetadata) -> None:
        """Hands the new load, prefetch and probe jobs to a step."""
        for state in self._promotions.take_answered():
            self._promote_ahead(state)
        self.counter.take_late_answers()
        metadata.loads, self._loads = self._loads, []
        metadata.layerwise_loads, self._layerwise_loads = self._layerwise_loads, []
        self.prefetches.add_jobs(metadata)
        self.hits.add_jobs(metadata)

    def blocks_being_loaded(self) -> set[int]:
        tables = (chunks.blocks for job in self._open_loads.values() for chunks in job.chunks.values())
        return {block for table in tables for block in table.ravel().tolist()}

    # Choosing the hit.

    def _reason_not_to_load(self, state: RequestState, start: int) -> MissReason | None:
        if compat.skips_external_kv(state.request):
            return MissReason.SKIPPED
        return state.no_load or (state.limit.reason if state.limit and state.limit.end <= start else None)

    def _miss_without_answer(self, state: RequestState, lookup: RequestLookup, start: int) -> Miss | None:
        """Returns the miss of a request that would load nothing, whatever the store were to answer."""
        if reason := self._reason_not_to_load(state, start):
            return Miss(reason)
        if (tokens := self._reusable_tokens(state)) <= state.admission.own_tokens:
            return Miss(MissReason.NOT_READY)
        end = cdiv(tokens, self._chunk_tokens)
        if lookup.answer or self.hits.is_worth_awaiting(lookup, self._store.tiers[0], start, end):
            return None
        return Miss(MissReason.DECLINED, is_early=True)

    def _needs_new_lookup(self, admission: AdmissionState, start: int, now: float) -> bool:
        if (lookup := admission.lookup) is None or lookup.first > start:
            return True
        if (answer := lookup.answer) is None:
            return False
        if (hit := answer.unverified) and lookup.directory.is_trusted(hit.peer, hit.kind) is not None:
            return True
        return admission.first_asked is None and now - answer.ended > STALE_SECONDS

    def _is_audited(self, state: RequestState, lookup: RequestLookup) -> bool:
        """Draws a request's lot, which comes out the same each time that vLLM asks."""
        fraction = self._pool_config.settings.audit_fraction if lookup.layout.is_comparable else 0
        return bool(fraction) and random.Random(state.request.request_id).random() < fraction

    def _reusable_tokens(self, state: RequestState) -> int:
        unit = self.layout.tail_unit if self.layout else 0
        return self._pool_config.cache_groups.reusable_tokens(state.request.num_tokens, unit)

    def _last_boundary(self, state: RequestState, most_tokens: int = UNLIMITED) -> int:
        """Returns the last boundary that leaves the engine something to compute, or else a tail's end."""
        tokens, lookup = min(self._reusable_tokens(state), most_tokens), state.admission.lookup
        return lookup.end_within(tokens) if lookup else tokens // self._chunk_tokens

    def _handed_over(self, state: RequestState, most_tokens: int = UNLIMITED) -> int:
        """Returns how many tokens this engine can use of those that a prefill instance has promised."""
        options, unit = state.options, self.layout.tail_unit if self.layout else 0
        if unit and options.handover_namespace not in (None, self.directory.namespace.id.hex()):
            unit = 0  # Only an engine's own namespace is searched for partial tails.
        most = min(self._reusable_tokens(state), most_tokens)
        ends = options.handover_tokens, options.handover_tail
        tails = [end for end in ends if unit and end % unit == 0 and end <= most]
        return max([min(options.handover_tokens, most) // self._chunk_tokens * self._chunk_tokens, *tails])

    def _most_readable(self, state: RequestState) -> int:
        """Returns the token up to which this engine can read what a request's prefill instance saves."""
        options, lookup = state.options, state.admission.lookup
        if not (options.handover_namespace and options.handover_family and lookup and lookup.content):
            return UNLIMITED
        limit = lookup.search(lookup.content).limit_in(options.handover_namespace, options.handover_family)
        if (tokens := limit.end * self._chunk_tokens) < self._handed_over(state):
            log.warning_once(
                "This engine cannot read a prefill instance's KV, so it computes those prompts again: %s. "
                "`kvpool explain` has the details.",
                limit.cause,
            )
        return tokens

    def _in_allowed_tiers(self, state: RequestState, found: LookupResult) -> LookupResult:
        """Returns what was found, less what lies in tiers that a request's `kv_load_tiers` leaves out."""
        if len(allowed := state.options.load_tiers) == len(TierKind):
            return found
        kinds = [TierKind.of(medium_of(self._pool_config.settings, tier)) for tier in found.tier_names]
        numbers = [number for number, kind in enumerate(kinds, 1) if kind in allowed]
        tiers = {group: row * np.isin(row, numbers) for group, row in found.tiers.items()}
        return replace(found, tiers=tiers)

    def _awaits_handover(self, state: RequestState, answer: StoreAnswer, now: float) -> bool:
        admission = state.admission
        most = min(_most_allowed(state, admission.local_tokens), self._most_readable(state))
        promised = self._handed_over(state, most)
        if promised <= admission.own_tokens or state.limit or not (answer.loadable and admission.lookup):
            return False
        end = answer.loadable.longest(
            admission.local_tokens // self._chunk_tokens, self._last_boundary(state)
        )
        if (
            admission.lookup.tokens_at(max(end, answer.unverified.end if answer.unverified else 0))
            >= promised
        ):
            return False
        if now < state.arrived + self._pool_config.settings.handover_timeout:
            return True
        log.fault(
            "A prefill instance's saves have not arrived within handover_timeout, so they are computed."
        )
        return False

    def _best_hit(
        self, state: RequestState, lookup: RequestLookup, answer: StoreAnswer, local_tokens: int
    ) -> HitOffer | Miss:
        """Returns the longest hit that the request may load, that can be promised, and that saves time."""
        start, limit = local_tokens // self._chunk_tokens, self._last_boundary(state)
        assert answer.prefix and answer.loadable
        found = answer.loadable
        end, rest = found.longest(start, limit), MissReason.ABSENT
        if answer.unverified:
            rest = MissReason.UNVERIFIED
        elif state.options.handover_refused or lookup.tokens_at(end) < self._handed_over(state):
            rest = MissReason.HANDOVER
        found = self._in_allowed_tiers(state, found)
        last_allowed = self._last_boundary(state, _most_allowed(state, local_tokens))
        if (allowed := found.longest(start, min(end, last_allowed))) < end:
            end, rest = allowed, MissReason.SKIPPED
        if state.limit and state.limit.end <= end:
            end, rest = state.limit.end, state.limit.reason
        if self._pool_config.requires_prefetch and end > start:
            nearest_end = None if answer.prefix.needs_copies else found.longest(start, end, 1)
            fits = self.prefetches.longest_hit(lookup.layout, start, end, nearest_end)
            if fits < end:
                end, rest = fits, MissReason.NOT_PREFETCHED
        prefetch = state.admission.prefetch
        # What has been asked for already is not judged again, or a changing estimate could waste it.
        return self.hits.choose(lookup, found, local_tokens, end, rest, prefetch.end if prefetch else 0)

    def _secure(self, state: RequestState, lookup: RequestLookup, hit: HitOffer, now: float) -> MatchResult:
        """Waits for another request's load of a hit, or prefetches it where the engine needs that."""
        pool_config, admission = self._pool_config, state.admission
        if self._shared.follow(state, lookup, hit):
            return Deferral.SHARED_LOAD
        self._shared.lead(state, lookup, hit)
        if not pool_config.uses_prefetch:
            return hit
        if (status := self.prefetches.status(admission, hit)) is None:
            plan = self.hits.plan(lookup, hit, pool_config.cache_groups.are_whole)
            on_end = partial(self._on_prefetched, state, lookup, hit)
            status = self.prefetches.start(admission, hit, plan, on_end, now)
        match status:
            case PrefetchStatus.READY:
                return replace(hit, layerwise=pool_config.loads_layerwise)
            case PrefetchStatus.PENDING:
                return Deferral.PREFETCH
            case PrefetchStatus.UNAVAILABLE:
                return Miss(MissReason.NOT_PREFETCHED) if pool_config.requires_prefetch else hit

    def _promote_ahead(self, state: RequestState) -> None:
        """Has the store bring near what a request will load, if it still has to wait for that."""
        lookup = state.admission.lookup
        if state.phase not in WAITING or lookup is None or self._reason_not_to_load(state, lookup.first):
            return
        if lookup.answer and (found := lookup.answer.found):
            hit = self._best_hit(state, lookup, lookup.answer, lookup.first * self._chunk_tokens)
            if isinstance(hit, HitOffer) and hit.tier != found.tier_names[0]:
                self._promotions.start(state, lookup, hit)

    # Loading it.

    def _build_load_job(self, state: RequestState, offer: HitOffer, tables: BlockTables) -> LoadJob:
        admission, lookup = state.admission, state.admission.lookup
        assert lookup is not None
        end = cdiv(admission.expected_computed_tokens, self._chunk_tokens)
        if admission.prefetch and admission.prefetch.end != end:
            self.prefetches.release(admission)
        start = admission.prefetch.start if admission.prefetch else offer.start
        if not (chunks := chunks_to_load(self._pool_config.cache_groups, admission, tables, start, end)):
            if offer.layerwise:
                raise KVPoolError("vLLM allocated blocks for a hit that kvpool has not prefetched.")
            self.prefetches.release(admission)
        prefetch, admission.prefetch = admission.prefetch, None
        taken = replace(offer, end=end, tier_start=min(offer.tier_start, end - 1))
        keeps_part = bool(chunks) and not prefetch and self._pool_config.keeps_partial_loads
        load = _Load(admission, lookup, taken, prefetch, keeps_part, self._wanted_tokens(state))
        admission.load_job = self._jobs.open(partial(self._on_loaded, state, load))
        plan = self.hits.plan(lookup, taken, keeps_part)
        if self._pool_config.requires_prefetch:
            plan = replace(plan, compute_seconds=math.inf)  # To give up would fail the request.
        return LoadJob(admission.load_job, chunks, prefetch.job if prefetch else None, plan)

    # What came of it.

    def _on_prefetched(
        self,
        state: RequestState,
        lookup: RequestLookup,
        hit: HitOffer,
        prefetch: PendingPrefetch,
        result: JobResult,
    ) -> None:
        self.hits.on_fetch_ended(lookup, hit, result)
        if state.admission.prefetch is not prefetch:
            return
        prefetch.seconds = result.seconds
        if not result.ok:
            keeps_part = self._pool_config.cache_groups.are_whole
            prefetch.end = self._end_of_part(lookup, hit, result) if keeps_part else hit.start
            self._on_failure(state, lookup, hit, result, prefetch.end)
        prefetch.is_ready = prefetch.end > hit.start
        if not prefetch.is_ready:
            self.prefetches.release(state.admission)

    def _on_loaded(self, state: RequestState, load: _Load, result: JobResult) -> None:
        del self._open_loads[result.job]
        admission, hit, rest = load.admission, load.hit, load.hit.rest
        seconds = 0.0 if hit.layerwise else result.seconds
        if load.prefetch:
            self.prefetches.on_loaded(load.prefetch)
            seconds += load.prefetch.seconds
        else:
            self.hits.on_fetch_ended(load.lookup, hit, result)
        self._promotions.withdraw(state)
        if admission.was_aborted:
            return self.counter.count_miss(load.wanted_tokens, MissReason.ABORTED)
        if not result.ok:
            end = self._end_of_part(load.lookup, hit, result) if load.keeps_part else hit.start
            rest = self._on_failure(state, load.lookup, hit, result, end)
            admission.loaded_tokens = max(end * self._chunk_tokens - admission.local_tokens, 0)
            compat.correct_prefill_stats(state.request, admission.loaded_tokens)
        if state.phase is RequestPhase.LOADING and state.admission is admission:
            state.move_to(RequestPhase.ADMITTED if admission.loaded_tokens else RequestPhase.LOAD_FAILED)
        # After a load that brought nothing vLLM asks again, and that admission is the one that counts.
        if tokens := admission.loaded_tokens:
            admission.load_seconds = seconds
            self.counter.count_hit(load.wanted_tokens, tokens, hit.tier, seconds, rest)

    def _end_of_part(self, lookup: RequestLookup, hit: HitOffer, result: JobResult) -> int:
        """Returns the boundary up to which every rank has fetched a hit, in a job that ended early."""
        return hit.start + chunks_before(result.unfinished, lookup.chunk_keys(hit.start, hit.end))

    def _on_failure(
        self, state: RequestState, lookup: RequestLookup, hit: HitOffer, result: JobResult, kept_end: int
    ) -> MissReason:
        """Limits a request's later hits after a fetch that ended early, and returns the reason for that.

        The store may go on claiming an object that it cannot deliver, so the request never asks for it again.
        """
        reason = MissReason.DECLINED if result.reason == TOO_SLOW else MissReason.LOAD_FAILED
        if result.reason == STALLED and state.phase in WAITING:
            reason = MissReason.NOT_PREFETCHED
        self.counter.count_failed_fetch(reason)
        failures = state.limit.failures + 1 if state.limit else 1
        if kept_end > hit.start:
            end = kept_end
        elif failures >= MAX_FAILED_FETCHES:
            end = 0
        elif result.lost:
            end = hit.start + chunks_before(result.lost, lookup.chunk_keys(hit.start, hit.end))
        else:
            end = hit.tier_start if hit.tier_start > hit.start else 0
        state.limit = HitLimit(end, reason, failures)
        return reason

    def _wanted_tokens(self, state: RequestState) -> int:
        admission = state.admission
        kept = admission.local_tokens if admission.loaded_tokens else admission.own_tokens
        return max(self._reusable_tokens(state) - kept, 0)


def _most_allowed(state: RequestState, local_tokens: int) -> int:
    """Returns the token up to which a request's `max_load_tokens` lets it load."""
    return UNLIMITED if state.options.load_limit is None else local_tokens + state.options.load_limit
