"""Asks the store which of a request's chunks it has, off the scheduler's thread.

The scheduler's thread starts a lookup and may cancel it. The lookup threads hand back both of its stages in
futures, and change nothing afterwards.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from vllm.v1.request import Request

from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.model.content import ContentReader, RequestContent
from kvpool.connector.scheduler.chunk_keys import ChunkKeyBuilder, snapshot
from kvpool.errors import StoreError
from kvpool.keys import ChunkKey
from kvpool.store import Store
from kvpool.transfer.prefix import LookupResult, look_up
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool, completed, result_so_far

log = RateLimitedLogger(__name__)


@dataclass(frozen=True)
class RequestKeys:
    """How a request is keyed, once its adapter and media have been read."""

    content: RequestContent
    builder: ChunkKeyBuilder | None
    """None if its adapter cannot be identified."""
    hashes: Sequence[bytes] = ()
    """Those of the tokens that it had when the lookup began."""


@dataclass(frozen=True)
class StoreAnswer:
    """What the store said of a request's chunks, and when."""

    ended: float
    found: LookupResult | None = None
    """None if the store failed, or the request has no keys."""
    chunk_keys: Sequence[ChunkKey] = ()
    """Those of the chunks from `RequestLookup.first` on."""


@dataclass(frozen=True, eq=False)
class RequestLookup:
    """One lookup of one request. Each of its two stages reads as None until it has ended."""

    first: int
    """The first chunk that vLLM's own cache lacked."""
    layout: ChunkLayout
    keys_future: Future[RequestKeys]
    answer_future: Future[StoreAnswer]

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
        """Spares the store the call, unless that has begun."""
        self.answer_future.cancel()

    def chunk_keys_to_load(self, start: int, end: int) -> Mapping[int, Sequence[ChunkKey]]:
        """Returns, by cache group, the chunk keys that a hit from chunk `start` to `end` loads."""
        chunk_keys = self.answer_future.result().chunk_keys
        return {
            group: chunk_keys[required.chunks(start, end).start - self.first : end - self.first]
            for group, required in self.layout.requirements.items()
        }


class AsyncLookup:
    """Runs lookups on the lookup threads."""

    def __init__(
        self,
        store: Store,
        cache_groups: CacheGroups,
        reader: ContentReader,
        threads: PriorityThreadPool,
        stats: StatsRecorder,
    ) -> None:
        self._store, self._cache_groups, self._reader = store, cache_groups, reader
        self._threads, self._stats = threads, stats

    def start(self, request: Request, first: int, namespace: bytes, layout: ChunkLayout) -> RequestLookup:
        """Looks a request up from chunk `first` on. Its adapter and media are read first, if need be."""
        builder = ChunkKeyBuilder(namespace, self._cache_groups)
        if content := self._reader.known(request):
            keys = completed(RequestKeys(content, builder, list(builder.block_hashes(request))))
        else:
            key_by_content = partial(_key_by_content, builder, snapshot(request))
            keys = self._threads.submit_after(self._reader.read(request), key_by_content)
        answer = self._threads.submit_after(keys, partial(self._ask_store, first, layout))
        return RequestLookup(first, layout, keys, answer)

    def _ask_store(self, first: int, layout: ChunkLayout, keys: RequestKeys) -> StoreAnswer:
        started, builder, hashes = time.monotonic(), keys.builder, keys.hashes
        if builder is None:
            return StoreAnswer(started)
        chunk_keys = builder.chunk_keys(
            hashes, range(first, len(hashes) // self._cache_groups.hashes_per_chunk)
        )
        # Check that the store still has the prefix that vLLM has cached. Probing its first and last chunk is
        # enough: kvpool evicts a prefix from the end, and Mooncake from the start.
        ends = sorted({0, first - 1}) if first else []
        head = [chunk_key for end in ends for chunk_key in builder.chunk_keys(hashes, range(end, end + 1))]
        try:
            found = look_up(self._store, layout.requirements, first, chunk_keys, head)
        except StoreError as error:
            self._stats.count("failures", label="lookup")
            log.fault("A kvpool lookup failed, and counts as a miss: %s", error)
            return StoreAnswer(time.monotonic())
        self._stats.observe("lookup_seconds", time.monotonic() - started)
        return StoreAnswer(time.monotonic(), found, chunk_keys)


def _key_by_content(builder: ChunkKeyBuilder, request: Request, content: RequestContent) -> RequestKeys:
    if content.adapter is None:
        return RequestKeys(content, None)
    builder.rename(request, content)
    return RequestKeys(content, builder, list(builder.block_hashes(request)))
