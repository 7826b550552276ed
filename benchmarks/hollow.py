"""The inside of a hollow engine: vLLM's engine core, scheduler, cache and connector, without the model.

The worker makes the connector calls that vLLM's model runner makes, and sleeps in place of the forward pass.
So no step writes KV. Instead every 8 bytes of the cache hold their own position plus a salt, and a loaded
page shows exactly which page it came from.
"""

import ctypes
import itertools
import mmap
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torchcpu.worker import Worker as CpuWorker
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.worker_base import CompilationTimes

from benchmarks.contenders import Served
from benchmarks.figures import require

VOCABULARY = 256
PATIENCE = 300
NEWS = {"get_num_new_matched_tokens", "update_connector_output"}
"""A step that computes nothing and calls neither of these is an idle engine polling."""


class Worker(CpuWorker):
    seconds_per_token = 0.0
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
        runner, connector = self.model_runner.kv_connector, get_kv_transfer_group()
        if not step.total_num_scheduled_tokens:
            return runner.no_forward(step)
        self._follow(step)
        requests = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(requests, self._sample(requests))
        started = time.perf_counter()
        runner.pre_forward(step)
        for layer in self.layers:
            connector.wait_for_layer_load(layer)
            connector.save_kv_layer(layer, None, None)
        self.connector_seconds += time.perf_counter() - started
        if seconds := self.seconds_per_token * step.total_num_scheduled_tokens:
            time.sleep(seconds)
        started = time.perf_counter()
        runner.finish_forward()
        output.kv_connector_output = runner.post_forward(step.finished_req_ids)
        runner.transfer_results_taker()(output)
        self.connector_seconds += time.perf_counter() - started
        return output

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


class Stopwatch:
    """Stands between vLLM's scheduler and its connector, and adds up the time that the calls take."""

    def __init__(self, connector: Any) -> None:
        self.seconds = 0.0
        self.called: set[str] = set()
        for name in dir(type(connector)):
            if not name.startswith("_") and callable(getattr(type(connector), name)):
                setattr(connector, name, self._timed(getattr(connector, name)))
        self._inside = False

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return method(*args, **kwargs)
            self.called.add(method.__name__)
            self._inside, started = True, time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - started
                self._inside = False

        return timed


