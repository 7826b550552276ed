"""Saves, on the scheduler's side: one job per step, which holds its source blocks until every rank is done.

The hold is a reference in vLLM's block pool, so it outlasts whatever becomes of the request: preemption,
abort, or a window that slides on.

A save usually travels with the step that computes its KV. It is withheld while the weights are in doubt, and
on engines where a step can turn out to have failed, until the step's output has been accepted.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvpool.connector.metadata import AdapterUse, KVPoolConnectorMetadata
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.scheduler.chunk_keys import ChunkKeyBuilder
from kvpool.connector.scheduler.context import Context
from kvpool.connector.scheduler.lookup import RequestLookup
from kvpool.connector.scheduler.state import NEVER, RequestState
from kvpool.keys import ChunkKey
from kvpool.transfer import ChunkBlocks, JobResult, SaveJob
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

Saved = Callable[[Request, Mapping[int, ChunkKey]], None]
"""Hears of a request's chunks, by number, once every rank has committed them."""

_DROP_MESSAGES = {
    "not_finite": "The model computed KV with NaN or infinity, which kvpool does not save. The engine's own "
    "prefix cache may still hold it: reset that.",
    "step_failed": "A step failed, or a request left before its step ended, so kvpool does not save that KV.",
}
_is_null = attrgetter("is_null")


def _block_ids(rows: Iterable[Sequence[KVCacheBlock]]) -> NDArray[np.int64]:
    return np.array([block.block_id for row in rows for block in row], np.int64)


@dataclass
class _RequestChunks:
    """One request's chunks from one step. It holds their blocks."""

    tracked: RequestState
    chunks: dict[int, dict[ChunkKey, Sequence[KVCacheBlock]]]
    """By cache group."""
    chunk_keys: dict[int, ChunkKey]
    """By chunk number, those to announce once they are saved."""
    tokens: int
    """How far the request must have been computed."""
    preemptions: int
    adapter: AdapterUse | None
    since_step: int

    @cached_property
    def blocks(self) -> list[KVCacheBlock]:
        return [block for rows in self.chunks.values() for row in rows.values() for block in row]


