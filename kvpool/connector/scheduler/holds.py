"""Holds the blocks of the chunks to save, and hears when vLLM wants them.

A hold is a reference in vLLM's block pool, so it outlasts whatever becomes of the request: preemption, abort,
or a window that slides on.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvpool.connector.scheduler.save_chunks import BlocksByChunk, RequestChunks
from kvpool.keys import ChunkKey


class BlockHolds:
    """The chunks whose blocks are held. A chunk is held once, however many requests have it."""

    def __init__(self, manager: KVCacheManager, shares_blocks: bool) -> None:
        """`shares_blocks` says that other connectors may hold the same blocks."""
        self._manager, self._block_pool, self._shares_blocks = manager, manager.block_pool, shares_blocks
        self._keys: dict[int, set[ChunkKey]] = defaultdict(set)
        """By cache group."""
        self.count = 0

    def on_shortage(self, give_back: Callable[[int], bool]) -> None:
        """Has `give_back` called with the blocks that vLLM lacks. If it frees any, vLLM tries again.

        No hook tells a connector of that moment, so this wraps the cache manager's `allocate_slots`, and the
        call by which that counts the blocks it needs. vLLM may want some headroom on top of them, so each
        further try asks for twice as many as the last.
        """
        allocate, coordinator = self._manager.allocate_slots, self._manager.coordinator
        count_blocks, needed = coordinator.get_num_blocks_to_allocate, 0

        def get_num_blocks_to_allocate(*args: Any, **kwargs: Any) -> int:
            nonlocal needed
            blocks: int = count_blocks(*args, **kwargs)
            needed = max(needed, blocks)
            return blocks

        def allocate_slots(*args: Any, **kwargs: Any) -> Any:
            nonlocal needed
            needed, least = 0, 1
            while (blocks := allocate(*args, **kwargs)) is None and self.count:
                if not give_back(max(needed - self._block_pool.get_num_free_blocks(), least)):
                    break
                needed, least = 0, 2 * least
            return blocks

        coordinator.get_num_blocks_to_allocate = get_num_blocks_to_allocate
        self._manager.allocate_slots = allocate_slots

    def hold(self, chunks: RequestChunks) -> RequestChunks | None:
        """Holds those of these chunks that are not held yet, and returns them."""
        new = {}
        for group, rows in chunks.blocks_by_group.items():
            known = set() if chunks.comparison else self._keys[group]
            new[group] = (
                rows if known.isdisjoint(rows) else {k: row for k, row in rows.items() if k not in known}
            )
            known.update(rows)
        chunks = replace(chunks, blocks_by_group=new)
        self._block_pool.touch(blocks := chunks.blocks())
        self.count += len(blocks)
        return chunks if blocks else None

    def release(self, chunks: RequestChunks) -> None:
        for group, rows in () if chunks.comparison else chunks.blocks_by_group.items():
            self._keys[group].difference_update(rows)
        # Tails go first, as vLLM frees them, so that its own cache keeps the heads longest.
        self._block_pool.free_blocks(reversed(blocks := chunks.blocks()))
        self.count -= len(blocks)

    def has_spare(self, chunks: RequestChunks) -> bool:
        """Returns whether releasing these chunks would free any block."""
        return any(self._has_spare(chunks, rows) for rows in chunks.blocks_by_group.values())

    def can_spare(self, held: Iterable[RequestChunks], blocks: int) -> bool:
        """Returns whether releasing all of these chunks would free so many blocks."""
        sizes = (
            len(row)
            for chunks in held
            for rows in chunks.blocks_by_group.values()
            if self._has_spare(chunks, rows)
            for row in rows.values()
            if self._is_spare(chunks, row)
        )
        return blocks <= self.count and any(total >= blocks for total in accumulate(sizes))

    def take_spare(self, chunks: RequestChunks, blocks: int) -> RequestChunks:
        """Removes and returns, last first, about so many blocks of these chunks that only a hold keeps."""
        taken: dict[int, BlocksByChunk] = defaultdict(dict)
        for group, rows in chunks.blocks_by_group.items():
            for key in list(reversed(rows)) if self._has_spare(chunks, rows) else ():
                if blocks > 0 and self._is_spare(chunks, rows[key]):
                    taken[group][key] = row = rows.pop(key)
                    blocks -= len(row)
        return replace(chunks, blocks_by_group={g: dict(reversed(rows.items())) for g, rows in taken.items()})

    def _has_spare(self, chunks: RequestChunks, rows: BlocksByChunk) -> bool:
        # A window leaves a request's first blocks, and other requests are least likely to share its last.
        ends = (next(iter(rows.values())), next(reversed(rows.values()))) if rows else ()
        return any(self._is_spare(chunks, row) for row in ends)

    def _is_spare(self, chunks: RequestChunks, row: Sequence[KVCacheBlock]) -> bool:
        if row[0].ref_cnt == 1 or row[-1].ref_cnt == 1:
            return True
        request = chunks.request
        return (self._shares_blocks or chunks.is_shared) and (
            request.is_finished() or request.num_preemptions != chunks.preemptions
        )
