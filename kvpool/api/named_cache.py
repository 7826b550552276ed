"""A cache whose model the caller names. It shares with other callers of the API, and with no engine."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.api.cache import RegisteredCache, chain_keys
from kvpool.config import Settings
from kvpool.keys import KEY_FORMAT, ChunkKey, make_chunk_keys, make_shard_suffix
from kvpool.layout import Section, canonical_layer, opaque_layer
from kvpool.namespace import Namespace, digest
from kvpool.store import capabilities_of
from kvpool.transfer import SectionShare
from kvpool.transfer.prefix import GroupRequirement
from kvpool.utils.rounding import cdiv

_UNSALTED, _SALTED = 0, 1
"""Two cache groups over the same tensors. Prompts without a salt keep format 1, which release 0.1.0 reads."""


class NamedCache(RegisteredCache):
    """All layers in one section, in a namespace of the caller's name for the model."""

    def __init__(self, settings: Settings, caches: Sequence[Sequence[torch.Tensor]], model: str) -> None:
        blocks, _, self.block_tokens, _ = caches[0][0].shape
        per_chunk = cdiv(settings.chunk_tokens, self.block_tokens)
        self.chunk_tokens = per_chunk * self.block_tokens
        direct = capabilities_of(settings).direct
        translate = opaque_layer if direct else canonical_layer
        section = Section(tuple(translate(str(n), c, blocks) for n, c in enumerate(caches)), per_chunk)
        size, shards = section.object_bytes, range(section.shards)
        unsalted = SectionShare(
            section, _UNSALTED, [make_shard_suffix(size, shard=shard) for shard in shards]
        )
        salted = [make_shard_suffix(size, shard=shard, key_format=KEY_FORMAT) for shard in shards]
        self.shares = [unsalted, replace(unsalted, group=_SALTED, suffixes=salted)]
        dtypes = sorted({str(t.dtype).removeprefix("torch.") for layer in caches for t in layer})
        # Packed and split K and V make the same objects, and so do blocks of any size.
        shapes: list[Any] = [
            [(t.dtype, t.shape[1]) for t in layer for _ in range(t.shape[3])] for layer in caches
        ]
        if direct:
            shapes = [[(t.dtype, t.shape[1:], t.stride()[1:]) for t in layer] for layer in caches]
        facts = {
            "tag": settings.namespace,
            "weights": f"named {model}",
            "dtype": " ".join(dtypes),
            "chunk_tokens": str(self.chunk_tokens),
            "byte_format": f"Python API, {'direct' if direct else 'canonical'}",
            "sections": digest(shapes),
        }
        self.namespace = Namespace(facts, model)

    def requirements(self, salt: str) -> Mapping[int, GroupRequirement]:
        group = _SALTED if salt else _UNSALTED
        return {group: GroupRequirement(self.shares[group].suffixes)}

    def chunk_keys(self, tokens: NDArray[np.int64], salt: str) -> list[ChunkKey]:
        if salt:
            return chain_keys(self.namespace.id, self.chunk_tokens, tokens, salt)
        size, chunks = self.chunk_tokens, [b""]
        for end in range(size, len(tokens) + 1, size):
            chunks.append(
                hashlib.sha256(chunks[-1] + tokens[end - size : end].astype("<i8").tobytes()).digest()
            )
        return make_chunk_keys(self.namespace.id, chunks[1:])