@dataclass
class _SaveDraft:
    """The job that is being put together."""

    chunks: dict[int, dict[ChunkKey, Sequence[KVCacheBlock]]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    blocks: list[KVCacheBlock] = field(default_factory=list)
    prompts: list[tuple[Request, dict[int, ChunkKey]]] = field(default_factory=list)
    adapters: set[AdapterUse] = field(default_factory=set)
    since_step: int = NEVER


class SavePlanner:
    def __init__(
        self, context: Context, manager: KVCacheManager, model: LoadedModel, on_saved: Saved | None
    ) -> None:
        self._context, self._manager, self._model, self._on_saved = context, manager, model, on_saved
        self._plan, self._geometry = context.plan, context.plan.geometry
        self._pool = manager.block_pool
        self._bound = self._pool.num_gpu_blocks * self._plan.settings.max_held_fraction
        self._draft = _SaveDraft()
        self._withheld: list[_RequestChunks] = []
        self.held = 0
        self._due: dict[str, tuple[int, RequestState]] = {}
        """By request with more to save: there is nothing to do until this many tokens are computed."""
        self._early: dict[str, RequestState] = {}
        """Requests that were admitted before their lookup had ended, oldest first."""

    def begin(self, tracked: RequestState, lookup: RequestLookup | None) -> None:
        """The request has been admitted, after this lookup."""
        saves = lookup and tracked.save_limit and (self._plan.saves_prompts or self._plan.saves_decode)
        tracked.lookup, tracked.computing, tracked.head_checked = lookup if saves else None, False, False
        tracked.next_chunk = max(lookup.first, self._first_chunk(tracked)) if lookup else 0
        self._set_due(tracked, 0 if saves else None)
        if tracked.lookup and tracked.lookup.ended is None:
            self._early[tracked.request.request_id] = tracked

    def stop(self, tracked: RequestState) -> None:
        """It has ended, or its blocks may hold KV that does not belong under its keys."""
        tracked.lookup = None
        self._set_due(tracked, None)
        self._early.pop(tracked.request.request_id, None)

    def step(self, scheduled: Mapping[str, int]) -> None:
        """Advances those of the scheduled requests that have something new."""
        # A lookup may find that the store lacks the head of the prompt, which is then saved too.
        while tracked := next(iter(self._early.values()), None):
            if tracked.lookup and tracked.lookup.ended is None:
                break
            del self._early[tracked.request.request_id]
            self._set_due(tracked, 0 if tracked.lookup else None)
        ready = [
            (tracked, computed)
            for request_id, (due, tracked) in self._due.items()
            if (tokens := scheduled.get(request_id))
            and (computed := tracked.request.num_computed_tokens + tokens) >= due
        ]
        for tracked, computed in ready:
            self.advance(tracked, computed)

    def advance(self, tracked: RequestState, computed: int, last_chance: bool = False) -> None:
        """Adds the chunks that are new among the first `computed` tokens, which this step's end will have."""
        request, lookup, size = tracked.request, tracked.lookup, self._geometry.chunk_tokens
        if lookup is None:
            return
        if lookup.ended is not None and not tracked.head_checked:
            tracked.head_checked = True
            if lookup.keying is None:
                return self.stop(tracked)
            tracked.save_limit = min(tracked.save_limit, max(lookup.keying.token_limit, 0))
            if not (lookup.found and lookup.found.head_stored):
                tracked.next_chunk = self._first_chunk(tracked)
        # A token is hashed once it is verified, so the hashes keep out drafts and placeholders.
        limit, hashes = self._limit(tracked), len(request.block_hashes) - self._geometry.hashes_ahead
        end = min(min(computed, limit) // size, hashes // self._geometry.hashes_per_chunk)
        if end > tracked.next_chunk:
            if self.held < self._bound and lookup.keying:
                self._add(tracked, lookup, lookup.keying, range(tracked.next_chunk, end))
                tracked.next_chunk = end
            elif last_chance:
                self._context.stats.count("dropped_tokens", (end - tracked.next_chunk) * size, "blocks_held")
        if tracked.lookup and not last_chance:
            due = (tracked.next_chunk + 1) * size
            self._set_due(tracked, due if due <= limit or request.resumable else None)

    def add_state(self, tracked: RequestState, group: int, block_id: int, tokens: int) -> None:
        """vLLM vouches that this block holds the recurrent state after exactly `tokens` tokens."""
        chunk, rest = divmod(tokens - self._geometry.chunk_tokens, self._geometry.chunk_tokens)
        block, lookup = self._pool.blocks[block_id], tracked.lookup
        if rest or block.is_null or lookup is None or group not in self._geometry.groups:
            return
        if chunk < self._first_chunk(tracked) or tokens > self._limit(tracked):
            return
        if self.held >= self._bound:
            self._context.stats.count("dropped_tokens", self._geometry.chunk_tokens, "blocks_held")
        elif (keying := lookup.keying) and self._absent(tracked, lookup, group, range(chunk, chunk + 1)):
            chunk_keys = keying.chunk_keys(keying.block_hashes(tracked.request), range(chunk, chunk + 1))
            self._hold(tracked, {group: {chunk_key: [block] for chunk_key in chunk_keys}}, {}, tokens)

    def tokens_saved(self, tracked: RequestState) -> int:
        """How much of the prompt is in the store or on its way there."""
        return (
            tracked.next_chunk * self._geometry.chunk_tokens
            if tracked.lookup and self._plan.saves_prompts
            else 0
        )

    def drop_withheld(self, reason: str = "") -> None:
        """Forgets the withheld saves, whose KV is not what their keys say."""
        while self._withheld:
            self._drop(self._withheld.pop(), reason)

    def fill(self, jobs: KVPoolConnectorMetadata) -> None:
        """Gives a step its save job, if it has one."""
        if self._withheld:
            self._release_withheld()
        if not self._draft.blocks:
            return
        draft, self._draft = self._draft, _SaveDraft()
        self._context.stats.set("held_blocks", self.held)
        chunks = {
            group: ChunkBlocks(list(rows), _block_ids(rows.values()).reshape(len(rows), -1))
            for group, rows in draft.chunks.items()
            if rows
        }
        jobs.save = SaveJob(self._context.ledger.open(partial(self._ended, draft)), chunks)
        jobs.save_adapters, jobs.save_since_step = draft.adapters, draft.since_step

    def _set_due(self, tracked: RequestState, tokens: int | None) -> None:
        if tokens is None:
            self._due.pop(tracked.request.request_id, None)
        else:
            self._due[tracked.request.request_id] = tokens, tracked

    def _first_chunk(self, tracked: RequestState) -> int:
        return (
            0
            if self._plan.saves_prompts
            else int(tracked.request.num_prompt_tokens) // self._geometry.chunk_tokens
        )

    def _limit(self, tracked: RequestState) -> int:
        request = tracked.request
        # A streaming session discards its last generated token and writes over that token's KV.
        decode = self._plan.saves_decode and not request.resumable
        return tracked.save_limit if decode else min(tracked.save_limit, int(request.num_prompt_tokens))

    def _absent(
        self, tracked: RequestState, lookup: RequestLookup, group: int, chunks: range
    ) -> Sequence[int]:
        trusted = lookup.ended is not None and tracked.no_load != "load_failed"
        return lookup.found.absent(group, chunks) if trusted and lookup.found else chunks

    def _add(
        self, tracked: RequestState, lookup: RequestLookup, keying: ChunkKeyBuilder, chunks: range
    ) -> None:
        request = tracked.request
        tables = self._manager.coordinator.get_blocks(request.request_id)
        chunk_keys: list[ChunkKey] | None = None
        added: dict[int, ChunkKey] = {}
        rows: dict[int, dict[ChunkKey, Sequence[KVCacheBlock]]] = defaultdict(dict)
        for number, group in self._geometry.groups.items():
            table, step, size = tables[number], group.blocks_per_chunk, group.blocks_per_object
            for chunk in () if group.is_state else self._absent(tracked, lookup, number, chunks):
                blocks = table[(chunk + 1) * step - size : (chunk + 1) * step]
                if len(blocks) == size and True not in map(_is_null, blocks):
                    chunk_keys = (
                        keying.chunk_keys(keying.block_hashes(request), chunks)
                        if chunk_keys is None
                        else chunk_keys
                    )
                    if chunk - chunks.start < len(chunk_keys):
                        added[chunk] = chunk_key = chunk_keys[chunk - chunks.start]
                        rows[number][chunk_key] = blocks
        if added:
            self._hold(tracked, rows, added, chunks.stop * self._geometry.chunk_tokens)

    def _hold(
        self,
        tracked: RequestState,
        chunks: dict[int, dict[ChunkKey, Sequence[KVCacheBlock]]],
        chunk_keys: dict[int, ChunkKey],
        tokens: int,
    ) -> None:
        request, adapter = tracked.request, None
        if request.lora_request and tracked.lookup and (content := tracked.lookup.content):
            adapter = AdapterUse(request.lora_request.lora_int_id, content.adapter or "", tracked.first_step)
            if not self._context.reader.adapter_is_as_read(request, content):
                return self.stop(tracked)
        since_step = 0 if tracked.has_local_hit else tracked.first_step
        part = _RequestChunks(
            tracked, chunks, chunk_keys, tokens, request.num_preemptions, adapter, since_step
        )
        blocks = part.blocks
        self._pool.touch(blocks)
        self.held += len(blocks)
        if self._plan.confirms_steps or self._model.in_doubt:
            self._withheld.append(part)
        else:
            self._draw_up(part)

    def _release_withheld(self) -> None:
        """Moves to the next job what has been confirmed, and drops what no longer can be."""
        waiting = []
        for part in self._withheld:
            request = part.tracked.request
            is_interrupted = request.num_preemptions != part.preemptions
            is_accepted = request.num_computed_tokens - request.num_in_flight_tokens >= part.tokens
            if is_interrupted or (request.is_finished() and not is_accepted):
                self._drop(part, "step_failed")
            elif is_accepted and not self._model.in_doubt:
                self._draw_up(part)
            else:
                waiting.append(part)
        self._withheld = waiting

    def _draw_up(self, part: _RequestChunks) -> None:
        """Adds a part to the next job. Where two requests have computed one chunk, the first is stored."""
        draft = self._draft
        for group, rows in part.chunks.items():
            known = draft.chunks[group]
            known.update(
                {chunk_key: rows[chunk_key] for chunk_key in rows if chunk_key not in known}
                if known
                else rows
            )
        draft.blocks += part.blocks
        draft.prompts += [(part.tracked.request, part.chunk_keys)] if part.chunk_keys else []
        draft.adapters |= {part.adapter} if part.adapter else set()
        draft.since_step = min(draft.since_step, part.since_step)

    def _drop(self, part: _RequestChunks, reason: str) -> None:
        self._free(part.blocks)
        if reason:
            self._count_dropped(len(set().union(*part.chunks.values())), reason)

    def _free(self, blocks: Sequence[KVCacheBlock]) -> None:
        # Tails first, as vLLM frees them, so that its own cache keeps the heads longest.
        self._pool.free_blocks(reversed(blocks))
        self.held -= len(blocks)
        self._context.stats.set("held_blocks", self.held)

    def _count_dropped(self, chunks: int, reason: str) -> None:
        self._context.stats.count("dropped_tokens", chunks * self._geometry.chunk_tokens, reason)
        if message := _DROP_MESSAGES.get(reason):
            log.fault(message)

    def _ended(self, draft: _SaveDraft, report: JobResult) -> None:
        self._free(draft.blocks)
        stats = self._context.stats
        if report.not_finite:
            self._count_dropped(len(report.not_finite), "not_finite")
        chunks = len(set().union(*draft.chunks.values()) - report.not_finite)
        if not report.ok:
            stats.count("failures", int(not report.reason), "save")
            self._count_dropped(chunks, report.reason or "save_failed")
            return
        stats.count("saved_tokens", chunks * self._geometry.chunk_tokens)
        stats.observe("save_seconds", report.seconds)
        if self._on_saved and (namespace := self._context.namespace):
            for request, chunk_keys in draft.prompts:
                saved = {
                    chunk: chunk_key
                    for chunk, chunk_key in chunk_keys.items()
                    if chunk_key not in report.not_finite
                }
                # The weights may have changed meanwhile.
                if saved and next(iter(saved.values())).startswith(namespace.id):
                    self._on_saved(request, saved)
