"""Keeps chunks back from the pool until their KV is known to be what their keys say.

A save is withheld while the weights are in doubt, and on engines where a step can turn out to have failed,
until the step's output has been accepted.
"""

from collections import Counter
from collections.abc import Callable

from vllm.v1.core.block_pool import BlockPool

from kvpool.connector.scheduler.save_chunks import RequestChunks


class WithheldSaves:
    """The chunks that are withheld. Each request holds its own blocks, since any of them may be dropped."""

    def __init__(self, block_pool: BlockPool) -> None:
        self._block_pool = block_pool
        self._chunks: list[RequestChunks] = []
        self._holds: Counter[int] = Counter()
        """By block id."""

    @property
    def held_blocks(self) -> int:
        return len(self._holds)

    def add(self, chunks: RequestChunks) -> None:
        self._block_pool.touch(blocks := chunks.blocks())
        self._holds.update(block.block_id for block in blocks)
        self._chunks.append(chunks)

    def drop_all(self) -> None:
        while self._chunks:
            self._free(self._chunks.pop())

    def settle(self, in_doubt: bool, save: Callable[[RequestChunks], None]) -> int:
        """Passes to `save` what has been confirmed, and drops what no longer can be. Returns those chunks."""
        withheld, self._chunks, dropped = self._chunks, [], 0
        for chunks in withheld:
            request = chunks.request
            is_accepted = request.num_computed_tokens - request.num_in_flight_tokens >= chunks.tokens
            if request.num_preemptions != chunks.preemptions or (request.is_finished() and not is_accepted):
                dropped += chunks.give_up()
            elif is_accepted and not in_doubt:
                save(chunks)
            else:
                self._chunks.append(chunks)
                continue
            self._free(chunks)
        return dropped

    def _free(self, chunks: RequestChunks) -> None:
        for block in (blocks := chunks.blocks()):
            self._holds[block.block_id] -= 1
            if not self._holds[block.block_id]:
                del self._holds[block.block_id]
        self._block_pool.free_blocks(reversed(blocks))
