"""The worker's side of the KV connector: it hands each step's jobs to the sending and receiving threads.

A method that serves one of vLLM's hooks has that hook's name. Every method runs on the model's thread, and
only a layer-wise load, a check of the weights or the last moments of a quick load make it wait.
"""

import time
from collections import deque
from functools import partial

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvpool.connector import compat
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.metadata import KVPoolConnectorMetadata, KVPoolHandshakeMetadata, KVPoolWorkerMetadata
from kvpool.connector.metrics import DropReason
from kvpool.connector.model.monitor import ModelMonitor
from kvpool.connector.worker.cache_size import cache_bytes_on_host, engine_name
from kvpool.connector.worker.neighbours import RankNeighbours
from kvpool.connector.worker.register import Caches, describe_caches
from kvpool.connector.worker.sharding import RankSharding
from kvpool.errors import KVPoolError, UnsupportedError
from kvpool.namespace import Namespace
from kvpool.namespace.peers import PeerDirectory, PoolView
from kvpool.namespace.registry import NamespacePublisher
from kvpool.namespace.verdicts import write_verdict
from kvpool.store import MEMORY_TIER, Role, StoreContext, open_store
from kvpool.transfer import JobResult, LoadJob, TransferWorker
from kvpool.transfer.jobs import chunks_before
from kvpool.transfer.layerwise import LayerwiseLoad
from kvpool.transfer.pool_size import wait_for_pool_size
from kvpool.transfer.send import SaveOperation, StepOperation
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import run_in_thread

log = RateLimitedLogger(__name__)

QUICK_LOAD_SECONDS = 0.01
"""A step waits so long for the loads from memory that it has started. Their requests then lose no step."""


