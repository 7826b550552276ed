"""KV events in vLLM's format, for routers that send a prompt to where its prefix is.

The scheduler's thread owns the events and the table of announced chunks. A lookup thread asks the store what
it has removed, and hands the keys over through a deque.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby

from vllm.distributed.kv_events import BlockRemoved, KVCacheEvent
from vllm.v1.core.kv_cache_utils import (
    ExternalBlockHash,
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
)
from vllm.v1.request import Request

from kvpool.connector import compat
from kvpool.connector.cache_groups import CacheGroups
from kvpool.errors import StoreError
from kvpool.keys import CHUNK_KEY, ChunkKey, Key
from kvpool.store import Store
from kvpool.utils.threads import PriorityThreadPool

MAX_ANNOUNCED = 2**18
"""Chunks whose removal can be announced. Past it, the oldest is announced as removed ahead of time."""
POLL_SECONDS = 1.0


class KVEventQueue:
    def __init__(self, geometry: CacheGroups, store: Store, lane: PriorityThreadPool, medium: str) -> None:
        self._geometry, self._store, self._lane, self._medium = geometry, store, lane, medium
        # Routers follow the full-attention group, where the model has one.
        self._group = min(geometry.groups, key=lambda number: geometry.groups[number].reach is not None)
        self._events: list[KVCacheEvent] = []
        self._announced: OrderedDict[ChunkKey, list[ExternalBlockHash]] = OrderedDict()
        self._removed: deque[Key] = deque()
        self._next_poll = 0.0

    def stored(self, request: Request, chunks: Mapping[int, ChunkKey]) -> None:
        for _, run in groupby(enumerate(sorted(chunks)), key=lambda pair: pair[1] - pair[0]):
            self._stored_run(request, [(chunk, chunks[chunk]) for _, chunk in run])
        while len(self._announced) > MAX_ANNOUNCED:
            self._withdraw(next(iter(self._announced)))

    def withdraw_all(self) -> None:
        """The engine has moved to another namespace, and can load none of what it announced."""
        for chunk_key in list(self._announced):
            self._withdraw(chunk_key)

    def take(self) -> list[KVCacheEvent]:
        if self._announced and time.monotonic() >= self._next_poll:
            self._next_poll = float("inf")
            self._lane.submit(self._poll)
        while self._removed:
            self._withdraw(self._removed.popleft()[CHUNK_KEY])
        events, self._events = self._events, []
        return events

    def _poll(self) -> None:
        try:
            with suppress(StoreError):
                self._removed.extend(self._store.take_removed())
        finally:
            self._next_poll = time.monotonic() + POLL_SECONDS

    def _withdraw(self, chunk_key: ChunkKey) -> None:
        if hashes := self._announced.pop(chunk_key, None):
            self._events.append(BlockRemoved(block_hashes=hashes, medium=self._medium, group_idx=self._group))

    def _stored_run(self, request: Request, run: list[tuple[int, ChunkKey]]) -> None:
        geometry, group = self._geometry, self._geometry.groups[self._group]
        block, per_chunk = group.block_tokens, group.blocks_per_chunk
        lookahead = 0 if geometry.hashes_ahead else geometry.lookahead_tokens  # What vLLM's hashes cover.
        start, end = run[0][0] * geometry.chunk_tokens, (run[-1][0] + 1) * geometry.chunk_tokens
        if len(request.block_hashes) * geometry.hash_tokens < end:
            return

        def hash_at(tokens: int) -> ExternalBlockHash:
            return maybe_convert_block_hash(request.block_hashes[tokens // geometry.hash_tokens - 1])

        ends = range(start + block, end + 1, block)
        hashes, extras, media = [hash_at(at) for at in ends], [], 0
        for at in ends:
            keys, media = generate_block_hash_extra_keys(request, at - block, at, media)
            extras.append(keys)
        lora = request.lora_request
        self._events.append(
            compat.block_stored(
                block_hashes=hashes,
                parent_block_hash=hash_at(start) if start else None,
                token_ids=list(request.all_token_ids[start:end]),
                block_size=block,
                lora_id=lora.adapter_id if lora else None,
                medium=self._medium,
                lora_name=lora.name if lora else None,
                extra_keys=extras,
                group_idx=self._group,
                lookahead_token_ids=[list(request.all_token_ids[at : at + lookahead]) for at in ends]
                if lookahead
                else None,
            )
        )
        for index, (_, chunk_key) in enumerate(run):
            self._announced[chunk_key] = hashes[index * per_chunk : (index + 1) * per_chunk]
