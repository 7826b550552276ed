"""Makes a request's chunk keys from vLLM's block hashes.

vLLM hashes an adapter by its name and path, and may hash a media item by a name that is not its content. For
such a request, vLLM's own hasher runs again over a copy that has names from `RequestContent` in their place.
Whatever else vLLM puts in a hash thus stays in it, and the text before the first such item keeps its usual
keys.
"""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace

from vllm.v1.request import Request

from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.model.content import RequestContent
from kvpool.keys import NO_PARENT, ChunkKey, make_chunk_keys

UNLIMITED = 2**62


def snapshot(request: Request) -> Request:
    """Returns a copy of a request that another thread may read while the request goes on."""
    copied = copy.copy(request)
    copied.all_token_ids = copied._all_token_ids = copy.copy(request._all_token_ids)
    copied.mm_features, copied.block_hashes = list(request.mm_features), list(request.block_hashes)
    return copied


class ChunkKeyBuilder:
    """Makes the chunk keys of one request's chunks. One thread at a time uses it."""

    def __init__(self, namespace: bytes, cache_groups: CacheGroups) -> None:
        self._namespace, self._cache_groups = namespace, cache_groups
        self._salt = b""
        self._renamed: Request | None = None
        self.token_limit = UNLIMITED
        """No chunk that ends past this has a key."""

    def rename(self, request: Request, content: RequestContent) -> None:
        """Keys the request by this content. `request` is a `snapshot`, and the builder keeps it."""
        assert content.adapter is not None
        self._salt = content.adapter.encode()
        features = []
        for feature, name in zip(request.mm_features, content.media, strict=True):
            if name is None:
                self.token_limit = feature.mm_position.offset - self._cache_groups.lookahead_tokens
                break
            features.append(replace(feature, identifier=name, data=None))
        if request.resumable:  # A streaming session takes tokens back and gains items, which the copy misses.
            self.token_limit = min(
                self.token_limit, request.num_prompt_tokens - self._cache_groups.lookahead_tokens
            )
        request.lora_request, request.mm_features, request.block_hashes = None, features, []
        request.update_block_hashes()
        self._renamed = request

    def block_hashes(self, request: Request) -> Sequence[bytes]:
        """Returns the hashes to make chunk keys from, for all the tokens that the request has by now."""
        ahead = self._cache_groups.hashes_ahead
        if (renamed := self._renamed) is None:
            return request.block_hashes[ahead:] if ahead else request.block_hashes  # type: ignore[no-any-return]
        if request.num_tokens > renamed.num_tokens:
            renamed._all_token_ids.extend(request._all_token_ids[renamed.num_tokens :])
            renamed.update_block_hashes()
        count = max(self.token_limit, 0) // self._cache_groups.hash_tokens
        return renamed.block_hashes[ahead : ahead + count]  # type: ignore[no-any-return]

    def chunk_keys(self, hashes: Sequence[bytes], chunks: range) -> list[ChunkKey]:
        """Returns the chunk keys of these chunks, as far as the hashes reach."""
        # vLLM chains its hashes, so the last one in a chunk stands for the whole prefix.
        per = self._cache_groups.hashes_per_chunk
        ids = hashes[max(chunks.start, 1) * per - 1 : chunks.stop * per : per]
        if self._salt:
            ids = [hashlib.sha256(self._salt + each).digest() for each in ids]
        if chunks.start == 0:
            return make_chunk_keys(self._namespace, ids, NO_PARENT)
        return make_chunk_keys(self._namespace, ids[1:], ids[0]) if ids else []
