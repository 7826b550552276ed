"""Format 2's chunk ids, which come from the tokens and from all else in a request that decides their KV.

The chain of plain text is `sha256(previous digest + token ids)`, as in SGLang's page keys. Whatever else a
chunk depends on is mixed in with another hash function, so that no run of tokens can stand in for it.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import NO_PARENT, PARENT_BYTES, PREFIX_BYTES, ChunkKey, tenant_id

TOKEN = np.dtype("<u4")


class PromptItem(NamedTuple):
    """A media item, under a name that stands for its encoding on every engine."""

    name: str
    modality: str
    offset: int
    length: int


@dataclass(frozen=True)
class PromptContext:
    """All that decides a prompt's KV, other than its token ids and the namespace."""

    salt: str = ""
    adapter: str = ""
    media: Sequence[PromptItem] = ()
    embeddings: Callable[[int, int], str] | None = None
    """Returns the digest of the embeddings from one token to another, or an empty text if there are none."""
    lookahead: int = 0
    """How many tokens after a chunk decide a drafter's KV in it."""

    def inputs_between(self, start: int, end: int) -> dict[str, object]:
        """Returns, by kind, what stands in for any of these tokens."""
        media = [
            item._replace(offset=item.offset - start)
            for item in self.media
            if start - item.length < item.offset < end
        ]
        embeddings = self.embeddings(start, end) if self.embeddings else ""
        return {kind: value for kind, value in {"media": media, "embeddings": embeddings}.items() if value}


class ChunkChain:
    """The chunk keys of one prompt in one namespace. It grows as the prompt does."""

    def __init__(self, namespace: bytes, chunk_tokens: int, context: PromptContext) -> None:
        self.keys: list[ChunkKey] = []
        self._namespace, self._chunk_tokens, self._context = namespace, chunk_tokens, context
        self._tenant = tenant_id(context.salt)
        root = {"salt": context.salt, "adapter": context.adapter}
        self._digest = _mix(b"", root) if any(root.values()) else b""
        self._parent = NO_PARENT

    @property
    def next_token(self) -> int:
        """The first token that no chunk covers yet."""
        return len(self.keys) * self._chunk_tokens

    def extend(self, tokens: NDArray[np.integer]) -> list[ChunkKey]:
        """Adds the chunks that `tokens` complete, which start at `next_token`. Returns all keys so far."""
        context, size, first = self._context, self._chunk_tokens, self.next_token
        data, step = tokens.astype(TOKEN).tobytes(), size * TOKEN.itemsize
        is_plain = not (context.media or context.embeddings)
        digest, parent = self._digest, self._parent
        for chunk in range((len(tokens) - context.lookahead) // size):
            chunk_id = digest = hashlib.sha256(digest + data[chunk * step : (chunk + 1) * step]).digest()
            end = (chunk + 1) * size
            if not is_plain and (inputs := context.inputs_between(first + end - size, first + end)):
                chunk_id = digest = _mix(digest, inputs)
            if context.lookahead:
                inputs = context.inputs_between(first + end, first + end + context.lookahead)
                chunk_id = _mix(
                    digest, inputs | {"lookahead": tokens[end : end + context.lookahead].tolist()}
                )
            self.keys.append(self._namespace + chunk_id[:PREFIX_BYTES] + self._tenant + parent)
            parent = chunk_id[:PARENT_BYTES]
        self._digest, self._parent = digest, parent
        return self.keys


def _mix(digest: bytes, fields: object) -> bytes:
    text = json.dumps([digest.hex(), fields], sort_keys=True, separators=(",", ":"))
    return hashlib.blake2s(text.encode()).digest()
