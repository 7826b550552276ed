"""KV events in vLLM's format, for routers that send a prompt to where its prefix is.

The scheduler's thread owns the events and the table of announced chunks. A lookup thread asks the store what
it has removed.
"""

import time
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future
from itertools import groupby

from vllm.distributed.kv_events import BlockRemoved, KVCacheEvent
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import (
    ExternalBlockHash,
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
)
from vllm.v1.request import Request

from kvpool.connector import compat
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.request_options import TierKind
from kvpool.connector.scheduler.state import RequestState
from kvpool.errors import StoreError
from kvpool.keys import CHUNK_KEY, ChunkKey, Key
from kvpool.store import Store, medium_of
from kvpool.utils.threads import PriorityThreadPool, result_so_far

MAX_ANNOUNCED = 2**18
"""Chunks whose removal can be announced. Past it, the oldest is announced as removed ahead of time."""
POLL_SECONDS = 1.0


class KVEventQueue:
    """Collects the events for what this engine has stored, and for what the store has removed of that."""

    def __init__(
        self, pool_config: ConnectorConfig, store: Store, model: LoadedModel, manager: KVCacheManager
    ) -> None:
        cache_groups, threads = pool_config.cache_groups, PriorityThreadPool("events", 1)
        medium = TierKind.of(medium_of(pool_config.settings, store.tiers[0])).value[0]
        self._cache_groups, self._store, self._threads, self._medium = cache_groups, store, threads, medium
        # Routers follow the full-attention group, where the model has one.
        self._group = min(
            cache_groups.by_id, key=lambda number: cache_groups.by_id[number].window_tokens is not None
        )
        self._events: list[KVCacheEvent] = []
        self._announced: OrderedDict[ChunkKey, list[ExternalBlockHash]] = OrderedDict()
        self._poll: Future[list[Key]] | None = None
        self._next_poll = 0.0

    def on_stored(self, request: Request, chunks: Mapping[int, ChunkKey]) -> None:
        """Announces a request's chunks, by number, which every rank has committed."""
        for _, run in groupby(enumerate(sorted(chunks)), key=lambda pair: pair[1] - pair[0]):
            self._stored_run(request, [(chunk, chunks[chunk]) for _, chunk in run])
        while len(self._announced) > MAX_ANNOUNCED:
            self._withdraw(next(iter(self._announced)))

    def on_first_step(self, state: RequestState) -> None:
        """Announces what the request's lookup has found."""
        lookup = state.admission.lookup
        if lookup and lookup.answer and (found := lookup.answer.found):
            keys = lookup.all_chunk_keys
            chunks = range(found.first, found.longest(found.first, len(keys)))
            self.on_stored(state.request, {n: keys[n] for n in chunks if keys[n] not in self._announced})

    def on_cleared(self) -> None:
        """Follows a reset of vLLM's own cache, at which routers forget all that the engine has announced."""
        self._withdraw_all()

    def enter_namespace(self, layout: ChunkLayout) -> None:
        self._withdraw_all()

    def close(self) -> None:
        self._threads.close()

    def _withdraw_all(self) -> None:
        for chunk_key in list(self._announced):
            self._withdraw(chunk_key)

    def take(self) -> list[KVCacheEvent]:
        """Returns the events since the last call, and asks the store for its removals when that is due."""
        if self._poll and self._poll.done():
            for key in result_so_far(self._poll) or ():
                self._withdraw(key[CHUNK_KEY])
            self._poll, self._next_poll = None, time.monotonic() + POLL_SECONDS
        if self._announced and self._poll is None and time.monotonic() >= self._next_poll:
            self._poll = self._threads.submit(self._take_removed)
        events, self._events = self._events, []
        return events

    def _take_removed(self) -> list[Key]:
        try:
            return self._store.take_removed()
        except StoreError:
            return []  # Lookups report a store that is down.

    def _withdraw(self, chunk_key: ChunkKey) -> None:
        if hashes := self._announced.pop(chunk_key, None):
            self._events.append(BlockRemoved(block_hashes=hashes, medium=self._medium, group_idx=self._group))

    def _stored_run(self, request: Request, run: list[tuple[int, ChunkKey]]) -> None:
        cache_groups, group = self._cache_groups, self._cache_groups.by_id[self._group]
        block, per_chunk = group.block_tokens, group.blocks_per_chunk
        lookahead = (
            0 if cache_groups.hashes_ahead else cache_groups.lookahead_tokens
        )  # What vLLM's hashes cover.
        start, end = run[0][0] * cache_groups.chunk_tokens, (run[-1][0] + 1) * cache_groups.chunk_tokens
        if len(request.block_hashes) * cache_groups.hash_tokens < end:
            return

        def hash_at(tokens: int) -> ExternalBlockHash:
            return maybe_convert_block_hash(request.block_hashes[tokens // cache_groups.hash_tokens - 1])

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
