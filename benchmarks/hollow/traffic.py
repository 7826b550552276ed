"""Plays requests to one hollow engine, from inside its process, as clients of a server would."""

import itertools
import time
import zlib
from collections.abc import Sequence
from typing import Any

from vllm import SamplingParams
from vllm.v1.request import Request

from benchmarks.figures import require
from benchmarks.hollow.pages import Pages
from benchmarks.hollow.served import Played
from benchmarks.workloads import Question

PATIENCE = 300


class Traffic:
    """It uses only vLLM's own interfaces, so it treats an engine without a connector like any other.

    A step stamps each block that it completes with a checksum of the block's tokens. A request's first step
    checks the stamps of all the blocks that it did not compute.
    """

    def __init__(self, llm: Any, seconds_per_step: float, seconds_per_token: float) -> None:
        self._core = llm.llm_engine.engine_core.engine_core
        self._scheduler = self._core.scheduler
        worker = self._core.model_executor.driver_worker.worker
        worker.scheduler, worker.forward = self._scheduler, self._forward
        worker.seconds_per_step, worker.seconds_per_token = seconds_per_step, seconds_per_token
        self._block_tokens = worker.cache_config.block_size
        self._numbers = itertools.count()
        self._pages = Pages(worker)
        self._pages.fill(0)

    def play(self, questions: Sequence[Question], at_once: bool, **transfer_params: Any) -> Played:
        """Sends all the questions at once, or each when the one before has its last token."""
        requests = [self._request(question, transfer_params) for question in questions]
        played, started = Played(), time.perf_counter()
        for group in [requests] if at_once else [[request] for request in requests]:
            self._serve(group, played)
        played.seconds = time.perf_counter() - started
        for request, question in zip(requests, questions, strict=True):
            require(request.num_output_tokens == question.answer_tokens, "a request ended early")
        return played

    def forget(self) -> None:
        """Waits for the saves, then empties vLLM's own prefix cache."""
        deadline = time.monotonic() + PATIENCE
        while self._scheduler.has_requests():
            self._step(deadline)
        require(self._scheduler.reset_prefix_cache(), "the engine still holds blocks")

    def _request(self, question: Question, transfer_params: dict[str, Any]) -> Request:
        extra = {"kv_transfer_params": transfer_params} if transfer_params else None
        sampling = SamplingParams(max_tokens=question.answer_tokens, ignore_eos=True, extra_args=extra)
        name, hasher = f"request-{next(self._numbers)}", self._core.request_block_hasher
        return Request(name, list(question.prompt), sampling, None, block_hasher=hasher)

    def _serve(self, requests: list[Request], played: Played) -> None:
        arrived, deadline = time.perf_counter(), time.monotonic() + PATIENCE
        unanswered = {request.request_id for request in requests}
        for request in requests:
            self._scheduler.add_request(request)
        while self._scheduler.has_unfinished_requests():
            for output in self._step(deadline):
                if output.prefill_stats:
                    played.hit_tokens += output.prefill_stats.num_external_cached_tokens
                if output.new_token_ids and output.request_id in unanswered:
                    unanswered.remove(output.request_id)
                    played.first_tokens.append(time.perf_counter() - arrived)

    def _step(self, deadline: float) -> list[Any]:
        """One turn of the loop of vLLM's engine process, which pauses if it had nothing to compute."""
        require(time.monotonic() < deadline, "the engine does not finish")
        by_client, computed = self._core.step()
        if not computed and self._scheduler.has_requests():
            time.sleep(0.001)
        return [output for outputs in by_client.values() for output in outputs.outputs]

    def _forward(self, step: Any) -> None:
        starting = {new.req_id for new in step.scheduled_new_reqs}  # Also those resumed.
        completed: list[tuple[int, int]] = []
        inherited: set[tuple[int, int]] = set()
        for name, tokens in step.num_scheduled_tokens.items():
            request = self._scheduler.requests[name]
            before = (request.num_computed_tokens - tokens) // self._block_tokens
            completed += self._stamps(request, before, request.num_computed_tokens // self._block_tokens)
            if name in starting:
                inherited.update(self._stamps(request, 0, before))
        self._pages.stamp(completed)  # First, since a request may share blocks that this step computes.
        self._pages.verify_stamps(list(inherited))

    def _stamps(self, request: Request, start: int, end: int) -> list[tuple[int, int]]:
        """The block and the stamp for each of these places in a request's block table."""
        if start == end:
            return []
        (table,) = self._scheduler.kv_cache_manager.get_block_ids(request.request_id)
        tokens, size = bytes(request.all_token_ids[:]), self._block_tokens
        return [(table[at], zlib.crc32(tokens[at * size : (at + 1) * size])) for at in range(start, end)]
