"""Follows the chunks that this node's engines have announced to routers, and tells them where each is now.

A KV event needs a chunk's tokens, which no key gives away. So an engine leaves a description here, from which
the node's other engines, and its own successor, can announce the chunk too. That is prompt text: it is never
written anywhere, and it goes when its chunk leaves the pool. Everything here runs on the event loop.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np

from kvpool.config import Settings
from kvpool.erasure import Erasure
from kvpool.keys import CHUNK_KEY, KEY_BYTES, ChunkKey, split_keys
from kvpool.server.accounting import RemovalLog
from kvpool.server.calls import Call
from kvpool.server.protocol import CURSOR
from kvpool.server.tiers import TierChain
from kvpool.store import MEMORY_TIER
from kvpool_native._index import Index

MAX_CHUNKS = 2**18
MAX_BYTES = 2**27
"""Past either, the chunk that was announced longest ago is reported as gone."""
MAX_READERS = 64
READER_IDLE_SECONDS = 60.0
STEP_CHUNKS = 1024
"""So many chunks are handled before other requests get their turn."""
STEP_BYTES = 2**22
STEPS_PER_TICK = 16
_GONE, _IN_MEMORY = 0, 1

_ShortBytes = Annotated[bytes, msgspec.Meta(max_length=KEY_BYTES)]


class AnnouncedChunk(msgspec.Struct, array_like=True, gc=False):
    """A chunk, as an engine reports it."""

    name: _ShortBytes
    key: Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
    """One of its objects, which stands for all."""
    description: Annotated[bytes, msgspec.Meta(max_length=STEP_BYTES)]
    """Only engines can read it. It is empty for a chunk that its engine keeps to itself."""


class AnnounceArguments(msgspec.Struct):
    """An engine's new chunks. The answer has what has changed since its last call."""

    reader: _ShortBytes
    style: _ShortBytes
    """Equal for engines whose events name the same chunks in the same way."""
    chunks: Annotated[list[AnnouncedChunk], msgspec.Meta(max_length=STEP_CHUNKS)] = []


class _Entry(msgspec.Struct, gc=False):
    style: bytes
    chunk: AnnouncedChunk
    written_at: float
    place: int = _GONE
    """As in a lookup's answer."""


@dataclass
class _Reader:
    style: bytes
    unread: dict[bytes, None]
    """The names of the chunks that it has yet to hear of."""
    last_call: float = field(default_factory=time.monotonic)


