"""A rank's side of the encoder cache.

The model's thread starts jobs, takes their results and owns the tables. One thread copies new encodings off
the device, so that a slow store never keeps device memory. The sending and receiving threads talk to the
store. A prefetched tensor belongs to a receiving thread until its job's result, and is read-only after.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from kvpool.config import Settings
from kvpool.connector.encoder import storage
from kvpool.connector.encoder.config import worker_role
from kvpool.connector.encoder.lifecycle import PrefetchEncodingJob
from kvpool.connector.encoder.metadata import (
    EncoderConnectorMetadata,
    EncoderWorkerMetadata,
    FindEncodingJob,
    SaveEncodingJob,
)
from kvpool.connector.model.monitor import ModelMonitor
from kvpool.device import record_fence
from kvpool.errors import KVPoolError, StoreError
from kvpool.namespace.registry import NamespacePublisher
from kvpool.store import StoreContext, open_store
from kvpool.transfer import JobResult
from kvpool.transfer.finite import is_finite
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.worker import CLOSE_SECONDS
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.released_paths import keep_released_names
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import CompletionQueue, PriorityThreadPool

log = RateLimitedLogger(__name__)

EncoderCache = dict[str, torch.Tensor]


@dataclass(eq=False)
class _PrefetchedEncoding:
    progress: JobProgress
    tensor: torch.Tensor | None = None


class EncoderWorker:
    """Prefetches, loads and saves encodings on one rank.

    A prefetch copies its encoding out of the store's leases. It can then stay resident without keeping any of
    the pool, and be larger than the staging memory.
    """

    def __init__(self, config: VllmConfig, settings: Settings, stats: StatsRecorder, rank: int) -> None:
        self._config, self._settings, self._stats, self.rank = config, settings, stats, rank
        parallel, kind = config.parallel_config, current_platform.device_type
        self._module = torch.get_device_module(kind)
        index = None if kind == "cpu" else self._module.current_device()
        self._device = torch.device(kind) if index is None else torch.device(kind, index)
        client = StoreContext(
            settings,
            worker_role(config, settings),
            stats,
            device=str(self._device),
            ranks=parallel.world_size,
            replicas=parallel.tensor_parallel_size,
        )
        self.store = open_store(client)
        self._publisher = NamespacePublisher(self.store)
        self._stream = self._module.Stream()
        """For copies off the device, which on the default stream could hold up the model's kernels."""
        self._copying = PriorityThreadPool("encoder-copy", 1)
        self._receiving = PriorityThreadPool("encoder-receive", settings.threads)
        self._sending = PriorityThreadPool("encoder-send", settings.threads)
        self.prefetched: dict[int, _PrefetchedEncoding] = {}
        self._unsaved_bytes: dict[int, int] = {}
        self._results: CompletionQueue[JobResult] = CompletionQueue()
        self._manifests: dict[int, storage.EncodingManifest] = {}
        self.monitor = ModelMonitor(config, rank, None, for_encodings=True)

    def watch(self, runner: Any) -> None:
        """Begins to follow the model, which vLLM has loaded by now."""
        self.monitor = ModelMonitor(self._config, self.rank, runner, for_encodings=True)

    def bind_connector_metadata(self, jobs: EncoderConnectorMetadata) -> None:
        self.monitor.begin_step(jobs.step, jobs.model_check)
        if jobs.record and self.rank == 0:
            self._publisher.refresh(jobs.record, time.monotonic())
        for job in jobs.finds:
            progress = self._start(job.id)
            progress.submit_all(self._receiving, [partial(self._find, job)] if self.rank == 0 else [], 0)
            progress.end_task()

    def start_load_caches(self, jobs: EncoderConnectorMetadata, cache: EncoderCache) -> None:
        for identifier, job_id in jobs.loads.items():
            if job_id not in self.prefetched or (tensor := self.prefetched[job_id].tensor) is None:
                raise KVPoolError("A load names an encoding that has not been prefetched.")
            with gpu_sync_allowed():
                cache[identifier] = tensor.to(self._device, copy=True)
        for job in jobs.prefetches:
            self.prefetched[job.id] = _PrefetchedEncoding(self._start(job.id))
        starting = [(job, self.prefetched[job.id]) for job in jobs.prefetches]
        for job_id in jobs.releases:
            self.prefetched.pop(job_id).progress.cancel()
        for job, prefetched in starting:
            self._receiving.submit(
                partial(prefetched.progress.run_and_end, partial(self._read, job, prefetched))
            )

    def save(self, jobs: EncoderConnectorMetadata, cache: EncoderCache) -> None:
        """Starts the step's saves."""
        for job in jobs.saves:
            progress = self._start(job.id, is_save=True)
            if self.rank in jobs.savers:
                progress.run_if_active(partial(self._begin_save, job, cache.get(job.identifier), progress))
            progress.end_task()

    def build_connector_worker_meta(self) -> EncoderWorkerMetadata | None:
        results = [(self.rank, result) for result in self._results.take()]
        found = {}
        for _, result in results:
            self._unsaved_bytes.pop(result.job, None)
            if manifest := self._manifests.pop(result.job, None):
                found[result.job] = manifest
        models = self.monitor.take_reports()
        return EncoderWorkerMetadata(results, models, found) if results or models else None

    def shutdown(self) -> None:
        """Gives the saves under way a short while to end."""
        while self.prefetched:
            self.prefetched.popitem()[1].progress.cancel()
        for threads in (self._copying, self._sending, self._receiving):
            threads.wait_idle(CLOSE_SECONDS if threads is self._sending else 1.0)
            threads.close()
        self.store.close()

    def _start(self, job: int, is_save: bool = False) -> JobProgress:
        """Opens a job. A save's clock starts later, once its bytes have been computed."""
        progress = JobProgress(job, self._settings.job_timeout)
        self._results.watch(progress.result)
        if not is_save:
            progress.start_clock()
        return progress

    def _begin_save(self, job: SaveEncodingJob, tensor: torch.Tensor | None, progress: JobProgress) -> None:
        if (
            tensor is None
            or len(tensor) != job.rows
            or not self.monitor.has_used(filter(None, [job.adapter]))
        ):
            progress.cancel()
            return
        backlog = sum(self._unsaved_bytes.values())
        if backlog and backlog + tensor.nbytes > self._settings.encoder.resident_memory:
            raise StoreError("the encodings that wait to be saved exceed encoder.resident_memory")
        self._unsaved_bytes[job.id] = tensor.nbytes
        progress.submit_all(
            self._copying,
            [partial(self._copy_out, job, tensor, record_fence(self._module, self._device), progress)],
            job.id,
        )

    def _copy_out(
        self, job: SaveEncodingJob, tensor: torch.Tensor, fence: Any, progress: JobProgress
    ) -> None:
        self._module.set_device(self._device)
        fence.synchronize()
        progress.start_clock()
        with self._module.stream(self._stream), torch.inference_mode():
            host = tensor.detach().cpu().contiguous()
        if not is_finite(host):
            self._stats.count("not_finite")
            log.fault("The encoder produced NaN or infinity, which kvpool does not save.")
            return progress.cancel("not_finite")
        if not self._config.ec_transfer_config.is_ec_consumer:
            self.store.expect_handover()
        batches = storage.write(self.store, job.chunk_key, host)
        progress.submit_all(self._sending, [partial(self._move, progress, batches, "save")], job.id)

    def _find(self, job: FindEncodingJob) -> None:
        if manifest := storage.find(self.store, job.chunk_key, job.rows):
            self._manifests[job.id] = manifest

    def _read(self, job: PrefetchEncodingJob, prefetched: _PrefetchedEncoding) -> None:
        tensor = storage.empty(job.manifest)
        self._move(prefetched.progress, storage.read(self.store, job.chunk_key, job.manifest, tensor), "load")
        if prefetched.progress.ok and not is_finite(tensor):
            self._stats.count("checksum_rejections")
            storage.remove(self.store, job.chunk_key, job.manifest)
            raise StoreError("the pool had an encoding with NaN or infinity, which has now been removed")
        if prefetched.progress.ok:
            prefetched.tensor = tensor

    def _move(self, progress: JobProgress, batches: Iterator[int], direction: str) -> None:
        """Runs the batches, and stops between two once the job is cancelled or out of time."""
        for size in batches:
            self._stats.count("bytes", size, direction)
            progress.run_if_active(lambda: None)
            if not progress.ok:
                return


keep_released_names(__name__)
