"""`KVPoolECConnector`, which hands each of vLLM's hooks to the scheduler's side or the worker's."""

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
from kvpool.connector.base import ConnectorSides, waiting_for_encodings
from kvpool.connector.encoder.config import check_supported, encoder_ranks
from kvpool.connector.encoder.metadata import EncoderConnectorMetadata, EncoderWorkerMetadata
from kvpool.connector.encoder.metrics import EncoderPromMetrics
from kvpool.connector.encoder.scheduler import EncoderScheduler
from kvpool.connector.encoder.worker import EncoderCache, EncoderWorker
from kvpool.connector.metadata import KVPoolHandshakeMetadata
from kvpool.connector.metrics import KVPoolStats
from kvpool.connector.startup import exit_on_startup_error, settings_of
from kvpool.utils.stats import StatsRecorder


class KVPoolECConnector(ConnectorSides[EncoderScheduler, EncoderWorker], ECConnectorBase):
    """The encoder cache's connector. vLLM makes one for its scheduler and one for each rank."""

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
                self._start_worker(EncoderWorker(vllm_config, settings, self._stats, rank))

    # The scheduler's side.

    def bind_encoder_cache_query(self, query: Callable[[Request, int], int | None]) -> None:
        self.scheduler.cached_rows = query

    def on_new_request(self, request: Request) -> None:
        if request.mm_features:
            self.scheduler.on_new_request(request)

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        admitted = self.scheduler.ensure_cache_available(request, num_computed_tokens)
        (waiting_for_encodings.discard if admitted else waiting_for_encodings.add)(request)
        return admitted

    def has_cache_item(self, identifier: str) -> bool:
        # After a no, vLLM encodes the item, or fails its request alone if that came without the media.
        return self.scheduler.has_cache_item(identifier)

    def take_unavailable_requests(self) -> set[str]:
        return self.scheduler.take_unavailable_requests()

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        self.scheduler.update_state_after_alloc(request, index)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> EncoderConnectorMetadata:
        return self.scheduler.build_connector_meta(scheduler_output)

    def update_connector_output(self, connector_output: ECConnectorOutput) -> None:
        if isinstance(reported := connector_output.ec_connector_worker_meta, EncoderWorkerMetadata):
            self.scheduler.update_connector_output(reported)

    def request_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        # True would keep the request's KV blocks for good. A save has its own reference to its tensor.
        self.scheduler.request_finished(request)
        if not (self.is_producer and request.mm_features):
            return False, None
        return False, collect_ec_item_metadata(request.mm_features, self.scheduler.inspector.resolver)

    def has_pending_push_work(self) -> bool:
        # Jobs and their results travel only with steps.
        return len(self.scheduler.jobs) > 0 or self.scheduler.model.is_being_checked

    # The worker's side.

    def bind_connector_metadata(self, connector_metadata: EncoderConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self.worker:
            self.worker.bind_connector_metadata(connector_metadata)

    def start_load_caches(self, encoder_cache: EncoderCache, **kwargs: Any) -> None:
        if self.worker:
            self.worker.start_load_caches(self._get_connector_metadata(), encoder_cache)

    def start_save_caches(self, encoder_cache: EncoderCache, **kwargs: Any) -> None:
        self._cache = encoder_cache

    def save_caches(self, encoder_cache: EncoderCache, mm_hash: str, **kwargs: Any) -> None:
        """Only notes the cache. Saves start in `get_finished`, which also sees what was encoded earlier."""
        self._cache = encoder_cache

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, None]:
        if self.worker:
            self.worker.save(self._get_connector_metadata(), self._cache)
        return None, None

    def build_connector_worker_meta(self) -> EncoderWorkerMetadata | None:
        return self.worker.build_connector_worker_meta() if self.worker else None

    # Both sides.

    def reset(self) -> None:
        if self.role is ECConnectorRole.SCHEDULER:
            self.scheduler.reset()

    def get_ec_connector_stats(self) -> KVPoolStats | None:
        return self._take_stats()

    @classmethod
    def build_ec_connector_stats(cls, data: dict[str, Any] | None = None) -> KVPoolStats:
        return KVPoolStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> EncoderPromMetrics:
        return EncoderPromMetrics(*args, **kwargs)


def _handshake(engine_worker: Any) -> KVPoolHandshakeMetadata | None:
    """Returns a rank's handshake. It runs on that rank, once the model is loaded."""
    worker = getattr(get_ec_transfer(), "worker", None)
    if not isinstance(worker, EncoderWorker):
        return None
    worker.watch(engine_worker.model_runner)
    return KVPoolHandshakeMetadata(worker.rank, [], worker.store.info().place, worker.monitor.weight_sources)
