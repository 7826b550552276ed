"""The worker's side of the connector: it hands each step's jobs to the transfer threads.

Every method runs on the model's thread. Only a layer-wise load, or a check of the weights, makes it wait.
"""

import time

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvpool.connector import compat
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.metadata import KVPoolConnectorMetadata, KVPoolHandshakeMetadata, KVPoolWorkerMetadata
from kvpool.connector.model.monitor import ModelMonitor
from kvpool.connector.worker.register import Caches, translate
from kvpool.connector.worker.sharding import RankSharding
from kvpool.device import open_device
from kvpool.errors import KVPoolError, UnsupportedError
from kvpool.layout import allocations
from kvpool.namespace.registry import NamespacePublisher
from kvpool.store import DirectStore, Role, StoreContext, open_store
from kvpool.transfer import JobResult, TransferWorker
from kvpool.transfer.layerwise import LayerwiseLoad
from kvpool.transfer.send import SaveOperation
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder

log = RateLimitedLogger(__name__)


class ConnectorWorker:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        plan: ConnectorConfig,
        stats: StatsRecorder,
        caches: Caches,
        monitor: ModelMonitor,
    ) -> None:
        settings, parallel = plan.settings, config.parallel_config
        self._config, self._plan, self._monitor = config, plan, monitor
        self._rank = RankSharding(config).rank
        byte_format = "opaque" if plan.direct else settings.byte_format
        self._shares, sections = translate(config, cache, plan.geometry, caches, byte_format)
        if not self._shares:
            raise UnsupportedError(
                "A pipeline stage has no layer with a KV cache. Choose another split of the layers."
            )
        self._layers = {
            layer.name: (share, index)
            for share in self._shares
            for index, layer in enumerate(share.section.layers)
        }
        device = self._shares[0].section.device
        client = StoreContext(
            settings,
            Role.WORKER,
            stats,
            hold_bytes=settings.hold_memory if plan.holds else 0,
            device=str(device),
            ranks=parallel.world_size,
            replicas=max(share.replicas for share in self._shares),
        )
        self.store = open_store(client)
        self._recorder = NamespacePublisher(self.store)
        checks = [share.check for share in self._shares if share.check]
        scanned = [check.narrowed.section for check in checks if isinstance(self.store, DirectStore)]
        copied = [*(share.section for share in self._shares), *scanned]
        self._device = open_device(copied, settings.device, self.store)
        if not checks and self._rank == 0:
            log.info("This cache's pages are packed, so kvpool cannot scan them for NaN and infinity.")
        self.transfers = TransferWorker(self.store, self._device, self._shares, settings, stats)
        self.expose(True)
        self.handshake = KVPoolHandshakeMetadata(
            self._rank, sections, self.store.info().place, self._monitor.weight_sources
        )

        self._waiting: dict[int, str] = {}
        self._reports: list[JobResult] = []
        self._step: KVPoolConnectorMetadata | None = None
        self._open_step: compat.StepWatch | None = None
        self._failed_step = -1
        self._saving: SaveOperation | None = None
        self._loading: list[LayerwiseLoad] = []
        # Layers whose hook fired in this forward pass, and in the last one that had any.
        self._hooked: dict[str, None] = {}
        self._hooked_before: dict[str, None] = {}
        self._in_forward = False

    def expose(self, exposed: bool) -> None:
        """Lets a store that moves the pages itself reach the cache, or stops it before a sleep."""
        if isinstance(self.store, DirectStore):
            self.store.register(allocations(share.section for share in self._shares) if exposed else [])

    def begin_step(self, jobs: KVPoolConnectorMetadata) -> None:
        """vLLM has queued the zeroing of new blocks by now, and not yet the forward pass."""
        if jobs is self._step:
            return
        if self._step is None:
            self._device.fence()  # Graph capture is over, so the device may begin to pin the pool's memory.
        elif self._open_step or jobs.step > self._step.step + 1:
            self._abandon_step(jobs.step - 1)
        self._step, self._open_step = jobs, compat.StepWatch()
        self._monitor.begin_step(jobs.step, jobs.model_check)
        if jobs.record and self._rank == 0:
            self._recorder.tend(jobs.record, time.monotonic())
        for hold in jobs.holds:
            self.transfers.hold(hold)
        for released in jobs.releases:
            self.transfers.release(released)
        for request, load in jobs.loads:
            self._waiting[load.id] = request
            self.transfers.load(load)
        if jobs.save:
            self._saving = self.transfers.save(jobs.save)
        # With micro-batches a layer runs more than once in a step, and a full graph replays without hooks.
        self._in_forward = self._plan.settings.layerwise and not (
            self._config.parallel_config.use_ubatching
            or self._config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        )
        if jobs.layerwise_loads:
            # A layer never seen to ask for its KV, such as an indexer or a drafter, gets it up front.
            silent = [name for name in self._layers if name not in self._hooked_before]
            order = [*silent, *self._hooked_before]
            self._loading = [self.transfers.load_layerwise(load, order) for load in jobs.layerwise_loads]
            if silent:
                self._wait_for(silent[-1])
        if not jobs.computes:
            self.end_step()  # Not every release of vLLM ends such a step.

    def before_layer(self, name: str) -> None:
        if self._in_forward and name in self._layers:
            self._hooked[name] = None
            self._wait_for(name)

    def after_layer(self, name: str) -> None:
        if self._in_forward and self._saving and name in self._layers:
            self._saving.layer_computed(*self._layers[name])

    def end_forward(self) -> None:
        """Hooks that fire after this belong to a drafter, which may write a layer more than once."""
        skipped = [name for name in self._hooked_before if name not in self._hooked] if self._loading else []
        if self._hooked:
            self._hooked_before, self._hooked = self._hooked, {}
        self._loading, self._in_forward = [], False
        if skipped:
            raise KVPoolError(f"Layer {skipped[0]} ran without waiting for its KV. Set layerwise: false.")

    def end_step(self) -> None:
        """The forward pass and any drafting are queued, so the step's save may be copied and committed."""
        if self._step and self._open_step and self._open_step.has_raised:
            self._abandon_step(self._step.step)
        elif self._in_forward or self._loading:
            self.end_forward()
        if (jobs := self._step) and (saving := self._saving):
            # The scheduler planned the steps that were in flight before it could hear of a failure.
            was_unheard = jobs.step <= self._failed_step + self._config.max_concurrent_batches
            if was_unheard and jobs.save_since_step <= self._failed_step:
                saving.abandon("step_failed")
            elif not self._monitor.has_used(jobs.save_adapters):
                saving.abandon("adapter_changed")
            else:
                saving.step_computed()
        self._saving = self._open_step = None

    def take_results(self) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        for report in self.transfers.take_reports():
            self._reports.append(report)
            if (request := self._waiting.pop(report.job, None)) is not None:
                results.finished_recving.add(request)
                if not report.ok:
                    results.failed_recving.add(request)
        return results

    def take_reports(self) -> KVPoolWorkerMetadata | None:
        reports, self._reports = self._reports, []
        models = self._monitor.take_reports()
        return (
            KVPoolWorkerMetadata([(self._rank, report) for report in reports], models)
            if reports or models
            else None
        )

    def close(self) -> None:
        self.transfers.close()
        self._device.close()
        self.store.close()

    def _abandon_step(self, step: int) -> None:
        """A step raised before its end, so its blocks hold only part of its KV."""
        self._failed_step = step
        self._monitor.report_failed_step()
        if self._saving:
            self._saving.abandon("step_failed")
        self._saving, self._loading, self._hooked = None, [], {}

    def _wait_for(self, layer: str) -> None:
        for load in self._loading:
            load.wait(layer)
