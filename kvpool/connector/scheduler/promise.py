"""Works out how long a hit a prefill instance can promise to a decode instance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from vllm.v1.request import Request

from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.scheduler.lookup import RequestLookup, StoreAnswer
from kvpool.connector.scheduler.save_chunks import SaveRecord
from kvpool.keys import ChunkKey
from kvpool.transfer.prefix import LookupResult


class Promise(NamedTuple):
    """How much of a prompt every cache group has in the store, or on its way there."""

    tokens: int = 0
    """An engine hits on as much of this as it can use: the last whole chunk, or a partial tail after it."""
    lone_tail: int = 0
    """The end of a partial tail before which no state is kept. Only an engine with tails can use it."""


def promise_for(
    request: Request,
    groups: CacheGroups,
    lookup: RequestLookup,
    answer: StoreAnswer | None,
    record: SaveRecord,
) -> Promise:
    """Returns what a decode instance may wait for."""
    assert lookup.keys and lookup.keys.builder
    size, prompt_tokens = groups.chunk_tokens, int(request.num_prompt_tokens)
    keys = lookup.keys.builder.chunk_keys(request)[: prompt_tokens // size]
    expected, usable = _expected(keys, lookup, answer, record), groups.reusable_tokens(prompt_tokens) // size
    hit, attended = expected.longest(0, usable), expected.fork(0, len(keys))
    tails = [end for end, key in record.tails.items() if all(key in record.kept[n] for n in groups.by_id)]
    tails += [answer.tail.tokens] if answer and answer.tail else []
    most = groups.reusable_tokens(prompt_tokens, lookup.layout.tail_unit)
    tail = max((end for end in tails if end <= most and end // size <= attended), default=0)
    if tail > hit * size:
        return Promise(tail) if tail // size == hit else Promise(hit * size, tail)
    # A decode instance waits for the last boundary that it can use, so a longer promise needs that one too.
    return Promise((expected.longest(0, len(keys)) if hit == usable else hit) * size)


def _expected(
    keys: Sequence[ChunkKey], lookup: RequestLookup, answer: StoreAnswer | None, record: SaveRecord
) -> LookupResult:
    """Returns what a lookup of these chunks will find once the saves have arrived."""
    requirements, found, rows = lookup.layout.requirements, answer.found if answer else None, {}
    for group, required in requirements.items():
        row = rows[group] = np.array([key in record.kept[group] for key in keys], np.uint8)
        if found is None:
            continue
        row[: found.first] |= found.head_stored and required.window is None
        row[[chunk for each, chunk in found.stored_before if each == group and chunk < len(row)]] = 1
        seen = found.tiers[group][: len(row[found.first :])]
        row[found.first : found.first + len(seen)] |= seen > 0
    return LookupResult(requirements, 0, rows, head_stored=True, tier_names=())
