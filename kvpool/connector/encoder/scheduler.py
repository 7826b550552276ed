"""The scheduler's side of the encoder cache: it turns requests into claims, and each step into jobs.

Every method runs on the scheduler's thread, except those that say otherwise. The lookup threads talk to the
store and read adapters and media, and hand their results back through a deque.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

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
from kvpool.connector.handshake import check_one_pool
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import AdapterUse, KVPoolHandshakeMetadata
from kvpool.connector.model.content import ContentReader, RequestContent
from kvpool.connector.model.engine_caches import EngineCaches
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.model.worker_calls import CallEffect
from kvpool.errors import StoreError
from kvpool.keys import ChunkKey
from kvpool.namespace.registry import NamespacePublisher
from kvpool.store import Role, StoreContext, open_store
from kvpool.transfer import JobResult
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)


class EncoderScheduler:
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
        self._lane = PriorityThreadPool("encoder-lookup", LOOKUP_THREADS)
        adapters_matter = bool(lora and lora.enable_tower_connector_lora)
        self._reader = ContentReader(config, settings, self.model, self._lane, adapters_matter)
        self.inspector = self._reader.media.inspector
        self._engine_caches = EngineCaches(self.model, self._reader)
        self._recorder = NamespacePublisher(self.store, self._lane.submit)
        self._results: deque[Callable[[], None]] = deque()
        self.ledger = JobTracker(encoder_ranks(config))
        self.lifecycle = TransferLifecycle(settings, self.ledger, stats)
        self.requests: dict[str, EncoderRequestState] = {}
        self._admitted: EncoderRequestState | None = None
        self._steps = 0
        self._jobs = EncoderConnectorMetadata()
        self._manifests: dict[int, storage.EncodingManifest] = {}
        self._saving: set[ChunkKey] = set()
        self._has_deferred_for_doubt = False
        self._failed: set[str] = set()
        info = self.store.info()
        check_one_pool(settings, info, workers)
        log.info(
            "kvpool encoder cache: namespace %s, in %s.", self.model.namespace.id.hex(), info.description
        )
        for warning in info.warnings:
            log.warning("%s", warning)

    def arrived(self, request: Request) -> EncoderRequestState:
        """Starts the lookups, so that they overlap the request's time in the queue."""
        tracked = self.requests[request.request_id] = EncoderRequestState(
            request, self._reader.known(request)
        )
        now = time.monotonic()
        if tracked.content is None:
            tracked.reading_deadline = now + self._settings.job_timeout
            self._reader.read(request, partial(self._on_content, tracked))
        tracked.catch_up(self.inspector)
        if tracked.content and self._consumes:
            for item in tracked.items.values():
                self._claim(tracked, item, now)
            self._look_up(now)
        self._recorder.tend(self.model.namespace, now)
        return tracked

    def admits(self, request: Request, computed: int) -> bool:
        """Whether each item that the request's next step can reach is held, or will not come."""
        tracked = self._admitted = self.requests.get(request.request_id) or self.arrived(request)
        features, now = request.mm_features, time.monotonic()
        first, end = get_mm_features_in_window(features, computed, computed + self._step_tokens)
        if first == len(features) and not tracked.claims:
            return True
        self._take_results()
        tracked.catch_up(self.inspector)
        self._has_deferred_for_doubt |= self.model.in_doubt
        if self.model.in_doubt or (tracked.content is None and now < tracked.reading_deadline):
            return False
        for item in [item for item in tracked.claims if item.last < first or not item.shareable]:
            self.lifecycle.drop(tracked.claims.pop(item))
        if not self._consumes:
            return True
        # Time in the queue, where vLLM does not consider a request, counts against no deadline to hold.
        at_front, tracked.last_step = tracked.last_step >= self._steps - 1, self._steps
        needed = dict.fromkeys(tracked.places[first:end])
        # What the step after it can reach is loaded too, but not waited for.
        ahead = get_mm_features_in_window(features, computed, computed + 2 * self._step_tokens)[1]
        settled, evicts = True, False
        for item in dict.fromkeys(tracked.places[first:ahead]):
            claim = self._claim(tracked, item, now, even_if_cached=evicts and item in needed)
            evicts |= self.cached_rows(request, item.last) is None
            if claim:
                self.lifecycle.advance(claim, now, urgent=at_front and item in needed)
            if claim and item in needed:
                claim = self._last_chance(tracked, item, now) or claim
                settled &= claim.state is TransferState.READY or claim.state in ENDS
        if settled and any(self._cannot_be_supplied(tracked, item) for item in needed):
            self._failed.add(request.request_id)
            return False
        return settled

    def take_failed(self) -> set[str]:
        """Returns the requests that vLLM must fail, where it would not notice that itself."""
        failed, self._failed = self._failed & self.requests.keys(), set()
        return failed

    def holds(self, identifier: str) -> bool:
        """vLLM does not say for which request it asks, but it is always the last one it asked to admit."""
        tracked = self._admitted
        claim = tracked.claims.get(tracked.items[identifier]) if tracked else None
        if claim and claim.end and not claim.can_encode:
            self._stats.count("misses", label=claim.end.value)
            log.fault("A request fails: it has no media, and its encoding's transfer is %s.", claim.end.value)
        return claim is not None and claim.state is TransferState.READY

    def allocated(self, request: Request, index: int) -> None:
        """vLLM calls this both for an item that `holds` promised and for one that it will encode."""
        tracked = self.requests[request.request_id]
        item = tracked.places[index]
        self._engine_caches.record(request, tracked.content, [index])
        if (claim := tracked.claims.pop(item, None)) is None:
            return
        if claim.state is TransferState.READY and claim.transfer.hold is not None:
            self._jobs.loads[item.identifier] = claim.transfer.hold
            item.pooled = True
        else:
            self._stats.count("misses", label=(claim.end or TransferState.CANCELLED).value)
        self.lifecycle.drop(claim)

    def step(self, output: SchedulerOutput) -> EncoderConnectorMetadata:
        self._admitted = None
        self._steps += 1
        self._look_up(time.monotonic())
        if self._produces and self.requests:
            for request_id, tokens in output.num_scheduled_tokens.items():
                if tracked := self.requests.get(request_id):
                    self._offer(tracked, tokens)
        jobs, self._jobs = self._jobs, EncoderConnectorMetadata()
        jobs.step, jobs.model_check = (
            self._steps,
            self.model.take_check(self._steps, self._has_deferred_for_doubt),
        )
        self._has_deferred_for_doubt = False
        for identifier in output.free_encoder_mm_hashes:
            jobs.loads.pop(identifier, None)  # Its request was preempted, and nothing would free it again.
        self._stats.count("hits", len(jobs.loads))
        jobs.releases, jobs.holds = self.lifecycle.take_jobs()
        jobs.record = self._recorder.take_for_a_rank()
        return jobs

    def heard(self, reports: EncoderWorkerMetadata) -> None:
        self._manifests |= reports.manifests
        for rank, report in reports.by_rank:
            self.ledger.record(rank, report)
        self.model.on_reports(reports.models)

    def finished(self, request: Request) -> None:
        if tracked := self.requests.pop(request.request_id, None):
            for claim in tracked.claims.values():
                self.lifecycle.drop(claim)

    def reset(self) -> None:
        """vLLM has emptied its encoder cache, so the weights may have changed, and will be checked."""
        self.model.doubt()
        self._cancel_transfers()

    def on_weights_changed(self) -> None:
        self._cancel_transfers()

    def on_adapter_loaded(self, adapter_id: int, identity: str | None) -> None:
        for tracked in self.requests.values():
            adapter = self._reader.adapter_of(tracked.request)
            if adapter and adapter.lora_int_id == adapter_id and tracked.content:
                self._engine_caches.record(tracked.request, tracked.content)

    def on_step_failed(self) -> None:
        """An encoder that fails leaves no encoding to save."""

    def on_cache_emptied(self, effect: CallEffect, cache_manager: KVCacheManager | None) -> None:
        if effect is CallEffect.EMPTIES_ENCODER_CACHE:
            self._engine_caches.forget_encodings()

    def close(self) -> None:
        self._lane.close()
        self.store.close()

    def _cannot_be_supplied(self, tracked: EncoderRequestState, item: MediaItem) -> bool:
        request = tracked.request
        if item.can_encode or not self.inspector.would_end_the_engine(request.mm_features[item.last]):
            return False
        return self.cached_rows(request, item.last) is None and not self.holds(item.identifier)

    def _cancel_transfers(self) -> None:
        self.lifecycle.clear()
        for tracked in self.requests.values():
            tracked.claims.clear()

    def _chunk_key(self, tracked: EncoderRequestState, item: MediaItem) -> ChunkKey | None:
        """Returns the item's key, or None if the item must not use the pool."""
        request, content = tracked.request, tracked.content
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
        return storage.entry_chunk_key(self.model.namespace.id, name, item.modality, item.rows, salt)

    def _claim(
        self, tracked: EncoderRequestState, item: MediaItem, now: float, even_if_cached: bool = False
    ) -> EncodingClaim | None:
        """The request's claim on an item, unless the engine has the item or the pool cannot.

        `even_if_cached` is for an item that vLLM may evict in this very step, to fit an earlier one.
        """
        request = tracked.request
        cached = self.cached_rows(request, item.last) is not None
        if cached and not even_if_cached:
            if claim := tracked.claims.pop(item, None):
                self.lifecycle.drop(claim)
        elif item not in tracked.claims and (chunk_key := self._chunk_key(tracked, item)):
            # An instance that encodes for itself expects a producer only if the request speaks of one.
            expected = not self._produces or not item.can_encode or bool(request.ec_transfer_params)
            waits = expected and not cached and "private" not in self.model.namespace.facts
            tracked.claims[item] = self.lifecycle.claim(
                chunk_key, item.rows, now, waits=waits, can_encode=item.can_encode
            )
        return tracked.claims.get(item)

    def _last_chance(self, tracked: EncoderRequestState, item: MediaItem, now: float) -> EncodingClaim | None:
        """A request that would fail asks once more: its claim may have ended long before its turn came."""
        claim = tracked.claims[item]
        if not claim.end or item.can_encode or item.retried:
            return None
        item.retried = True
        claim = self.lifecycle.claim(claim.transfer.chunk_key, item.rows, now, waits=False, can_encode=False)
        tracked.claims[item] = claim
        return claim

    def _offer(self, tracked: EncoderRequestState, tokens: int) -> None:
        """Saves what this step uses, even if it was encoded earlier: the pool may have lost it since."""
        request, start = tracked.request, tracked.request.num_computed_tokens
        first, end = get_mm_features_in_window(request.mm_features, start, start + tokens)
        for item in tracked.places[first:end]:
            if item.pooled or self.cached_rows(request, item.last) != item.rows:
                continue
            item.pooled = True
            self._engine_caches.record(request, tracked.content, [item.last])
            if self.model.in_doubt or not self._engine_caches.encoding_is_sound(item.identifier):
                continue
            chunk_key = self._chunk_key(tracked, item)
            if chunk_key and chunk_key not in self._saving and item.identifier not in self._jobs.loads:
                self._saving.add(chunk_key)
                job = self.ledger.open(partial(self._saved, chunk_key))
                self._jobs.saves.append(
                    SaveEncodingJob(job, item.identifier, chunk_key, item.rows, self._adapter_use(tracked))
                )

    def _adapter_use(self, tracked: EncoderRequestState) -> AdapterUse | None:
        adapter, identity = (
            self._reader.adapter_of(tracked.request),
            tracked.content and tracked.content.adapter,
        )
        return AdapterUse(adapter.lora_int_id, identity, self._steps) if adapter and identity else None

    def _saved(self, chunk_key: ChunkKey, report: JobResult) -> None:
        self._saving.remove(chunk_key)
        if report.ok:
            self._stats.count("saves")
            self._stats.observe("save_seconds", report.seconds)
        elif not report.reason:
            self._stats.count("failures", label="save")

    def _on_content(self, tracked: EncoderRequestState, content: RequestContent) -> None:
        """On a lookup thread."""
        tracked.content = content

    def _take_results(self) -> None:
        for _ in range(len(self._results)):
            self._results.popleft()()

    def _look_up(self, now: float) -> None:
        self._take_results()
        for transfer in self.lifecycle.take_lookups(now):
            self._lane.submit(partial(self._find, transfer))

    def _find(self, transfer: EncodingTransfer) -> None:
        """On a lookup thread."""
        answer = partial(self._looked_up, transfer, None, failed=True)
        try:
            if transfer.state is not TransferState.WAITING:
                return
            if self.store.moves_objects:
                manifest = storage.find(self.store, transfer.chunk_key, transfer.rows)
                answer = partial(self._looked_up, transfer, manifest)
            elif any(self.store.exists([storage.manifest_key(transfer.chunk_key)])):
                answer = partial(self._ask_a_rank, transfer)
            else:
                answer = partial(self._looked_up, transfer, None)
        except StoreError as error:
            self._stats.count("failures", label="lookup")
            log.fault("A kvpool lookup of an encoding failed: %s", error)
        finally:
            self._results.append(answer)

    def _looked_up(
        self, transfer: EncodingTransfer, manifest: storage.EncodingManifest | None, failed: bool = False
    ) -> None:
        self.lifecycle.looked_up(transfer, manifest, time.monotonic(), failed)

    def _ask_a_rank(self, transfer: EncodingTransfer) -> None:
        job = self.ledger.open(partial(self._rank_answered, transfer))
        self._jobs.finds.append(FindEncodingJob(job, transfer.chunk_key, transfer.rows))

    def _rank_answered(self, transfer: EncodingTransfer, report: JobResult) -> None:
        if not report.ok:
            self._stats.count("failures", label="lookup")
        self._looked_up(transfer, self._manifests.pop(report.job, None), failed=not report.ok)
