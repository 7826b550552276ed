"""Chooses the folder for each chunk that this client writes, and the links that must lead there.

A chunk goes where its parent is, so that a prompt lies in few folders. Its links lead to it in any folder, so
a poor choice mostly costs readers requests. Any thread may call; one lock guards all state.
"""

import math
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from kvpool.keys import CHUNK_KEY, Key, ShardSuffix, size_of
from kvpool_backends.s3.catalog import Catalog
from kvpool_backends.s3.names import (
    ALL_SHARDS,
    FIRST_SHARD,
    ChunkName,
    Link,
    chunk_of,
    parent_of,
    shard_bit,
    suffix_of,
)

FOLDER_PACKS = 900
"""A folder takes no new chunk once it has so many packs, so that one request lists it."""
FOLDER_CHILDREN = 2
"""A chunk's further children start folders of their own. Two are a conversation that dropped an answer's end,
and more are a system prompt."""
MAX_CHUNKS = 2**15


@dataclass(eq=False, slots=True)
class ChunkPlace:
    """Where this client has written or read a chunk."""

    folder: str
    last_anchor: ChunkName
    """The last anchor up to this chunk, or the earliest chunk known on the way there."""
    anchor_mask: int = 0
    """The mask of this client's link from that anchor to this folder."""
    link_mask: int = 0
    children: int = 0
    suffixes: set[ShardSuffix] = field(default_factory=set)
    """Those that this client has begun to write."""
    written: float = -math.inf


class Placement:
    """The places of the chunks that this client has used last."""

    def __init__(self, catalog: Catalog, has_every_shard: bool) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._places = OrderedDict[ChunkName, ChunkPlace]()
        self._parents = OrderedDict[ChunkName, ChunkName | None]()
        """Those of the chunks that were last asked for, and may be about to be written."""
        self._latest_folder = ""
        self._mask = ALL_SHARDS if has_every_shard else 0
        """The shards that this client writes."""

    def plan(self, keys: Sequence[Key], folder_bytes: int) -> tuple[dict[str, list[Key]], list[Link]]:
        """Returns the keys by folder, and the links to write before them."""
        by_chunk: dict[ChunkName, list[Key]] = {}
        for key in keys:
            by_chunk.setdefault(chunk_of(key), []).append(key)
        by_folder: dict[str, list[Key]] = {}
        links, new_name, planned_bytes = [], secrets.token_hex(8), 0
        with self._lock:
            self._mask |= reduce(or_, map(shard_bit, keys), 0)
            for chunk, own in by_chunk.items():
                for each, parent in self._unplaced_down_to(chunk, parent_of(own[0])):
                    folder = self._folder_to_join(each, parent, folder_bytes - planned_bytes)
                    if folder is None and planned_bytes >= folder_bytes:
                        new_name, planned_bytes = secrets.token_hex(8), 0
                    self._latest_folder = folder or f"{chunk.scope}/{new_name}"
                    self._remember(each, ChunkPlace(self._latest_folder, each))
                by_folder.setdefault(self._places[chunk].folder, []).extend(own)
                planned_bytes += sum(map(size_of, own))
                if link := self._link(chunk, own):
                    links.append(link)
        return by_folder, links

    def note_parents(self, keys: Sequence[Key]) -> None:
        """Learns which chunk follows which. Each save asks first, and may then overtake the one before."""
        one_per_chunk = {key[CHUNK_KEY]: key for key in keys}.values()
        parents = {chunk_of(key): parent_of(key) for key in one_per_chunk}
        with self._lock:
            self._parents.update(parents)
            while len(self._parents) > MAX_CHUNKS:
                self._parents.popitem(last=False)

    def note_read(self, key: Key, folder: str) -> None:
        """Lets a prompt go on in the folder from which it was loaded, whoever wrote that."""
        chunk = chunk_of(key)
        with self._lock:
            place = self._places.get(chunk)
            self._remember(chunk, place if place and place.folder == folder else ChunkPlace(folder, chunk))

    def note_sibling(self, key: Key, folder: str) -> None:
        """Sends an object to the folder that has the rest of its chunk, whoever wrote that.

        A hybrid's states are few, so a lookup finds them only in the folders of the prompt's attention.
        """
        chunk = chunk_of(key)
        with self._lock:
            place = self._places.get(chunk)
            self._remember(chunk, place if place and place.suffixes else ChunkPlace(folder, chunk))

    def knows(self, chunk: ChunkName) -> bool:
        return chunk in self._places

    def has_written(self, chunk: ChunkName | None, since: float) -> bool:
        place = self._places.get(chunk) if chunk else None
        return place is not None and place.written >= since

    def _unplaced_down_to(
        self, chunk: ChunkName, parent: ChunkName | None
    ) -> list[tuple[ChunkName, ChunkName | None]]:
        """Returns the chunks that need a place, up to this one in prompt order, each with its parent."""
        if chunk in self._places:
            return []
        line = [(chunk, parent)]
        while (above := line[-1][1]) and above not in self._places and above in self._parents:
            line.append((above, self._parents.pop(above)))
        return line[::-1]

    def _folder_to_join(self, chunk: ChunkName, parent: ChunkName | None, room: int) -> str | None:
        if parent is None:
            return None
        if above := self._places.get(parent):
            above.children += 1
            folder = above.folder if above.children <= FOLDER_CHILDREN else ""
        else:  # Replicas take turns, so it may well be the latest prompt's.
            folder = self._latest_folder
        packs, size = self._catalog.extent(folder)
        return folder if folder.startswith(chunk.scope) and packs < FOLDER_PACKS and size < room else None

    def _link(self, chunk: ChunkName, keys: Sequence[Key]) -> Link | None:
        """Returns the link that these keys of one chunk still need.

        The writer of the first shard links every chunk. The others leave out a chunk that lies in the same
        folder as its anchor, since the first one's link names that anchor.
        """
        place, parent = self._places[chunk], parent_of(keys[0])
        suffixes, needed = set(map(suffix_of, keys)), reduce(or_, map(shard_bit, keys))
        is_repeat = not suffixes.isdisjoint(place.suffixes)  # The first write failed, or has been evicted.
        place.suffixes |= suffixes
        place.written = time.monotonic()
        earlier = None if chunk.is_anchor else parent
        if earlier is None:
            place.anchor_mask = self._mask
        elif above := self._places.get(earlier):
            place.last_anchor = earlier = above.last_anchor
            place.anchor_mask = above.anchor_mask if above.folder == place.folder else 0
        else:
            place.last_anchor = earlier
        covered = place.link_mask | (place.anchor_mask if earlier and not self._mask & FIRST_SHARD else 0)
        if not is_repeat and not needed & ~covered:
            return None
        place.link_mask = self._mask
        return Link(chunk, place.folder, self._mask, earlier)

    def _remember(self, chunk: ChunkName, place: ChunkPlace) -> None:
        self._places[chunk] = place
        self._places.move_to_end(chunk)
        if len(self._places) > MAX_CHUNKS:
            self._places.popitem(last=False)
