"""Makes a prompt's keys from a namespace's record, and searches the pool as that namespace's engine would."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import cast

import numpy as np
from numpy.typing import NDArray

from kvpool.errors import ConfigError, UnsupportedError
from kvpool.keys import ChunkKey, Key
from kvpool.namespace.registry import NamespaceRecord
from kvpool.sharing.chunk_ids import TOKEN, ChunkChain, PromptContext
from kvpool.sharing.translation import PeerPrompt, stored_keys
from kvpool.store import Store, has_distant_tier
from kvpool.tools.prompts.model import PooledModel
from kvpool.transfer.peer_prefix import PeerSearch, PooledPrefix
from kvpool.transfer.prefix import ANY_TIER, GroupRequirement, look_up
from kvpool.transfer.tails import TailHit, TailSearch, own_tail_ends, tail_key
from kvpool.utils.rounding import cdiv

MAX_TOKENS = 2**24

Tokens = NDArray[np.uint32]


def checked_tokens(tokens: Sequence[int] | Tokens) -> Tokens:
    """Returns token ids as an array, or raises if they are anything else."""
    if isinstance(tokens, np.ndarray) and tokens.dtype == TOKEN and tokens.ndim == 1:
        return tokens
    if not 0 < len(tokens) <= MAX_TOKENS:
        raise ConfigError(f"A prompt has from 1 to {MAX_TOKENS:,} tokens, and this one has {len(tokens):,}.")
    for place, token in enumerate(tokens, 1):
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < 2**32:
            raise ConfigError(f"Item {place:,} of the prompt is not a token id: a whole number from 0 up.")
    return np.array(tokens, TOKEN)


class PromptSearch:
    """One prompt in one namespace. It asks the pool when it first needs to, and keeps the answer."""

    def __init__(self, model: PooledModel, record: NamespaceRecord, tokens: Tokens, salt: str) -> None:
        assert record.sharing is not None
        self.record, self._model, self._tokens = record, model, tokens
        self._store = cast(Store, model.peeking)
        self._context = PromptContext(salt, lookahead=_lookahead(record))
        layout = record.sharing.layout
        self.chunk_tokens = size = layout.chunk_tokens
        self.chunk_keys = self._chunk_keys(bytes.fromhex(record.id), size)
        self._groups = {
            number: GroupRequirement(layout.suffixes(section), section.window and cdiv(section.window, size))
            for number, section in enumerate(layout.sections)
        }
        self.suffixes = [suffix for group in self._groups.values() for suffix in group.suffixes]
        self._may_have_tails = {section.window for section in layout.sections} == {None, 1}
        self._tails: dict[int, TailHit | None] = {}
        self.keyed_tokens = max(len(tokens) - self._context.lookahead, 0)
        """A drafter's KV depends on the tokens that follow, so the last few cannot end a chunk."""
        self._loadable_tokens = min(self.keyed_tokens, len(tokens) - 1)
        """An engine computes the last token itself."""

    def hit(self, tiers: int = ANY_TIER) -> int:
        """Returns the tokens that an engine would load for this prompt from the nearest `tiers` tiers."""
        return self._longest(self._loadable_tokens, tiers)

    def prefix_hit(self) -> int:
        """Returns the tokens that it would load for a longer prompt which starts with this one."""
        return self._longest(self.keyed_tokens)

    @property
    def is_pooled(self) -> bool:
        """Whether the pool has all that computing this prompt would put there."""
        return self.prefix_hit() >= max(self._loadable_tokens // self.chunk_tokens, 1) * self.chunk_tokens

    def keys_to_load(self) -> list[Key]:
        """Returns the objects of those two hits."""
        ends = {hit // self.chunk_tokens for hit in (self.hit(), self.prefix_hit())}
        chunks = {n: {c for end in ends for c in each.chunks(0, end)} for n, each in self._groups.items()}
        return self._object_keys(chunks) + self._tail_objects()

    def keys_to_pin(self) -> list[Key]:
        """Returns the objects that the pool has of the prompt, and those that its hit still lacks."""
        ends = {len(self.chunk_keys), self._loadable_tokens // self.chunk_tokens}
        chunks = {}
        for number, group in self._groups.items():
            chunks[number] = set(np.flatnonzero(self._prefix.found.tiers[number]).tolist())
            if group.window is None or not self.is_pooled:
                chunks[number].update(chunk for end in ends for chunk in group.chunks(0, end))
        return self._object_keys(chunks) + self._tail_objects()

    def tails(self) -> dict[int, ChunkKey]:
        """Returns the partial tails that may be stored anywhere in the prompt, by where each ends.

        It always names those that the prompt itself could have left, since S3's lookup can miss a tail.
        """
        if not self._may_have_tails:
            return {}
        size = self.chunk_tokens
        tails: dict[int, ChunkKey] = {}
        suffix = next(group for group in self._groups.values() if group.window is None).suffixes[0]
        for start in range(0, self.keyed_tokens, size):
            ends = range(start + 1, min(start + size, self.keyed_tokens + 1))
            keys = [self._tail_key(end) for end in ends]
            parent = self.chunk_keys[start // size - 1 : start // size]  # It tells S3 where to look.
            found = self._store.exists([key + suffix for key in (*keys, *parent)])
            tails.update(compress(zip(ends, keys, strict=True), found))
        return tails | {end: self._tail_key(end) for end in own_tail_ends(self._loadable_tokens, size)}

    def _tail_objects(self) -> list[Key]:
        """Returns the objects of the partial tails on which the two hits end."""
        tails = filter(None, map(self._tail, (self._loadable_tokens, self.keyed_tokens)))
        return list(dict.fromkeys(tail.key + suffix for tail in tails for suffix in self.suffixes))

    @cached_property
    def _prefix(self) -> PooledPrefix:
        own = look_up(self._store, self._groups, 0, self.chunk_keys, ())
        peers = [
            PeerPrompt(peer.translation, self._chunk_keys(peer.id, peer.translation.theirs.chunk_tokens))
            for peer in self._model.peers_of(self.record)
        ]
        limits = dict.fromkeys(peers, len(self.chunk_keys))
        return PeerSearch(self._store, own, self.chunk_keys).extend(PooledPrefix(own), limits)

    def _longest(self, most_tokens: int, tiers: int = ANY_TIER) -> int:
        found = self._prefix.found
        tail = self._tail(most_tokens)
        if tail and tail.added_to(found).longest(0, tail.chunk + 1, tiers) > tail.chunk:
            return tail.tokens
        return found.longest(0, most_tokens // self.chunk_tokens, tiers) * self.chunk_tokens

    def _tail(self, most_tokens: int) -> TailHit | None:
        if self._may_have_tails and most_tokens not in self._tails:
            # The record does not say at which tokens an engine ends its tails, so all are tried.
            is_distant = has_distant_tier(self._model.store.opened_with, self._store.tiers)
            search = TailSearch(
                self._store, self.chunk_tokens, 1, self.chunk_keys, self._tail_key, is_distant
            )
            self._tails[most_tokens] = search.run(self._prefix.found, most_tokens)
        return self._tails.get(most_tokens)

    def _chunk_keys(self, namespace: bytes, chunk_tokens: int) -> list[ChunkKey]:
        return ChunkChain(namespace, chunk_tokens, self._context).extend(self._tokens)

    def _tail_key(self, end: int) -> ChunkKey:
        chunk = end // self.chunk_tokens
        start, previous = chunk * self.chunk_tokens, self.chunk_keys[chunk - 1] if chunk else None
        tokens = self._tokens[start : end + self._context.lookahead]
        return tail_key(bytes.fromhex(self.record.id), self._context, previous, start, tokens)

    def _object_keys(self, chunks: Mapping[int, set[int]]) -> list[Key]:
        """Returns the keys of these chunks, by group, in prompt order and wherever the pool has them."""
        origins = self._prefix.origins(self.chunk_keys, {n: sorted(each) for n, each in chunks.items()})
        return [
            key
            for chunk, chunk_key in enumerate(self.chunk_keys)
            for number, group in self._groups.items()
            if chunk in chunks[number]
            for key in stored_keys([chunk_key], group.suffixes, origins.get(number, {}))
        ]


def _lookahead(record: NamespaceRecord) -> int:
    """Reads the second word of the `drafter` fact."""
    try:
        return max(int(record.facts["drafter"].split()[1]), 0) if "drafter" in record.facts else 0
    except (IndexError, ValueError):
        raise UnsupportedError(f"The record of {record.id} does not say how far its drafter reads.") from None
