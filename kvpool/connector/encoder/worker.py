"""A rank's side of the encoder cache.

The model's thread starts jobs and takes reports, and owns the tables. One thread copies new encodings off the
device, so that a slow store never keeps device memory. The two lanes' threads talk to the store, and hand
reports back through a deque. A hold's tensor is a receiving thread's until the report, and read-only after.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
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
from kvpool.errors import KVPoolError, StoreError
from kvpool.namespace.registry import NamespacePublisher
from kvpool.store import StoreContext, open_store
from kvpool.transfer import JobResult
from kvpool.transfer.finite import is_finite
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.worker import CLOSE_SECONDS
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)

EncoderCache = dict[str, torch.Tensor]


@dataclass(eq=False)
class _PrefetchedEncoding:
    run: JobProgress
    tensor: torch.Tensor | None = None


class EncoderWorker:
    """A hold copies its entry out of the store's leases. It can then stay resident without pinning any of the
    pool, and be larger than the staging memory."""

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
        self._recorder = NamespacePublisher(self.store)
        self._stream = self._module.Stream()
        """For copies off the device, which on the default stream could hold up the model's kernels."""
        self._copying = PriorityThreadPool("encoder-copy", 1)
        self._receiving = PriorityThreadPool("encoder-receive", settings.threads)
        self._sending = PriorityThreadPool("encoder-send", settings.threads)
        self.held: dict[int, _PrefetchedEncoding] = {}
        self._unsaved_bytes: dict[int, int] = {}
        self._reports: deque[JobResult] = deque()
        self._manifests: dict[int, storage.EncodingManifest] = {}
        self.monitor = ModelMonitor(config, rank, None, with_drafter=False)

    def watch(self, runner: Any) -> None:
        """Begins to follow the model, which vLLM has loaded by now."""
        self.monitor = ModelMonitor(self._config, self.rank, runner, with_drafter=False)

    def begin_step(self, jobs: EncoderConnectorMetadata) -> None:
        self.monitor.begin_step(jobs.step, jobs.model_check)
        if jobs.record and self.rank == 0:
            self._recorder.tend(jobs.record, time.monotonic())
        for job in jobs.finds:
            run = self._start(job.id)
            run.spread(self._receiving, [partial(self._find, job)] if self.rank == 0 else [], 0)
            run.end_step()

    def load(self, jobs: EncoderConnectorMetadata, cache: EncoderCache) -> None:
        for identifier, hold in jobs.loads.items():
            if hold not in self.held or (tensor := self.held[hold].tensor) is None:
                raise KVPoolError("A load names an encoding that is not held.")
            with gpu_sync_allowed():
                cache[identifier] = tensor.to(self._device, copy=True)
        for job in jobs.holds:
            self.held[job.id] = _PrefetchedEncoding(self._start(job.id))
        starting = [(job, self.held[job.id]) for job in jobs.holds]
        for hold in jobs.releases:
            self.held.pop(hold).run.cancel()
        for job, held in starting:
            self._receiving.submit(partial(held.run.step, partial(self._read, job, held)))

    def save(self, jobs: EncoderConnectorMetadata, cache: EncoderCache) -> None:
        """Every rank has the same encodings, so the first one saves them."""
        for job in jobs.saves:
            run = self._start(job.id, is_save=True)
            if self.rank == 0:
                run.attempt(partial(self._begin_save, job, cache.get(job.identifier), run))
            run.end_step()

    def take_reports(self) -> EncoderWorkerMetadata | None:
        reports = [(self.rank, self._reports.popleft()) for _ in range(len(self._reports))]
        found = {}
        for _, report in reports:
            self._unsaved_bytes.pop(report.job, None)
            if manifest := self._manifests.pop(report.job, None):
                found[report.job] = manifest
        models = self.monitor.take_reports()
        return EncoderWorkerMetadata(reports, models, found) if reports or models else None

    def close(self) -> None:
        """Gives the saves under way a short while to end."""
        while self.held:
            self.held.popitem()[1].run.cancel()
        for lane in (self._copying, self._sending, self._receiving):
            lane.wait_idle(CLOSE_SECONDS if lane is self._sending else 1.0)
            lane.close()
        self.store.close()

    def _start(self, job: int, is_save: bool = False) -> JobProgress:
        return JobProgress(job, self._settings.job_timeout, self._reports.append, is_save)

    def _begin_save(self, job: SaveEncodingJob, tensor: torch.Tensor | None, run: JobProgress) -> None:
        if (
            tensor is None
            or len(tensor) != job.rows
            or not self.monitor.has_used(filter(None, [job.adapter]))
        ):
            run.cancel()
            return
        backlog = sum(self._unsaved_bytes.values())
        if backlog and backlog + tensor.nbytes > self._settings.encoder.resident_memory:
            raise StoreError("the encodings that wait to be saved exceed encoder.resident_memory")
        self._unsaved_bytes[job.id] = tensor.nbytes
        run.spread(self._copying, [partial(self._copy_out, job, tensor, self._fence(), run)], job.id)

    def _fence(self) -> Callable[[], object]:
        """A call that blocks until the work that this thread has queued so far has ended."""
        event = self._module.Event() if self._device.type == "cpu" else self._module.Event(blocking=True)
        event.record(self._module.current_stream(self._device))
        wait: Callable[[], object] = event.synchronize
        return wait

    def _copy_out(
        self, job: SaveEncodingJob, tensor: torch.Tensor, fence: Callable[[], object], run: JobProgress
    ) -> None:
        self._module.set_device(self._device)
        fence()
        run.start_clock()
        with self._module.stream(self._stream), torch.inference_mode():
            host = tensor.detach().cpu().contiguous()
        if not is_finite(host):
            self._stats.count("not_finite")
            log.fault("The encoder produced NaN or infinity, which kvpool does not save.")
            return run.cancel("not_finite")
        batches = storage.write(self.store, job.chunk_key, host)
        run.spread(self._sending, [partial(self._move, run, batches, "save")], job.id)

    def _find(self, job: FindEncodingJob) -> None:
        if manifest := storage.find(self.store, job.chunk_key, job.rows):
            self._manifests[job.id] = manifest

    def _read(self, job: PrefetchEncodingJob, held: _PrefetchedEncoding) -> None:
        tensor = storage.empty(job.manifest)
        self._move(held.run, storage.read(self.store, job.chunk_key, job.manifest, tensor), "load")
        if held.run.ok and not is_finite(tensor):
            self._stats.count("checksum_rejections")
            storage.remove(self.store, job.chunk_key, job.manifest)
            raise StoreError("the pool had an encoding with NaN or infinity, which has now been removed")
        if held.run.ok:
            held.tensor = tensor

    def _move(self, run: JobProgress, batches: Iterator[int], direction: str) -> None:
        """Stops between two batches once the job is cancelled or out of time."""
        for size in batches:
            self._stats.count("bytes", size, direction)
            run.attempt(lambda: None)
            if not run.ok:
                return
