"""Makes a request's chunk keys: from its tokens and content, or for format 1 from vLLM's block hashes."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from blake3 import blake3
from vllm.v1.request import Request

from kvpool.connector import compat
from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.model.content import RequestContent
from kvpool.keys import ChunkKey, make_chunk_keys
from kvpool.sharing.chunk_ids import ChunkChain, PromptContext, PromptItem
from kvpool.transfer.tails import tail_key

UNLIMITED = 2**62


def snapshot(request: Request) -> Request:
    """Returns a copy of a request that another thread may read while the request goes on."""
    copied = copy.copy(request)
    copied.all_token_ids = copied._all_token_ids = copy.copy(request._all_token_ids)
    copied.mm_features, copied.block_hashes = list(request.mm_features), list(request.block_hashes)
    return copied


class ChunkKeyBuilder:
    """Makes the keys of one request's chunks in one namespace. One thread at a time uses it."""

    def __init__(
        self, namespace: bytes, chunk_tokens: int, lookahead: int, request: Request, content: RequestContent
    ) -> None:
        assert content.adapter is not None
        media = []
        for feature, name in zip(request.mm_features, content.portable_media, strict=False):
            if name is None:
                break
            media.append(
                PromptItem(name, feature.modality, feature.mm_position.offset, feature.mm_position.length)
            )
        embeddings = None
        if request.prompt_embeds is not None:
            embeddings = partial(_digest_embeddings, request.prompt_embeds, request.prompt_is_token_ids)
        context = PromptContext(request.cache_salt or "", content.adapter, media, embeddings, lookahead)
        self._chain, self._named_items = ChunkChain(namespace, chunk_tokens, context), len(media)
        self._namespace, self._chunk_tokens, self._context = namespace, chunk_tokens, context

    def chunk_keys(self, request: Request) -> Sequence[ChunkKey]:
        """Returns the keys from the prompt's head on, as far as the request's tokens reach by now."""
        start, end = self._chain.next_token, self._known_tokens(request)
        if end - start < self._chunk_tokens + self._context.lookahead:
            return self._chain.keys
        return self._chain.extend(compat.token_ids(request, start, end))

    def tail_key(self, request: Request, chunk_keys: Sequence[ChunkKey], tokens: int) -> ChunkKey | None:
        """Returns the key of the partial tail that ends after so many tokens. Any thread may call this.

        Prompt embeddings have none, since a lookup would have to hash them anew for each length.
        """
        chunk, end = tokens // self._chunk_tokens, tokens + self._context.lookahead
        if self._context.embeddings or chunk > len(chunk_keys) or end > self._known_tokens(request):
            return None
        start, previous = chunk * self._chunk_tokens, chunk_keys[chunk - 1] if chunk else None
        return tail_key(
            self._namespace, self._context, previous, start, compat.token_ids(request, start, end)
        )

    def prompt_tail_key(self, request: Request, unit: int) -> ChunkKey | None:
        """Returns the key of the partial tail that a request's own prompt leaves, if it leaves one."""
        tokens = max(request.num_prompt_tokens - max(self._context.lookahead, 1), 0) // unit * unit
        if tokens % self._chunk_tokens == 0:
            return None
        return self.tail_key(request, self.chunk_keys(request), tokens)

    def _known_tokens(self, request: Request) -> int:
        """Returns how many of a request's tokens a key can cover."""
        # A streaming session takes its last generated token back.
        end: int = request.num_prompt_tokens if request.resumable else request.num_tokens
        if len(request.mm_features) > self._named_items:
            return min(end, int(request.mm_features[self._named_items].mm_position.offset))
        return end


def format_1_keys(
    namespace: bytes, groups: CacheGroups, request: Request, content: RequestContent
) -> list[ChunkKey]:
    """Returns a request's keys in format 1, as far as those can be trusted.

    They cannot with an adapter, nor from the first media item on that vLLM names by anything but its content.
    """
    named = zip(request.mm_features, content.media, strict=False)
    doubtful = (feature.mm_position.offset for feature, name in named if name != feature.identifier)
    end = 0 if content.adapter else next(doubtful, UNLIMITED) - groups.format_1_lookahead
    # vLLM chains its hashes, so the last one in a chunk stands for the whole prefix.
    hashes = request.block_hashes[
        groups.hashes_ahead + groups.hashes_per_chunk - 1 :: groups.hashes_per_chunk
    ]
    return make_chunk_keys(namespace, hashes[: max(end, 0) // groups.chunk_tokens])


def _digest_embeddings(
    embeddings: torch.Tensor, is_token: Sequence[bool] | None, start: int, end: int
) -> str:
    rows, mask = embeddings[start:end], list(is_token[start:end]) if is_token else None
    if not len(rows) or (mask and all(mask)):
        return ""
    state = blake3(f"{rows.dtype} {list(rows.shape)} {mask};".encode())
    state.update(rows.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
