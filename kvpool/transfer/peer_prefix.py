"""Extends a prompt's hit with chunks that lie in the namespaces of peers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import ChunkKey, Key
from kvpool.sharing.translation import ChunkOrigin, ChunkOrigins, PeerPrompt
from kvpool.store import Store
from kvpool.transfer.prefix import GroupRequirement, LookupResult, look_up

PeerTiers = Mapping[int, NDArray[np.uint8]]
"""As `LookupResult.tiers`: where a peer has the bytes of each of our chunks."""


@dataclass(frozen=True)
class PooledPrefix:
    """What our own namespace and some peers have of a prompt between them."""

    found: LookupResult
    peers: Mapping[int, Mapping[int, PeerPrompt]] = field(default_factory=dict)
    """By cache group and chunk, for the chunks that our own namespace lacks."""

    @property
    def needs_copies(self) -> bool:
        """Whether any of its objects has to be put together from a peer's."""
        prompts = {prompt for peers in self.peers.values() for prompt in peers.values()}
        return any(prompt.translation.copies for prompt in prompts)

    def with_peer(self, prompt: PeerPrompt, tiers: PeerTiers, limit: int) -> "PooledPrefix":
        """Returns this prefix with its gaps before chunk `limit` filled from a peer."""
        found, merged, peers = self.found, {}, {}
        for group, own in found.tiers.items():
            is_filled = (own == 0) & (tiers[group] > 0) & (np.arange(len(own)) < limit - found.first)
            merged[group] = np.where(is_filled, tiers[group], own)
            filled = (np.flatnonzero(is_filled) + found.first).tolist()
            peers[group] = {**self.peers.get(group, {}), **dict.fromkeys(filled, prompt)}
        return PooledPrefix(replace(found, tiers=merged), peers)

    def emptied(self) -> "PooledPrefix":
        """Returns a prefix of the same prompt, of which nothing was found."""
        tiers = {group: np.zeros_like(row) for group, row in self.found.tiers.items()}
        return PooledPrefix(replace(self.found, tiers=tiers))

    def origins(self, chunk_keys: Sequence[ChunkKey], chunks: Mapping[int, Sequence[int]]) -> ChunkOrigins:
        """Returns where these chunks lie, by cache group. `chunk_keys` are ours, from the prompt's head."""
        return {
            group: {chunk_keys[c]: ChunkOrigin(peers[c], c) for c in chunks.get(group, ()) if c in peers}
            for group, peers in self.peers.items()
        }

    def in_format_2(self) -> LookupResult:
        """Returns what was found, less what exists only in format 1."""
        tiers = dict(self.found.tiers)
        for group, peers in self.peers.items():
            tiers[group] = tiers[group].copy()
            old = [chunk for chunk, prompt in peers.items() if prompt.translation.theirs.key_format == 1]
            tiers[group][np.array(old, np.int64) - self.found.first] = 0
        return replace(self.found, tiers=tiers)


class PeerSearch:
    """Asks peers for what follows the end of a hit. One call tells which of them have anything there."""

    def __init__(
        self,
        store: Store,
        own: LookupResult,
        chunk_keys: Sequence[ChunkKey],
        goes_on: Callable[[], bool] = lambda: True,
    ) -> None:
        """`own` is the lookup of `chunk_keys` in our own namespace."""
        self._store, self._own, self._chunk_keys, self._goes_on = store, own, chunk_keys, goes_on
        self._answers: dict[PeerPrompt, PeerTiers] = {}
        self._whole = next((each for each in own.requirements.values() if each.window is None), None)
        end, some = self.end_of(own), next(iter(own.requirements.values()))
        self._known_hit = [chunk_keys[end - 1] + some.suffixes[0]] if end > own.first else []

    def end_of(self, found: LookupResult) -> int:
        return found.longest(found.first, len(self._chunk_keys))

    def extend(self, prefix: PooledPrefix, limits: Mapping[PeerPrompt, int]) -> PooledPrefix:
        """Returns the prefix with whatever these peers add to it, each up to the chunk in `limits`."""
        limits = dict(limits)
        while prompt := next(iter(self.having(self.end_of(prefix.found), limits)), None):
            tiers = self.tiers_of(prompt, self.end_of(prefix.found))
            prefix = prefix.with_peer(prompt, tiers, limits.pop(prompt))
        return prefix

    def having(self, chunk: int, limits: Mapping[PeerPrompt, int]) -> list[PeerPrompt]:
        """Returns the peers that may have this chunk."""
        prompts = [prompt for prompt, limit in limits.items() if chunk < min(limit, len(self._chunk_keys))]
        if not (prompts and self._goes_on()):
            return []
        if self._whole is None:
            return prompts
        probes = {prompt: key for prompt in prompts if (key := self._probe(prompt, chunk))}
        found = self._exists(list(probes.values()))
        return [prompt for prompt, tier in zip(probes, found, strict=True) if tier]

    def has_head(self, prompts: Sequence[PeerPrompt]) -> bool:
        """Returns whether the first and the last chunk before the lookup's lie with us or these peers."""
        if self._whole is None:
            return True
        ends = [
            [self._chunk_keys[chunk] + self._whole.suffixes[0], *(self._probe(p, chunk) for p in prompts)]
            for chunk in (0, self._own.first - 1)
        ]
        keys = list(dict.fromkeys(key for end in ends for key in end if key))
        found = dict(zip(keys, self._exists(keys), strict=True))
        return all(any(key and found[key] for key in end) for end in ends)

    def tiers_of(self, prompt: PeerPrompt, start: int) -> PeerTiers:
        """Returns what a peer has from our chunk `start` on. No peer is asked twice."""
        if prompt in self._answers:
            return self._answers[prompt]
        own, translation = self._own, prompt.translation
        first = start * translation.ours.chunk_tokens // translation.theirs.chunk_tokens
        requirements = {
            group: GroupRequirement(translation.their_suffixes(each.suffixes), each.window)
            for group, each in own.requirements.items()
        }
        found = look_up(self._store, requirements, first, prompt.chunk_keys[first:], (), self._goes_on)
        answer = self._answers[prompt] = {group: np.zeros_like(row) for group, row in own.tiers.items()}
        for group, required in own.requirements.items():
            theirs = [0] * first + found.tiers[group].tolist()
            sections = list({suffix[:2]: suffix for suffix in required.suffixes}.values())
            for chunk in range(start, len(self._chunk_keys)):
                spans = [translation.their_chunks(suffix, chunk) for suffix in sections]
                if all(spans) and spans[0].stop <= len(theirs):
                    tiers = theirs[spans[0].start : spans[0].stop]
                    answer[group][chunk - own.first] = all(tiers) and max(tiers)
        return answer

    def _exists(self, keys: Sequence[Key]) -> bytes:
        # A node server waits only briefly for its lower tiers in a call that has a hit, which could be lost.
        return (
            self._store.exists(list(dict.fromkeys([*keys, *self._known_hit])))[: len(keys)] if keys else b""
        )

    def _probe(self, prompt: PeerPrompt, chunk: int) -> Key | None:
        """Returns the key of one object that a peer must have for this chunk, if it can have it at all."""
        assert self._whole is not None
        suffix = self._whole.suffixes[0]
        theirs = prompt.translation.their_chunks(suffix, chunk)
        if not theirs or theirs.stop > len(prompt.chunk_keys):
            return None
        return prompt.translation.pieces(suffix, chunk, prompt.chunk_keys)[0].key