class ChunkAnnouncements:
    """The announced chunks, and for each engine the changes that it has not read."""

    def __init__(self, settings: Settings, index: Index, chain: TierChain, removed: RemovalLog) -> None:
        self._index, self._chain, self._removed = index, chain, removed
        self._patience, self._max_age = settings.timeout, settings.max_age or math.inf
        self._tier_names = ["", MEMORY_TIER, *settings.section("local").tiers]
        self._entries: OrderedDict[tuple[bytes, bytes], _Entry] = OrderedDict()
        """By style and name, oldest first."""
        self._bytes = 0
        self._readers: dict[bytes, _Reader] = {}
        self._checking: asyncio.Task[None] | None = None
        self._unchecked: list[_Entry] = []
        """What is left of one round through all entries."""
        self._cursor = removed.cursor
        self._left: set[ChunkKey] = set()
        self._erased: list[Erasure] = []
        """What left the tiers, and what was erased, before this round began."""
        self._erased_since: list[Erasure] = []
        self.calls = {"announce": Call(AnnounceArguments, self._announce)}

    def on_erasure(self, erasure: Erasure, before: float) -> None:
        if self._entries:
            self._erased_since.append(erasure)

    def tick(self) -> None:
        idle_since = time.monotonic() - READER_IDLE_SECONDS
        self._readers = {name: each for name, each in self._readers.items() if each.last_call > idle_since}
        if self._entries and (self._checking is None or self._checking.done()):
            self._checking = asyncio.create_task(self._check_some())

    async def _announce(self, arguments: AnnounceArguments) -> dict[str, Any]:
        style, reader = arguments.style, self._readers.pop(arguments.reader, None)
        if is_new := reader is None or reader.style != style:
            reader = _Reader(style, {})
        assert reader is not None
        self._readers[arguments.reader], reader.last_call = reader, time.monotonic()
        if len(self._readers) > MAX_READERS:
            del self._readers[next(iter(self._readers))]
        if is_new:
            await self._mark_all_unread(reader)
        entries = [self._add(style, chunk) for chunk in arguments.chunks]
        reader.unread.update(dict.fromkeys(chunk.name for chunk in arguments.chunks))
        await self._locate(entries)
        while len(self._entries) > MAX_CHUNKS or self._bytes > MAX_BYTES:
            self._move(next(iter(self._entries.values())), _GONE)
        return {"is_new_reader": is_new, "changes": self._read(reader), "has_more": bool(reader.unread)}

    async def _mark_all_unread(self, reader: _Reader) -> None:
        known, step = list(dict.values(self._entries)), STEP_CHUNKS * STEPS_PER_TICK
        for start in range(0, len(known), step):
            some = known[start : start + step]
            reader.unread.update({each.chunk.name: None for each in some if each.style == reader.style})
            await asyncio.sleep(0)

    def _add(self, style: bytes, chunk: AnnouncedChunk) -> _Entry:
        entry = self._entries.pop((style, chunk.name), None)
        self._bytes += len(chunk.description) - (len(entry.chunk.description) if entry else 0)
        entry = self._entries[style, chunk.name] = entry or _Entry(style, chunk, time.time())
        entry.chunk = chunk
        return entry

    def _read(self, reader: _Reader) -> list[tuple[bytes, str, bytes, bytes]]:
        """Returns some unread chunks' names, tiers, keys and descriptions. One that is gone has no tier."""
        changes: list[tuple[bytes, str, bytes, bytes]] = []
        size = 0
        while reader.unread and len(changes) < STEP_CHUNKS and size < STEP_BYTES:
            name, _ = reader.unread.popitem()
            if entry := self._entries.get((reader.style, name)):
                changes.append(
                    (name, self._tier_names[entry.place], entry.chunk.key, entry.chunk.description)
                )
                size += len(entry.chunk.description)
            else:
                changes.append((name, "", b"", b""))
        return changes

    async def _check_some(self) -> None:
        """Goes on with the round. A tier is asked only for a chunk that has moved, as asking is a use."""
        if not self._unchecked:
            self._unchecked = list(dict.values(self._entries))
            left, self._cursor = self._removed.since(self._cursor)[CURSOR.size :], self._removed.cursor
            self._left = {key[CHUNK_KEY] for key in split_keys(bytes(left))}
            self._erased, self._erased_since = self._erased_since, []
        for _ in range(STEPS_PER_TICK):
            entries, self._unchecked[-STEP_CHUNKS:] = self._unchecked[-STEP_CHUNKS:], []
            in_memory = self._index.peek(b"".join([each.chunk.key for each in entries]))
            oldest, moved = time.time() - self._max_age, []
            for entry, is_in_memory in zip(entries, in_memory, strict=True):
                if not is_in_memory and entry.written_at < oldest:
                    self._move(entry, _GONE)
                elif entry.place != _IN_MEMORY if is_in_memory else self._may_have_moved(entry):
                    moved.append(entry)
            await self._locate(moved)
            await asyncio.sleep(0)

    def _may_have_moved(self, entry: _Entry) -> bool:
        """Returns whether a chunk that is not in memory may no longer be where it was."""
        key = entry.chunk.key
        is_erased = self._erased and any(each.covers(key) for each in self._erased)
        return bool(entry.place <= _IN_MEMORY or key[CHUNK_KEY] in self._left or is_erased)

    async def _locate(self, entries: Sequence[_Entry]) -> None:
        keys = b"".join([each.chunk.key for each in entries])
        found = bytearray(self._index.peek(keys))
        times = np.frombuffer(self._index.written_at(keys), np.float64).tolist()
        await self._chain.locate(keys, found, self._patience, remember=False)
        for entry, place, written_at in zip(entries, found, times, strict=True):
            if place == _IN_MEMORY:
                entry.written_at = written_at
            self._move(entry, place)

    def _move(self, entry: _Entry, place: int) -> None:
        style, name = entry.style, entry.chunk.name
        if self._entries.get((style, name)) is not entry or place == entry.place != _GONE:
            return
        entry.place = place
        if place == _GONE:
            del self._entries[style, name]
            self._bytes -= len(entry.chunk.description)
        for reader in self._readers.values():
            if reader.style == style:
                reader.unread[name] = None
