"""Lookups, off the scheduler's thread.

The scheduler's thread makes a `Lookup` and may cancel it. One lookup thread fills it in and sets `ended`
last, and nothing changes it after that.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from vllm.v1.request import Request

from kvpool.connector.cache_groups import Geometry
from kvpool.connector.model.content import ContentReader, RequestContent
from kvpool.connector.scheduler.chunk_keys import ChunkKeyBuilder, snapshot
from kvpool.errors import StoreError
from kvpool.keys import Stem
from kvpool.store import Store
from kvpool.transfer.prefix import Found, Need, look_up
from kvpool.utils.log import Log
from kvpool.utils.stats import Stats
from kvpool.utils.threads import Lane

log = Log(__name__)


@dataclass(eq=False)
class Lookup:
    first: int
    """The first chunk that the engine's own cache lacked."""
    content: RequestContent | None = None
    """None while the request's adapter or media are being read."""
    keying: ChunkKeyBuilder | None = None
    """None until then too, and for good if the adapter cannot be identified."""
    found: Found | None = None
    stems: Sequence[Stem] = ()
    """Of the chunks from `first` on."""
    ended: float | None = None
    cancelled: bool = False


class Lookups:
    def __init__(
        self, store: Store, geometry: Geometry, reader: ContentReader, lane: Lane, stats: Stats
    ) -> None:
        self._store, self._geometry, self._reader, self._stats = store, geometry, reader, stats
        self.lane = lane

    def start(self, request: Request, first: int, namespace: bytes, needs: Mapping[int, Need]) -> Lookup:
        lookup, keying = (
            Lookup(first, self._reader.known(request)),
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
        lookup: Lookup,
        keying: ChunkKeyBuilder,
        request: Request,
        needs: Mapping[int, Need],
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
        self, lookup: Lookup, keying: ChunkKeyBuilder, hashes: list[bytes], needs: Mapping[int, Need]
    ) -> None:
        started = time.monotonic()
        try:
            if lookup.cancelled:
                return
            first = lookup.first
            lookup.stems = keying.stems(hashes, range(first, len(hashes) // self._geometry.hashes_per_chunk))
            # The store may lack what the engine has. Ours evict tails first and Mooncake heads, so two tell.
            ends = sorted({0, first - 1}) if first else []
            head = [stem for end in ends for stem in keying.stems(hashes, range(end, end + 1))]
            lookup.found = look_up(self._store, needs, first, lookup.stems, head)
            self._stats.observe("lookup_seconds", time.monotonic() - started)
        except StoreError as error:
            self._stats.count("failures", label="lookup")
            log.fault("A kvpool lookup failed, and counts as a miss: %s", error)
        finally:
            lookup.ended = time.monotonic()
