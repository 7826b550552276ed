"""Plans saves: follows how far each request is computed, and picks the chunks that the store lacks."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kvpool.connector.config import ConnectorConfig
from kvpool.connector.metrics import DropReason, MissReason
from kvpool.connector.scheduler.chunk_keys import UNLIMITED, ChunkKeyBuilder
from kvpool.connector.scheduler.computed import ComputedBlocks, StateOffer
from kvpool.connector.scheduler.lookup import RequestLookup, StoreAnswer
from kvpool.connector.scheduler.promise import Promise, promise_for
from kvpool.connector.scheduler.save_chunks import BlocksByChunk, SaveRecord
from kvpool.connector.scheduler.save_queue import SaveQueue
from kvpool.connector.scheduler.state import RequestState
from kvpool.connector.scheduler.window_rule import WindowRule
from kvpool.keys import ChunkKey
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
    fork: int = 0
    """The boundary at which the store's full attention for it ends."""
    lacks_first_window: bool = False
    """The store may lack the window before the lookup's first chunk, which is then due."""


class SavePlanner:
    """Picks the chunks to save in each step, and passes them to the `SaveQueue`."""

    def __init__(self, pool_config: ConnectorConfig, computed: ComputedBlocks, queue: SaveQueue) -> None:
        self._pool_config, self._groups = pool_config, pool_config.cache_groups
        self._computed, self.queue = computed, queue
        self.first_allowed_chunk: Callable[[RequestState], int] = lambda state: 0
        """What comes before it must not be saved, though the store lacks it: see `WriteBackGuard`."""
        self._cursors: dict[str, _SaveCursor] = {}
        """By request that is being saved."""
        self._due: dict[str, int] = {}
        """By request with more to save: there is nothing to do until this many tokens are computed."""
        self._awaiting_lookup: dict[str, _SaveCursor] = {}
        """The requests that were admitted before their lookup had ended, oldest first."""

    def on_answer(self, state: RequestState) -> None:
        """Has vLLM keep the recurrent state at a fork that only the pool can see, so that it can be saved.

        vLLM does so by itself for a fork in its own cache, and has just noted any such in the same place.
        """
        lookup, request = state.admission.lookup, state.request
        found = lookup.answer.found if lookup and lookup.answer else None
        if not (found and self._groups.has_state and self._pool_config.saves_prompts):
            return
        size, limit = self._groups.chunk_tokens, state.options.save_limit
        last = self._groups.reusable_tokens(request.num_tokens) // size
        fork = found.fork(found.first, last)
        if fork > found.longest(found.first, last) and (limit is None or fork * size <= limit):
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, fork * size)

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
        """Saves the recurrent state from which a request resumes. vLLM offers only those that it computes.

        The store lacks it after a hit in format 1, and may after one in vLLM's own cache.
        """
        cursor, tokens = self._follow_lookup(state), state.admission.expected_computed_tokens
        is_whole = tokens and tokens % self._groups.chunk_tokens == 0
        if cursor and cursor.answer and is_whole and tokens == state.request.num_computed_tokens:
            for offer in self._computed.first_states(state.request, tokens):
                self.add_state(state, *offer)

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
        if end > cursor.next_chunk or cursor.lacks_first_window:
            if self.queue.has_room and cursor.builder:
                self._add_attention_chunks(cursor, keys, range(cursor.next_chunk, end))
                cursor.next_chunk, cursor.lacks_first_window = max(cursor.next_chunk, end), False
            elif last_chance and end > cursor.next_chunk:
                self.queue.count_dropped(end - cursor.next_chunk, DropReason.BLOCKS_HELD)
        due = (cursor.next_chunk + 1) * size
        if self.is_saving(state) and (due <= limit or request.resumable):
            self._due[request.request_id] = due
        else:
            self._due.pop(request.request_id, None)

    def add_state(self, state: RequestState, group: int, block_id: int, tokens: int) -> None:
        """Queues a block that, as vLLM vouches, holds the recurrent state after exactly `tokens` tokens."""
        cursor, size = self._follow_lookup(state), self._groups.chunk_tokens
        if not (cursor and cursor.builder) or tokens > self._token_limit(cursor):
            return
        # Attention chunks that have been queued are of no use without their state.
        if tokens // size > cursor.next_chunk and not self.queue.has_room:
            return
        if tokens % size:
            return self._add_tail(cursor, cursor.builder, StateOffer(group, block_id, tokens))
        if (found := self._computed.state(group, block_id, tokens)) is None:
            return
        (chunk, blocks), keys = found, cursor.builder.chunk_keys(state.request)
        if self._first_chunk(state) <= chunk < len(keys) and self._absent(
            cursor, group, range(chunk, chunk + 1)
        ):
            self._queue(cursor, {group: {keys[chunk]: blocks}}, {}, tokens)

    def finish(self, state: RequestState, settled: int, hands_over: bool) -> None:
        """Queues what is left of an ending request, whose first `settled` tokens are computed for good."""
        if (cursor := self._follow_lookup(state)) is None:
            return
        if hands_over and cursor.answer is None:
            # Nothing says that the store has what vLLM's own cache supplied, and a promise must hold.
            cursor.next_chunk = self._first_chunk(state)
        self.advance(state, settled, last_chance=True)
        for offer in self._computed.answer_states(state.request, settled):
            self.add_state(state, *offer)

    def promise(self, state: RequestState) -> Promise:
        """Returns how long a hit the prompt will give, from what is in the store or on its way there."""
        cursor = self._follow_lookup(state)
        if not (cursor and cursor.builder and self._pool_config.saves_prompts):
            return Promise()
        return promise_for(state.request, self._groups, cursor.lookup, cursor.answer, cursor.record)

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
        if found := cursor.answer.found:
            cursor.fork = found.fork(found.first, len(cursor.lookup.all_chunk_keys))
        if not (found and found.head_stored):
            cursor.next_chunk = self._first_chunk(state)
        elif self._pool_config.saves_prompts:
            cursor.lookup.check_cached_prefix()
            cursor.lacks_first_window = found.first > 0 and not self._groups.are_whole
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
        chunks = chunks[max(self.first_allowed_chunk(cursor.state) - chunks.start, 0) :]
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
        announced = self._groups.announced_group
        for number, group in self._groups.by_id.items():
            if group.is_state:
                continue
            if group.window_chunks is None:
                wanted = self._absent(cursor, number, chunks)
            else:
                wanted = self._window_chunks(cursor, number, group.window_chunks, chunks)
            for chunk, row in self._computed.attention(cursor.state.request, number, wanted):
                blocks[number][keys[chunk]] = row
                if number == announced:
                    by_number[chunk] = keys[chunk]
        if blocks:
            self._queue(cursor, blocks, by_number, chunks.stop * self._groups.chunk_tokens)

    def _window_chunks(self, cursor: _SaveCursor, group: int, window: int, chunks: range) -> Sequence[int]:
        """Returns those of these chunks that a window group keeps and the store may lack."""
        state, size = cursor.state, self._groups.chunk_tokens
        if cursor.lacks_first_window:
            chunks = range(min(chunks.start, max(cursor.lookup.first - window, 0)), chunks.stop)
        forks = {
            state.admission.expected_computed_tokens // size,
            state.request.shared_prefix_boundary // size,  # vLLM's own cache has seen this one.
            cursor.fork,
        }
        rule = WindowRule.of(cursor.lookup.layout.stored, self._pool_config.settings.window_interval)
        prompt_tokens = min(state.request.num_prompt_tokens, cursor.token_limit)
        return rule.kept(self._absent(cursor, group, chunks), window, prompt_tokens, forks)

    def _add_tail(self, cursor: _SaveCursor, builder: ChunkKeyBuilder, offer: StateOffer) -> None:
        """Queues a state from inside a chunk, with that chunk's attention so far.

        The attention's block is stored whole. What follows the tail in it is zeros or later tokens of this
        request, which a reader writes over before it attends to them.
        """
        state, request, tail = cursor.state, cursor.state.request, cursor.lookup.tail
        if not (cursor.lookup.layout.tail_unit and self._pool_config.saves_prompts):
            return
        chunk, size = offer.tokens // self._groups.chunk_tokens, self._groups.chunk_tokens
        if chunk < self.first_allowed_chunk(state) or (chunk + 1) * size > cursor.token_limit:
            return
        if (key := builder.tail_key(request, builder.chunk_keys(request), offer.tokens)) is None:
            return
        if tail and tail.key == key and state.admission.expected_computed_tokens >= offer.tokens:
            return
        cursor.record.add_tail(offer.tokens, key)
        blocks = self._computed.tail(request, *offer)
        rows: dict[int, BlocksByChunk] = {
            group: {key: [block]} for group, block in blocks.items() if key not in cursor.record.kept[group]
        }
        if rows:
            self._queue(cursor, rows, {}, offer.tokens)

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
