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

from kvpool.connector import compat
from kvpool.connector.base import waiting_for_encodings
from kvpool.connector.encoder.config import check_supported, encoder_ranks
from kvpool.connector.encoder.metadata import EncoderConnectorMetadata, EncoderWorkerMetadata
from kvpool.connector.encoder.metrics import EncoderPromMetrics
from kvpool.connector.encoder.scheduler import EncoderScheduler
from kvpool.connector.encoder.worker import EncoderCache, EncoderWorker
from kvpool.connector.metadata import KVPoolHandshakeMetadata
from kvpool.connector.metrics import KVPoolStats
from kvpool.connector.startup import exit_on_startup_error, settings_of
from kvpool.utils.stats import StatsRecorder


class KVPoolECConnector(ECConnectorBase):
    scheduler: EncoderScheduler
    worker: EncoderWorker | None = None
    """None on a rank that never runs the encoder."""

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        self._stats = StatsRecorder()
        self._cache: EncoderCache = {}
        parallel = vllm_config.parallel_config
        with exit_on_startup_error():
            settings = settings_of(vllm_config.ec_transfer_config.ec_connector_extra_config)
            check_supported(vllm_config)
            if role is ECConnectorRole.SCHEDULER:
                compat.warn_if_untested()
                query = compat.encoder_cache_query()
                # vLLM has no handshake for this kind of connector.
                workers = [answer for answer in compat.ask_workers(_handshake) if answer]
                self.scheduler = EncoderScheduler(vllm_config, settings, self._stats, workers)
                if query:
                    self.bind_encoder_cache_query(query)
            elif (rank := parallel.rank % parallel.world_size) < encoder_ranks(vllm_config):
                self.worker = EncoderWorker(vllm_config, settings, self._stats, rank)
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
        (waiting_for_encodings.discard if admitted else waiting_for_encodings.add)(request)
        return admitted

    def has_cache_item(self, identifier: str) -> bool:
        # After a no, vLLM encodes the item, or fails its request alone if that came without the media.
        return self.scheduler.holds(identifier)

    def take_unavailable_requests(self) -> set[str]:
        return self.scheduler.take_failed()

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        self.scheduler.allocated(request, index)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> EncoderConnectorMetadata:
        return self.scheduler.step(scheduler_output)

    def update_connector_output(self, connector_output: ECConnectorOutput) -> None:
        if isinstance(reports := connector_output.ec_connector_worker_meta, EncoderWorkerMetadata):
            self.scheduler.heard(reports)

    def request_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        # True would keep the request's KV blocks for good. A save has its own reference to its tensor.
        self.scheduler.finished(request)
        if not (self.is_producer and request.mm_features):
            return False, None
        return False, collect_ec_item_metadata(request.mm_features, self.scheduler.inspector.resolver)

    def has_pending_push_work(self) -> bool:
        # Jobs and reports travel only with steps.
        return len(self.scheduler.ledger) > 0 or self.scheduler.model.is_being_checked

    # The worker's side.

    def bind_connector_metadata(self, connector_metadata: EncoderConnectorMetadata) -> None:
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

    def build_connector_worker_meta(self) -> EncoderWorkerMetadata | None:
        return self.worker.take_reports() if self.worker else None

    # Both sides.

    def reset(self) -> None:
        if self.role is ECConnectorRole.SCHEDULER:
            self.scheduler.reset()

    def get_ec_connector_stats(self) -> KVPoolStats | None:
        data = self._stats.take()
        return KVPoolStats.of(data, self.worker.rank if self.worker else None) if data else None

    @classmethod
    def build_ec_connector_stats(cls, data: dict[str, Any] | None = None) -> KVPoolStats:
        return KVPoolStats(data or {})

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


def _handshake(engine_worker: Any) -> KVPoolHandshakeMetadata | None:
    """Runs on each rank, once its model is loaded."""
    worker = getattr(get_ec_transfer(), "worker", None)
    if not isinstance(worker, EncoderWorker):
        return None
    worker.watch(engine_worker.model_runner)
    return KVPoolHandshakeMetadata(worker.rank, [], worker.store.info().place, worker.monitor.weight_sources)
