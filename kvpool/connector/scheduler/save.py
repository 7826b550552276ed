"""Plans saves: follows how far each request is computed, and picks the chunks that the store lacks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvpool.connector.config import ConnectorConfig
from kvpool.connector.metrics import DropReason, MissReason
from kvpool.connector.scheduler.chunk_keys import UNLIMITED, ChunkKeyBuilder
from kvpool.connector.scheduler.computed import ComputedBlocks
from kvpool.connector.scheduler.lookup import RequestLookup, StoreAnswer
from kvpool.connector.scheduler.save_chunks import BlocksByChunk, SaveRecord
from kvpool.connector.scheduler.save_queue import SaveQueue
from kvpool.connector.scheduler.state import RequestState
from kvpool.keys import ChunkKey
from kvpool.transfer.prefix import LookupResult
from kvpool.utils.rounding import cdiv


@dataclass(eq=False, slots=True)
class _SaveCursor:
    """How far a request has been saved since its last admission."""

    state: RequestState
    lookup: RequestLookup
    next_chunk: int
    token_limit: int
    builder: ChunkKeyBuilder | None = None
    answer: StoreAnswer | None = None
    """The two stages of the lookup, once each has been seen to end."""
    record: SaveRecord = field(default_factory=SaveRecord)


class SavePlanner:
    """Picks the chunks to save in each step, and passes them to the `SaveQueue`."""

    def __init__(self, pool_config: ConnectorConfig, computed: ComputedBlocks, queue: SaveQueue) -> None:
        self._pool_config, self._groups = pool_config, pool_config.cache_groups
        self._computed, self.queue = computed, queue
        self._cursors: dict[str, _SaveCursor] = {}
        """By request that is being saved."""
        self._due: dict[str, int] = {}
        """By request with more to save: there is nothing to do until this many tokens are computed."""
        self._awaiting_lookup: dict[str, _SaveCursor] = {}
        """The requests that were admitted before their lookup had ended, oldest first."""

    def begin(self, state: RequestState) -> None:
        """Starts to save a request that has just been admitted."""
        self.stop(state)
        lookup, limit, name = state.admission.lookup, state.options.save_limit, state.request.request_id
        if (
            lookup is None
            or limit == 0
            or not (self._pool_config.saves_prompts or self._pool_config.saves_decode)
        ):
            return
        cursor = _SaveCursor(state, lookup, max(lookup.first, self._first_chunk(state)), limit or UNLIMITED)
        self._cursors[name], self._due[name] = cursor, 0
        if lookup.answer is None:
            self._awaiting_lookup[name] = cursor

    def stop(self, state: RequestState) -> None:
        """Saves no more of a request: it has ended, or its KV may not be what its keys say."""
        for table in self._cursors, self._due, self._awaiting_lookup:
            table.pop(state.request.request_id, None)

    def is_saving(self, state: RequestState) -> bool:
        return state.request.request_id in self._cursors

    def on_first_step(self, state: RequestState) -> None:
        """Saves a recurrent state that was loaded from format 1. vLLM offers only those that it computes."""
        admission = state.admission
        tokens = admission.expected_computed_tokens
        if admission.loaded_tokens and tokens == state.request.num_computed_tokens:
            for number, group in self._groups.by_id.items():
                if group.is_state:
                    self.add_state(
                        state, number, self._computed.state_block(state.request, number, tokens), tokens
                    )

    def on_step(self, scheduled: Mapping[str, int]) -> None:
        """Advances those of a step's requests that have something new. `scheduled` has their tokens."""
        # A lookup that ends late may find that the store lacks the head of the prompt, which is then due.
        while cursor := next(iter(self._awaiting_lookup.values()), None):
            if cursor.lookup.answer is None:
                break
            name = cursor.state.request.request_id
            del self._awaiting_lookup[name]
            self._due[name] = 0
        cursors = self._cursors
        ready = [
            (cursors[name].state, computed)
            for name, due in self._due.items()
            if (tokens := scheduled.get(name))
            and (computed := cursors[name].state.request.num_computed_tokens + tokens) >= due
        ]
        for state, computed in ready:
            self.advance(state, computed)

    def advance(self, state: RequestState, computed: int, last_chance: bool = False) -> None:
        """Queues the chunks that are new among the first `computed` tokens, which this step completes."""
        if (cursor := self._follow_lookup(state)) is None:
            return
        request, size = state.request, self._groups.chunk_tokens
        limit, keys = self._token_limit(cursor), cursor.builder.chunk_keys(request) if cursor.builder else ()
        # A token has a key once it is verified, which keeps out drafts and placeholders.
        end = min(min(computed, limit) // size, len(keys) if cursor.builder else UNLIMITED)
        if cursor.answer and self._pool_config.saves_prompts and self.queue.has_room:
            gap = cursor.lookup.cached_prefixes.take_gap(keys, min(end, cursor.lookup.first))
            cursor.next_chunk = min(cursor.next_chunk, UNLIMITED if gap is None else gap)
        if end > cursor.next_chunk:
            if self.queue.has_room and cursor.builder:
                self._add_attention_chunks(cursor, keys, range(cursor.next_chunk, end))
                cursor.next_chunk = end
            elif last_chance:
                self.queue.count_dropped(end - cursor.next_chunk, DropReason.BLOCKS_HELD)
        due = (cursor.next_chunk + 1) * size
        if self.is_saving(state) and (due <= limit or request.resumable):
            self._due[request.request_id] = due
        else:
            self._due.pop(request.request_id, None)

    def add_state(self, state: RequestState, group: int, block_id: int, tokens: int) -> None:
        """Queues a block that, as vLLM vouches, holds the recurrent state after exactly `tokens` tokens."""
        cursor, found = self._follow_lookup(state), self._computed.state(group, block_id, tokens)
        if not (cursor and cursor.builder and found):
            return
        chunk, blocks = found
        if chunk < self._first_chunk(state) or tokens > self._token_limit(cursor):
            return
        # Attention chunks that have been queued are of no use without their state.
        if chunk >= cursor.next_chunk and not self.queue.has_room:
            return
        keys = cursor.builder.chunk_keys(state.request)
        if chunk < len(keys) and self._absent(cursor, group, range(chunk, chunk + 1)):
            self._queue(cursor, {group: {keys[chunk]: blocks}}, {}, tokens)

    def tokens_saved(self, state: RequestState) -> int:
        """Returns how long a hit the prompt will give, from what is in the store or on its way there."""
        cursor = self._follow_lookup(state)
        if not (cursor and cursor.builder and self._pool_config.saves_prompts):
            return 0
        builder, found = cursor.builder, cursor.answer.found if cursor.answer else None
        keys = builder.chunk_keys(state.request)[: cursor.next_chunk]
        requirements, expected = cursor.lookup.layout.requirements, {}
        for number, group in self._groups.by_id.items():
            row = expected[number] = np.array([key in cursor.record.kept[number] for key in keys], np.uint8)
            if found is None or found.head_stored:
                row[: cursor.lookup.first] |= not group.is_state
            if found:
                seen = found.tiers[number][: len(row[found.first :])]
                row[found.first : found.first + len(seen)] |= seen > 0
        hit = LookupResult(requirements, 0, expected, head_stored=True, tier_names=()).longest(0, len(keys))
        return hit * self._groups.chunk_tokens

    def _follow_lookup(self, state: RequestState) -> _SaveCursor | None:
        """Returns a request's cursor, with whatever its lookup has found by now. None if it is not saved."""
        cursor = self._cursors.get(state.request.request_id)
        if cursor is None or cursor.answer:
            return cursor
        cursor.answer, keys = cursor.lookup.answer, cursor.lookup.keys
        cursor.builder = keys.builder if keys else None
        if cursor.answer is None:
            return cursor
        if cursor.builder is None:
            self.stop(state)
            return None
        if not (cursor.answer.found and cursor.answer.found.head_stored):
            cursor.next_chunk = self._first_chunk(state)
        elif self._pool_config.saves_prompts:
            cursor.lookup.check_cached_prefix()
        return cursor

    def _first_chunk(self, state: RequestState) -> int:
        if self._pool_config.saves_prompts:
            return 0
        return int(state.request.num_prompt_tokens) // self._groups.chunk_tokens

    def _token_limit(self, cursor: _SaveCursor) -> int:
        request = cursor.state.request
        # A streaming session discards its last generated token and writes over that token's KV.
        saves_decode = self._pool_config.saves_decode and not request.resumable
        return cursor.token_limit if saves_decode else min(cursor.token_limit, int(request.num_prompt_tokens))

    def _absent(self, cursor: _SaveCursor, group: int, chunks: range) -> Sequence[int]:
        """Returns those of these chunks that the store may lack, as it may any that a load failed on.

        A chunk that was computed in place of a load from a far tier is saved too, to bring it near. So is
        one that the store has only in format 1.
        """
        state, found = cursor.state, cursor.answer.in_format_2 if cursor.answer else None
        if found is None:
            return chunks
        trusted = chunks
        if state.limit and state.limit.reason is MissReason.LOAD_FAILED:
            trusted = chunks[: max(state.limit.end - chunks.start, 0)]
        computed_from = cdiv(state.admission.expected_computed_tokens, self._groups.chunk_tokens)
        if state.admission.is_audited:  # A new copy in memory would hide the one that is to be compared.
            computed_from = UNLIMITED
        return [*found.absent(group, trusted, computed_from), *chunks[len(trusted) :]]

    def _add_attention_chunks(self, cursor: _SaveCursor, keys: Sequence[ChunkKey], chunks: range) -> None:
        by_number: dict[int, ChunkKey] = {}
        blocks: dict[int, BlocksByChunk] = defaultdict(dict)
        for group in self._groups.by_id:
            for chunk, row in self._computed.attention(
                cursor.state.request, group, self._absent(cursor, group, chunks)
            ):
                by_number[chunk], blocks[group][keys[chunk]] = keys[chunk], row
        if by_number:
            self._queue(cursor, blocks, by_number, chunks.stop * self._groups.chunk_tokens)

    def _queue(
        self,
        cursor: _SaveCursor,
        blocks: dict[int, BlocksByChunk],
        by_number: dict[int, ChunkKey],
        tokens: int,
    ) -> None:
        if (chunks := self._computed.chunks(cursor.state, cursor.record, blocks, by_number, tokens)) is None:
            return self.stop(cursor.state)
        for group, rows in blocks.items():
            cursor.record.kept[group].update(rows)
        self.queue.add(chunks)
