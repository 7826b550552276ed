"""Finds a namespace's peers: the other namespaces in the pool whose objects it may be able to read.

They are the rest of its family, the other engine's of its plain model, and its own predecessor in format 1.
The pool's records say which exist. Any thread may call a `PeerDirectory`, which only ever replaces its view
as a whole.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvpool.errors import StoreError
from kvpool.keys import Key
from kvpool.namespace.namespace import Namespace, digest
from kvpool.namespace.registry import NamespaceRecord, next_arrival, read_slots
from kvpool.namespace.verdicts import ComparedPair, PromptKind
from kvpool.sharing.stored_layout import StoredLayout
from kvpool.sharing.translation import LayoutTranslation
from kvpool.store import Store, get_bytes

POLL_SECONDS = 0.25
"""With tiers, lookups ask for news at most this often, since a hit in memory then waits for the tiers."""


class PeerNamespace(NamedTuple):
    """Another namespace with this model's KV."""

    id: bytes
    translation: LayoutTranslation
    pair: ComparedPair | None
    """None if the same code has computed its KV, so that no comparison is needed."""


@dataclass(frozen=True)
class PoolView:
    """What the pool has on record, as far as it concerns one namespace."""

    records: Sequence[NamespaceRecord] = ()
    verdicts: frozenset[Key] = frozenset()
    news: Sequence[Key] | None = None
    """The keys that would appear with a new peer. None until the pool has been read."""


class PeerDirectory:
    """The peers of one namespace in format 2, and the verdicts on them."""

    def __init__(self, store: Store, namespace: Namespace) -> None:
        assert namespace.sharing is not None
        self.namespace, self._store, self._sharing = namespace, store, namespace.sharing
        self.family = namespace.sharing.family
        self._record = NamespaceRecord.of(namespace)
        self._own_verdicts: frozenset[Key] = frozenset()
        self._translations: dict[StoredLayout, LayoutTranslation | None] = {}
        self._polled = -math.inf
        self.adopt(PoolView())

    def adopt(self, view: PoolView) -> None:
        peers = self._peers_in(view)
        # The peers are set first: whoever finds a namespace on record then sees whether it is one.
        self.peers, self._verdict_keys, self._view = peers, _verdict_keys(peers), view

    def is_on_record(self, namespace: str) -> bool:
        return any(record.id == namespace for record in self._view.records)

    def read(self) -> PoolView:
        """Returns what the pool has on record now. Reading it also keeps it from eviction."""
        if "private" in self.namespace.facts:
            return PoolView(news=())
        # The mark is read first, so that none which follows it can be missed.
        news, slots = [next_arrival(self._store, self._sharing.family)], read_slots(self._store)
        if previous := self.namespace.previous:  # A released engine leaves no mark.
            news.append(
                next((key for key in NamespaceRecord.of(previous.namespace).keys if key not in slots), None)
            )
        records = list(filter(None, slots.values()))
        keys = _verdict_keys(self._peers_in(PoolView(records)))
        return PoolView(
            records, frozenset(get_bytes(self._store, keys) if keys else ()), list(filter(None, news))
        )

    def keys_to_poll(self) -> list[Key]:
        """Returns the keys whose presence would be news, if a lookup is due to ask for them too."""
        view, now = self._view, time.monotonic()
        if len(self._store.tiers) > 1 and now < self._polled + POLL_SECONDS:
            return []
        self._polled = now
        verdicts = [key for key in self._verdict_keys if key not in view.verdicts]
        return [*(view.news or ()), *verdicts] if self._store.moves_objects else verdicts

    def on_polled(self, present: Sequence[Key]) -> None:
        """Takes in those of the polled keys that the store has, and reads the pool if it has to."""
        view = self._view
        if self._store.moves_objects and (view.news is None or any(key in view.news for key in present)):
            with suppress(StoreError):
                self.adopt(self.read())
        elif present:
            self.adopt(replace(view, verdicts=view.verdicts.union(present)))

    def is_trusted(self, peer: PeerNamespace, kind: PromptKind) -> bool | None:
        """Returns whether a peer's KV of such prompts means what ours does. None until they are compared."""
        return peer.pair.is_match(kind, self._view.verdicts | self._own_verdicts) if peer.pair else True

    def note_verdict(self, pair: ComparedPair, kind: PromptKind, is_match: bool) -> None:
        """Remembers this engine's own verdict, whether or not the pool takes it."""
        self._own_verdicts |= {pair.key(kind, is_match)}

    def _peers_in(self, view: PoolView) -> list[PeerNamespace]:
        """Returns the peers, those first that cost least to read."""
        own, previous = self._sharing, self.namespace.previous
        records = {record.id: record for record in view.records}
        found: list[tuple[bytes, StoredLayout, ComparedPair | None]] = []
        for _, record in sorted(records.items()):
            if (other := record.sharing) and other.family == own.family and other != own:
                found.append((other.namespace_id, other.layout, pair_of(own.family, own.code, other.code)))
            elif other and (pair := pair_of_engines(self._record, record)):
                found.append((other.namespace_id, other.layout, pair))
        # A released engine whose scheduler cannot move objects has left no record.
        if previous and (previous.namespace.id.hex() in records or not self._store.moves_objects):
            found.append((previous.namespace.id, previous.layout, None))
        peers = [
            PeerNamespace(name, t, pair) for name, layout, pair in found if (t := self._translate(layout))
        ]
        return sorted(peers, key=lambda peer: peer.translation.copies)

    def _translate(self, layout: StoredLayout) -> LayoutTranslation | None:
        if layout not in self._translations:
            self._translations[layout] = LayoutTranslation.between(self._sharing.layout, layout)
        return self._translations[layout]


def pair_of(family: str, code: str, other_code: str) -> ComparedPair | None:
    """Returns the pair to compare, or None if the code is the same."""
    return None if code == other_code else ComparedPair(family, frozenset({code, other_code}))


def pair_of_engines(first: NamespaceRecord, second: NamespaceRecord) -> ComparedPair | None:
    """Returns the pair to compare if these are two engines' namespaces of one plain model."""
    if not (first.sharing and second.sharing and first.is_same_plain_model(second)):
        return None
    codes = frozenset(digest([each.family, each.code]) for each in (first.sharing, second.sharing))
    return ComparedPair(str(first.plain_model), codes)


def _verdict_keys(peers: Sequence[PeerNamespace]) -> list[Key]:
    return [key for pair in dict.fromkeys(peer.pair for peer in peers) if pair for key in pair.keys()]  # noqa: SIM118
