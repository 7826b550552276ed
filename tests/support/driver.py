"""The part of the harness that runs inside an engine's process."""

import time
from dataclasses import dataclass
from typing import Any


@dataclass
class Output:
    tokens: list[int]
    text: str
    pooled: int
    """Prompt tokens that came through the connector, by vLLM's own count."""
    cached: int
    """Prompt tokens that came from the engine's own prefix cache."""
    finish_reason: str
    waited: bool | None = None
    """Whether the request was set aside for an asynchronous load. A layer-wise one goes with its step."""
    prompt_logprobs: list[float] | None = None
    kv_transfer_params: dict[str, Any] | None = None


class Driver:
    """An `LLM` whose scheduler is in this process, and keeps stepping between calls as a server's would."""

    def __init__(self, arguments):
        from vllm import LLM

        self.llm = LLM(**arguments)
        self.scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        self._prefills, self._waited = {}, set()
        processor = self.llm.llm_engine.output_processor
        process_outputs = processor.process_outputs

        def note_prefills(outputs, **keywords):
            for request_id, request in self.scheduler.requests.items():
                state = processor.request_states.get(request_id)
                if state and request.status.name == "WAITING_FOR_REMOTE_KVS":
                    self._waited.add(state.external_req_id)
            for output in outputs:
                if output.prefill_stats and (state := processor.request_states.get(output.request_id)):
                    self._prefills[state.external_req_id] = output.prefill_stats
            return process_outputs(outputs, **keywords)

        processor.process_outputs = note_prefills

    def enqueue(self, prompts, lora, kv_transfer_params, sampling):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        extra = {"kv_transfer_params": kv_transfer_params} if kv_transfer_params else None
        self.llm.enqueue(
            [{"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt for prompt in prompts],
            SamplingParams(
                **{"temperature": 0, "max_tokens": 8, "ignore_eos": True, "extra_args": extra} | sampling
            ),
            lora_request=lora and LoRARequest(**lora),
            use_tqdm=False,
        )

    def finish(self):
        return [self._output(result) for result in self.llm.wait_for_completion(use_tqdm=False)]

    def _output(self, result):
        completion, prefill = result.outputs[0], self._prefills.pop(result.request_id, None)
        scored = zip(result.prompt_token_ids, result.prompt_logprobs or [], strict=False)
        return Output(
            tokens=list(completion.token_ids),
            text=completion.text,
            pooled=prefill.num_external_cached_tokens if prefill else 0,
            cached=prefill.num_local_cached_tokens if prefill else 0,
            finish_reason=completion.finish_reason,
            waited=result.request_id in self._waited,
            prompt_logprobs=[scores[token].logprob for token, scores in scored if scores] or None,
            kv_transfer_params=result.kv_transfer_params,
        )

    def step_if_busy(self):
        """Leaves requests that a test enqueued itself to that test."""
        engine = self.llm.llm_engine
        busy = self.scheduler.has_requests() or bool(engine.engine_core.engine_core.batch_queue)
        if not busy or engine.has_unfinished_requests():
            return False
        engine.step()
        time.sleep(0.001)
        return True

    def drain(self, timeout):
        deadline = time.monotonic() + timeout
        while self.step_if_busy():
            assert time.monotonic() < deadline, "The connector's work does not end"
