"""Tells the node server of SGLang's requests, for `kvpool status` and `kvpool record`.

A request counts once, when the scheduler first takes the outcome of its prefetch. One for which SGLang never
asks the pool, such as a short one, counts as a miss. The scheduler's thread owns the table of requests.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import msgspec

from kvpool.keys import tenant_id
from kvpool.namespace import Namespace
from kvpool.sglang.engine import SGLangEngine, wrap
from kvpool.sglang.prompts import TreePrompt
from kvpool.sharing.stored_layout import StoredLayout
from kvpool.store import Store
from kvpool.traffic import ReportedModel, RequestReport, RequestReporter, chunk_ids

MAX_REQUESTS = 4096
"""How many of the latest requests are remembered."""


@dataclass
class _QueuedRequest:
    tokens: int = 0
    engine_hit_tokens: int = 0
    salt: str | None = None
    prompt: TreePrompt | None = None
    """None unless SGLang has asked the pool."""


class PromptReports:
    """Makes the reports of one group of ranks, if this rank `is_speaker` for it."""

    def __init__(self, engine: SGLangEngine, store: Store, namespace: Namespace, is_speaker: bool) -> None:
        assert namespace.sharing is not None
        layout = namespace.sharing.layout
        self._model = ReportedModel.of(namespace, layout.chunk_tokens, chunk_bytes(layout))
        self._store, self._reporter, self._is_speaker = store, RequestReporter(store), is_speaker
        self._requests: dict[Hashable, _QueuedRequest | None] = {}
        """None once it has been reported, since SGLang repeats the prefetch of a request that waits."""
        wrap(engine.scheduler, "_prefetch_kvcache", self._queue)
        wrap(engine.tree, "pop_prefetch_loaded_span", self._take_outcome)

    def on_prefetch(self, handle: Hashable, prompt: TreePrompt) -> None:
        if queued := self._requests.get(handle):
            queued.prompt = prompt

    def on_save(self, prompt: TreePrompt, end: int) -> None:
        if self._is_wanted:
            self._reporter.add(self._report(prompt, prompt.key.cache_salt, end))

    def close(self) -> None:
        self._reporter.close()

    @property
    def _is_wanted(self) -> bool:
        return self._is_speaker and self._reporter.is_wanted

    def _queue(self, prefetch: Callable[..., Any], request: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self._is_wanted or (handle := request.cache_request_handle) in self._requests:
            return prefetch(request, *arguments, **keywords)
        queued = self._requests[handle] = _QueuedRequest(salt=request.cache_salt)
        if len(self._requests) > MAX_REQUESTS:
            del self._requests[next(iter(self._requests))]
        decision = prefetch(request, *arguments, **keywords)
        queued.tokens = len(request.full_untruncated_fill_ids)
        queued.engine_hit_tokens = int(request.storage_prefetch_last_match_len or 0)
        return decision

    def _take_outcome(self, take: Callable[[Hashable], tuple[int, int]], handle: Hashable) -> tuple[int, int]:
        loaded, _ = outcome = take(handle)
        if queued := self._requests.get(handle):
            self._requests[handle], prompt = None, queued.prompt
            report = self._report(prompt, queued.salt)
            # The pages count as saved when SGLang saves them, in a report of their own.
            report.prompt_tokens, report.saved_chunks = queued.tokens, 0
            # The engine may have evicted some of its own hit while the request waited.
            report.engine_hit_tokens = min(queued.engine_hit_tokens, max(queued.tokens - loaded, 0))
            if prompt:
                report.hit_tokens, report.load_seconds = self._by_tier(prompt, loaded), prompt.load_seconds
            self._reporter.add(report)
        return outcome

    def _by_tier(self, prompt: TreePrompt, loaded_tokens: int) -> dict[str, int]:
        pages = loaded_tokens // prompt.page_tokens
        tiers = Counter(prompt.tiers[:pages])
        # SGLang may load without a lookup what an earlier one has found.
        tiers[self._store.tiers[0]] += pages - tiers.total()
        return {tier: count * prompt.page_tokens for tier, count in tiers.items() if count}

    def _report(self, prompt: TreePrompt | None, salt: str | None, end: int | None = None) -> RequestReport:
        if prompt is None:
            return RequestReport(self._model, b"", 0, tenant_id(salt))
        model = msgspec.structs.replace(self._model, namespace=prompt.namespace)
        return RequestReport(model, chunk_ids(prompt.own_keys[:end]), 0, tenant_id(salt))


def chunk_bytes(layout: StoredLayout) -> int:
    """Returns what one chunk takes in the store, over all ranks."""
    return sum(each.shards * len(each.layers) * each.layer_bytes for each in layout.sections)
