"""How a namespace cuts a model's KV into objects. An engine that knows this can read them, whatever its own.

A layout travels in its namespace's record, which any client can write, so every number has bounds.
"""

from typing import Annotated

import msgspec

from kvpool.keys import MAX_OBJECT_BYTES, ShardSuffix, make_shard_suffix

OBJECT_BYTES = 2**20
"""Chunks grow until objects are this large. Below that, a store's cost for each object shows."""
LONGEST_CHUNK = 512
FEWEST_LAYERS = 8
"""A model with fewer layers has too little KV for that cost to matter, and keeps short chunks."""

_Tokens = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class StoredSection(msgspec.Struct, frozen=True, array_like=True):
    """Some layers of one pipeline stage. Each chunk has one object of them for each shard."""

    stage: Annotated[int, msgspec.Meta(ge=0, lt=256)]
    number: Annotated[int, msgspec.Meta(ge=0, lt=128)]
    layers: Annotated[tuple[int, ...], msgspec.Meta(min_length=1)]
    """Their places among all of the model's layers that have a cache."""
    shards: Annotated[int, msgspec.Meta(ge=1, le=2**16)]
    tokens: _Tokens
    """An object holds so many tokens from the end of its chunk: all, unless a window is shorter."""
    layer_bytes: Annotated[int, msgspec.Meta(ge=1, le=MAX_OBJECT_BYTES)]
    """What each layer takes in an object."""
    window: _Tokens | None
    """How many tokens before a boundary its layers need in order to resume there; None for all."""


class StoredLayout(msgspec.Struct, frozen=True, array_like=True):
    """The chunk size of a namespace, and its sections over all pipeline stages."""

    key_format: Annotated[int, msgspec.Meta(ge=1, le=2)]
    chunk_tokens: _Tokens
    sections: tuple[StoredSection, ...]

    def suffix(self, section: StoredSection, shard: int) -> ShardSuffix:
        size = len(section.layers) * section.layer_bytes
        return make_shard_suffix(
            size, stage=section.stage, section=section.number, shard=shard, key_format=self.key_format
        )

    def suffixes(self, section: StoredSection) -> list[ShardSuffix]:
        return [self.suffix(section, shard) for shard in range(section.shards)]


def chunk_tokens_for(layers: int, token_bytes: int, least: int) -> int:
    """Returns the default chunk size of a model, of which a token takes `token_bytes` in one object."""
    tokens = least
    while layers >= FEWEST_LAYERS and tokens * token_bytes < OBJECT_BYTES and tokens < LONGEST_CHUNK:
        tokens *= 2
    return tokens
