"""Drives one hollow engine, from inside its process."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.request import Request

from benchmarks.figures import require
from benchmarks.hollow.pages import Pages
from benchmarks.hollow.served import Served
from benchmarks.hollow.stopwatch import Stopwatch

VOCABULARY = 256
PATIENCE = 300


class Bench:
    """A prompt is named by its seed and length."""

    def __init__(self, llm: Any) -> None:
        self.core = llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self.worker = self.core.model_executor.driver_worker.worker
        self.worker.scheduler = self.scheduler
        self.stopwatch = Stopwatch(self.scheduler.connector)
        self._numbers = itertools.count()
        self._arrived: dict[str, tuple[float, float, float]] = {}
        self.pages = Pages(self.worker)
        if wait_warm := getattr(self._store(), "wait_warm", None):
            require(wait_warm(PATIENCE), "the node server's memory is not ready")

    def _store(self) -> Any:
        return getattr(getattr(get_kv_transfer_group(), "worker", None), "store", None)

    def request(self, seed: int, tokens: int, generate: int = 1, tail: tuple[int, int] = (0, 1)) -> Request:
        """`tokens` that a hit can cover, then a tail with a seed and length of its own. It is hashed here."""
        parts = [np.random.default_rng(s).integers(VOCABULARY, size=n) for s, n in ((seed, tokens), tail)]
        return self.request_of(np.concatenate(parts).tolist(), generate)

    def request_of(self, tokens: list[int], generate: int = 1) -> Request:
        sampling = SamplingParams(max_tokens=generate, ignore_eos=True)
        name, hasher = f"request-{next(self._numbers)}", self.core.request_block_hasher
        return Request(name, tokens, sampling, None, block_hasher=hasher)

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
        before = self.thread_seconds()
        while not (until() if until else not self.scheduler.has_requests()):
            self.stopwatch.news = False
            computed = self.core.step()[1]
            if not computed and self.scheduler.has_requests():
                time.sleep(0.001)
            if not (computed or self.stopwatch.news):  # Such steps only measure how long the store takes.
                self.stopwatch.seconds, self.worker.connector_seconds = before
            before = self.thread_seconds()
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
        self.pages.fill(seed + 1)
        saved = self.serve(seed, tokens)
        self.expect(saved, 0)
        self.pages.fill(0)
        return saved

    def expect(self, served: Served, hit: int) -> None:
        require(served.hit == hit, f"{served.hit} tokens were loaded, not {hit}")

    def check(self, seed: int, tokens: int, saved: Served, loaded: Served) -> None:
        self.expect(loaded, tokens)
        self.pages.verify(saved, loaded, seed + 1)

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
        # kvpool checks the weights at the first request after a reset, which only the benchmark needed.
        request = self.add(self.request_of([0]))
        self.run()
        self.outcome(request)

    def empty_store(self) -> None:
        if store := self._store():
            side = self.scheduler.connector.scheduler
            store.clear(getattr(side, "context", side).namespace.id)  # The release keeps it in a context.
        else:
            require(self.scheduler.connector.reset_cache(), "the peer could not empty its store")
