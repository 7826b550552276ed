"""Finds the blocks in which a running request's chunks lie, for a save or a comparison."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.metadata import AdapterUse
from kvpool.connector.model.content import ContentReader
from kvpool.connector.scheduler.save_chunks import BlocksByChunk, RequestChunks, SaveRecord
from kvpool.connector.scheduler.state import RequestState
from kvpool.keys import ChunkKey

_is_null = attrgetter("is_null")

NumberedBlocks = tuple[int, Sequence[KVCacheBlock]]
"""A chunk's number, and the blocks of its objects in one cache group."""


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

    def state_block(self, request: Request, group: int, tokens: int) -> int:
        """Returns the block from which a request's first step takes the state after `tokens` tokens."""
        table = self._manager.coordinator.get_blocks(request.request_id)[group]
        return int(table[tokens // self._groups.by_id[group].block_tokens - 1].block_id)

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
