"""The scheduler's side of the connector: it follows requests, and turns each step into jobs.

Every method runs on the scheduler's thread, and after start-up none of them waits for the store.
"""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvpool.connector import compat
from kvpool.connector.base import LOOKUP_THREADS, waiting_for_encodings
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.handshake import check_one_pool, log_pool
from kvpool.connector.identity.namespace import engine_namespace, with_other_weights, with_sections
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import KVPoolConnectorMetadata, KVPoolHandshakeMetadata, KVPoolWorkerMetadata
from kvpool.connector.model.content import ContentReader
from kvpool.connector.model.engine_caches import EngineCaches
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.model.worker_calls import CallEffect
from kvpool.connector.scheduler.context import Context
from kvpool.connector.scheduler.events import KVEventQueue
from kvpool.connector.scheduler.load import LoadPlanner
from kvpool.connector.scheduler.lookup import AsyncLookup
from kvpool.connector.scheduler.save import SavePlanner
from kvpool.connector.scheduler.state import HANDOVER, AdmissionState, RequestState, track
from kvpool.namespace.registry import NamespacePublisher
from kvpool.store import Role, StoreContext, open_store
from kvpool.transfer.prefix import GroupRequirement
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)

MAX_IDLE_REFUSALS = 50
"""A hit is withdrawn once vLLM has found no room for it in so many steps in a row that did nothing else."""
PAUSE_SECONDS = 0.001
"""vLLM's engine process pauses so long after a step with nothing to compute."""


