"""Finds the namespaces of the model that a user means, among the pool's records."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import PurePath
from typing import Any

from kvpool.errors import ConfigError, KVPoolError, StoreError, UnsupportedError
from kvpool.keys import KEY_FORMAT, Key
from kvpool.namespace import Namespace
from kvpool.namespace.peers import PeerDirectory, PeerNamespace, PoolView
from kvpool.namespace.registry import KEYS, NamespaceRecord, read_slots
from kvpool.namespace.verdicts import PromptKind
from kvpool.store import Store
from kvpool.tools.namespaces import matching, title

_PEEK_KEYS = 2**12


class NoRecordError(KVPoolError):
    """The pool has no record of the model, so its keys cannot be made."""


class PeekingStore:
    """Stands in for a store in a search. A node server does not count its lookups as traffic, or as use."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.problems: set[str] = set()
        """Why a tier could not be asked."""

    @property
    def tiers(self) -> Sequence[str]:
        return self._store.tiers

    def exists(self, keys: Sequence[Key]) -> bytes:
        return b"".join(self._peek(keys[at : at + _PEEK_KEYS]) for at in range(0, len(keys), _PEEK_KEYS))

    def present(self, keys: Sequence[Key]) -> list[Key]:
        return list(compress(keys, self.exists(keys)))

    def _peek(self, keys: Sequence[Key]) -> bytes:
        try:
            answer = self._store.call("peek", {"keys": b"".join(keys)})
        except UnsupportedError:
            return self._store.exists(keys)
        self.problems.update(filter(None, [answer["problem"]]))
        return bytes(answer["found"])


@dataclass(frozen=True)
class PooledModel:
    """One model's namespaces in a pool."""

    store: Store
    peeking: PeekingStore
    records: list[NamespaceRecord]
    """Those in which a prompt can be named, the latest first."""
    all_records: list[NamespaceRecord]

    @property
    def name(self) -> str:
        return self.records[0].model

    @cached_property
    def in_use(self) -> set[str]:
        """The namespaces of several that this node's running engines have used, where a store can tell."""
        if len(self.records) > 1:
            with suppress(StoreError):
                namespaces: dict[str, Any] = self.store.status().get("namespaces") or {}
                return {record.id for record in self.records if namespaces.get(record.id, {}).get("clients")}
        return set()

    @property
    def families(self) -> list[list[NamespaceRecord]]:
        """The model's namespaces with all that their engines may read, in groups that read each other."""
        groups = {tuple(each.id for each in self.all_records if _are_kin(own, each)) for own in self.records}
        widest = [ids for ids in sorted(groups) if not any(set(ids) < set(other) for other in groups)]
        return [[record for record in self.all_records if record.id in ids] for ids in widest]

    @property
    def warnings(self) -> list[str]:
        previous = {record.previous for record in self.records}
        return [
            *(f"The node server could not see everything: {each}" for each in sorted(self.peeking.problems)),
            *(
                f"What kvpool 0.1.0 stored in {title(old)} cannot be named. `kvpool clear {old.id}` drops it."
                for old in self.all_records
                if old.id in previous
            ),
        ]

    def peers_of(self, record: NamespaceRecord) -> list[PeerNamespace]:
        """Returns the other namespaces from which an engine of this one would load plain text."""
        namespace = Namespace(record.facts, record.model, record.sharing, plain_model=record.plain_model)
        directory = PeerDirectory(self.store, namespace)
        directory.adopt(PoolView(self.all_records))
        pairs = {peer.pair for peer in directory.peers if peer.pair}
        verdicts = self.peeking.present([key for pair in pairs for key in pair.keys()])  # noqa: SIM118
        directory.adopt(PoolView(self.all_records, frozenset(verdicts)))
        is_direct = record.facts.get("byte_format", "").startswith("direct")
        return [
            peer
            for peer in directory.peers
            if directory.is_trusted(peer, PromptKind.TEXT) and not (is_direct and peer.translation.copies)
        ]


def find_model(store: Store, name: str | None = None, served: Sequence[str] = ()) -> PooledModel:
    """Returns the model with this name, tag or namespace id, or without a `name` the only one.

    Of several, it prefers those that have the tag of the settings, and one of an engine's `served` names.
    """
    peeking = PeekingStore(store)
    # Asking only for the slots in use spares the tiers, and works while one of them is down.
    slots = filter(None, read_slots(store, peeking.present(KEYS)).values())
    latest = {record.id: record for record in sorted(slots, key=lambda record: record.written)}
    records = [record for record in reversed(latest.values()) if record.kind == "KV"]
    if peeking.problems and not records:
        raise StoreError(f"The node server could not look for the pool's models: {min(peeking.problems)}")
    if not records:
        raise NoRecordError(
            f"No engine has recorded a model in {store.info().description}, so it has no prompt that can be "
            "named. Start an engine, and give this command its settings. After `kvpool clear MODEL` or a "
            "restart of the server, a running engine does so with its next requests."
        )
    found = records if name is None else matching(records, name) or _by_last_part(records, name)
    if not found:
        raise ConfigError(
            f"The pool has no model {name!r}. A LoRA adapter's prompts cannot be named. On record:"
            + _listed(records)
        )
    by_name = ([record for record in found if record.model == each] for each in served)
    found = next(filter(None, by_name), found)
    tag = store.opened_with.namespace
    found = [record for record in found if record.facts.get("tag", "") == tag] or found
    names = {(record.model, record.facts.get("tag")) for record in found}
    if len(names) > 1 and not any(all(_are_kin(one, each) for each in found) for one in found):
        raise ConfigError(f"The pool has several models. Choose one with --model:{_listed(found)}")
    if not (nameable := [record for record in found if record.sharing]):
        raise UnsupportedError(f"The prompts of {title(found[0])} cannot be named: {_obstacle(found[0])}.")
    return PooledModel(store, peeking, nameable, records)


def _are_kin(first: NamespaceRecord, second: NamespaceRecord) -> bool:
    """Returns whether one's engine may read the other, given a verdict."""
    if not (first.sharing and second.sharing):
        return False
    return first.sharing.family == second.sharing.family or first.is_same_plain_model(second)


def _by_last_part(records: Sequence[NamespaceRecord], name: str) -> list[NamespaceRecord]:
    return [record for record in records if PurePath(record.model).name.lower() == name.strip("/ ").lower()]


def _obstacle(record: NamespaceRecord) -> str:
    if reason := record.facts.get("private"):
        return f"its engine shares nothing, because of {reason}"
    if record.key_format != KEY_FORMAT:
        return "its engine runs kvpool 0.1.0, whose keys only vLLM can make. Upgrade it"
    return "its layout is too long for a record"


def _listed(records: Sequence[NamespaceRecord]) -> str:
    return "".join(f"\n  {title(record)}" for record in records)
