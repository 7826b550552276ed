"""Asks the store which of a request's chunks it has, off the scheduler's thread.

The scheduler's thread starts a lookup and may cancel it. The lookup threads hand back both of its stages in
futures, and change nothing afterwards. Meanwhile they only note when the store last answered.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from vllm.v1.request import Request

from kvpool.connector import compat
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.model.content import ContentReader, RequestContent
from kvpool.connector.scheduler.cached_prefixes import CachedPrefixChecker
from kvpool.connector.scheduler.chunk_keys import ChunkKeyBuilder, snapshot
from kvpool.connector.scheduler.pool_search import PoolSearch, UnverifiedHit
from kvpool.errors import StoreError
from kvpool.keys import ChunkKey
from kvpool.namespace.peers import PeerDirectory
from kvpool.sharing.translation import ChunkOrigins
from kvpool.store import Store
from kvpool.transfer.peer_prefix import PooledPrefix
from kvpool.transfer.prefix import LookupResult
from kvpool.transfer.tails import TailHit
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool, completed, result_so_far

log = RateLimitedLogger(__name__)

WAIT_PER_TIMEOUT = 0.01
"""A step waits for lookups for this share of `lookup_timeout`, which makes 10 ms by default."""
STALL_SHARE = 0.02
"""Where that wait holds up running requests, it takes at most this share of the engine's time."""


@dataclass(frozen=True)
class RequestKeys:
    """How a request is keyed, once its adapter and media have been read."""

    content: RequestContent
    builder: ChunkKeyBuilder | None
    """None if its adapter cannot be identified, or it has an input that kvpool does not know."""
    chunk_keys: Sequence[ChunkKey] = ()
    """Those that it had when the lookup began."""


@dataclass(frozen=True)
class StoreAnswer:
    """What the store said of a request's chunks, and when."""

    ended: float
    prefix: PooledPrefix | None = None
    """None if the store failed, or the request has no keys."""
    unverified: UnverifiedHit | None = None
    tail: TailHit | None = None

    @property
    def found(self) -> LookupResult | None:
        return self.prefix.found if self.prefix else None

    @cached_property
    def loadable(self) -> LookupResult | None:
        """The same for a load, to which any partial tail is the last chunk."""
        return self.tail.added_to(self.found) if self.tail and self.found else self.found

    @cached_property
    def in_format_2(self) -> LookupResult | None:
        return self.prefix.in_format_2() if self.prefix else None


@dataclass(eq=False)
class LookupProgress:
    """How a lookup of several slices stands."""

    last_answer: float = -math.inf
    is_wanted: bool = True

    def goes_on(self) -> bool:
        """Notes that a slice has been answered, and returns whether to ask for the next."""
        self.last_answer = time.monotonic()
        return self.is_wanted


@dataclass(frozen=True, eq=False)
class RequestLookup:
    """One lookup of one request. Each of its two stages reads as None until it has ended."""

    first: int
    """The first chunk that vLLM's own cache lacked."""
    layout: ChunkLayout
    directory: PeerDirectory
    keys_future: Future[RequestKeys]
    answer_future: Future[StoreAnswer]
    progress: LookupProgress
    search: Callable[[RequestContent], PoolSearch]
    cached_prefixes: CachedPrefixChecker

    @property
    def keys(self) -> RequestKeys | None:
        return result_so_far(self.keys_future)

    @property
    def content(self) -> RequestContent | None:
        return keys.content if (keys := self.keys) else None

    @property
    def answer(self) -> StoreAnswer | None:
        if not self.answer_future.done():
            return None
        return result_so_far(self.answer_future) or StoreAnswer(time.monotonic())

    def cancel(self) -> None:
        """Spares the store the calls that have not begun."""
        self.progress.is_wanted = False
        self.answer_future.cancel()

    def check_cached_prefix(self) -> None:
        """Starts a check of the chunks before `first`. The lookup has probed only the two at their ends."""
        keys = self.keys_future.result()
        if len(cached := keys.chunk_keys[: self.first]) > 2:
            self.cached_prefixes.check(self.search(keys.content), cached)

    @property
    def all_chunk_keys(self) -> Sequence[ChunkKey]:
        return self.keys_future.result().chunk_keys

    @property
    def tail(self) -> TailHit | None:
        return answer.tail if (answer := self.answer) else None

    def chunk_key(self, chunk: int) -> ChunkKey:
        return self.chunk_keys(chunk, chunk + 1)[0]

    def chunk_keys(self, start: int, end: int) -> Sequence[ChunkKey]:
        """Returns the keys of a hit's chunks. A partial tail stands in for the chunk in which it lies."""
        if (tail := self.tail) and start <= tail.chunk < end:
            return [*self.all_chunk_keys[start : tail.chunk], tail.key]
        return self.all_chunk_keys[start:end]

    def end_within(self, tokens: int) -> int:
        """Returns the chunk before which the longest hit of at most so many tokens would end."""
        tail = self.tail
        return tail.chunk + 1 if tail and tail.tokens <= tokens else tokens // self.layout.stored.chunk_tokens

    def tokens_at(self, end: int) -> int:
        """Returns the length in tokens of a hit that ends before this chunk."""
        tail = self.tail
        return tail.tokens if tail and tail.chunk < end else end * self.layout.stored.chunk_tokens

    def origins(self, start: int, end: int) -> ChunkOrigins:
        """Returns where those chunks of a hit lie that are in the namespace of a peer."""
        prefix = self.answer_future.result().prefix
        chunks = {group: each.chunks(start, end) for group, each in self.layout.requirements.items()}
        return prefix.origins(self.all_chunk_keys, chunks) if prefix else {}

    def chunk_keys_to_load(self, start: int, end: int) -> Mapping[int, Sequence[ChunkKey]]:
        """Returns, by cache group, the chunk keys that a hit from chunk `start` to `end` loads."""
        return {
            group: self.chunk_keys(required.chunks(start, end).start, end)
            for group, required in self.layout.requirements.items()
        }