class ConnectorScheduler:
    saves: SavePlanner

    def __init__(self, config: VllmConfig, plan: ConnectorConfig, stats: StatsRecorder) -> None:
        self._config, self._plan = config, plan
        self._unshaped = engine_namespace(config, plan.settings, plan.geometry)
        self.store = open_store(
            StoreContext(plan.settings, Role.LOOKUP, stats, ranks=config.parallel_config.world_size)
        )
        ranks, lane = config.parallel_config.world_size, PriorityThreadPool("lookup", LOOKUP_THREADS)
        self.model = LoadedModel(config, ranks, self)
        reader = ContentReader(config, plan.settings, self.model, lane, adapters_matter=True)
        self._engine_caches = EngineCaches(self.model, reader)
        self.context = Context(plan, stats, JobTracker(ranks), reader)
        self.lookups = AsyncLookup(self.store, plan.geometry, reader, lane, stats)
        self._recorder = NamespacePublisher(self.store, self.lookups.lane.submit)
        self.loads = LoadPlanner(self.context, self.lookups)
        self.events = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            medium = "CPU" if self.store.tiers[0] == "memory" else "STORAGE"
            self.events = KVEventQueue(plan.geometry, self.store, self.lookups.lane, medium)
        self.requests: dict[str, RequestState] = {}
        self._step = 0
        self._has_deferred_for_doubt = False
        self._quiet_steps = 0
        self._idle = False
        self._keeps_waiting_order = compat.keeps_waiting_order()
        self._in_callers_process = not envs.VLLM_ENABLE_V1_MULTIPROCESSING
        self._last_empty_step = -PAUSE_SECONDS
        self._prefills: dict[RequestState, tuple[float, int, int]] = {}

    def bind(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self.saves = SavePlanner(
            self.context, manager, self.model, self.events.stored if self.events else None
        )

    def handshake(self, workers: Sequence[KVPoolHandshakeMetadata]) -> None:
        """The workers tell what they hold: at start-up, and again each time the engine wakes."""
        if self.context.namespace:
            return self.reset()
        check_one_pool(self._plan.settings, self.store.info(), workers)
        context, sections = self.context, [section for worker in workers for section in worker.sections]
        context.needs = {
            number: GroupRequirement(
                sorted({part for s in sections if s.group == number for part in s.parts}), group.window
            )
            for number, group in self._plan.geometry.groups.items()
        }
        context.rank_bytes = [
            {
                number: sum(s.rank_bytes for s in worker.sections if s.group == number)
                for number in context.needs
            }
            for worker in workers
        ]
        namespace = with_other_weights(self._unshaped, self._config, self._plan.settings, workers)
        context.namespace = with_sections(namespace, sections, self._plan.direct)
        self.model.start(context.namespace)
        self._recorder.tend(context.namespace, time.monotonic())
        log_pool(context, self.store.info(), self._manager.block_pool.num_gpu_blocks)

    def reset(self) -> None:
        """The weights may have changed, so they are checked before the pool is used again."""
        if self.context.namespace:
            self.model.doubt()

    def on_weights_changed(self) -> None:
        """Moves to the namespace of the new weights. Requests under way have KV of both, and save none."""
        self.context.namespace = self.model.namespace
        self.saves.drop_withheld()
        for tracked in self.requests.values():
            self.saves.stop(tracked)
            if tracked.attempt:
                self.loads.drop(tracked.attempt)
        self._record_admitted()
        self._engine_caches.record_weights()
        if self.events:
            self.events.withdraw_all()
        self._recorder.tend(self.model.namespace, time.monotonic())

    def on_adapter_loaded(self, adapter_id: int, identity: str | None) -> None:
        self._engine_caches.record_adapter(adapter_id, identity)
        for tracked in self.requests.values():
            adapter, content = tracked.request.lora_request, tracked.lookup and tracked.lookup.content
            if adapter and adapter.lora_int_id == adapter_id and content and content.adapter != identity:
                self.saves.stop(tracked)

    def on_step_failed(self) -> None:
        if self._plan.confirms_steps:
            return  # vLLM itself drops what the step wrote, or ends.
        self._engine_caches.record_failed_step()
        for tracked in self.requests.values():
            self.saves.stop(tracked)

    def on_cache_emptied(self, effect: CallEffect, cache_manager: KVCacheManager | None) -> None:
        if effect is CallEffect.EMPTIES_ENCODER_CACHE:
            self._engine_caches.forget_encodings()
            self._record_admitted()
        elif cache_manager is self._manager:
            self._engine_caches.forget_prefixes()

    def arrived(self, request: Request) -> RequestState:
        tracked = self.requests[request.request_id] = track(
            request, time.monotonic(), self._plan.settings.load
        )
        local = compat.local_hit_tokens(self._manager, request)
        assert tracked.attempt is not None
        self.loads.look_up(tracked, tracked.attempt, local)
        self._recorder.tend(self.context.namespace, tracked.arrived)
        return tracked

    def matched(self, request: Request, local_tokens: int) -> tuple[int | None, bool]:
        tracked = self.requests.get(request.request_id) or self.arrived(request)
        if tracked.attempt is None:
            load_failed = not tracked.computing
            tracked.attempt, tracked.computing = AdmissionState(), False
            self._prefills.pop(tracked, None)
            if load_failed:
                # It still heads vLLM's queue of requests with blocks, and may now need those of the ones
                # behind it, as a window model does. Being deferred once moves it out of their way.
                return None, False
        if self.model.in_doubt and not compat.skips_external_kv(request):
            self._has_deferred_for_doubt = True
            return None, False
        if self._blocks_loaded_requests(tracked.attempt):
            tracked.attempt.is_answered = False
            return None, False
        if tracked.attempt.offer and not tracked.attempt.offer.layerwise:
            # vLLM admits a load only beside the blocks that it has reserved for others, and never gives up
            # on it. Those may be waiting behind this request, which computing can get past.
            refused = self._idle and request not in waiting_for_encodings
            tracked.attempt.idle_refusals = tracked.attempt.idle_refusals + 1 if refused else 0
            if tracked.attempt.idle_refusals >= MAX_IDLE_REFUSALS:
                tracked.no_load = "unused"
        if not self.loads.settle(tracked, tracked.attempt, local_tokens):
            return None, False
        tracked.attempt.is_answered = True
        if offer := tracked.attempt.offer:
            return offer.end * self._plan.geometry.chunk_tokens - local_tokens, not offer.layerwise
        return 0, False

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        tracked = self.requests.get(request.request_id)
        if tracked and (attempt := tracked.attempt):
            tracked.attempt = None
            tracked.tier = attempt.offer.tier if attempt.offer else ""
            tracked.loaded_tokens, tracked.vouched_tokens = tokens, attempt.local_tokens + tokens
            tracked.admission = attempt.lookup
            self.loads.admit(tracked, attempt, blocks.blocks, tokens)
            self.saves.begin(tracked, attempt.lookup)
            if self.context.namespace:
                self._record(tracked)

    def step(self, output: SchedulerOutput) -> KVPoolConnectorMetadata:
        now, requests, saves = time.monotonic(), self.requests, self.saves
        self._step += 1
        self._time_prefills(self._prefills, now)
        for request_id in compat.admitted_requests(output):
            if tracked := requests.get(request_id):
                request = tracked.request
                self._on_first_step(tracked)
                tokens = request.num_tokens - request.num_computed_tokens
                if self._plan.may_decline and tokens >= self._plan.geometry.chunk_tokens:
                    self._prefills[tracked] = now, tokens, request.num_output_tokens
        # Another connector's synchronous load may fail, and we hear of it only with that step's output.
        if self._plan.wrapped and output.has_sync_kv_loads and self._others_load(output):
            self._quiet_steps = self._config.max_concurrent_batches
        if self._quiet_steps:
            self._quiet_steps -= 1
        else:
            saves.step(output.num_scheduled_tokens)
            for request_id, states in output.kv_connector_block_state.boundary_state_offloads.items():
                for state in states if request_id in requests else ():
                    saves.add_state(requests[request_id], *state)
        jobs, self.context.jobs = self.context.jobs, KVPoolConnectorMetadata()
        jobs.step, jobs.computes = self._step, output.total_num_scheduled_tokens > 0
        saves.fill(jobs)
        jobs.record = self._recorder.take_for_a_rank()
        serves_requests = self._has_deferred_for_doubt or jobs.computes
        jobs.model_check, self._has_deferred_for_doubt = (
            self.model.take_check(self._step, serves_requests),
            False,
        )
        self._idle = not (output.total_num_scheduled_tokens or len(self.context.ledger))
        if self._in_callers_process and not output.total_num_scheduled_tokens:
            self._pause_if_spinning(now)
        return jobs

    def heard(self, output: KVConnectorOutput) -> None:
        if output.invalid_block_ids:
            # Another connector's load failed, and anything computed from it is wrong.
            for tracked in self.requests.values():
                self.saves.stop(tracked)
        if isinstance(reports := output.kv_connector_worker_meta, KVPoolWorkerMetadata):
            self.model.on_reports(reports.models)
            for rank, report in reports.by_rank:
                self.context.ledger.record(rank, report)

    def finished(self, request: Request) -> dict[str, Any] | None:
        if (tracked := self.requests.pop(request.request_id, None)) is None:
            return None
        self._time_prefills([tracked] if tracked in self._prefills else [], time.monotonic())
        self._prefills.pop(tracked, None)
        if tracked.attempt:
            self.loads.drop(tracked.attempt)
        handover = self._save_the_rest(tracked)
        self.saves.stop(tracked)
        return handover

    @property
    def busy(self) -> bool:
        """Jobs and reports travel only with steps, so the engine must keep stepping while any is due."""
        has_jobs = len(self.context.ledger) or self.saves.held or self.context.jobs.releases
        return bool(has_jobs or self.model.is_being_checked)

    def close(self) -> None:
        self.lookups.lane.close()
        self.store.close()

    def _blocks_loaded_requests(self, attempt: AdmissionState) -> bool:
        """Returns whether a request that found no room keeps vLLM from starting others that are loaded.

        Nothing else would free blocks, so it must be deferred for a step to let those pass.
        """
        is_stuck = self._keeps_waiting_order and self._idle and attempt.is_answered
        return is_stuck and any(not (each.attempt or each.computing) for each in self.requests.values())

    def _save_the_rest(self, tracked: RequestState) -> dict[str, Any] | None:
        """Returns what a decode instance needs to know, where one takes over."""
        request = tracked.request
        if not tracked.computing or request.status == RequestStatus.FINISHED_ERROR:
            return None
        if self._plan.wrapped and request.status == RequestStatus.FINISHED_ABORTED:
            return None  # The step in flight may yet report that another connector's load failed.
        settled = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)
        self.saves.advance(tracked, settled, last_chance=True)
        params = request.kv_transfer_params
        hands_over = self._config.kv_transfer_config.kv_role == "kv_producer" or (
            isinstance(params, dict) and params.get("do_remote_decode")
        )
        return {HANDOVER: self.saves.tokens_saved(tracked)} if hands_over and not self._plan.wrapped else None

    def _on_first_step(self, tracked: RequestState) -> None:
        """A request is computed for the first time since its admission. Decides whether it may be saved."""
        request = tracked.request
        tracked.computing, tracked.first_step = True, self._step
        tracked.has_local_hit = request.num_computed_tokens > tracked.loaded_tokens
        caches = self._engine_caches
        is_sound = all(caches.encoding_is_sound(feature.identifier) for feature in request.mm_features)
        if tracked.lookup and not (
            is_sound and (not tracked.has_local_hit or caches.prefix_is_sound(request))
        ):
            self.saves.stop(tracked)
            log.fault(
                "vLLM's own caches may hold entries from other weights, adapters or media, so kvpool does "
                "not save the requests that use them. Reset the prefix and encoder caches after an update."
            )

    def _record_admitted(self) -> None:
        for tracked in self.requests.values():
            if tracked.attempt is None:
                self._record(tracked)

    def _record(self, tracked: RequestState) -> None:
        self._engine_caches.record(tracked.request, tracked.admission.content if tracked.admission else None)

    def _pause_if_spinning(self, now: float) -> None:
        """An engine in its caller's process polls with no pause, which keeps the GIL from our threads."""
        if now - self._last_empty_step < PAUSE_SECONDS:
            time.sleep(PAUSE_SECONDS)
        self._last_empty_step = time.monotonic()

    def _others_load(self, output: SchedulerOutput) -> bool:
        """Whether a request starts with more computed tokens than its local hit and our own load explain."""
        started = map(self.requests.get, compat.admitted_requests(output))
        return any(t and t.request.num_computed_tokens > t.vouched_tokens for t in started)

    def _time_prefills(self, candidates: Iterable[RequestState], now: float) -> None:
        for tracked in [t for t in candidates if t.request.num_output_tokens > self._prefills[t][2]]:
            started, tokens, _ = self._prefills.pop(tracked)
            self.loads.pace.prefilled(tokens, now - started)
