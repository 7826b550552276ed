"""Saves, on the scheduler's side: one job per step, which holds its source blocks until every rank is done.

The hold is a reference in vLLM's block pool, so it outlasts whatever becomes of the request: preemption,
abort, or a window that slides on.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvpool.connector.context import Context
from kvpool.connector.lookups import Keying, Lookup
from kvpool.connector.requests import Tracked
from kvpool.keys import Stem
from kvpool.transfer import Chunks, Report, Save

Saved = Callable[[Request, Mapping[int, Stem]], None]
"""Hears of a request's chunks, by number, once every rank has committed them."""

_is_null = attrgetter("is_null")


def _block_ids(rows: Iterable[Sequence[KVCacheBlock]]) -> NDArray[np.int64]:
    return np.array([block.block_id for row in rows for block in row], np.int64)


@dataclass
class _Draft:
    """The job that is being put together."""

    chunks: dict[int, dict[Stem, Sequence[KVCacheBlock]]] = field(default_factory=lambda: defaultdict(dict))
    blocks: list[KVCacheBlock] = field(default_factory=list)
    prompts: list[tuple[Request, dict[int, Stem]]] = field(default_factory=list)


class Saves:
    def __init__(self, context: Context, manager: KVCacheManager, on_saved: Saved | None) -> None:
        self._context, self._manager, self._on_saved = context, manager, on_saved
        self._plan, self._geometry = context.plan, context.plan.geometry
        self._pool = manager.block_pool
        self._bound = self._pool.num_gpu_blocks * self._plan.settings.max_held_fraction
        self._draft = _Draft()
        self.held = 0
        self._due: dict[str, tuple[int, Tracked]] = {}
        """By request with more to save: there is nothing to do until this many tokens are computed."""
        self._early: dict[str, Tracked] = {}
        """Requests that were admitted before their lookup had ended, oldest first."""

    def begin(self, tracked: Tracked, lookup: Lookup | None) -> None:
        """The request has been admitted, after this lookup."""
        saves = lookup and tracked.save_limit and (self._plan.saves_prompts or self._plan.saves_decode)
        tracked.lookup, tracked.computing, tracked.head_checked = lookup if saves else None, False, False
        tracked.next_chunk = max(lookup.first, self._first_chunk(tracked)) if lookup else 0
        self._set_due(tracked, 0 if saves else None)
        if tracked.lookup and tracked.lookup.ended is None:
            self._early[tracked.request.request_id] = tracked

    def stop(self, tracked: Tracked) -> None:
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

    def advance(self, tracked: Tracked, computed: int, last_chance: bool = False) -> None:
        """Adds the chunks that are new among the first `computed` tokens, which this step's end will have."""
        request, lookup, size = tracked.request, tracked.lookup, self._geometry.chunk_tokens
        if lookup is None:
            return
        if lookup.ended is not None and not tracked.head_checked:
            tracked.head_checked = True
            if lookup.keying is None:
                return self.stop(tracked)
            if not (lookup.found and lookup.found.head_stored):
                tracked.next_chunk = self._first_chunk(tracked)
        # A token is hashed once it is verified, so the hashes keep out drafts and placeholders.
        limit = self._limit(tracked)
        end = min(min(computed, limit) // size, len(request.block_hashes) // self._geometry.hashes_per_chunk)
        if end > tracked.next_chunk:
            if self.held < self._bound and (keying := self._keying(tracked)):
                self._add(tracked, lookup, keying, range(tracked.next_chunk, end))
                tracked.next_chunk = end
            elif last_chance:
                self._context.stats.count("dropped_tokens", (end - tracked.next_chunk) * size, "blocks_held")
        if tracked.lookup and not last_chance:
            due = (tracked.next_chunk + 1) * size
            self._set_due(tracked, due if due <= limit or request.resumable else None)

    def add_state(self, tracked: Tracked, group: int, block_id: int, tokens: int) -> None:
        """vLLM vouches that this block holds the recurrent state after exactly `tokens` tokens."""
        chunk, rest = divmod(tokens - self._geometry.chunk_tokens, self._geometry.chunk_tokens)
        block, lookup = self._pool.blocks[block_id], tracked.lookup
        if rest or block.is_null or lookup is None or group not in self._geometry.groups:
            return
        if chunk < self._first_chunk(tracked) or tokens > self._limit(tracked):
            return
        if self.held >= self._bound:
            self._context.stats.count("dropped_tokens", self._geometry.chunk_tokens, "blocks_held")
        elif (keying := self._keying(tracked)) and self._absent(
            tracked, lookup, group, range(chunk, chunk + 1)
        ):
            stems = keying.stems(tracked.request.block_hashes, range(chunk, chunk + 1))
            self._hold(group, {stem: [block] for stem in stems})

    def tokens_saved(self, tracked: Tracked) -> int:
        """How much of the prompt is in the store or on its way there."""
        return (
            tracked.next_chunk * self._geometry.chunk_tokens
            if tracked.lookup and self._plan.saves_prompts
            else 0
        )

    def take_job(self) -> Save | None:
        if not self._draft.blocks:
            return None
        draft, self._draft = self._draft, _Draft()
        self._context.stats.set("held_blocks", self.held)
        chunks = {
            group: Chunks(list(rows), _block_ids(rows.values()).reshape(len(rows), -1))
            for group, rows in draft.chunks.items()
            if rows
        }
        return Save(self._context.ledger.open(partial(self._ended, draft)), chunks)

    def _set_due(self, tracked: Tracked, tokens: int | None) -> None:
        if tokens is None:
            self._due.pop(tracked.request.request_id, None)
        else:
            self._due[tracked.request.request_id] = tokens, tracked

    def _first_chunk(self, tracked: Tracked) -> int:
        return (
            0
            if self._plan.saves_prompts
            else int(tracked.request.num_prompt_tokens) // self._geometry.chunk_tokens
        )

    def _limit(self, tracked: Tracked) -> int:
        request = tracked.request
        # A streaming session discards its last generated token and writes over that token's KV.
        decode = self._plan.saves_decode and not request.resumable
        return tracked.save_limit if decode else min(tracked.save_limit, int(request.num_prompt_tokens))

    def _keying(self, tracked: Tracked) -> Keying | None:
        lora, keying = tracked.request.lora_request, tracked.lookup.keying if tracked.lookup else None
        if keying and lora and not self._context.adapters.unchanged(lora):
            self.stop(tracked)
            return None
        return keying

    def _absent(self, tracked: Tracked, lookup: Lookup, group: int, chunks: range) -> Sequence[int]:
        trusted = lookup.ended is not None and tracked.no_load != "load_failed"
        return lookup.found.absent(group, chunks) if trusted and lookup.found else chunks

    def _add(self, tracked: Tracked, lookup: Lookup, keying: Keying, chunks: range) -> None:
        request = tracked.request
        tables = self._manager.coordinator.get_blocks(request.request_id)
        stems: list[Stem] = []
        added: dict[int, Stem] = {}
        for number, group in self._geometry.groups.items():
            rows, table, step, size = {}, tables[number], group.blocks_per_chunk, group.blocks_per_object
            for chunk in () if group.is_state else self._absent(tracked, lookup, number, chunks):
                blocks = table[(chunk + 1) * step - size : (chunk + 1) * step]
                if len(blocks) == size and True not in map(_is_null, blocks):
                    stems = stems or keying.stems(request.block_hashes, chunks)
                    added[chunk] = stem = stems[chunk - chunks.start]
                    rows[stem] = blocks
            self._hold(number, rows)
        if added:
            self._draft.prompts.append((request, added))

    def _hold(self, group: int, rows: Mapping[Stem, Sequence[KVCacheBlock]]) -> None:
        known = self._draft.chunks[group]
        new = {stem: blocks for stem, blocks in rows.items() if stem not in known}
        blocks = [block for row in new.values() for block in row]
        self._pool.touch(blocks)
        known.update(new)
        self._draft.blocks += blocks
        self.held += len(blocks)

    def _ended(self, draft: _Draft, report: Report) -> None:
        # Tails first, as vLLM frees them, so that its own cache keeps the heads longest.
        self._pool.free_blocks(reversed(draft.blocks))
        self.held -= len(draft.blocks)
        stats = self._context.stats
        stats.set("held_blocks", self.held)
        tokens = len(set().union(*draft.chunks.values())) * self._geometry.chunk_tokens
        if not report.ok:
            stats.count("failures", label="save")
            stats.count("dropped_tokens", tokens, "save_failed")
            return
        stats.count("saved_tokens", tokens)
        stats.observe("save_seconds", report.seconds)
        if self._on_saved and (namespace := self._context.namespace):
            for request, chunks in draft.prompts:
                if next(iter(chunks.values())).startswith(namespace.id):  # A reset may have come between.
                    self._on_saved(request, chunks)
