"""`KVPoolECConnector`: vLLM's hooks, each handed to the scheduler's side or the worker's."""

import atexit
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.ec_transfer import get_ec_transfer
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorRole
from vllm.distributed.ec_transfer.ec_connector.utils import collect_ec_item_metadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ECConnectorOutput
from vllm.v1.request import Request

from kvpool.connector.encoder import deferred
from kvpool.connector.encoder.engine import check_supported, encoder_ranks
from kvpool.connector.encoder.messages import EncoderJobs, EncoderReports
from kvpool.connector.encoder.metrics import EncoderPromMetrics
from kvpool.connector.encoder.scheduler import Scheduler
from kvpool.connector.encoder.worker import EncoderCache, Worker
from kvpool.connector.messages import Handshake
from kvpool.connector.metrics import PoolStats
from kvpool.connector.startup import callers, model_runner, one_message, settings_of
from kvpool.stats import Stats


class KVPoolECConnector(ECConnectorBase):
    scheduler: Scheduler
    worker: Worker | None = None
    """None on a rank that never runs the encoder."""

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        self._stats = Stats()
        self._cache: EncoderCache = {}
        parallel = vllm_config.parallel_config
        with one_message():
            settings = settings_of(vllm_config.ec_transfer_config.ec_connector_extra_config)
            check_supported(vllm_config)
            if role is ECConnectorRole.SCHEDULER:
                self.scheduler = Scheduler(vllm_config, settings, self._stats, _handshakes())
            elif (rank := parallel.rank % parallel.world_size) < encoder_ranks(vllm_config):
                self.worker = Worker(vllm_config, settings, self._stats, rank)
                # An engine in the caller's own process is often never shut down, and its last saves count.
                atexit.register(self.shutdown)

    # The scheduler's side.

    def bind_encoder_cache_query(self, query: Callable[[Request, int], int | None]) -> None:
        self.scheduler.cached_rows = query

    def on_new_request(self, request: Request) -> None:
        if request.mm_features:
            self.scheduler.arrived(request)

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        admitted = self.scheduler.admits(request, num_computed_tokens)
        (deferred.discard if admitted else deferred.add)(request)
        return admitted

    def has_cache_item(self, identifier: str) -> bool:
        # After a no, vLLM encodes the item, or fails its request alone if that came without the media.
        return self.scheduler.holds(identifier)

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        self.scheduler.allocated(request, index)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> EncoderJobs:
        return self.scheduler.step(scheduler_output)

    def update_connector_output(self, connector_output: ECConnectorOutput) -> None:
        if isinstance(reports := connector_output.ec_connector_worker_meta, EncoderReports):
            self.scheduler.heard(reports)

    def request_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        # True would keep the request's KV blocks for good. A save has its own reference to its tensor.
        self.scheduler.finished(request)
        if not (self.is_producer and request.mm_features):
            return False, None
        return False, collect_ec_item_metadata(request.mm_features, self.scheduler.resolver)

    def has_pending_push_work(self) -> bool:
        # Jobs and reports travel only with steps.
        return len(self.scheduler.ledger) > 0 or self.scheduler.model.is_being_checked

    # The worker's side.

    def start_worker_services(self) -> None:
        if self.worker:
            self.worker.watch(model_runner())

    def bind_connector_metadata(self, connector_metadata: EncoderJobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self.worker:
            self.worker.begin_step(connector_metadata)

    def start_load_caches(self, encoder_cache: EncoderCache, **kwargs: Any) -> None:
        if self.worker:
            self.worker.load(self._get_connector_metadata(), encoder_cache)

    def start_save_caches(self, encoder_cache: EncoderCache, **kwargs: Any) -> None:
        self._cache = encoder_cache

    def save_caches(self, encoder_cache: EncoderCache, mm_hash: str, **kwargs: Any) -> None:
        """Saves start in `get_finished`: vLLM calls this only for what the step itself has encoded."""
        self._cache = encoder_cache

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, None]:
        if self.worker:
            self.worker.save(self._get_connector_metadata(), self._cache)
        return None, None

    def build_connector_worker_meta(self) -> EncoderReports | None:
        return self.worker.take_reports() if self.worker else None

    # Both sides.

    def reset(self) -> None:
        if self.role is ECConnectorRole.SCHEDULER:
            self.scheduler.reset()

    def get_ec_connector_stats(self) -> PoolStats | None:
        data = self._stats.take()
        return PoolStats.of(data, self.worker.rank if self.worker else None) if data else None

    @classmethod
    def build_ec_connector_stats(cls, data: dict[str, Any] | None = None) -> PoolStats:
        return PoolStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> EncoderPromMetrics:
        return EncoderPromMetrics(*args, **kwargs)

    def shutdown(self) -> None:
        if self.role is ECConnectorRole.SCHEDULER:
            self.scheduler.close()
        elif worker := self.worker:
            self.worker = None
            atexit.unregister(self.shutdown)
            worker.close()


def _handshakes() -> list[Handshake]:
    """vLLM has no handshake for this kind of connector, so we ask through the engine that is starting us."""
    cores = callers(lambda caller: hasattr(caller, "model_executor"))
    answers = cores[0].model_executor.collective_rpc(_handshake) if cores else []
    return [answer for answer in answers if answer]


def _handshake(_: object) -> Handshake | None:
    """Runs on each rank."""
    worker = getattr(get_ec_transfer(), "worker", None)
    if not isinstance(worker, Worker):
        return None
    return Handshake(worker.rank, [], worker.store.info().place, worker.monitor.weight_sources)
