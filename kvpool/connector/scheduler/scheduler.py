"""The scheduler's side of the KV connector: it follows requests, and turns each step into jobs.

A method that serves one of vLLM's hooks has that hook's name. Every method runs on the scheduler's thread,
and after start-up none waits for the store for longer than `AsyncLookup.wait_briefly`.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvpool.connector import compat
from kvpool.connector.base import LOOKUP_THREADS
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.handshake import log_pool, rank_directory
from kvpool.connector.hosts.engine_store import EngineStore
from kvpool.connector.identity.namespace import engine_namespace, with_other_weights
from kvpool.connector.identity.sharing import shared_namespace
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import (
    KVPoolConnectorMetadata,
    KVPoolHandshakeMetadata,
    KVPoolWorkerMetadata,
    RankDirectory,
)
from kvpool.connector.metrics import DropReason, MissReason
from kvpool.connector.model.content import ContentReader
from kvpool.connector.model.engine_caches import EngineCaches
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.model.worker_calls import CallEffect
from kvpool.connector.scheduler.comparisons import ComparisonPlanner
from kvpool.connector.scheduler.computed import ComputedBlocks
from kvpool.connector.scheduler.cost_model import PrefillTimer
from kvpool.connector.scheduler.events import KVEventQueue
from kvpool.connector.scheduler.handover import HandoverPlanner, OptionsReader, count_cached_tokens
from kvpool.connector.scheduler.hints import RetentionHints
from kvpool.connector.scheduler.idle_steps import IdleSteps
from kvpool.connector.scheduler.load import LoadPlanner
from kvpool.connector.scheduler.reports import RequestReports
from kvpool.connector.scheduler.save import SavePlanner
from kvpool.connector.scheduler.save_queue import SaveQueue
from kvpool.connector.scheduler.state import (
    WAITING,
    AdmissionState,
    Deferral,
    HitOffer,
    MatchResult,
    Miss,
    RequestPhase,
    RequestState,
)
from kvpool.connector.scheduler.write_back import WriteBackGuard
from kvpool.namespace import Namespace
from kvpool.namespace.peers import PeerDirectory
from kvpool.namespace.registry import NamespacePublisher
from kvpool.store import Role, StoreContext, open_store
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)

CONTENT_THREADS = 2


class ConnectorScheduler:
    """Moves each request through its phases, and has the load and save planners fill each step's jobs."""

    saves: SavePlanner
    comparisons: ComparisonPlanner
    """Both are set once vLLM has bound its cache manager."""

    def __init__(self, config: VllmConfig, pool_config: ConnectorConfig, stats: StatsRecorder) -> None:
        self._config, self._pool_config, self._stats = config, pool_config, stats
        settings, ranks = pool_config.settings, config.parallel_config.world_size
        self._namespace_before_handshake = engine_namespace(config, settings, pool_config.format_1_groups)
        own_store = open_store(StoreContext(settings, Role.LOOKUP, stats, ranks=ranks))
        self.store = EngineStore(own_store, settings.timeout)
        self._directory_to_send: RankDirectory | None = None
        self._records_to_send: deque[Namespace] = deque(maxlen=1)
        """For the pools of other hosts. A lookup thread adds to it."""
        self._threads = PriorityThreadPool("lookup", LOOKUP_THREADS)
        self.jobs = JobTracker(ranks)
        self.model = LoadedModel(config, ranks, self)
        # Content is read on threads of its own, which a stuck store cannot hold up.
        readers = PriorityThreadPool("content", CONTENT_THREADS)
        self._reader = ContentReader(
            config, settings, self.model, readers, adapters_matter=True, portable=True
        )
        self._engine_caches = EngineCaches(self.model, self._reader)
        self._write_back = WriteBackGuard(pool_config, self.store, self.model, self._threads)
        self._publisher = NamespacePublisher(self.store, self._threads.submit, self._read_pool)
        self.loads = LoadPlanner(pool_config, self.store, self._threads, self._reader, self.jobs, stats)
        self._reports = RequestReports(pool_config, own_store)
        self._prefills = PrefillTimer(self.loads.hits.cost_model, self._reports.on_prefill_timed)
        self._options = OptionsReader(self.store, self._threads, self.loads.lookups)
        self._handovers = None
        if not pool_config.wrapped:
            is_producer = config.kv_transfer_config.kv_role == "kv_producer"
            self._handovers = HandoverPlanner(self.store, self._threads, self.loads.lookups, is_producer)
        self._hints = RetentionHints(self.store, self._threads)
        self.events: KVEventQueue | None = None
        self.requests: dict[str, RequestState] = {}
        self._step = 0
        self._steps_without_saves = 0
        self._has_deferred_for_doubt = False
        self._idle_steps = IdleSteps()

    @property
    def namespace(self) -> Namespace | None:
        """The namespace of the loaded weights. It is None until the workers' handshake."""
        return self.model.namespace if self.loads.layout else None

    # vLLM's hooks, in the order in which it first calls them.

    def bind_kv_cache_manager(self, manager: KVCacheManager) -> None:
        self._manager, self._release_reservation = manager, compat.reservation_release()
        if (events := self._config.kv_events_config) and events.enable_kv_cache_events:
            self.events = KVEventQueue(self._pool_config, self.store, self.model, manager)
        on_saved = self.events.on_stored if self.events else None
        queue = SaveQueue(
            self._pool_config,
            manager,
            self.model,
            self.jobs,
            self._stats,
            on_saved,
            self.loads.hits.cost_model.on_save_timed,
        )
        computed = ComputedBlocks(self._pool_config.cache_groups, manager, self._reader)
        self.saves = SavePlanner(self._pool_config, computed, queue)
        self.saves.first_allowed_chunk = self._write_back.first_allowed_chunk
        self.comparisons = ComparisonPlanner(
            self._pool_config, computed, queue, self.store, self._threads, self._stats
        )

    def set_xfer_handshake_metadata(self, workers: Sequence[KVPoolHandshakeMetadata]) -> None:
        """Learns what the workers' caches are made of. vLLM repeats this when the engine wakes."""
        if not self.namespace:
            self.store.span(workers)
        self._directory_to_send = rank_directory(self._config, workers, self.store.invitations)
        if self.namespace:
            return self.reset_cache()
        settings, info = self._pool_config.settings, self.store.info()
        self.comparisons.has_other_pools = bool(self.store.invitations)
        base = with_other_weights(self._namespace_before_handshake, self._config, settings, workers)
        self.model.start(namespace := shared_namespace(base, self._config, self._pool_config, workers))
        partial_hits = compat.has_partial_hits(self._manager)
        layout = self.loads.layout = ChunkLayout.of(self._pool_config.cache_groups, workers, partial_hits)
        self._enter_namespace()
        log_pool(self._pool_config, namespace, layout, info, self._manager.block_pool.num_gpu_blocks)

    def on_new_request(self, request: Request) -> RequestState:
        """Starts a request's lookup, so that it overlaps the request's time in the queue."""
        state = RequestState(request, time.monotonic(), self._options.read(request))
        if state.options.loads_no_kv or not self._pool_config.settings.load:
            state.no_load = MissReason.SKIPPED
        self.requests[request.request_id] = state
        self._write_back.on_new_request(request)
        self.loads.start_lookup(state, compat.local_hit_tokens(self._manager, request))
        if self._handovers:
            self._handovers.on_new_request(state)
        if self.namespace:
            self._hints.on_new_request(state, self.namespace.id)
        self._publisher.refresh(self.namespace, state.arrived)
        return state

    def get_num_new_matched_tokens(self, request: Request, local_tokens: int) -> tuple[int | None, bool]:
        """Returns the tokens to load, or None to defer, and whether the load is asynchronous."""
        state = self.requests.get(request.request_id) or self.on_new_request(request)
        answer = self._answer(state, local_tokens)
        state.answer_with(answer)
        self.saves.on_answer(state)
        self.comparisons.on_answer(state)
        if isinstance(answer, HitOffer) and (lookup := state.admission.lookup):
            return lookup.tokens_at(answer.end) - local_tokens, not answer.layerwise
        return None if isinstance(answer, Deferral) else 0, False

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        """Admits a request that now has blocks. vLLM calls this again after a load, which changes nothing."""
        state = self.requests.get(request.request_id)
        if state and state.phase in WAITING:
            self.loads.admit(state, blocks.blocks, tokens)
            self.comparisons.begin(state)
            self.saves.begin(state)
            self._record_in_engine_caches(state)

    def build_connector_meta(self, output: SchedulerOutput) -> KVPoolConnectorMetadata:
        """Returns the jobs that start with this step."""
        now = time.monotonic()
        self._step += 1
        self._prefills.note_ended(now)
        for request_id in compat.admitted_requests(output):
            if state := self.requests.get(request_id):
                self._on_first_step(state, now)
        self._prefills.note_step(output)
        self._drop_erased_saves()
        self._plan_saves(output)

        metadata = KVPoolConnectorMetadata(self._step, computes=output.total_num_scheduled_tokens > 0)
        metadata.model_check = self.model.take_check(
            self._step, metadata.computes or self._has_deferred_for_doubt
        )
        self._has_deferred_for_doubt = False
        metadata.directory, self._directory_to_send = self._directory_to_send, None
        metadata.record = (
            self._records_to_send.pop() if self._records_to_send else self._publisher.take_for_a_rank()
        )
        self.loads.add_jobs(metadata)
        # Where steps overlap, the device computes while the scheduler waits.
        self.loads.lookups.renew_wait(metadata.computes and self._config.max_concurrent_batches == 1)
        self.saves.queue.add_job(metadata, now)
        self.comparisons.add_jobs(metadata)
        metadata.cancelled = self.jobs.take_cancelled()

        self._idle_steps.on_step(metadata.computes, bool(len(self.jobs)), now)
        return metadata

    def update_connector_output(self, output: KVConnectorOutput) -> None:
        """Takes in what the ranks have reported with a step's output."""
        # Another connector's load may have failed, and anything computed from it is then wrong.
        # Our own loads that end early name blocks too, but no step has read those.
        invalid = output.invalid_block_ids if self._pool_config.wrapped else None
        if invalid and not invalid <= self.loads.blocks_being_loaded():
            self._stop_all_saves()
        if isinstance(reported := output.kv_connector_worker_meta, KVPoolWorkerMetadata):
            self.model.on_reports(reported.models)
            self.jobs.record_all(reported.results)
            if reported.pool_view:
                self.loads.directory.adopt(reported.pool_view)

    def request_finished(self, request: Request) -> dict[str, Any] | None:
        """Saves what is left of a request. Returns what a decode instance must know, where one takes over."""
        if (state := self.requests.pop(request.request_id, None)) is None:
            return None
        self._prefills.note_finished(request, time.monotonic())
        self._reports.on_finished(state)
        self._hints.request_finished(state)
        if state.phase in WAITING:
            self.loads.forget_lookup(state)
        self.loads.end_fetch(state)
        handover = self._save_the_rest(state) if state.phase is RequestPhase.RUNNING else None
        self._stop_saving(state)
        state.move_to(RequestPhase.FINISHED)
        if not self.requests:
            self.loads.lookups.renew_wait(stalls_others=False)
        return handover

    def has_pending_push_work(self) -> bool:
        """Returns whether the engine must keep stepping, since jobs and results travel only with steps."""
        has_jobs = len(self.jobs) or self.saves.queue.held_blocks or self.loads.prefetches.has_releases
        has_news = self.loads.counter.awaits_answers or self.comparisons.has_verdicts_to_send
        return bool(has_jobs or has_news or self.model.is_being_checked)

    def reset_cache(self) -> None:
        """Has the weights checked before the pool is used again, since they may have changed."""
        if self.namespace:
            self.model.doubt()

    def shutdown(self) -> None:
        if self.events:
            self.events.close()
        self._threads.close()
        self._reader.threads.close()
        self._reports.close()
        self.store.close()

    # What `LoadedModel` reports.

    def on_weights_checked(self, have_changed: bool) -> None:
        """Follows the weights to a new namespace. Requests under way then have KV of both, and save none."""
        if have_changed:
            self.saves.queue.drop_withheld()
            self._stop_all_saves()
            for state in self.requests.values():
                if state.phase in WAITING:
                    self.loads.forget_lookup(state)
            self._record_all_with_blocks()
            self._enter_namespace()
        self._engine_caches.on_weights_checked(have_changed)

    def on_adapter_loaded(self, adapter_id: int, identity: str | None) -> None:
        """Stops saving the requests that were keyed by another adapter under this id."""
        self._engine_caches.record_adapter(adapter_id, identity)
        for state in self.requests.values():
            adapter, lookup = state.request.lora_request, state.admission.lookup
            content = lookup.content if lookup else None
            if adapter and adapter.lora_int_id == adapter_id and content and content.adapter != identity:
                self._stop_saving(state)

    def on_step_failed(self) -> None:
        if not self._pool_config.confirms_steps:  # Where it does, vLLM itself drops what the step wrote.
            self._engine_caches.record_failed_step()
            self.saves.queue.drop_backlog(DropReason.STEP_FAILED)
            self._stop_all_saves()

    def on_cache_emptied(self, effect: CallEffect, cache_manager: KVCacheManager | None) -> None:
        if effect is CallEffect.EMPTIES_ENCODER_CACHE:
            self._engine_caches.forget_encodings()
            self._record_all_with_blocks()
        elif cache_manager is self._manager:
            self._engine_caches.forget_prefixes()
            if self.events:
                self.events.on_cleared()

    # The namespace and its peers.

    def _enter_namespace(self) -> None:
        self.loads.directory = self.store.directory = PeerDirectory(self.store, self.model.namespace)
        self._publisher.refresh(self.model.namespace, time.monotonic())
        if self.loads.layout:
            self._reports.enter_namespace(self.model.namespace, self.loads.layout, self.store.info().capacity)
        if self.events and self.loads.layout:
            self.events.enter_namespace(self.loads.layout)

    def _read_pool(self, namespace: Namespace) -> None:
        """Reads the records of the namespace's peers anew. It runs on a lookup thread."""
        if self.store.invitations:
            self._records_to_send.append(namespace)
        directory = self.loads.directory
        directory.adopt(directory.read())

    # Answering vLLM.

    def _answer(self, state: RequestState, local_tokens: int) -> MatchResult:
        """Returns a hit, a miss, or the reason to defer. `LoadPlanner.match` has the remaining reasons."""
        if state.phase not in WAITING and self._wait_again(state) is RequestPhase.LOAD_FAILED:
            # The request still heads vLLM's queue of those with blocks, and may now need the blocks of the
            # ones behind it, as a window model does. Being deferred once moves it out of their way.
            return Deferral.YIELDING
        if self.model.in_doubt and not compat.skips_external_kv(state.request):
            self._has_deferred_for_doubt = True
            return Deferral.MODEL_CHECK
        if self._idle_steps.blocks_loaded_requests(state, self.requests.values()):
            return Deferral.YIELDING
        self._idle_steps.withdraw_hit_without_room(state)
        has_tails = self.loads.layout and self.loads.layout.tail_unit
        own_tokens = compat.local_hit_tokens(self._manager, state.request) if has_tails else 0
        answer = self.loads.match(state, local_tokens, max(own_tokens, local_tokens))
        return Deferral.COMPARISON if self._awaits_verdict(state, answer) else answer

    def _awaits_verdict(self, state: RequestState, answer: MatchResult) -> bool:
        """Returns whether a comparison that the ranks are making may turn this miss into a hit."""
        if not (
            isinstance(answer, Miss)
            and answer.reason is MissReason.UNVERIFIED
            and self.saves.queue.is_comparing
        ):
            return False
        return (
            time.monotonic() < (state.admission.first_asked or 0) + self._pool_config.settings.lookup_timeout
        )

    def _wait_again(self, state: RequestState) -> RequestPhase:
        """Starts a new wait for a request that vLLM asks about again, and returns how it lost its blocks.

        vLLM tells a connector neither of a preemption nor of another connector's failed load.
        """
        if state.phase is not RequestPhase.LOAD_FAILED:
            was_running = state.phase is RequestPhase.RUNNING
            state.move_to(RequestPhase.PREEMPTED if was_running else RequestPhase.LOAD_FAILED)
        if (cause := state.phase) is RequestPhase.LOAD_FAILED:
            if self._release_reservation:
                self._release_reservation(state.request)
            else:
                state.no_load = state.no_load or MissReason.LOAD_FAILED
        state.admission = AdmissionState()
        state.move_to(RequestPhase.LOOKING_UP)
        self._stop_saving(state)
        self._prefills.forget(state.request)
        return cause

    # Saving.

    def _on_first_step(self, state: RequestState, now: float) -> None:
        """Moves a request to `RUNNING`, and stops its saves if it builds on stale entries in vLLM."""
        request, admission, caches = state.request, state.admission, self._engine_caches
        state.move_to(RequestPhase.RUNNING)
        self.loads.end_fetch(state)
        admission.first_step = self._step
        admission.has_local_hit = (
            bool(admission.local_tokens) or request.num_computed_tokens > admission.loaded_tokens
        )
        is_sound = all(caches.encoding_is_sound(feature.identifier) for feature in request.mm_features)
        if (self.saves.is_saving(state) or admission.is_compared) and not (
            is_sound and (not admission.has_local_hit or caches.prefix_is_sound(request))
        ):
            self._stop_saving(state)
            log.fault(
                "vLLM's own caches may hold entries from other weights, adapters or media, so kvpool does "
                "not save the requests that use them. Reset the prefix and encoder caches after an update."
            )
        self._write_back.on_first_step(state)
        if self._write_back.is_erased(request):
            self.saves.stop(state)
        self.comparisons.on_first_step(state)
        self.saves.on_first_step(state)
        count_cached_tokens(state, self._pool_config.cache_groups.chunk_tokens)
        if self.events:
            self.events.on_first_step(state)
        self._reports.on_first_step(state)
        tokens = request.num_tokens - request.num_computed_tokens
        if tokens >= self._pool_config.cache_groups.chunk_tokens:
            self._prefills.note_started(request, tokens, now)

    def _drop_erased_saves(self) -> None:
        if self.requests or self.saves.queue.held_blocks:
            self._write_back.look_if_due()
        if self._write_back.has_news():
            self.saves.queue.drop_requests(self._write_back.is_erased)
            for state in self.requests.values():
                if self._write_back.is_erased(state.request):
                    self.saves.stop(state)

    def _plan_saves(self, output: SchedulerOutput) -> None:
        # Another connector's synchronous load may fail, and we hear of that only with its step's output.
        if self._pool_config.wrapped and output.has_sync_kv_loads and self._another_connector_loads(output):
            self._steps_without_saves = self._config.max_concurrent_batches
        if self._steps_without_saves:
            self._steps_without_saves -= 1
            return
        self.comparisons.on_step(output.num_scheduled_tokens)
        self.saves.on_step(output.num_scheduled_tokens)
        for request_id, boundaries in output.kv_connector_block_state.boundary_state_offloads.items():
            if state := self.requests.get(request_id):
                for group, block_id, tokens in boundaries:
                    self.comparisons.add_state(state, group, block_id, tokens)
                    self.saves.add_state(state, group, block_id, tokens)

    def _another_connector_loads(self, output: SchedulerOutput) -> bool:
        """Returns whether a request starts with more tokens than its local hit and our load explain."""
        started = filter(None, map(self.requests.get, compat.admitted_requests(output)))
        return any(
            each.request.num_computed_tokens > each.admission.expected_computed_tokens for each in started
        )

    def _save_the_rest(self, state: RequestState) -> dict[str, Any] | None:
        request, wrapped = state.request, self._pool_config.wrapped
        self._write_back.on_finished(state, self._manager)
        if request.status == RequestStatus.FINISHED_ERROR:
            return None
        if wrapped and request.status == RequestStatus.FINISHED_ABORTED:
            return None  # The step in flight may yet report that another connector's load failed.
        settled = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)
        handovers = self._handovers if self._handovers and self._handovers.hands_over(state) else None
        self.saves.finish(state, settled, hands_over=bool(handovers))
        if not handovers:
            return None
        queue = self.saves.queue
        queue.promise(request)
        promise = self.saves.promise(state)
        return handovers.parameters(state, promise.tokens, queue.last_failure, promise.lone_tail)

    def _stop_saving(self, state: RequestState) -> None:
        """Neither saves nor compares any more of a request's KV."""
        self.saves.stop(state)
        self.comparisons.stop(state)

    def _stop_all_saves(self) -> None:
        for state in self.requests.values():
            self._stop_saving(state)

    def _record_all_with_blocks(self) -> None:
        for state in self.requests.values():
            # A preempted request stays in `RUNNING` until vLLM asks about it again.
            if state.phase not in WAITING and state.request.status != RequestStatus.PREEMPTED:
                self._record_in_engine_caches(state)

    def _record_in_engine_caches(self, state: RequestState) -> None:
        if self.namespace:
            lookup = state.admission.lookup
            self._engine_caches.record(state.request, lookup.content if lookup else None)