class AsyncLookup:
    """Runs lookups on the lookup threads."""

    def __init__(
        self,
        store: Store,
        pool_config: ConnectorConfig,
        reader: ContentReader,
        threads: PriorityThreadPool,
        stats: StatsRecorder,
    ) -> None:
        self._store, self._pool_config, self._reader = store, pool_config, reader
        self._threads, self._stats = threads, stats
        self._cached_prefixes = CachedPrefixChecker(threads)
        self._longest_wait = self._wait_left = WAIT_PER_TIMEOUT * pool_config.settings.lookup_timeout
        self._last_step = time.monotonic()
        self._recent_seconds: deque[float] = deque([0.0], maxlen=3)
        """How long the last lookups took."""

    def start(
        self, request: Request, first: int, directory: PeerDirectory, layout: ChunkLayout
    ) -> RequestLookup:
        """Looks a request up from chunk `first` on. Any adapter, media or embeddings are read first."""
        request, progress = snapshot(request), LookupProgress()
        make_keys = partial(self._make_keys, directory.namespace.id, request)
        if request.prompt_embeds is None and (content := self._reader.known(request)):
            keys = completed(make_keys(content))
        else:
            keys = self._reader.threads.submit_after(self._reader.read(request), make_keys)
        search = partial(PoolSearch, self._store, self._pool_config, layout, directory, request)
        answer = self._threads.submit_after(keys, partial(self._ask_store, search, first, progress))
        return RequestLookup(first, layout, directory, keys, answer, progress, search, self._cached_prefixes)

    def wait_briefly(self, future: Future[Any]) -> None:
        """Waits for a task of the lookup threads, if the store has been quick and this step has time left.

        A request that is deferred loses a whole step, which is far longer than a near store's answer.
        """
        if not future.done() and min(self._recent_seconds.copy()) < self._wait_left:
            started = time.monotonic()
            if not self._threads.wait_for(future, self._wait_left):
                self._recent_seconds.append(math.inf)
            self._wait_left -= time.monotonic() - started

    def renew_wait(self, stalls_others: bool) -> None:
        """Gives the next step its time to wait."""
        now = time.monotonic()
        earned = STALL_SHARE * (now - self._last_step) if stalls_others else math.inf
        self._wait_left, self._last_step = min(self._wait_left + earned, self._longest_wait), now

    def _make_keys(self, namespace: bytes, request: Request, content: RequestContent) -> RequestKeys:
        if content.adapter is None:
            return RequestKeys(content, None)
        if compat.has_unknown_inputs(request):
            log.fault("A request bypasses kvpool: vLLM hashes an input of it that kvpool does not know.")
            return RequestKeys(content, None)
        groups = self._pool_config.cache_groups
        builder = ChunkKeyBuilder(namespace, groups.chunk_tokens, groups.lookahead_tokens, request, content)
        return RequestKeys(content, builder, list(builder.chunk_keys(request)))

    def _ask_store(
        self,
        search: Callable[[RequestContent], PoolSearch],
        first: int,
        progress: LookupProgress,
        keys: RequestKeys,
    ) -> StoreAnswer:
        started = time.monotonic()
        if keys.builder is None:
            return StoreAnswer(started)
        try:
            pool = search(keys.content)
            prefix, unverified = pool.run(first, keys.chunk_keys, progress.goes_on)
            looks_for_tail = pool.layout.tail_unit and not unverified and progress.goes_on()
            tail = pool.find_tail(prefix.found, keys.builder, keys.chunk_keys) if looks_for_tail else None
        except StoreError as error:
            self._stats.count("failures", label="lookup")
            log.fault("A kvpool lookup failed, and counts as a miss: %s", error)
            return StoreAnswer(time.monotonic())
        self._recent_seconds.append(seconds := time.monotonic() - started)
        self._stats.observe("lookup_seconds", seconds)
        return StoreAnswer(time.monotonic(), prefix, unverified, tail)
