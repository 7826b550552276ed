"""Keeps an engine from writing back KV that the pool must no longer have.

vLLM's own prefix cache outlasts an erasure, and knows no age. A request that hits in it would save that KV
again. So the guard remembers, for the first chunk of each prefix, which erasures were known when it was last
computed. Under `max_age`, a request saves only what it has computed itself.

Everything runs on the scheduler's thread, but for the looks for news.
"""

import math
import time
from concurrent.futures import Future
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from kvpool.connector.config import ConnectorConfig
from kvpool.connector.hosts.engine_store import EngineStore
from kvpool.connector.model.engine_caches import MAX_NAMES
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.scheduler.chunk_keys import UNLIMITED
from kvpool.connector.scheduler.state import RequestState
from kvpool.erasure import EVERYTHING
from kvpool.erasure.watch import ErasureWatch
from kvpool.keys import tenant_id
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool, completed, result_so_far

log = RateLimitedLogger(__name__)

FORGET_SECONDS = 600.0
"""A pool that takes no saves must not cost the engine its own hits, so it forgets a prefix only so often."""
_BEFORE_ANY = completed(0)


class WriteBackGuard:
    """Tells which requests have KV from before an erasure that covers them.

    A moment is a look for news, whose result is the number of erasures that were known then.
    """

    def __init__(
        self,
        pool_config: ConnectorConfig,
        store: EngineStore,
        model: LoadedModel,
        threads: PriorityThreadPool,
    ) -> None:
        self._settings, self._groups = pool_config.settings, pool_config.cache_groups
        self._store, self._model, self._threads = store, model, threads
        self._watch = ErasureWatch(store.own, self._settings)
        self._saves_prompts = pool_config.saves_prompts
        self._taken_in = 0
        self._latest: dict[bytes, int] = {}
        """For each scope, how many erasures were known with its latest."""
        self._news_at = -math.inf
        self._arrivals: WeakKeyDictionary[Request, Future[int]] = WeakKeyDictionary()
        self._prefix_origins: WeakKeyDictionary[Request, Future[int]] = WeakKeyDictionary()
        """For each request with a hit in vLLM's cache, the moment at which that was computed."""
        self._heads: LRUCache[bytes, Future[int]] = LRUCache(MAX_NAMES)
        self._forgotten_at: LRUCache[bytes, float] = LRUCache(MAX_NAMES)

    def on_new_request(self, request: Request) -> None:
        """Must precede the request's lookup, which then ends no sooner than the look."""
        self.look_if_due()
        self._arrivals[request] = self._store.erasure_look

    def look_if_due(self) -> None:
        if self._store.erasure_look.done() and self._watch.is_due:
            self._store.erasure_look = self._threads.submit(self._watch.look)

    def on_first_step(self, state: RequestState) -> None:
        request = state.request
        if request.num_computed_tokens - state.admission.loaded_tokens >= self._groups.chunk_tokens:
            self._prefix_origins[request] = self._heads.get(self._head_of(request), _BEFORE_ANY)
            if self.is_erased(request):
                log.fault(
                    "vLLM's own prefix cache has KV from before `kvpool clear`, so kvpool does not save the "
                    "requests that use it. Reset the prefix cache to erase it, and to pool those again."
                )
        self._note_head(request)

    def on_finished(self, state: RequestState, manager: KVCacheManager) -> None:
        """Under `max_age`, has vLLM forget a prefix that the pool lacks, so that it is computed anew.

        A system prompt would otherwise stay in vLLM's cache, and keep all that follows it out of the pool.
        """
        request, lookup, now = state.request, state.admission.lookup, time.monotonic()
        self._note_head(request)  # A short prompt has its first chunk only now.
        if not (self._settings.max_age and request in self._prefix_origins and self._saves_prompts):
            return
        found, head = lookup.answer.found if lookup and lookup.answer else None, self._head_of(request)
        if found is None or found.head_stored or state.options.save_limit == 0 or self.is_erased(request):
            return
        if now >= self._forgotten_at.get(head, -math.inf) + min(self._settings.max_age, FORGET_SECONDS):
            self._forgotten_at[head] = now
            blocks = manager.get_block_ids(request.request_id)
            manager.block_pool.evict_blocks({group[0] for group in blocks if group})

    def has_news(self) -> bool:
        """Returns whether an erasure is so recent that saves from before it may still be waiting."""
        self._take_in()
        return time.monotonic() < self._news_at + self._settings.job_timeout

    def is_erased(self, request: Request) -> bool:
        self._take_in()
        if not self._latest:
            return False
        scopes = EVERYTHING, tenant_id(request.cache_salt), self._model.namespace.id
        latest = max(self._latest.get(scope, 0) for scope in scopes)
        moments = self._arrivals.get(request, _BEFORE_ANY), self._prefix_origins.get(request)
        return any(each and each.done() and (result_so_far(each) or 0) < latest for each in moments)

    def first_allowed_chunk(self, state: RequestState) -> int:
        """Returns the first chunk that a request may save."""
        if self.is_erased(state.request):
            return UNLIMITED
        if self._settings.max_age or not self._arrivals.get(state.request, _BEFORE_ANY).done():
            return state.admission.expected_computed_tokens // self._groups.chunk_tokens
        return 0

    def _take_in(self) -> None:
        for erasure in self._watch.seen[self._taken_in :]:
            self._taken_in += 1
            self._latest[erasure.scope], self._news_at = self._taken_in, time.monotonic()

    def _note_head(self, request: Request) -> None:
        if request not in self._prefix_origins and (head := self._head_of(request)):
            self._heads[head] = self._arrivals.get(request, _BEFORE_ANY)

    def _head_of(self, request: Request) -> bytes:
        """Returns vLLM's hash of the first chunk, which covers the salt, the adapter and the media."""
        last = self._groups.hashes_per_chunk - 1
        return bytes(request.block_hashes[last]) if last < len(request.block_hashes) else b""
