"""Finds the blocks in which a running request's chunks lie, for a save or a comparison."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvpool.connector import compat
from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.metadata import AdapterUse
from kvpool.connector.model.content import ContentReader
from kvpool.connector.scheduler.save_chunks import BlocksByChunk, RequestChunks, SaveRecord
from kvpool.connector.scheduler.state import RequestState
from kvpool.keys import ChunkKey

_is_null = attrgetter("is_null")

NumberedBlocks = tuple[int, Sequence[KVCacheBlock]]
"""A chunk's number, and the blocks of its objects in one cache group."""


class StateOffer(NamedTuple):
    """A block that, as vLLM vouches, holds one group's recurrent state after exactly `tokens` tokens."""

    group: int
    block_id: int
    tokens: int


class ComputedBlocks:
    """Reads vLLM's block tables in terms of chunks."""

    def __init__(self, groups: CacheGroups, manager: KVCacheManager, reader: ContentReader) -> None:
        self._groups, self._manager, self._reader = groups, manager, reader

    def attention(self, request: Request, number: int, chunks: Iterable[int]) -> Iterator[NumberedBlocks]:
        """Yields those of these chunks that an attention group still has, as no window has slid past them."""
        if (group := self._groups.by_id[number]).is_state:
            return
        table = self._manager.coordinator.get_blocks(request.request_id)[number]
        step, size = group.blocks_per_chunk, group.blocks_per_object
        for chunk in chunks:
            blocks = table[(chunk + 1) * step - size : (chunk + 1) * step]
            if len(blocks) == size and True not in map(_is_null, blocks):
                yield chunk, blocks

    def state(self, group: int, block_id: int, tokens: int) -> NumberedBlocks | None:
        """Returns the chunk of a block with the recurrent state after `tokens` tokens, if they end one."""
        chunk, rest = divmod(tokens - self._groups.chunk_tokens, self._groups.chunk_tokens)
        block = self._manager.block_pool.blocks[block_id]
        return None if rest or block.is_null or group not in self._groups.by_id else (chunk, [block])

    def tail(self, request: Request, group: int, block_id: int, tokens: int) -> dict[int, KVCacheBlock]:
        """Returns, by group, the block of a state inside a chunk and those of that chunk's attention."""
        tables = self._manager.coordinator.get_blocks(request.request_id)
        chunk, blocks = (
            tokens // self._groups.chunk_tokens,
            {group: self._manager.block_pool.blocks[block_id]},
        )
        for number, each in self._groups.by_id.items():
            if not each.is_state:
                blocks.update((number, block) for block in tables[number][chunk : chunk + 1])
        return {n: block for n, block in blocks.items() if n in self._groups.by_id and not block.is_null}

    def first_states(self, request: Request, tokens: int) -> Iterator[StateOffer]:
        """Yields the blocks from which a request's first step takes the state after `tokens` tokens."""
        tables = self._manager.coordinator.get_blocks(request.request_id)
        for number, group in self._groups.by_id.items():
            if group.is_state:
                yield StateOffer(number, tables[number][tokens // group.block_tokens - 1].block_id, tokens)

    def answer_states(self, request: Request, settled: int) -> Iterator[StateOffer]:
        """Yields the states that vLLM keeps from an ending request's answer, within its `settled` tokens.

        vLLM offers none of them. Its hash of a block says after how many tokens the state in it was taken.
        """
        for number, group in self._groups.by_id.items():
            if not group.is_state:
                continue
            compat.cache_answer_state(self._manager, request, number)
            table = self._manager.coordinator.get_blocks(request.request_id)[number]
            for index in range(
                request.num_prompt_tokens // group.block_tokens, settled // group.block_tokens
            ):
                tokens = (index + 1) * group.block_tokens
                if index < len(table) and table[index].block_hash_num_tokens == tokens:
                    yield StateOffer(number, table[index].block_id, tokens)

    def chunks(
        self,
        state: RequestState,
        record: SaveRecord,
        blocks: dict[int, BlocksByChunk],
        by_number: Mapping[int, ChunkKey],
        tokens: int,
    ) -> RequestChunks | None:
        """Returns these blocks as the queue takes them, or None if the request's adapter has changed."""
        request, admission, adapter = state.request, state.admission, None
        if request.lora_request and admission.lookup and (content := admission.lookup.content):
            if not self._reader.adapter_is_as_read(request, content):
                return None
            adapter = AdapterUse(
                request.lora_request.lora_int_id, content.adapter or "", admission.first_step
            )
        since_step = 0 if admission.has_local_hit else admission.first_step
        preemptions, is_shared = request.num_preemptions, admission.is_compared
        return RequestChunks(
            request, record, blocks, by_number, tokens, preemptions, adapter, since_step, is_shared
        )