class ConnectorWorker:
    """One rank's store client and transfer threads, driven by the hooks around each forward pass."""

    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        pool_config: ConnectorConfig,
        stats: StatsRecorder,
        caches: Caches,
        monitor: ModelMonitor,
    ) -> None:
        settings = pool_config.settings
        self._config, self._settings, self._monitor = config, settings, monitor
        self.rank = RankSharding(config).rank
        byte_format = "opaque" if pool_config.direct else settings.byte_format
        self.shares, sections = describe_caches(config, cache, pool_config.cache_groups, caches, byte_format)
        if not self.shares:
            raise UnsupportedError(
                "A pipeline stage has no layer with a KV cache. Choose another split of the layers."
            )
        if self.rank == 0 and not any(share.check for share in self.shares):
            log.info("This cache's pages are packed, so kvpool cannot scan them for NaN and infinity.")
        self._layers = {
            layer.name: (share, index)
            for share in self.shares
            for index, layer in enumerate(share.section.layers)
        }
        replicas = max(share.replicas for share in self.shares)
        context = StoreContext(
            settings,
            Role.WORKER,
            stats,
            hold_bytes=settings.hold_memory if pool_config.uses_prefetch else 0,
            device=str(self.shares[0].section.device),
            ranks=config.parallel_config.world_size,
            replicas=replicas,
            engine=engine_name(config),
            engine_cache_bytes=cache_bytes_on_host(config, caches, replicas),
        )
        self.store = open_store(context)
        wait_for_pool_size(self.store, logs=self.rank == 0)
        self._publisher = NamespacePublisher(self.store, on_renewed=self._read_pool)
        self._pool_views: deque[PoolView] = deque(maxlen=1)
        self.transfers = TransferWorker.open(
            self.store, self.shares, settings, stats, direct=pool_config.direct
        )
        self._neighbours = RankNeighbours(self.rank, self.shares, self.store, context, self.transfers)
        info = self.store.info()
        self.handshake = KVPoolHandshakeMetadata(
            self.rank,
            sections,
            info.place,
            monitor.weight_sources,
            self.shares[0].section.device.type,
            monitor.attention_code,
            tuple(suffix for share in self.shares for suffix in share.suffixes),
            info.capacity,
            self._neighbours.offers,
        )

        self._loads: dict[int, tuple[str, LoadJob]] = {}
        """By id, each asynchronous load and the request that waits for it."""
        self._quick_loads: list[int] = []
        self._unfilled_blocks: set[int] = set()
        self._results: list[JobResult] = []
        self._step: KVPoolConnectorMetadata | None = None
        self._open_step: compat.StepWatch | None = None
        self._last_failed_step = -1
        self._save: SaveOperation | None = None
        self._step_operations: list[StepOperation] = []
        """The save and the comparisons that wait for this step to end."""
        self._layerwise_loads: list[LayerwiseLoad] = []
        self._follows_layers = False
        """The model's forward pass is under way, and each layer's hooks fire once in it."""
        self._hooked_layers: dict[str, None] = {}
        self._hooked_layers_before: dict[str, None] = {}
        """The layers whose hook fired in this forward pass, and in the last that had any, in order."""

    def bind_connector_metadata(self, step: KVPoolConnectorMetadata) -> None:
        """Starts a step's jobs. vLLM has queued the zeroing of new blocks by now, but not the model."""
        if step is self._step:
            return
        if self._step is None:
            self.transfers.device.fence()  # Graph capture is over, so the device may begin to pin memory.
        elif self._open_step or step.step > self._step.step + 1:
            self._abandon_step(step.step - 1)
        self._step, self._open_step = step, compat.StepWatch()
        self._monitor.begin_step(step.step, step.model_check)
        if step.directory:
            self._neighbours.meet(step.directory, self.handshake.pool_id)
        if step.record and self._neighbours.keeps_records:
            self._publisher.refresh(step.record, time.monotonic())
        for pair, verdict in step.verdicts if self._neighbours.keeps_records else ():
            run_in_thread(partial(write_verdict, self.store, pair, verdict), "verdict")
        for prefetch in step.prefetches:
            self.transfers.prefetch(prefetch)
        for released in step.releases:
            self.transfers.release_prefetch(released)
        for request_id, load in step.loads:
            self._loads[load.id] = request_id, load
            self.transfers.load(load)
        for cancelled in step.cancelled:
            self.transfers.cancel(cancelled)
        # Where steps overlap, the model's thread must get on with the next one, and vLLM polls meanwhile.
        if step.loads and not (step.computes and self._config.max_concurrent_batches > 1):
            self._quick_loads = [load.id for _, load in step.loads if _is_in_memory(load)]
        if step.save:
            self._save = self.transfers.save(step.save)
            self._step_operations.append(self._save)
        self._step_operations += map(self.transfers.compare, step.comparisons)
        # With micro-batches a layer runs more than once in a step, and a full graph replays without hooks.
        self._follows_layers = self._settings.layerwise and not (
            self._config.parallel_config.use_ubatching
            or self._config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        )
        if step.layerwise_loads:
            self._start_layerwise_loads(step)
        if not step.computes:
            self.wait_for_save()  # Not every release of vLLM ends such a step.

    def wait_for_layer_load(self, name: str) -> None:
        if self._follows_layers and name in self._layers:
            self._hooked_layers[name] = None
            self._wait_for_layer(name)

    def save_kv_layer(self, name: str) -> None:
        if self._follows_layers and self._save and name in self._layers:
            self._save.layer_computed(*self._layers[name])

    def finish_forward(self) -> None:
        """Stops following layers. Later hooks belong to a drafter, which may write a layer more than once."""
        expected = self._hooked_layers_before if self._layerwise_loads else ()
        skipped = [name for name in expected if name not in self._hooked_layers]
        if self._hooked_layers:
            self._hooked_layers_before, self._hooked_layers = self._hooked_layers, {}
        self._layerwise_loads, self._follows_layers = [], False
        if skipped:
            raise KVPoolError(f"Layer {skipped[0]} ran without waiting for its KV. Set layerwise: false.")

    def wait_for_save(self) -> None:
        """Lets the step's save be copied and committed, now that all its work is queued. It does not wait."""
        if self._step and self._open_step and self._open_step.has_raised:
            self._abandon_step(self._step.step)
        elif self._follows_layers or self._layerwise_loads:
            self.finish_forward()
        if self._step and self._step_operations:
            self._start_step_operations(self._reason_to_drop(self._step))
        self._open_step = None

    def get_transfer_results(self) -> KVConnectorTransferResults:
        """Returns the requests whose loads have ended, and keeps all results for the scheduler."""
        if self._quick_loads:
            self._wait_for_quick_loads()
        ended = KVConnectorTransferResults()
        for result in self.transfers.take_results():
            self._results.append(result)
            if result.job in self._loads:
                request_id, load = self._loads.pop(result.job)
                ended.finished_recving.add(request_id)
                if result.ok:
                    continue
                if (block := _first_unfilled_block(load, result)) is None:
                    ended.failed_recving.add(request_id)
                else:
                    self._unfilled_blocks.add(block)
        return ended

    def get_block_ids_with_load_errors(self) -> set[int]:
        """Returns where each load that has ended early stops. vLLM computes its request from there on."""
        blocks, self._unfilled_blocks = self._unfilled_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> KVPoolWorkerMetadata | None:
        results, self._results = [(self.rank, result) for result in self._results], []
        models = self._monitor.take_reports()
        view = self._pool_views.pop() if self._pool_views else None
        return KVPoolWorkerMetadata(results, models, view) if results or models or view else None

    def shutdown(self) -> None:
        self._neighbours.close()
        self.transfers.close()
        self.store.close()

    def _read_pool(self, namespace: Namespace) -> None:
        """Reads the pool's records for a scheduler that cannot. It runs on the publisher's thread."""
        view = PeerDirectory(self.store, namespace).read()  # That also keeps them from eviction.
        if not self._neighbours.spans_pools:
            self._pool_views.append(view)

    def _start_step_operations(self, reason_to_drop: DropReason | None) -> None:
        operations, self._step_operations, self._save = self._step_operations, [], None
        for operation in operations:
            if reason_to_drop:
                operation.abandon(reason_to_drop.value)
            else:
                operation.step_computed()

    def _wait_for_quick_loads(self) -> None:
        deadline = time.monotonic() + QUICK_LOAD_SECONDS
        while self._quick_loads:
            self.transfers.wait_for(self._quick_loads.pop(), max(deadline - time.monotonic(), 0))

    def _start_layerwise_loads(self, step: KVPoolConnectorMetadata) -> None:
        # A layer that has never asked for its KV, such as an indexer or a drafter, gets it up front.
        silent = [name for name in self._layers if name not in self._hooked_layers_before]
        order = [*silent, *self._hooked_layers_before]
        self._layerwise_loads = [self.transfers.load_layerwise(load, order) for load in step.layerwise_loads]
        if silent:
            self._wait_for_layer(silent[-1])

    def _wait_for_layer(self, name: str) -> None:
        for load in self._layerwise_loads:
            load.wait(name)

    def _reason_to_drop(self, step: KVPoolConnectorMetadata) -> DropReason | None:
        """Returns why a step's save must be dropped, where the scheduler could not know that yet."""
        was_in_flight = step.step <= self._last_failed_step + self._config.max_concurrent_batches
        if was_in_flight and step.save_since_step <= self._last_failed_step:
            return DropReason.STEP_FAILED
        return None if self._monitor.has_used(step.save_adapters) else DropReason.ADAPTER_CHANGED

    def _abandon_step(self, step: int) -> None:
        """Drops the save of a step that raised before its end, whose blocks hold only part of its KV."""
        self._last_failed_step = step
        self._monitor.report_failed_step()
        self._start_step_operations(DropReason.STEP_FAILED)
        self._layerwise_loads, self._hooked_layers = [], {}


def _is_in_memory(load: LoadJob) -> bool:
    return load.prefetch is not None or load.plan.tier == MEMORY_TIER


def _first_unfilled_block(load: LoadJob, result: JobResult) -> int | None:
    """Returns the block before which a load that ended early is of use, or None if none of it is."""
    if not load.plan.keeps_part:
        return None
    [chunks] = load.chunks.values()
    loaded = chunks_before(result.unfinished, chunks.chunk_keys)
    return int(chunks.blocks[loaded, 0]) if loaded else None
