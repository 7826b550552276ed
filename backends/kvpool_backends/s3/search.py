"""Finds the packs that hold some keys, in few requests.

A gap is a run of one shard's keys, from parent to child, of which the catalog knows nothing. The search
follows the links of a gap's first key, and lists the folders that they name, which usually closes the gap. If
that key is absent, the rest of its gap counts as absent too, since a prefix ends there.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial

from kvpool.keys import CHUNK, NAMESPACE, PARENT, PARENT_BYTES, Key, ShardSuffix
from kvpool_backends.s3.bucket import REQUESTS_PER_CALL, Bucket
from kvpool_backends.s3.catalog import Catalog
from kvpool_backends.s3.names import (
    DIGEST_BYTES,
    FIRST_SHARD,
    ChunkName,
    Link,
    Pack,
    chunk_of,
    entry_of,
    shard_bit,
    suffix_of,
)

TRUE_GAPS = 2
"""After so many gaps that proved real, a shard's later ones are left alone. A sliding window has hundreds."""
MAX_HOPS = 8
"""How many links are followed on the way back to an anchor. One is usual."""
KEYS_PER_ROUND = 8 * REQUESTS_PER_CALL


def _always(_: Key) -> bool:
    return True


def _never(_: Key) -> bool:
    return False


class PackSearch:
    """One call's search. It sees every pack that was written before it began."""

    def __init__(self, bucket: Bucket, catalog: Catalog, keys: Sequence[Key]) -> None:
        self._bucket, self._catalog = bucket, catalog
        self._entries = {key: entry_of(key) for key in keys}
        self._started = time.monotonic()
        self._found: dict[Key, Pack] = {}
        """Kept here, since the catalog may forget a folder before the search ends."""
        self._links: dict[ChunkName, list[Link]] = {}
        self._searched: dict[Key, list[str]] = {}
        """For each key whose links were followed, the folders to which they led."""

    def holders(self) -> list[Pack | None]:
        """Returns for each key the pack that is known to hold it."""
        return [self._catalog.holder(entry) or self._found.get(key) for key, entry in self._entries.items()]

    def sibling_folders(self) -> Iterator[tuple[Key, str]]:
        """Yields absent keys, each with a searched folder that has other objects of its chunk."""
        for key in self._missing(list(self._searched)):
            digest = self._entries[key][:DIGEST_BYTES]
            for folder in self._searched[key]:
                if any(digest in pack.digests for pack in self._catalog.packs(folder)):
                    yield key, folder
                    break

    def confirm(self, trust_seconds: float) -> None:
        """Lists again those folders with any of the keys that were last listed longer ago than that."""
        folders = {pack.folder for pack in self.holders() if pack}
        stale = [each for each in folders if not self._catalog.is_listed(each, self._started - trust_seconds)]
        self._bucket.each(partial(self._catalog.refresh, since=self._started - trust_seconds), stale)

    def close_gaps(
        self,
        seconds: float = math.inf,
        may_exist: Callable[[Key], bool] = _always,
        may_lack_link: Callable[[Key], bool] = _always,
        is_inside: Callable[[Key], bool] = _never,
    ) -> None:
        """Searches until only real gaps are left, or for about so many seconds.

        `TRUE_GAPS` limits the gaps inside a prompt. Those follow a key of this call, or else `is_inside`.
        """
        missing = self._missing(list(self._entries))
        asked = set(map(_own_place, self._entries)) if missing else set()
        inner = {key for key in missing if _parent_place(key) in asked or is_inside(key)}
        tried: set[Key] = set()
        true_gaps = Counter[ShardSuffix]()
        while missing and time.monotonic() < self._started + seconds:
            places, gaps, firsts = set(map(_own_place, missing)), true_gaps.copy(), []
            for key in missing:
                if key not in tried and _parent_place(key) not in places:
                    gaps[suffix_of(key)] += key in inner
                    if key not in inner or gaps[suffix_of(key)] <= TRUE_GAPS:
                        firsts.append(key)
            if not (firsts := firsts[:KEYS_PER_ROUND]):
                return
            tried.update(firsts)
            self._follow_links(list(filter(may_exist, firsts)), self._missing, may_lack_link)
            true_gaps.update(suffix_of(key) for key in self._missing(firsts) if key in inner)
            missing = self._missing(missing)

    def every_holder(self, known_folders: Set[str] = frozenset()) -> list[Pack]:
        """Returns all packs that have any of the keys. Writers who race may each have stored one."""
        folders = {pack.folder for pack in self.holders() if pack}
        folders |= known_folders or self._follow_links(list(self._entries), list, _always)
        self._bucket.each(partial(self._catalog.refresh, since=self._started), folders)
        wanted = set(self._entries.values())
        packs = (pack for folder in folders for pack in self._catalog.packs(folder))
        return [pack for pack in packs if not wanted.isdisjoint(pack.entries())]

    def _missing(self, keys: Sequence[Key]) -> list[Key]:
        holder, entries = self._catalog.holder, self._entries
        self._found.update((key, pack) for key in keys if (pack := holder(entries[key])))
        return [key for key in keys if key not in self._found]

    def _follow_links(
        self,
        keys: Sequence[Key],
        still_wanted: Callable[[Sequence[Key]], list[Key]],
        may_lack_link: Callable[[Key], bool],
    ) -> set[str]:
        """Lists the folders that the keys' own links name, then those of their anchors. Returns them all."""
        steps, folders = [(key, chunk_of(key)) for key in keys], set[str]()
        for _ in range(MAX_HOPS):
            chunks = list({chunk for _, chunk in steps} - self._links.keys())
            self._links.update(zip(chunks, self._bucket.each(self._read_links, chunks), strict=True))
            expected: dict[str, list[Key]] = {}
            for key, chunk in steps:
                for link in self._links[chunk]:
                    if link.mask & shard_bit(key):
                        expected.setdefault(link.folder, []).append(key)
                        self._searched.setdefault(key, []).append(link.folder)
            self._bucket.each(lambda item: self._list(*item, still_wanted), expected.items())
            folders.update(expected)
            steps = [
                (key, earlier)
                for key, chunk in steps
                if shard_bit(key) != FIRST_SHARD and still_wanted([key]) and may_lack_link(key)
                for earlier in {link.earlier for link in self._links[chunk] if link.earlier}
            ]
            if not (steps := list(dict.fromkeys(steps))):
                break
        return folders

    def _list(self, folder: str, keys: list[Key], still_wanted: Callable[[Sequence[Key]], list[Key]]) -> None:
        self._catalog.refresh(folder, self._started, lambda: bool(still_wanted(keys)))

    def _read_links(self, chunk: ChunkName) -> list[Link]:
        return [link for each in self._bucket.listing(chunk.links) if (link := Link.parse(each.name))]


def _own_place(key: Key) -> bytes:
    return key[NAMESPACE] + key[CHUNK][:PARENT_BYTES] + suffix_of(key)


def _parent_place(key: Key) -> bytes:
    """Returns the `_own_place` of the same shard of the chunk before."""
    return key[NAMESPACE] + key[PARENT] + suffix_of(key)
