"""Finds one rank's objects of a prompt, in the engine's own namespace and in those of its peers.

Each rank asks only for its own objects, and SGLang takes the shortest of the ranks' answers. Any of SGLang's
storage threads may call a `PageSearch`.
"""

import threading
import time
from collections.abc import Sequence

from kvpool.keys import ShardSuffix
from kvpool.namespace import Namespace
from kvpool.namespace.peers import PeerDirectory, PeerNamespace
from kvpool.namespace.registry import NamespacePublisher
from kvpool.namespace.verdicts import PromptKind
from kvpool.sglang.prompts import TreePrompt
from kvpool.sglang.transfers import GROUP
from kvpool.sharing.translation import PeerPrompt
from kvpool.store import Store
from kvpool.transfer.peer_prefix import PeerSearch, PooledPrefix
from kvpool.transfer.prefix import GroupRequirement, look_up


class PageSearch:
    """One rank's view of the pool from one namespace. It also keeps that namespace on record."""

    def __init__(self, store: Store, namespace: Namespace, suffixes: Sequence[ShardSuffix]) -> None:
        self.namespace, self.directory = namespace, PeerDirectory(store, namespace)
        self._store, self._requirements = store, {GROUP: GroupRequirement(suffixes)}
        self._publisher = NamespacePublisher(store, on_renewed=self._read_pool)
        self._publisher_lock = threading.Lock()
        self.keep_on_record()

    def keep_on_record(self) -> None:
        with self._publisher_lock:
            self._publisher.refresh(self.namespace, time.monotonic())

    def peers(self, prompt: TreePrompt, trust: bool | None) -> list[PeerNamespace]:
        """Returns the peers whose KV of such a prompt is trusted, or with None, has yet to be compared."""
        kind = kind_of(prompt)
        return [each for each in self.directory.peers if self.directory.is_trusted(each, kind) is trust]

    def find(self, prompt: TreePrompt, pages: range) -> PooledPrefix:
        """Returns what may be loaded of these pages."""
        keys, polled = prompt.own_keys, self.directory.keys_to_poll()
        own = look_up(
            self._store, self._requirements, pages.start, keys[pages.start : pages.stop], (), also=polled
        )
        self.directory.on_polled(own.also_present)
        return self._extend(PooledPrefix(own), prompt, pages, self.peers(prompt, True))

    def find_in(self, peer: PeerNamespace, prompt: TreePrompt, pages: range) -> PooledPrefix:
        """Returns what one peer has of these pages."""
        keys = prompt.own_keys[pages.start : pages.stop]
        own = look_up(self._store, self._requirements, pages.start, keys, ())
        return self._extend(PooledPrefix(own).emptied(), prompt, pages, [peer])

    def _extend(
        self, prefix: PooledPrefix, prompt: TreePrompt, pages: range, peers: Sequence[PeerNamespace]
    ) -> PooledPrefix:
        if not peers or prefix.found.longest(pages.start, pages.stop) == pages.stop:
            return prefix
        limits = {}
        for peer in peers:
            size = peer.translation.theirs.chunk_tokens
            theirs = prompt.chunk_keys(peer.id, size)[: pages.stop * prompt.page_tokens // size + 1]
            limits[PeerPrompt(peer.translation, theirs)] = pages.stop
        keys = prompt.own_keys[: pages.stop]
        return PeerSearch(self._store, prefix.found, keys).extend(prefix, limits)

    def _read_pool(self, _: Namespace) -> None:
        self.directory.adopt(self.directory.read())


def kind_of(prompt: TreePrompt) -> PromptKind:
    return PromptKind.ADAPTER if prompt.adapter else PromptKind.TEXT
