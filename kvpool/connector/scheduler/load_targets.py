"""Finds the blocks that a load fills, in the tables that vLLM has allocated for a hit."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvpool.connector.cache_groups import CacheGroups, StoredGroup
from kvpool.connector.scheduler.state import AdmissionState
from kvpool.layout import SKIP
from kvpool.transfer import ChunkBlocks

BlockTables = Sequence[Sequence[KVCacheBlock]]
"""A request's blocks, by cache group."""


def chunks_to_load(
    groups: CacheGroups, admission: AdmissionState, tables: BlockTables, start: int, end: int
) -> Mapping[int, ChunkBlocks]:
    """Returns the chunks and their blocks by cache group, or none if they leave a block unfilled."""
    assert admission.lookup is not None
    tokens, chunks = range(admission.local_tokens, admission.expected_computed_tokens), {}
    if (tail := admission.lookup.tail) and tail.chunk < end:
        if tokens.stop != tail.tokens:
            return {}  # The tail's state has seen exactly its tokens.
        tokens = range(tokens.start, end * groups.chunk_tokens)
    for number, chunk_keys in admission.lookup.chunk_keys_to_load(start, end).items():
        span = admission.lookup.layout.requirements[number].chunks(start, end)
        blocks = _target_blocks(groups.by_id[number], tables[number], span, tokens)
        if blocks is None:
            return {}
        chunks[number] = ChunkBlocks(chunk_keys, blocks)
    return chunks


def _target_blocks(
    group: StoredGroup, table: Sequence[KVCacheBlock], chunks: range, tokens: range
) -> NDArray[np.int64] | None:
    """Returns where these chunks' blocks go, or None if they do not cover every block of `tokens`.

    Blocks before those tokens belong to vLLM's own prefix cache, and are never written.
    """
    first, end = tokens.start // group.block_tokens, tokens.stop // group.block_tokens
    if tokens.stop % group.block_tokens or len(table) < end:
        return None
    ids = np.full(chunks.stop * group.blocks_per_chunk, SKIP, np.int64)
    ids[first:end] = [SKIP if block.is_null else block.block_id for block in table[first:end]]
    covered = ids.reshape(-1, group.blocks_per_chunk)[chunks.start :, -group.blocks_per_object :].copy()
    return covered if (covered != SKIP).sum() == (ids != SKIP).sum() else None
