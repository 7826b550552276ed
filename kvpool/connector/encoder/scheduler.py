"""The scheduler's side of the encoder cache: it turns requests into claims, and each step into jobs.

A method that serves one of vLLM's hooks has that hook's name. Every method but `_find` runs on the
scheduler's thread. The lookup threads talk to the store, and read adapters and media.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.multimodal.utils import get_mm_features_in_window
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvpool.config import Settings
from kvpool.connector import compat
from kvpool.connector.base import LOOKUP_THREADS
from kvpool.connector.encoder import storage
from kvpool.connector.encoder.config import encoder_namespace, encoder_ranks
from kvpool.connector.encoder.lifecycle import (
    ENDS,
    EncodingClaim,
    EncodingTransfer,
    TransferLifecycle,
    TransferState,
)
from kvpool.connector.encoder.metadata import (
    EncoderConnectorMetadata,
    EncoderWorkerMetadata,
    FindEncodingJob,
    SaveEncodingJob,
)
from kvpool.connector.encoder.state import EncoderRequestState, MediaItem
from kvpool.connector.handshake import check_store_is_shared, log_warnings
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import AdapterUse, KVPoolHandshakeMetadata
from kvpool.connector.model.content import ContentReader
from kvpool.connector.model.engine_caches import EngineCaches
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.model.worker_calls import CallEffect
from kvpool.connector.request_options import RequestOptions
from kvpool.errors import StoreError
from kvpool.keys import ChunkKey
from kvpool.namespace.registry import NamespacePublisher
from kvpool.store import Role, StoreContext, open_store
from kvpool.transfer import JobResult
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.released_paths import keep_released_names
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import CompletionQueue, PriorityThreadPool, completed

log = RateLimitedLogger(__name__)


class _EncodingLookup(NamedTuple):
    """What a lookup thread has found of one encoding."""

    transfer: EncodingTransfer
    manifest: storage.EncodingManifest | None = None
    failed: bool = False
    needs_a_rank: bool = False
    """The store has its manifest, and this client cannot read objects."""


class EncoderScheduler:
    """Defers each request until its encodings are prefetched or will not come, and plans what to save."""

    cached_rows: Callable[[Request, int], int | None] = staticmethod(lambda request, index: None)
    """What the engine's own encoder cache has of an item."""

    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        stats: StatsRecorder,
        workers: Sequence[KVPoolHandshakeMetadata],
    ) -> None:
        self._settings, self._stats = settings, stats
        transfer, lora = config.ec_transfer_config, config.lora_config
        self._produces, self._consumes = transfer.is_ec_producer, transfer.is_ec_consumer
        lookahead = max(config.num_lookahead_tokens + 1, compat.prefill_lookahead_tokens(config))
        self._step_tokens = config.scheduler_config.max_num_batched_tokens + lookahead
        self.model = LoadedModel(config, encoder_ranks(config), self)
        self.model.start(encoder_namespace(config, settings, workers))
        self.store = open_store(
            StoreContext(settings, Role.LOOKUP, stats, ranks=config.parallel_config.world_size)
        )
        self._threads = PriorityThreadPool("encoder-lookup", LOOKUP_THREADS)
        adapters_matter = bool(lora and lora.enable_tower_connector_lora)
        self._reader = ContentReader(config, settings, self.model, self._threads, adapters_matter)
        self.inspector = self._reader.media.inspector
        self._engine_caches = EngineCaches(self.model, self._reader)
        self._publisher = NamespacePublisher(self.store, self._threads.submit)
        self._lookups: CompletionQueue[_EncodingLookup] = CompletionQueue()
        self.jobs = JobTracker(encoder_ranks(config))
        self.lifecycle = TransferLifecycle(settings, self.jobs, stats)
        self.requests: dict[str, EncoderRequestState] = {}
        self._admitted: EncoderRequestState | None = None
        self._steps = 0
        self._next_step = EncoderConnectorMetadata()
        self._manifests: dict[int, storage.EncodingManifest] = {}
        self._saving: set[ChunkKey] = set()
        self._has_deferred_for_doubt = False
        self._failed: set[str] = set()
        info = self.store.info()
        pools = {each.pool_id or info.place: each.rank for each in sorted(workers, key=lambda w: -w.rank)}
        self._savers = frozenset({0, *pools.values()})
        # A lookup sees one pool, and speaks for the others because this engine saves into them all.
        if self._produces and info.place in pools:
            log_warnings(info)
        else:
            check_store_is_shared(settings, info, workers)
        log.info(
            "kvpool encoder cache: namespace %s, in %s.", self.model.namespace.id.hex(), info.description
        )

    def on_new_request(self, request: Request) -> EncoderRequestState:
        """Starts the lookups, so that they overlap the request's time in the queue."""
        known, now = self._reader.known(request), time.monotonic()
        content = completed(known) if known else self._reader.read(request)
        options = RequestOptions.of(request)
        state = EncoderRequestState(request, content, options, now + self._settings.job_timeout)
        self.requests[request.request_id] = state
        state.catch_up(self.inspector)
        if state.content and self._consumes:
            for item in state.items.values():
                self._claim(state, item, now)
            self._look_up(now)
        self._publisher.refresh(self.model.namespace, now)
        return state

    def ensure_cache_available(self, request: Request, computed: int) -> bool:
        """Returns whether each item that the request's next step can use is prefetched, or will not be."""
        state = self._admitted = self.requests.get(request.request_id) or self.on_new_request(request)
        features, now = request.mm_features, time.monotonic()
        first, end = get_mm_features_in_window(features, computed, computed + self._step_tokens)
        if first == len(features) and not state.claims:
            return True
        self._take_lookups()
        state.catch_up(self.inspector)
        self._has_deferred_for_doubt |= self.model.in_doubt
        if self.model.in_doubt or (state.content is None and now < state.reading_deadline):
            return False
        for item in [item for item in state.claims if item.last < first or not item.shareable]:
            self.lifecycle.drop(state.claims.pop(item))
        if not self._consumes:
            return True
        # The prefetch timeout runs only while vLLM tries to schedule the request, not while it is queued.
        at_front, state.last_step = state.last_step >= self._steps - 1, self._steps
        needed = dict.fromkeys(state.places[first:end])
        # What the step after it can reach is loaded too, but not waited for.
        ahead = get_mm_features_in_window(features, computed, computed + 2 * self._step_tokens)[1]
        settled, evicts = True, False
        for item in dict.fromkeys(state.places[first:ahead]):
            claim = self._claim(state, item, now, even_if_cached=evicts and item in needed)
            evicts |= self.cached_rows(request, item.last) is None
            if claim:
                self.lifecycle.advance(claim, now, urgent=at_front and item in needed)
            if claim and item in needed:
                claim = self._last_chance(state, item, now) or claim
                settled &= claim.state is TransferState.READY or claim.state in ENDS
        if settled and any(self._cannot_be_supplied(state, item) for item in needed):
            self._failed.add(request.request_id)
            return False
        return settled

    def take_unavailable_requests(self) -> set[str]:
        """Returns the requests that vLLM must fail, where it would not notice that itself."""
        failed, self._failed = self._failed & self.requests.keys(), set()
        return failed

    def has_cache_item(self, identifier: str) -> bool:
        """Returns whether an item is prefetched. vLLM asks for the request that it last tried to admit."""
        state = self._admitted
        claim = state.claims.get(state.items[identifier]) if state else None
        if claim and claim.end and not claim.can_encode:
            self._stats.count("misses", label=claim.end.value)
            log.fault("A request fails: it has no media, and its encoding's transfer is %s.", claim.end.value)
        return claim is not None and claim.state is TransferState.READY

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        """Ends the claim on an item, which vLLM now either takes from us or encodes itself."""
        state = self.requests[request.request_id]
        item = state.places[index]
        self._engine_caches.record(request, state.content, [index])
        if (claim := state.claims.pop(item, None)) is None:
            return
        if claim.state is TransferState.READY and claim.transfer.prefetch_job is not None:
            self._next_step.loads[item.identifier] = claim.transfer.prefetch_job
            item.pooled = True
        else:
            self._stats.count("misses", label=(claim.end or TransferState.CANCELLED).value)
        self.lifecycle.drop(claim)

    def build_connector_meta(self, output: SchedulerOutput) -> EncoderConnectorMetadata:
        self._admitted = None
        self._steps += 1
        self._look_up(time.monotonic())
        if self._produces and self.requests:
            for request_id, tokens in output.num_scheduled_tokens.items():
                if state := self.requests.get(request_id):
                    self._offer(state, tokens)
        jobs, self._next_step = self._next_step, EncoderConnectorMetadata()
        jobs.step, jobs.model_check = (
            self._steps,
            self.model.take_check(self._steps, self._has_deferred_for_doubt),
        )
        self._has_deferred_for_doubt = False
        for identifier in output.free_encoder_mm_hashes:
            jobs.loads.pop(identifier, None)  # Its request was preempted, and nothing would free it again.
        self._stats.count("hits", len(jobs.loads))
        jobs.releases, jobs.prefetches = self.lifecycle.take_jobs()
        jobs.record, jobs.savers = self._publisher.take_for_a_rank(), self._savers
        return jobs

    def update_connector_output(self, reported: EncoderWorkerMetadata) -> None:
        self._manifests |= reported.manifests
        self.jobs.record_all(reported.results)
        self.model.on_reports(reported.models)

    def request_finished(self, request: Request) -> None:
        if state := self.requests.pop(request.request_id, None):
            for claim in state.claims.values():
                self.lifecycle.drop(claim)

    def reset(self) -> None:
        """Cancels all transfers and has the weights checked, since vLLM has emptied its encoder cache."""
        self.model.doubt()
        self._cancel_transfers()

    def on_weights_checked(self, have_changed: bool) -> None:
        if have_changed:
            self._cancel_transfers()

    def on_adapter_loaded(self, adapter_id: int, identity: str | None) -> None:
        for state in self.requests.values():
            adapter = self._reader.adapter_of(state.request)
            if adapter and adapter.lora_int_id == adapter_id and state.content:
                self._engine_caches.record(state.request, state.content)

    def on_step_failed(self) -> None:
        """Does nothing: an encoder that fails leaves no encoding to save."""

    def on_cache_emptied(self, effect: CallEffect, cache_manager: KVCacheManager | None) -> None:
        if effect is CallEffect.EMPTIES_ENCODER_CACHE:
            self._engine_caches.forget_encodings()

    def shutdown(self) -> None:
        self._threads.close()
        self.store.close()

    def _cannot_be_supplied(self, state: EncoderRequestState, item: MediaItem) -> bool:
        request = state.request
        if item.can_encode or not self.inspector.would_end_the_engine(request.mm_features[item.last]):
            return False
        return self.cached_rows(request, item.last) is None and not self.has_cache_item(item.identifier)

    def _cancel_transfers(self) -> None:
        self.lifecycle.clear()
        for state in self.requests.values():
            state.claims.clear()

    def _chunk_key(self, state: EncoderRequestState, item: MediaItem) -> ChunkKey | None:
        """Returns the item's key, or None if the item must not use the pool."""
        request, content = state.request, state.content
        if not (content and item.shareable and self._reader.adapter_is_as_read(request, content)):
            return None
        is_read = item.last < len(content.media)  # A streaming session gains items later.
        name = (
            content.media[item.last]
            if is_read
            else self._reader.media.trusted(request.mm_features[item.last])
        )
        if name is None or content.adapter is None:
            return None
        salt = content.adapter.encode()
        return storage.encoding_chunk_key(self.model.namespace.id, name, item.modality, item.rows, salt)

    def _claim(
        self, state: EncoderRequestState, item: MediaItem, now: float, even_if_cached: bool = False
    ) -> EncodingClaim | None:
        """Returns the request's claim on an item, unless the engine has the item or the pool cannot.

        `even_if_cached` is for an item that vLLM may evict in this very step, to fit an earlier one.
        """
        request = state.request
        cached = self.cached_rows(request, item.last) is not None
        # An item that came without its media can only be loaded, whatever the request asks.
        if (cached and not even_if_cached) or (state.options.skip_load and item.can_encode):
            if claim := state.claims.pop(item, None):
                self.lifecycle.drop(claim)
        elif item not in state.claims and (chunk_key := self._chunk_key(state, item)):
            # An instance that encodes for itself expects a producer only if the request speaks of one.
            expected = not self._produces or not item.can_encode or bool(request.ec_transfer_params)
            is_shared = state.may_save(item) and "private" not in self.model.namespace.facts
            waits = expected and is_shared and not cached
            state.claims[item] = self.lifecycle.claim(
                chunk_key, item.rows, now, waits=waits, can_encode=item.can_encode
            )
        return state.claims.get(item)

    def _last_chance(self, state: EncoderRequestState, item: MediaItem, now: float) -> EncodingClaim | None:
        """Claims an item once more for a request that would fail: its claim may have ended long ago."""
        claim = state.claims[item]
        if not claim.end or item.can_encode or item.retried:
            return None
        item.retried = True
        claim = self.lifecycle.claim(claim.transfer.chunk_key, item.rows, now, waits=False, can_encode=False)
        state.claims[item] = claim
        return claim

    def _offer(self, state: EncoderRequestState, tokens: int) -> None:
        """Saves what this step uses, even if it was encoded earlier: the pool may have lost it since."""
        request, start = state.request, state.request.num_computed_tokens
        first, end = get_mm_features_in_window(request.mm_features, start, start + tokens)
        for item in state.places[first:end]:
            if item.pooled or self.cached_rows(request, item.last) != item.rows:
                continue
            item.pooled = True
            self._engine_caches.record(request, state.content, [item.last])
            if self.model.in_doubt or not self._engine_caches.encoding_is_sound(item.identifier):
                continue
            chunk_key = self._chunk_key(state, item) if state.may_save(item) else None
            if chunk_key and chunk_key not in self._saving and item.identifier not in self._next_step.loads:
                self._saving.add(chunk_key)
                job = self.jobs.open(partial(self._saved, chunk_key))
                self._next_step.saves.append(
                    SaveEncodingJob(job, item.identifier, chunk_key, item.rows, self._adapter_use(state))
                )

    def _adapter_use(self, state: EncoderRequestState) -> AdapterUse | None:
        adapter, identity = (
            self._reader.adapter_of(state.request),
            state.content and state.content.adapter,
        )
        return AdapterUse(adapter.lora_int_id, identity, self._steps) if adapter and identity else None

    def _saved(self, chunk_key: ChunkKey, result: JobResult) -> None:
        self._saving.remove(chunk_key)
        if result.ok:
            self._stats.count("saves")
            self._stats.observe("save_seconds", result.seconds)
        elif not result.reason:
            self._stats.count("failures", label="save")

    def _take_lookups(self) -> None:
        """Passes the lookups that have ended to the lifecycle, or to a rank where only a rank can read."""
        for lookup in self._lookups.take():
            if lookup.needs_a_rank:
                job = self.jobs.open(partial(self._on_rank_answer, lookup.transfer))
                self._next_step.finds.append(
                    FindEncodingJob(job, lookup.transfer.chunk_key, lookup.transfer.rows)
                )
            else:
                self.lifecycle.looked_up(lookup.transfer, lookup.manifest, time.monotonic(), lookup.failed)

    def _look_up(self, now: float) -> None:
        self._take_lookups()
        for transfer in self.lifecycle.take_lookups(now):
            self._lookups.watch(self._threads.submit(partial(self._find, transfer)))

    def _find(self, transfer: EncodingTransfer) -> _EncodingLookup:
        """Looks an encoding up. It runs on a lookup thread."""
        if transfer.state is not TransferState.WAITING:
            return _EncodingLookup(transfer)
        try:
            if self.store.moves_objects:
                return _EncodingLookup(transfer, storage.find(self.store, transfer.chunk_key, transfer.rows))
            is_there = any(self.store.exists([storage.manifest_key(transfer.chunk_key)]))
            return _EncodingLookup(transfer, needs_a_rank=is_there)
        except Exception as error:  # Whatever goes wrong, the transfer must hear that its lookup has ended.
            self._stats.count("failures", label="lookup")
            unexpected = not isinstance(error, StoreError)
            log.fault("A kvpool lookup of an encoding failed: %s", error, exc_info=unexpected)
            return _EncodingLookup(transfer, failed=True)

    def _on_rank_answer(self, transfer: EncodingTransfer, result: JobResult) -> None:
        if not result.ok:
            self._stats.count("failures", label="lookup")
        self.lifecycle.looked_up(
            transfer, self._manifests.pop(result.job, None), time.monotonic(), not result.ok
        )


keep_released_names(__name__)
