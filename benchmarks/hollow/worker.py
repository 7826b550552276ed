"""Makes the connector calls that vLLM's model runner makes, and sleeps in place of the forward pass."""

import time
from typing import Any

from torchcpu.worker import Worker as CpuWorker
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes


class Worker(CpuWorker):
    seconds_per_step = seconds_per_token = 0.0
    connector_seconds = 0.0

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # The CPU platform holds MLA to the 16-token blocks of its kernel, which never runs here.
        vllm_config.cache_config.block_size = vllm_config.additional_config["block_tokens"]
        CPUMLABackend.supports_block_size = classmethod(lambda cls, size: True)
        super().__init__(vllm_config, *args, **kwargs)
        self.tables: dict[str, list[list[int]]] = {}
        self.first_step: dict[str, tuple[float, int]] = {}
        """By request: when it first reached the model, and how many of its tokens needed no computing."""

    def _should_warm_up_model(self) -> bool:
        return False

    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.layers = [
            name for group in self.model_runner.kv_cache_config.kv_cache_groups for name in group.layer_names
        ]
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, step: Any) -> ModelRunnerOutput:
        runner = self.model_runner.kv_connector
        if not step.total_num_scheduled_tokens:
            started, output = time.perf_counter(), runner.no_forward(step)
            self.connector_seconds += time.perf_counter() - started
            return output
        self._follow(step)
        requests = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(requests, self._sample(requests))
        started = time.perf_counter()
        runner.pre_forward(step)
        if has_kv_transfer_group():
            connector = get_kv_transfer_group()
            for layer in self.layers:
                connector.wait_for_layer_load(layer)
                connector.save_kv_layer(layer, None, None)
        self.connector_seconds += time.perf_counter() - started
        self._compute(step)
        started = time.perf_counter()
        runner.finish_forward()
        output.kv_connector_output = runner.post_forward(step.finished_req_ids)
        if take_results := runner.transfer_results_taker():
            take_results(output)
        self.connector_seconds += time.perf_counter() - started
        return output

    def forward(self, step: Any) -> None:
        """A benchmark may replace this, to use the pages as a model would. Its time is part of the step's."""

    def _compute(self, step: Any) -> None:
        seconds = self.seconds_per_step + self.seconds_per_token * step.total_num_scheduled_tokens
        end = time.perf_counter() + seconds
        self.forward(step)
        if (rest := end - time.perf_counter()) > 0:
            time.sleep(rest)

    def _sample(self, requests: list[str]) -> list[list[int]]:
        return [[] if self.scheduler.requests[each].is_prefill_chunk else [7] for each in requests]

    def _follow(self, step: Any) -> None:
        for new in step.scheduled_new_reqs:
            self.first_step[new.req_id] = time.perf_counter(), new.num_computed_tokens
            self.tables[new.req_id] = [list(blocks) for blocks in new.block_ids]
        running = step.scheduled_cached_reqs
        for request, added in zip(running.req_ids, running.new_block_ids, strict=True):
            for table, blocks in zip(self.tables[request], added or (), strict=False):
                table += blocks
