"""The four calls for values that lie in packs. Any thread may call; a lock lets one removal run at a time."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from kvpool.backend import GetResult
from kvpool.errors import StoreBusyError, StoreError
from kvpool.keys import CHUNK_KEY, NO_PARENT, PARENT, Key
from kvpool.store import Role, StoreContext
from kvpool_backends.s3.bucket import Bucket
from kvpool_backends.s3.catalog import Catalog
from kvpool_backends.s3.errors import NoSuchObjectError, WriteRefusedError, WrongSizeError
from kvpool_backends.s3.names import Entry, Pack, chunk_of, entry_of, make_packs, parent_of, use_mark
from kvpool_backends.s3.placement import FOLDER_CHILDREN, Placement
from kvpool_backends.s3.search import PackSearch
from kvpool_backends.s3.sweeper import Sweeper

TRUST_SECONDS = 5.0
"""A lookup takes a listing's word for this long that a pack is there. It never takes it that one is not."""
REMOVAL_ROUNDS = 8
FOLDERS_PER_CAPACITY = 16
"""A folder is evicted whole, so it may take only so small a share of the capacity."""


class _Range(NamedTuple):
    """Values that follow each other in a pack."""

    pack: Pack
    position: int
    keys: list[Key]


class PackedObjects:
    """Stores KV, and every other value that has no record's key."""

    def __init__(self, client: StoreContext, bucket: Bucket, catalog: Catalog, sweeper: Sweeper) -> None:
        self._bucket, self._catalog, self._sweeper = bucket, catalog, sweeper
        self._placement = Placement(catalog, has_every_shard=client.node_memory is not None)
        self._evicts = client.role is not Role.TOOL
        self._saves = client.role is not Role.LOOKUP
        self._search_seconds = client.settings.timeout / 2
        self._removing = threading.Lock()
        retention = client.settings.retention
        self._date_step = retention.sweep_seconds if retention else 1.0

    def exists(self, keys: Sequence[Key]) -> list[bool]:
        return [pack is not None for pack in self.holders(keys)]

    def holders(self, keys: Sequence[Key]) -> list[Pack | None]:
        if self._saves:
            self._placement.note_parents(keys)
        search = PackSearch(self._bucket, self._catalog, keys)
        search.confirm(TRUST_SECONDS)
        # Each save asks first. For a prompt that this client is saving, nobody else is likely to be ahead.
        is_saving = partial(self._placement.has_written, since=time.monotonic() - TRUST_SECONDS)
        search.close_gaps(
            self._search_seconds,
            may_exist=lambda key: not is_saving(chunk_of(key)),
            may_lack_link=lambda key: not is_saving(parent_of(key)),
            is_inside=partial(self._is_inside, _children_by_parent(keys)),
        )
        for key, folder in search.sibling_folders() if self._saves else ():
            self._placement.note_sibling(key, folder)
        return search.holders()

    def put(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float] | None = None
    ) -> list[bool]:
        """Objects of about one age share a pack, which has the date of the oldest."""
        dates = dict(zip(keys, written or [time.time()] * len(keys), strict=True))
        values = dict(zip(map(entry_of, keys), buffers, strict=True))
        by_folder, links = self._placement.plan(keys, self._sweeper.capacity // FOLDERS_PER_CAPACITY)
        alike: dict[tuple[str, float], list[Key]] = {}
        for folder, own in by_folder.items():
            for key in own:
                alike.setdefault((folder, dates[key] // self._date_step), []).append(key)
        packs = [
            pack
            for (folder, _), own in alike.items()
            for pack in make_packs(folder, int(min(map(dates.__getitem__, own))), list(map(entry_of, own)))
        ]
        try:
            self._bucket.each(self._bucket.write, (link.name for link in links))
            self._bucket.each(partial(self._write, values), packs)
        finally:
            if self._evicts:  # A refusal counts too, or a server that is full would never be swept.
                self._sweeper.note_written(sum(map(len, buffers)))
        return [True] * len(keys)

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        targets = dict(zip(keys, buffers, strict=True))
        outcomes = dict.fromkeys(keys, GetResult.ABSENT)
        for _ in range(2):  # A pack that is gone may have been written again, under another name.
            search = PackSearch(self._bucket, self._catalog, keys)
            search.close_gaps()
            ranges = list(_ranges(keys, search.holders()))
            tasks: list[Callable[[], None]] = [
                partial(self._read, each, targets, outcomes) for each in ranges
            ]
            due = filter(self._catalog.note_use, {each.pack.folder for each in ranges})
            tasks += [partial(self._mark_used, folder) for folder in due]
            self._bucket.each(lambda task: task(), tasks)
            keys = [key for each in ranges for key in each.keys if outcomes[key] is GetResult.ABSENT]
            if not keys:
                break
        return list(outcomes.values())

    def remove(self, keys: Sequence[Key]) -> None:
        """Replaces each pack that has any of the keys with one of its other values, until none has.

        Another client may do the same to that pack for other keys, and so write ours back. If it finds the
        pack still there afterwards, our next round finds what it wrote. If not, it deletes that itself.
        """
        with self._removing:
            folders: set[str] = set()
            for _ in range(REMOVAL_ROUNDS):
                if not (packs := PackSearch(self._bucket, self._catalog, keys).every_holder(folders)):
                    return
                folders |= {pack.folder for pack in packs}
                rests = self._bucket.each(partial(self._write_rest, set(map(entry_of, keys))), packs)
                written = {pack: rest for pack, rest in zip(packs, rests, strict=True) if rest}
                relist = partial(self._catalog.refresh, since=time.monotonic())
                self._bucket.each(relist, {pack.folder for pack in written})
                for pack, rest in written.items():
                    packs += [] if pack in self._catalog.packs(pack.folder) else rest
                self._bucket.delete([pack.name for pack in packs])
                for pack in packs:
                    self._catalog.drop(pack)
        raise StoreBusyError("other clients keep writing these objects")

    def _is_inside(self, children: Mapping[bytes, int], key: Key) -> bool:
        """Returns whether a key is likely to be one of a hybrid's many windows or tails that do not exist.

        A node server asks only for what its memory lacks, so the rest of the prompt is not in the call.
        """
        return children.get(key[PARENT], 0) > FOLDER_CHILDREN or self._placement.knows(chunk_of(key))

    def _write(self, values: Mapping[Entry, memoryview], pack: Pack) -> None:
        # The copy is ours, so a request that is given up reads no memory of the caller's.
        joined = np.concatenate([np.frombuffer(values[entry], np.uint8) for entry in pack.entries()])
        self._bucket.write(pack.name, joined.data)
        self._catalog.add(pack)

    def _read(self, part: _Range, targets: Mapping[Key, memoryview], outcomes: dict[Key, GetResult]) -> None:
        pack = part.pack
        try:
            buffers = [targets[key] for key in part.keys]
            self._bucket.read_into(pack.name, pack.size, part.position * pack.value_bytes, buffers)
        except NoSuchObjectError:
            self._catalog.drop(pack)
        except WrongSizeError:
            outcomes.update(dict.fromkeys(part.keys, GetResult.WRONG_LENGTH))
        else:
            outcomes.update(dict.fromkeys(part.keys, GetResult.FILLED))
            for key in part.keys[:: pack.shards]:
                self._placement.note_read(key, pack.folder)

    def _mark_used(self, folder: str) -> None:
        with suppress(StoreError):  # A client that may not write still loads.
            self._bucket.write(use_mark(folder))

    def _write_rest(self, removed: set[Entry], pack: Pack) -> list[Pack]:
        """Writes a pack's other values anew. They go with it if it is damaged, or the server is full."""
        written: list[Pack] = []
        if not (kept := [entry for entry in pack.entries() if entry not in removed]):
            return written
        values = dict(zip(pack.entries(), np.empty((pack.count, pack.value_bytes), np.uint8), strict=True))
        views = {entry: value.data for entry, value in values.items()}
        with suppress(NoSuchObjectError, WrongSizeError, WriteRefusedError):
            self._bucket.read_into(pack.name, pack.size, 0, list(views.values()))
            for rest in make_packs(pack.folder, pack.written, kept):
                self._write(views, rest)
                written.append(rest)
        return written


def _children_by_parent(keys: Sequence[Key]) -> Mapping[bytes, int]:
    chunks = {key[CHUNK_KEY] for key in keys}
    return Counter(chunk[PARENT] for chunk in chunks if chunk[PARENT] != NO_PARENT)


def _ranges(keys: Sequence[Key], holders: Sequence[Pack | None]) -> Iterator[_Range]:
    """Joins the keys that one request can read."""
    by_pack: dict[Pack, dict[int, Key]] = {}
    for key, pack in zip(keys, holders, strict=True):
        if pack:
            by_pack.setdefault(pack, {})[pack.position(entry_of(key))] = key
    for pack, by_position in by_pack.items():
        for first in sorted(position for position in by_position if position - 1 not in by_position):
            end = first + 1
            while end in by_position:
                end += 1
            yield _Range(pack, first, [by_position[position] for position in range(first, end)])
