"""Makes one report of each request for the node server. Everything here runs on the scheduler's thread.

A request counts by the admission that first got it computed. What it loads after a preemption is its own KV,
and no hit. It is reported when it ends, since only then is it known how much of its answer was saved.
"""

import os
from dataclasses import dataclass

from vllm.v1.request import Request

from kvpool.connector import compat
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.metrics import MissReason
from kvpool.connector.scheduler.state import AdmissionState, RequestState
from kvpool.keys import tenant_id
from kvpool.namespace import Namespace
from kvpool.store import Store
from kvpool.traffic import ReportedModel, RequestReport, RequestReporter, chunk_ids
from kvpool.traffic.report import CHUNK_ID, MAX_CHUNKS
from kvpool.traffic.tiers import tokens_by_tier


@dataclass(slots=True)
class _Started:
    model: ReportedModel
    admission: AdmissionState
    prompt_tokens: int
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0


class RequestReports:
    """Follows each request from its first step to its end, and then hands its report to the reporter."""

    def __init__(self, pool_config: ConnectorConfig, store: Store) -> None:
        """`store` is this host's own."""
        self._pool_config, self._chunk_tokens = pool_config, pool_config.cache_groups.chunk_tokens
        self._store, self._reporter = store, RequestReporter(store)
        self._model: ReportedModel | None = None
        self._started: dict[Request, _Started] = {}

    def enter_namespace(self, namespace: Namespace, layout: ChunkLayout, capacity: int | None) -> None:
        """`capacity` is that of all the engine's hosts together, of which each keeps a part of a chunk."""
        own = self._store.info().capacity
        chunk_bytes = layout.chunk_bytes * own // capacity if own and capacity else layout.chunk_bytes
        self._model = ReportedModel.of(namespace, self._chunk_tokens, max(chunk_bytes, 1))

    def on_first_step(self, state: RequestState) -> None:
        request = state.request
        if self._model and self._reporter.is_wanted and request not in self._started:
            self._started[request] = _Started(self._model, state.admission, request.num_prompt_tokens)

    def on_prefill_timed(self, request: Request, tokens: int, seconds: float) -> None:
        if (started := self._started.get(request)) and not started.prefill_tokens:
            started.prefill_tokens, started.prefill_seconds = tokens, seconds

    def on_finished(self, state: RequestState) -> None:
        request = state.request
        if (started := self._started.pop(request, None)) is None:
            return
        admission, saved_chunks = started.admission, self._saved_tokens(state) // self._chunk_tokens
        report = RequestReport(
            started.model,
            self._chunk_ids(state, started, saved_chunks),
            started.prompt_tokens,
            tenant_id(request.cache_salt),
            admission.local_tokens,
            self._hit_tokens(admission),
            is_handover=state.options.handover_tokens > 0,
            max_hit_tokens=self._max_hit_tokens(state, started),
            saved_chunks=saved_chunks,
            load_seconds=admission.load_seconds,
            prefill_tokens=started.prefill_tokens,
            prefill_seconds=started.prefill_seconds,
        )
        self._reporter.add(report.as_save() if state.options.is_warming else report)

    def close(self) -> None:
        self._reporter.close()

    def _chunk_ids(self, state: RequestState, started: _Started, saved_chunks: int) -> bytes:
        """Names the prompt's chunks and the saved ones. Those that the pool may not keep get random ids."""
        admission, size = started.admission, self._chunk_tokens
        prompt_chunks = named = started.prompt_tokens // size
        if state.options.save_limit is not None:
            named = admission.expected_computed_tokens // size if admission.loaded_tokens else 0
        keys = admission.lookup.keys if admission.lookup else None
        chunk_keys = keys.chunk_keys if keys else ()
        if keys and keys.builder and saved_chunks > len(chunk_keys):
            chunk_keys = keys.builder.chunk_keys(state.request)  # The saves have hashed these already.
        ids = chunk_ids(chunk_keys[: max(named, saved_chunks)])
        unnamed = min(prompt_chunks, MAX_CHUNKS) * CHUNK_ID.itemsize - len(ids)
        return ids + os.urandom(unnamed) if unnamed > 0 else ids

    def _hit_tokens(self, admission: AdmissionState) -> dict[str, int]:
        hit, answer = admission.offer, admission.lookup.answer if admission.lookup else None
        if not (admission.loaded_tokens and hit and answer and answer.found):
            return {}
        if hit.tier_start <= hit.start:
            return {hit.tier: admission.loaded_tokens}
        loaded = range(admission.local_tokens, admission.expected_computed_tokens)
        return tokens_by_tier(answer.found, loaded, self._chunk_tokens)

    def _max_hit_tokens(self, state: RequestState, started: _Started) -> int:
        if state.no_load is MissReason.SKIPPED or compat.skips_external_kv(state.request):
            return 0
        end = self._pool_config.cache_groups.reusable_tokens(started.prompt_tokens)
        if (limit := state.options.load_limit) is not None:
            end = min(end, started.admission.local_tokens + limit)
        return int(end)

    def _saved_tokens(self, state: RequestState) -> int:
        """Returns how much of a request it has left in the pool, if the pool took all that it was offered."""
        request, limit = state.request, state.options.save_limit
        tokens = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)
        if not self._pool_config.saves_decode:
            tokens = min(tokens, request.num_prompt_tokens if self._pool_config.saves_prompts else 0)
        return max(int(tokens if limit is None else min(tokens, limit)), 0)
