"""Searches the pool for one request: in the engine's own namespace, and then in those of its peers.

It runs on a lookup thread, and reads only a snapshot of the request.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from vllm.v1.request import Request

from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.model.content import RequestContent
from kvpool.connector.scheduler.chunk_keys import UNLIMITED, ChunkKeyBuilder, format_1_keys
from kvpool.keys import ChunkKey, Key
from kvpool.namespace.peers import PeerDirectory, PeerNamespace
from kvpool.namespace.verdicts import PromptKind
from kvpool.sharing.translation import PeerPrompt
from kvpool.store import Store, has_distant_tier
from kvpool.transfer.peer_prefix import PeerSearch, PooledPrefix
from kvpool.transfer.prefix import LookupResult, look_up
from kvpool.transfer.tails import TailHit, TailSearch


@dataclass(frozen=True)
class UnverifiedHit:
    """A longer hit than the request may load, which other code has stored."""

    peer: PeerNamespace
    prefix: PooledPrefix
    """What that peer has, and nothing else."""
    end: int
    kind: PromptKind
    """What a comparison of it tries."""


class ReadLimit(NamedTuple):
    """The boundary up to which a request can use another namespace's KV, and why no further."""

    end: int = UNLIMITED
    cause: str = ""


@dataclass(frozen=True)
class PoolSearch:
    """One request's search."""

    store: Store
    pool_config: ConnectorConfig
    layout: ChunkLayout
    directory: PeerDirectory
    request: Request
    content: RequestContent

    def run(
        self, first: int, chunk_keys: Sequence[ChunkKey], goes_on: Callable[[], bool]
    ) -> tuple[PooledPrefix, UnverifiedHit | None]:
        """Returns what the request may load from chunk `first` on, and any longer hit that it may not yet."""
        # Check that the store still has the prefix that vLLM has cached. Probing its first and last chunk is
        # enough: kvpool evicts a prefix from the end, and Mooncake from the start.
        head = [chunk_keys[end] for end in sorted({0, first - 1}) if 0 < first <= len(chunk_keys)]
        polled, requirements = self.directory.keys_to_poll(), self.layout.requirements
        before = self._windows_before(min(first, len(chunk_keys)), chunk_keys)
        also = [*polled, *chain.from_iterable(before.values())]
        own = look_up(self.store, requirements, first, chunk_keys[first:], head, goes_on, also)
        present = set(own.also_present)
        own = replace(
            own, stored_before={place for place, keys in before.items() if present.issuperset(keys)}
        )
        self.directory.on_polled([key for key in polled if key in present])
        peers = self._peers
        if not peers or (own.head_stored and own.longest(first, len(chunk_keys)) >= len(chunk_keys)):
            return PooledPrefix(own), None
        return self._ask_peers(PeerSearch(self.store, own, chunk_keys, goes_on), PooledPrefix(own), peers)

    def find_tail(
        self, found: LookupResult, builder: ChunkKeyBuilder, chunk_keys: Sequence[ChunkKey]
    ) -> TailHit | None:
        """Returns the longest partial tail in our own namespace that goes on from what was found."""
        groups, unit = self.pool_config.cache_groups, self.layout.tail_unit
        key_at = partial(builder.tail_key, self.request, chunk_keys)
        is_distant = has_distant_tier(self.pool_config.settings, self.store.tiers)
        search = TailSearch(self.store, groups.chunk_tokens, unit, chunk_keys, key_at, is_distant)
        return search.run(found, groups.reusable_tokens(self.request.num_tokens, unit))

    def limit_in(self, namespace: str, family: str) -> ReadLimit:
        """Returns how far the request can load or compare that namespace's KV, as far as is known yet."""
        if namespace == self.directory.namespace.id.hex():
            return ReadLimit()
        if family != self.directory.family:
            return ReadLimit(0, "their models or settings differ")
        is_on_record = self.directory.is_on_record(namespace)
        if peer := next((each for each in self._peers if each.id.hex() == namespace), None):
            end = max(self._limit(peer, True), self._limit(peer, None) if self._can_compare else 0)
            return ReadLimit(end, "their code differs, and their KV has not been found to match")
        return ReadLimit(0, "they cut their objects in ways that do not fit") if is_on_record else ReadLimit()

    @property
    def _peers(self) -> list[PeerNamespace]:
        is_direct = self.pool_config.direct
        return [each for each in self.directory.peers if not (is_direct and each.translation.copies)]

    @property
    def _can_compare(self) -> bool:
        return self.layout.is_comparable and not self.pool_config.direct

    def _windows_before(self, end: int, chunk_keys: Sequence[ChunkKey]) -> dict[tuple[int, int], list[Key]]:
        """Returns the keys of the windows and states that a hit up to `end` needs, by group and chunk."""
        return {
            (group, chunk): [chunk_keys[chunk] + suffix for suffix in required.suffixes]
            for group, required in self.layout.requirements.items()
            if required.window is not None
            for chunk in required.chunks(0, end)
        }

    def _ask_peers(
        self, search: PeerSearch, prefix: PooledPrefix, peers: Sequence[PeerNamespace]
    ) -> tuple[PooledPrefix, UnverifiedHit | None]:
        prompts = {self._prompt_of(peer): peer for peer in peers}
        trusted = {prompt: self._limit(peer, True) for prompt, peer in prompts.items()}
        prefix = search.extend(prefix, trusted)
        if not prefix.found.head_stored:
            first = prefix.found.first
            keepers = [
                p for p, limit in trusted.items() if limit >= first and p.translation.theirs.key_format > 1
            ]
            if keepers and search.has_head(keepers):
                prefix = replace(prefix, found=replace(prefix.found, head_stored=True))
        if not self._can_compare:
            return prefix, None
        end, unknown = (
            search.end_of(prefix.found),
            {p: self._limit(peer, None) for p, peer in prompts.items()},
        )
        for prompt in search.having(end, unknown):
            tiers = search.tiers_of(prompt, end)
            if (reach := search.end_of(prefix.with_peer(prompt, tiers, unknown[prompt]).found)) > end:
                alone = prefix.emptied().with_peer(prompt, tiers, reach)
                return prefix, UnverifiedHit(prompts[prompt], alone, reach, self._kind_before(reach))
        return prefix, None

    def _prompt_of(self, peer: PeerNamespace) -> PeerPrompt:
        theirs, groups = peer.translation.theirs, self.pool_config.format_1_groups
        if theirs.key_format == 1:
            return PeerPrompt(peer.translation, format_1_keys(peer.id, groups, self.request, self.content))
        builder = ChunkKeyBuilder(
            peer.id, theirs.chunk_tokens, groups.lookahead_tokens, self.request, self.content
        )
        return PeerPrompt(peer.translation, builder.chunk_keys(self.request))

    def _limit(self, peer: PeerNamespace, trust: bool | None) -> int:
        """Returns the last boundary before which the peer's KV has this trust: all, the text's, or none."""
        ends = UNLIMITED, self._text_chunks
        return next(
            (end for end in ends if self.directory.is_trusted(peer, self._kind_before(end)) is trust), 0
        )

    def _kind_before(self, end: int) -> PromptKind:
        kind = PromptKind.ADAPTER if self.content.adapter else PromptKind.TEXT
        return kind | PromptKind.MEDIA if end > self._text_chunks else kind

    @property
    def _text_chunks(self) -> int:
        """How many chunks come before the first media item."""
        offsets = (feature.mm_position.offset for feature in self.request.mm_features)
        return next((offset // self.layout.stored.chunk_tokens for offset in offsets), UNLIMITED)