class Bench:
    """Drives one hollow engine, from inside its process. A prompt is named by its seed and length."""

    def __init__(self, llm: Any) -> None:
        self.core = llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self.worker = self.core.model_executor.driver_worker.worker
        self.worker.scheduler = self.scheduler
        self.stopwatch = Stopwatch(self.scheduler.connector)
        self._numbers = itertools.count()
        self._arrived: dict[str, tuple[float, float, float]] = {}
        cache = self.worker.model_runner.kv_cache_config
        layers = self.worker.vllm_config.compilation_config.static_forward_context
        self._memory: dict[int, np.ndarray] = {}
        self._pages = [
            [self._view(layers[name].kv_cache, cache.num_blocks) for name in group.layer_names]
            for group in cache.kv_cache_groups
        ]
        self._block_tokens = self.worker.cache_config.block_size
        self._advise(mmap.MADV_HUGEPAGE)  # As an accelerator's memory is mapped.
        self.drop_pages()
        if wait_warm := getattr(self._store(), "wait_warm", None):
            require(wait_warm(PATIENCE), "the node server's memory is not ready")

    def _store(self) -> Any:
        return getattr(getattr(get_kv_transfer_group(), "worker", None), "store", None)

    def _view(self, tensor: torch.Tensor, blocks: int) -> tuple[np.ndarray, int]:
        """A layer as `[block, word]`, and the position of its first word."""
        require(tensor.stride(0) == tensor[0].numel(), "the cache's layout is not layer by layer")
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._memory:
            self._memory[storage.data_ptr()] = torch.empty(0, dtype=torch.int64).set_(storage).numpy()
        first, words = (tensor.data_ptr() - storage.data_ptr()) // 8, tensor.nbytes // 8
        pages = self._memory[storage.data_ptr()][first : first + words].reshape(blocks, -1)
        return pages, tensor.data_ptr() // 8

    def _advise(self, advice: int) -> None:
        for address, words in self._memory.items():
            skip = -address % mmap.PAGESIZE
            size = (words.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(size), advice)

    def drop_pages(self) -> None:
        """Gives the cache's memory back until the next `fill`, so that more engines fit."""
        self._advise(mmap.MADV_DONTNEED)

    def fill(self, salt: int) -> None:
        for address, words in self._memory.items():
            first = (salt << 48) + address // 8
            torch.arange(first, first + len(words), out=torch.from_numpy(words))

    def verify(self, saved: Served, loaded: Served, salt: int) -> None:
        """Every page that the hit needed holds what its source held when the salt was `salt`."""
        for layers, sources, targets in zip(self._pages, saved.tables, loaded.tables, strict=True):
            pairs = [
                (s, t)
                for s, t in zip(sources, targets[: loaded.hit // self._block_tokens], strict=False)
                if t
            ]
            require(pairs, "a cache group loaded nothing")
            source, target = np.array(pairs).T
            for pages, first in layers:
                words = pages.shape[1]
                for part in self._slices(len(pairs), max(1, 2**16 // words)):
                    found = pages[target[part]]
                    found -= np.arange(words)
                    expected = (salt << 48) + first + source[part, None] * words
                    require((found == expected).all(), "a loaded page has wrong bytes")

    @staticmethod
    def _slices(count: int, size: int) -> Iterator[slice]:
        return (slice(start, start + size) for start in range(0, count, size))

    def request(self, seed: int, tokens: int, generate: int = 1, tail: tuple[int, int] = (0, 1)) -> Request:
        """`tokens` that a hit can cover, then a tail with a seed and length of its own. It is hashed here."""
        parts = [np.random.default_rng(s).integers(VOCABULARY, size=n) for s, n in ((seed, tokens), tail)]
        sampling = SamplingParams(max_tokens=generate, ignore_eos=True)
        name, hasher = f"request-{next(self._numbers)}", self.core.request_block_hasher
        return Request(name, np.concatenate(parts).tolist(), sampling, None, block_hasher=hasher)

    def add(self, request: Request) -> Request:
        self._arrived[request.request_id] = time.perf_counter(), *self.thread_seconds()
        self.scheduler.add_request(request)
        return request

    def thread_seconds(self) -> tuple[float, float]:
        """What the connector has taken so far of the scheduler's thread, and of the model's."""
        return self.stopwatch.seconds, self.worker.connector_seconds

    def run(self, until: Callable[[], object] | None = None) -> None:
        """The loop of vLLM's engine process, with its pause after a step that had nothing to compute."""
        deadline = time.monotonic() + PATIENCE
        before = self.stopwatch.seconds
        while not (until() if until else not self.scheduler.has_requests()):
            self.stopwatch.called.clear()
            computed = self.core.step()[1]
            if not computed and self.scheduler.has_requests():
                time.sleep(0.001)
            if not (computed or self.stopwatch.called & NEWS):
                self.stopwatch.seconds = before  # These steps only measure how long a transfer takes.
            before = self.stopwatch.seconds
            require(time.monotonic() < deadline, "the engine does not finish")

    def outcome(self, request: Request) -> Served:
        name = request.request_id
        arrived, (started, hit) = self._arrived.pop(name), self.worker.first_step.pop(name)
        spent = np.subtract((time.perf_counter(), *self.thread_seconds()), arrived).tolist()
        return Served(hit, self.worker.tables.pop(name), started - arrived[0], *spent)

    def serve(self, seed: int, tokens: int) -> Served:
        """Serves one request alone, and then empties vLLM's own prefix cache."""
        request = self.add(self.request(seed, tokens))
        self.run()
        served = self.outcome(request)
        self.forget()
        return served

    def save(self, seed: int, tokens: int) -> Served:
        self.fill(seed + 1)
        saved = self.serve(seed, tokens)
        self.expect(saved, 0)
        self.fill(0)
        return saved

    def expect(self, served: Served, hit: int) -> None:
        require(served.hit == hit, f"{served.hit} tokens were loaded, not {hit}")

    def check(self, seed: int, tokens: int, saved: Served, loaded: Served) -> None:
        self.expect(loaded, tokens)
        self.verify(saved, loaded, seed + 1)

    def load(self, seed: int, tokens: int, saved: Served) -> Served:
        loaded = self.serve(seed, tokens)
        self.check(seed, tokens, saved, loaded)
        return loaded

    def abort(self, requests: list[Request]) -> None:
        self.core.abort_requests([request.request_id for request in requests])
        self.run()
        self.forget()

    def forget(self) -> None:
        require(self.scheduler.reset_prefix_cache(), "the engine still holds blocks")

    def empty_store(self) -> None:
        if store := self._store():
            store.clear(self.scheduler.connector.scheduler.context.namespace.id)
        else:
            require(self.scheduler.connector.reset_cache(), "the peer could not empty its store")
