"""Partial tails: their keys, and the search for the longest one that goes on from a hit.

With `--prefix-match-unit`, vLLM keeps a Mamba state inside the last block of a prompt. A tail is that state,
with the attention of the block so far. It is stored like a chunk, with objects of the same sizes, and its
parent is the last whole chunk. No chunk follows it.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import CHUNK, NO_PARENT, PREFIX_BYTES, ChunkKey, make_chunk_key, tenant_id
from kvpool.sharing.chunk_ids import TOKEN, PromptContext
from kvpool.store import Store
from kvpool.transfer.prefix import LookupResult, look_up

MAX_PROBES = 1024
"""A search tries about so many lengths, back from where the attention ends."""


def tail_key(
    namespace: bytes,
    context: PromptContext,
    previous: ChunkKey | None,
    start: int,
    tokens: NDArray[np.integer],
) -> ChunkKey:
    """Returns the key of a tail that begins at token `start`, after the chunk `previous`.

    `tokens` are the tail's own, followed by the context's lookahead.
    """
    parent = previous[CHUNK] if previous else NO_PARENT
    inputs = context.inputs_between(start, start + len(tokens))
    fields = json.dumps(
        [parent.hex(), context.salt, context.adapter, context.lookahead, inputs], sort_keys=True
    )
    digest = hashlib.blake2s(fields.encode() + tokens.astype(TOKEN).tobytes(), person=b"tail").digest()
    return make_chunk_key(namespace, digest[:PREFIX_BYTES] + tenant_id(context.salt), parent)


def own_tail_ends(most_tokens: int, chunk_tokens: int, unit: int = 1) -> set[int]:
    """Returns where a prompt's own tail ends, for each engine whose unit is a multiple of this one."""
    units = (each for each in range(unit, chunk_tokens, unit) if chunk_tokens % each == 0)
    return {end for each in units if (end := most_tokens // each * each) % chunk_tokens}


@dataclass(frozen=True)
class TailHit:
    """A tail that the store has for every cache group on every rank."""

    chunk: int
    """The chunk of which it is the first part."""
    tokens: int
    """Where it ends in the prompt."""
    key: ChunkKey
    tiers: Mapping[int, int]
    """By cache group, as in `LookupResult.tiers`."""

    def added_to(self, found: LookupResult) -> LookupResult:
        """Returns a result that ends with this tail, in the place of its chunk."""
        before = self.chunk - found.first
        tiers = {n: np.append(row[:before], np.uint8(self.tiers[n])) for n, row in found.tiers.items()}
        return replace(found, tiers=tiers)


@dataclass(frozen=True)
class TailSearch:
    """One prompt's search."""

    store: Store
    chunk_tokens: int
    unit: int
    """A tail ends at a multiple of so many tokens."""
    chunk_keys: Sequence[ChunkKey]
    """From the prompt's head."""
    key_at: Callable[[int], ChunkKey | None]
    """Returns the key of the tail that ends after so many tokens, if it can have one."""
    is_distant: bool = False
    """The store, or one of its tiers, takes long for a lookup."""

    def run(self, found: LookupResult, most_tokens: int) -> TailHit | None:
        """Returns the longest tail of at most so many tokens that is longer than the hit on whole chunks.

        An earlier prompt's tail may lie in any chunk from the last state to where the attention ends.
        """
        size, limit = self.chunk_tokens, most_tokens // self.chunk_tokens
        hit, fork = found.longest(found.first, limit), found.fork(found.first, limit)
        chunks = {hit, *range(max(hit, fork - MAX_PROBES * self.unit // size), fork + 1)}
        ends = [end for chunk in chunks for end in self._ends_in(chunk, most_tokens)]
        if not (keys := {end: key for end in sorted(ends, reverse=True) if (key := self.key_at(end))}):
            return None
        suffix = next(each for each in found.requirements.values() if each.window is None).suffixes[0]
        # With their parents, S3 knows where to look, and a node server does not wait long for lower tiers.
        parents = [self.chunk_keys[chunk - 1] for chunk in chunks if 0 < chunk <= len(self.chunk_keys)]
        for end in compress(keys, self.store.exists([key + suffix for key in (*keys.values(), *parents)])):
            rows = look_up(self.store, found.requirements, 0, [keys[end]], ()).tiers
            if all(tiers := [int(row[0]) for row in rows.values()]):
                return TailHit(end // size, end, keys[end], dict(zip(rows, tiers, strict=True)))
        return None

    def _ends_in(self, chunk: int, most_tokens: int) -> Iterable[int]:
        size, unit = self.chunk_tokens, self.unit
        if self.is_distant and not chunk:
            # Such a tail has no parent to be found by. Each length is a request, which every new prompt pays.
            return own_tail_ends(most_tokens, size, unit) if most_tokens < size else ()
        return range(chunk * size + unit, min((chunk + 1) * size, most_tokens + 1), unit)
