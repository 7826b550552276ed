"""`KVPoolConnector`: vLLM's hooks, each handed to the scheduler's side or the worker's."""

import atexit
from collections.abc import Iterable, Mapping
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvpool.config import Settings
from kvpool.connector import compat
from kvpool.connector.config import is_direct, make_connector_config
from kvpool.connector.metadata import KVPoolConnectorMetadata, KVPoolHandshakeMetadata, KVPoolWorkerMetadata
from kvpool.connector.metrics import KVPoolPromMetrics, KVPoolStats
from kvpool.connector.model.monitor import ModelMonitor
from kvpool.connector.scheduler.scheduler import ConnectorScheduler
from kvpool.connector.startup import exit_on_startup_error, settings_of
from kvpool.connector.worker.register import Caches
from kvpool.connector.worker.sharding import RankSharding
from kvpool.connector.worker.worker import ConnectorWorker
from kvpool.store import check_store
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder

log = RateLimitedLogger(__name__)


def _settings(extra_config: Mapping[str, Any]) -> Settings:
    """For the class's own hooks, which vLLM calls in its front end before any engine process starts."""
    with exit_on_startup_error():
        settings = settings_of(extra_config)
        check_store(settings)
        return settings


class KVPoolConnector(KVConnectorBase_V1, SupportsHMA):
    scheduler: ConnectorScheduler
    worker: ConnectorWorker | None = None
    """None until the caches are registered."""
    _monitor: ModelMonitor | None = None

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.plan = make_connector_config(vllm_config, kv_cache_config, compat.outer_transfer_config(self))
        self._stats, self._layerwise = StatsRecorder(), self.plan.settings.layerwise
        if role is not KVConnectorRole.SCHEDULER:
            return
        compat.warn_if_untested()
        if self.plan.switches_policy:
            self._kv_transfer_config.kv_load_failure_policy = "recompute"
            log.info(
                "kvpool has set kv_load_failure_policy to recompute, so that a failed load fails no request. "
                "switch_failure_policy: false leaves it alone."
            )
        geometry = self.plan.geometry
        if (
            geometry.has_state
            and self.plan.settings.save_decode
            and kv_cache_config.prefix_cache_retention_interval == 0
        ):
            # By default vLLM offers no state from among the generated tokens.
            kv_cache_config.prefix_cache_retention_interval = geometry.chunk_tokens
        self.scheduler = ConnectorScheduler(vllm_config, self.plan, self._stats)

    # What we declare.

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return True

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> object:
        return compat.kv_cache_access(is_direct(_settings(kv_transfer_config.kv_connector_extra_config)))

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        # vLLM means pages that were written for this very layout, which is our opaque form.
        settings = _settings(kv_transfer_config.kv_connector_extra_config)
        return settings.byte_format == "opaque" or is_direct(settings)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return _settings(extra_config).layerwise

    # The scheduler's side.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata(self, metadata: Mapping[Any, KVPoolHandshakeMetadata]) -> None:
        self.scheduler.handshake(sorted(metadata.values(), key=lambda worker: worker.rank))

    set_xfer_handshake_metadata_pp_aware = set_xfer_handshake_metadata

    def on_new_request(self, request: Request) -> None:
        self.scheduler.arrived(request)

    def may_load_async(self, request: Request) -> bool:
        long_enough = request.num_tokens > self.plan.geometry.chunk_tokens
        return bool(self.plan.settings.load and long_enough and not compat.skips_external_kv(request))

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self.scheduler.matched(request, num_computed_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self.scheduler.allocated(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[object, int]:
        tier = self.scheduler.requests[request.request_id].tier
        return {compat.cache_hit_source(tier): num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVPoolConnectorMetadata:
        return self.scheduler.step(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self.scheduler.heard(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        # Each save holds its own blocks, so the request's can go.
        return False, self.scheduler.finished(request)

    request_finished = request_finished_all_groups

    def has_pending_block_frees(self) -> bool:
        return self.scheduler.saves.held > 0

    def has_pending_push_work(self) -> bool:
        return self.scheduler.busy

    def take_events(self) -> Iterable[KVCacheEvent]:
        return self.scheduler.events.take() if self.scheduler.events else ()

    def reset_cache(self) -> bool:
        self.scheduler.reset()
        return True

    # The worker's side.

    def register_kv_caches(self, kv_caches: Caches) -> None:
        self.shutdown()
        config = self._vllm_config
        # A monitor outlasts a second registration, by which time the weights may not be the first ones.
        self._monitor = self._monitor or ModelMonitor(
            config, RankSharding(config).rank, compat.model_runner(), with_drafter=True
        )
        self.worker = ConnectorWorker(
            config, self._kv_cache_config, self.plan, self._stats, kv_caches, self._monitor
        )
        # An engine in the caller's own process is often never shut down, and its last saves still count.
        atexit.register(self.shutdown)

    def unregister_kv_caches(self) -> None:
        if self.worker:
            self.worker.expose(False)

    def restore_kv_caches(self) -> None:
        if self.worker:
            self.worker.expose(True)

    def get_handshake_metadata(self) -> KVPoolHandshakeMetadata | None:
        return self.worker.handshake if self.worker else None

    def bind_connector_metadata(self, connector_metadata: KVPoolConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self.worker:
            self.worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """Loads start when the step is bound: vLLM may call this only after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._layerwise and self.worker:
            self.worker.before_layer(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: Any) -> None:
        if self._layerwise and self.worker:
            self.worker.after_layer(layer_name)

    def finish_forward(self) -> None:
        if self.worker:
            self.worker.end_forward()

    def wait_for_save(self) -> None:
        if self.worker:
            self.worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self.worker.take_results() if self.worker else KVConnectorTransferResults()

    def build_connector_worker_meta(self) -> KVPoolWorkerMetadata | None:
        return self.worker.take_reports() if self.worker else None

    # Both sides.

    def get_kv_connector_stats(self) -> KVPoolStats | None:
        data = self._stats.take()
        return KVPoolStats.of(data, self.worker.handshake.rank if self.worker else None) if data else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> KVPoolStats:
        return KVPoolStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> KVPoolPromMetrics:
        return KVPoolPromMetrics(*args, **kwargs)

    def shutdown(self) -> None:
        if self.role is KVConnectorRole.SCHEDULER:
            self.scheduler.close()
        elif worker := self.worker:
            self.worker = None
            atexit.unregister(self.shutdown)
            worker.close()
