"""`KVPoolConnector`, which hands each of vLLM's hooks to the scheduler's side or the worker's."""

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
from kvpool.connector.base import ConnectorSides
from kvpool.connector.config import make_connector_config
from kvpool.connector.metadata import KVPoolConnectorMetadata, KVPoolHandshakeMetadata, KVPoolWorkerMetadata
from kvpool.connector.metrics import KVPoolPromMetrics, KVPoolStats
from kvpool.connector.model.monitor import ModelMonitor
from kvpool.connector.scheduler.scheduler import ConnectorScheduler
from kvpool.connector.startup import exit_on_startup_error, settings_of
from kvpool.connector.worker.register import Caches
from kvpool.connector.worker.sharding import RankSharding
from kvpool.connector.worker.worker import ConnectorWorker
from kvpool.store import capabilities_of, check_store, medium_of
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder

log = RateLimitedLogger(__name__)


def _checked_settings(extra_config: Mapping[str, Any]) -> Settings:
    """Returns the settings for a class-level hook. vLLM calls those before it starts any engine process."""
    with exit_on_startup_error():
        settings = settings_of(extra_config)
        check_store(settings)
        return settings


class KVPoolConnector(ConnectorSides[ConnectorScheduler, ConnectorWorker], KVConnectorBase_V1, SupportsHMA):
    """The KV connector. vLLM makes one for its scheduler and one for each rank."""

    _monitor: ModelMonitor | None = None

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        outer = compat.outer_transfer_config(self)
        self.pool_config = make_connector_config(vllm_config, kv_cache_config, outer)
        self._stats, self._layerwise = StatsRecorder(), self.pool_config.settings.layerwise
        if role is KVConnectorRole.SCHEDULER:
            compat.warn_if_untested()
            self._adjust_vllm(kv_cache_config)
            self.scheduler = ConnectorScheduler(vllm_config, self.pool_config, self._stats)

    def _adjust_vllm(self, kv_cache_config: KVCacheConfig) -> None:
        """Makes the only two changes that kvpool makes to vLLM's configuration."""
        if self.pool_config.switches_policy:
            self._kv_transfer_config.kv_load_failure_policy = "recompute"
            log.info(
                "kvpool has set kv_load_failure_policy to recompute: if a prefix cannot be loaded from the "
                "pool, vLLM computes it, and the request does not fail. To keep vLLM's own policy, give "
                "kvpool the setting `switch_failure_policy: false`."
            )
        groups = self.pool_config.cache_groups
        wants_decode_states = groups.has_state and self.pool_config.settings.save_decode
        if wants_decode_states and kv_cache_config.prefix_cache_retention_interval == 0:
            # By default vLLM keeps at most the last state from among the generated tokens.
            kv_cache_config.prefix_cache_retention_interval = groups.chunk_tokens

    # What the connector declares.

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
        settings = _checked_settings(kv_transfer_config.kv_connector_extra_config)
        return compat.kv_cache_access(registers=capabilities_of(settings).direct)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        # vLLM means pages that were written for this very layout, which is our opaque form.
        settings = _checked_settings(kv_transfer_config.kv_connector_extra_config)
        return settings.byte_format == "opaque" or capabilities_of(settings).direct

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return _checked_settings(extra_config).layerwise

    # The scheduler's side.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.scheduler.bind_kv_cache_manager(kv_cache_manager)

    def set_xfer_handshake_metadata(self, metadata: Mapping[Any, KVPoolHandshakeMetadata]) -> None:
        self.scheduler.set_xfer_handshake_metadata(sorted(metadata.values(), key=lambda worker: worker.rank))

    set_xfer_handshake_metadata_pp_aware = set_xfer_handshake_metadata

    def on_new_request(self, request: Request) -> None:
        self.scheduler.on_new_request(request)

    def may_load_async(self, request: Request) -> bool:
        groups = self.pool_config.cache_groups
        long_enough = request.num_tokens > (
            groups.hash_tokens if groups.can_have_tails else groups.chunk_tokens
        )
        return bool(self.pool_config.settings.load and long_enough and not compat.skips_external_kv(request))

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self.scheduler.get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self.scheduler.update_state_after_alloc(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[object, int]:
        if not num_external_tokens:
            return {}
        offer = self.scheduler.requests[request.request_id].admission.offer
        medium = medium_of(self.pool_config.settings, offer.tier if offer else "")
        return {compat.cache_hit_source(medium): num_external_tokens}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVPoolConnectorMetadata:
        return self.scheduler.build_connector_meta(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self.scheduler.update_connector_output(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        # Each save holds its own blocks, so vLLM may free the request's.
        return False, self.scheduler.request_finished(request)

    request_finished = request_finished_all_groups

    def has_pending_block_frees(self) -> bool:
        return self.scheduler.saves.queue.frees_blocks_soon

    def has_pending_push_work(self) -> bool:
        return self.scheduler.has_pending_push_work()

    def take_events(self) -> Iterable[KVCacheEvent]:
        return self.scheduler.events.take() if self.scheduler.events else ()

    def reset_cache(self) -> bool:
        self.scheduler.reset_cache()
        return True

    # The worker's side.

    def register_kv_caches(self, kv_caches: Caches) -> None:
        self.shutdown()
        config, cache = self._vllm_config, self._kv_cache_config
        # A monitor outlasts a second registration, by which time the weights may not be the first ones.
        self._monitor = self._monitor or ModelMonitor(
            config, RankSharding(config).rank, compat.model_runner()
        )
        self._start_worker(
            ConnectorWorker(config, cache, self.pool_config, self._stats, kv_caches, self._monitor)
        )

    def unregister_kv_caches(self) -> None:
        if self.worker and (direct := self.worker.transfers.direct):
            direct.unregister()

    def restore_kv_caches(self) -> None:
        if self.worker and (direct := self.worker.transfers.direct):
            direct.register()

    def get_handshake_metadata(self) -> KVPoolHandshakeMetadata | None:
        return self.worker.handshake if self.worker else None

    def bind_connector_metadata(self, connector_metadata: KVPoolConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self.worker:
            self.worker.bind_connector_metadata(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """Does nothing. Loads start when the step is bound, as vLLM may call this after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._layerwise and self.worker:
            self.worker.wait_for_layer_load(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: Any) -> None:
        if self._layerwise and self.worker:
            self.worker.save_kv_layer(layer_name)

    def finish_forward(self) -> None:
        if self.worker:
            self.worker.finish_forward()

    def wait_for_save(self) -> None:
        if self.worker:
            self.worker.wait_for_save()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self.worker.get_transfer_results() if self.worker else KVConnectorTransferResults()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self.worker.get_block_ids_with_load_errors() if self.worker else set()

    def build_connector_worker_meta(self) -> KVPoolWorkerMetadata | None:
        return self.worker.build_connector_worker_meta() if self.worker else None

    # Both sides.

    def get_kv_connector_stats(self) -> KVPoolStats | None:
        return self._take_stats()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> KVPoolStats:
        return KVPoolStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> KVPoolPromMetrics:
        return KVPoolPromMetrics(*args, **kwargs)
