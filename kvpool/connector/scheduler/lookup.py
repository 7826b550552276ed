"""Lookups, off the scheduler's thread.

The scheduler's thread makes a `RequestLookup` and may cancel it. One lookup thread fills it in and sets `ended`
last, and nothing changes it after that.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from vllm.v1.request import Request

from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.model.content import ContentReader, RequestContent
from kvpool.connector.scheduler.chunk_keys import ChunkKeyBuilder, snapshot
from kvpool.errors import StoreError
from kvpool.keys import ChunkKey
from kvpool.store import Store
from kvpool.transfer.prefix import GroupRequirement, LookupResult, look_up
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.stats import StatsRecorder
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)


@dataclass(eq=False)
class RequestLookup:
    first: int
    """The first chunk that the engine's own cache lacked."""
    content: RequestContent | None = None
    """None while the request's adapter or media are being read."""
    keying: ChunkKeyBuilder | None = None
    """None until then too, and for good if the adapter cannot be identified."""
    found: LookupResult | None = None
    chunk_keys: Sequence[ChunkKey] = ()
    """Of the chunks from `first` on."""
    ended: float | None = None
    cancelled: bool = False


class AsyncLookup:
    def __init__(
        self,
        store: Store,
        geometry: CacheGroups,
        reader: ContentReader,
        lane: PriorityThreadPool,
        stats: StatsRecorder,
    ) -> None:
        self._store, self._geometry, self._reader, self._stats = store, geometry, reader, stats
        self.lane = lane

    def start(
        self, request: Request, first: int, namespace: bytes, needs: Mapping[int, GroupRequirement]
    ) -> RequestLookup:
        lookup, keying = (
            RequestLookup(first, self._reader.known(request)),
            ChunkKeyBuilder(namespace, self._geometry),
        )
        if lookup.content:
            lookup.keying = keying
            self.lane.submit(partial(self._run, lookup, keying, list(keying.block_hashes(request)), needs))
        else:
            self._reader.read(
                request, partial(self._rename_and_run, lookup, keying, snapshot(request), needs)
            )
        return lookup

    def _rename_and_run(
        self,
        lookup: RequestLookup,
        keying: ChunkKeyBuilder,
        request: Request,
        needs: Mapping[int, GroupRequirement],
        content: RequestContent,
    ) -> None:
        lookup.content = content
        try:
            if content.adapter is not None and not lookup.cancelled:
                keying.rename(request, content)
                hashes = list(keying.block_hashes(request))
                lookup.keying = keying
                self._run(lookup, keying, hashes, needs)
        finally:
            lookup.ended = lookup.ended or time.monotonic()

    def _run(
        self,
        lookup: RequestLookup,
        keying: ChunkKeyBuilder,
        hashes: list[bytes],
        needs: Mapping[int, GroupRequirement],
    ) -> None:
        started = time.monotonic()
        try:
            if lookup.cancelled:
                return
            first = lookup.first
            lookup.chunk_keys = keying.chunk_keys(
                hashes, range(first, len(hashes) // self._geometry.hashes_per_chunk)
            )
            # The store may lack what the engine has. Ours evict tails first and Mooncake heads, so two tell.
            ends = sorted({0, first - 1}) if first else []
            head = [chunk_key for end in ends for chunk_key in keying.chunk_keys(hashes, range(end, end + 1))]
            lookup.found = look_up(self._store, needs, first, lookup.chunk_keys, head)
            self._stats.observe("lookup_seconds", time.monotonic() - started)
        except StoreError as error:
            self._stats.count("failures", label="lookup")
            log.fault("A kvpool lookup failed, and counts as a miss: %s", error)
        finally:
            lookup.ended = time.monotonic()
