"""A cache that shares with vLLM engines, on the terms that one of them has recorded in the pool.

The caller vouches that its KV means what that engine's does, so it counts as the same code.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.api.cache import RegisteredCache, chain_keys
from kvpool.errors import ConfigError
from kvpool.keys import ChunkKey, Key
from kvpool.layout import Layer, Section, canonical_layer
from kvpool.namespace import Namespace
from kvpool.namespace.namespace import layout_facts
from kvpool.namespace.peers import PeerDirectory
from kvpool.namespace.registry import NamespaceRecord, read_records
from kvpool.namespace.relations import relate
from kvpool.namespace.verdicts import PromptKind
from kvpool.namespace.weights import checkpoint_files, content_digest
from kvpool.sharing.stored_layout import StoredLayout
from kvpool.sharing.translation import PeerPrompt
from kvpool.store import Store
from kvpool.transfer import SectionShare
from kvpool.transfer.peer_prefix import PeerSearch, PooledPrefix
from kvpool.transfer.prefix import GroupRequirement, look_up
from kvpool.utils.rounding import cdiv, round_up

Caches = Sequence[Sequence[torch.Tensor]]


class EngineCache(RegisteredCache):
    """The engine's sections over the caller's tensors, with chunks of whole blocks."""

    def __init__(self, store: Store, caches: Caches, record: NamespaceRecord) -> None:
        assert record.sharing is not None
        blocks, _, self.block_tokens, _ = caches[0][0].shape
        layers = [canonical_layer(str(number), tensors, blocks) for number, tensors in enumerate(caches)]
        layout = self._in_whole_blocks(record.sharing.layout, layers)
        self.chunk_tokens, shares, self._requirements = layout.chunk_tokens, [], {}
        for group, stored in enumerate(layout.sections):
            section = Section(
                tuple(layers[place] for place in stored.layers), stored.tokens // self.block_tokens
            )
            shares.append(SectionShare(section, group, layout.suffixes(stored)))
            window = stored.window and cdiv(stored.window, layout.chunk_tokens)
            self._requirements[group] = GroupRequirement(layout.suffixes(stored), window)
        self.shares, sharing = shares, msgspec.structs.replace(record.sharing, layout=layout)
        facts = record.facts | layout_facts(layout)
        self.namespace = Namespace(facts, record.model, sharing, plain_model=record.plain_model)
        self._directory = PeerDirectory(store, self.namespace)

    def requirements(self, salt: str) -> Mapping[int, GroupRequirement]:
        return self._requirements

    def chunk_keys(self, tokens: NDArray[np.int64], salt: str) -> list[ChunkKey]:
        return chain_keys(self.namespace.id, self.chunk_tokens, tokens, salt)

    def find(
        self, store: Store, tokens: NDArray[np.int64], salt: str, keys: Sequence[ChunkKey]
    ) -> PooledPrefix:
        own = look_up(store, self._requirements, 0, keys, (), also=self._directory.keys_to_poll())
        self._directory.on_polled(own.also_present)
        limits = dict.fromkeys(self._peer_prompts(tokens, salt), len(keys))
        return PeerSearch(store, own, keys).extend(PooledPrefix(own), limits)

    def copies_of(self, tokens: NDArray[np.int64], salt: str) -> list[Key]:
        self._directory.adopt(self._directory.read())
        keys = super().copies_of(tokens, salt)
        for prompt in self._peer_prompts(tokens, salt):
            theirs = prompt.translation.theirs
            suffixes = [suffix for section in theirs.sections for suffix in theirs.suffixes(section)]
            keys += [key + suffix for key in prompt.chunk_keys for suffix in suffixes]
        return keys

    def _peer_prompts(self, tokens: NDArray[np.int64], salt: str) -> list[PeerPrompt]:
        return [
            PeerPrompt(
                peer.translation, chain_keys(peer.id, peer.translation.theirs.chunk_tokens, tokens, salt)
            )
            for peer in self._directory.peers
            if self._directory.is_trusted(peer, PromptKind.TEXT)
        ]

    def _in_whole_blocks(self, theirs: StoredLayout, layers: Sequence[Layer]) -> StoredLayout:
        chunk_tokens, sections = round_up(theirs.chunk_tokens, self.block_tokens), []
        for each in theirs.sections:
            tokens = min(round_up(each.window or chunk_tokens, self.block_tokens), chunk_tokens)
            size = layers[each.layers[0]].block_bytes * tokens // self.block_tokens
            sections.append(msgspec.structs.replace(each, tokens=tokens, layer_bytes=size))
        return StoredLayout(theirs.key_format, chunk_tokens, tuple(sections))


def record_by_id(store: Store, namespace: str, caches: Caches) -> NamespaceRecord:
    """Returns the record of the namespace that has this id, or one that starts so."""
    start = namespace.strip().lower()
    found = [record for record in read_records(store) if len(start) >= 4 and record.id.startswith(start)]
    return _choose(store, found, caches, f"namespace {namespace!r}")


def record_by_checkpoint(store: Store, checkpoint: str | Path, tag: str, caches: Caches) -> NamespaceRecord:
    """Returns the record of the engines that run this checkpoint, with this tag."""
    try:
        weights = content_digest(checkpoint_files(Path(checkpoint).expanduser()))
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"checkpoint must be the directory of a model's files: {error}") from None
    found = [
        record
        for record in read_records(store)
        if record.kind == "KV"
        and record.facts.get("weights", "").startswith(weights)
        and record.facts.get("tag") == tag
    ]
    return _choose(store, found, caches, f"the checkpoint {checkpoint}")


def _choose(store: Store, records: Sequence[NamespaceRecord], caches: Caches, name: str) -> NamespaceRecord:
    if not records:
        raise ConfigError(
            f"No engine has recorded {name} in this pool. Start one first. `kvpool explain` lists them."
        )
    obstacles = {record.id: _obstacle(record, caches) for record in records}
    if not (usable := [record for record in records if not obstacles[record.id]]):
        reasons = " ".join(f"Namespace {each} {reason}." for each, reason in obstacles.items())
        raise ConfigError(f"These tensors cannot share with {name}. {reasons}")
    if not all(each is usable[0] or not relate(store, usable[0], each).causes for each in usable):
        listed = ", ".join(record.id for record in usable)
        raise ConfigError(
            f"Engines that differ have recorded {name}. Pass one of these as namespace: {listed}."
        )
    return usable[0]


def _obstacle(record: NamespaceRecord, caches: Caches) -> str | None:
    """Returns what keeps these tensors from holding a namespace's KV, if anything does."""
    if record.sharing is None:
        return "is private, or not that of an engine's KV in format 2"
    if any(not pages.startswith("canonical") for pages in record.facts.get("byte_format", "").split("; ")):
        return "has opaque pages, which only an engine can read"
    if "drafter" in record.facts:
        return "has a drafter's KV too"
    sections = {place: each for each in record.sharing.layout.sections for place in each.layers}
    if sorted(sections) != list(range(len(caches))):
        return f"has {len(sections)} layers with a cache"
    dtype = record.facts.get("kv_cache_dtype")
    for place, each in sections.items():
        tensors, token_bytes = caches[place], each.layer_bytes // each.tokens
        fits = all(str(t.dtype) == f"torch.{dtype}" and t.shape[1] == each.shards for t in tensors)
        if not fits or sum(t.shape[3] * t.itemsize for t in tensors) != token_bytes:
            return f"has {each.shards} heads in layer {place}, with {token_bytes} bytes of {dtype} per token"
    return None
