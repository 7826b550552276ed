"""What `kvpool explain` and `kvpool clear` do: find the pool's namespaces, compare them, and remove one."""

import re
from collections.abc import Container, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any, NamedTuple

from kvpool.config import Settings
from kvpool.errors import ConfigError
from kvpool.keys import NAMESPACE_BYTES
from kvpool.namespace.registry import NamespaceRecord, read_records, remove_record
from kvpool.namespace.relations import NamespacePair, compared_pair, is_predecessor, relate
from kvpool.store import Store, StoreContext, StoreInfo, open_store

EVERY_PAIR_UP_TO = 4


class ChosenNamespaces(NamedTuple):
    """The namespaces that a user has named, and what to call them in a message."""

    ids: list[str]
    title: str


@dataclass(frozen=True)
class NamespaceReport:
    """The namespaces that a store has on record, and how they differ."""

    store: StoreInfo
    records: list[NamespaceRecord]
    pairs: list[NamespacePair]

    def as_json(self) -> dict[str, Any]:
        return {
            "namespaces": [
                {"id": r.id, "model": r.model, "recorded": r.written, "facts": r.facts} for r in self.records
            ],
            "pairs": [
                {"ours": first.id, "theirs": second.id, "differences": [asdict(cause) for cause in causes]}
                for first, second, causes, _ in self.pairs
                if causes
            ],
            "shared": [
                {"ours": first.id, "theirs": second.id, "how": how}
                for first, second, causes, how in self.pairs
                if not causes
            ],
            "warnings": self.store.warnings,
        }


def open_pool(settings: Settings) -> "closing[Store]":
    """Opens the store. It starts a node server only if that has tiers, since a new one's memory is empty."""
    return closing(open_store(StoreContext(settings, start_server=bool(settings.tiers_below))))


def explain_namespaces(settings: Settings, names: Sequence[str]) -> NamespaceReport:
    """Returns a report on the named namespaces, or on all if none is named."""
    with open_pool(settings) as store:
        records = read_records(store)
        for name in names:
            if not matching(records, name):
                raise ConfigError(f"No namespace on record matches {name!r}. `kvpool explain` lists them.")
        if names:
            records = list({r.id: r for name in names for r in matching(records, name)}.values())
        return NamespaceReport(store.info(), records, _pairs(store, records))


def choose_namespaces(store: Store, name: str) -> ChosenNamespaces:
    """Returns the namespaces of the one model that `name` means, with their predecessors in format 1.

    Engines would otherwise go on hitting on those. A whole id needs no record, which may be evicted.
    """
    records = read_records(store)
    found, whole = matching(records, name), name.strip().lower()
    if re.fullmatch(f"[0-9a-f]{{{2 * NAMESPACE_BYTES}}}", whole) and not found:
        return ChosenNamespaces([whole], whole)
    older = [old for old in records if any(is_predecessor(old, each) for each in found)]
    newer = [each for each in found if each not in older]
    families = {each.sharing.family if each.sharing else each.id for each in newer}
    # vLLM's and SGLang's namespaces of one checkpoint are of two families, and share.
    is_one_checkpoint = len({each.plain_model or each.id for each in newer}) == 1
    if len(families) == 1 or is_one_checkpoint:
        return ChosenNamespaces([each.id for each in newer + older], " and ".join(map(title, newer + older)))
    problem = f"{len(found)} namespaces match" if found else "No namespace matches"
    listed = "".join(f"\n  {title(record)}" for record in found or records) or " none"
    raise ConfigError(f"{problem} {name!r}, so nothing was cleared. On record:{listed}")


def clear_namespace(store: Store, namespace_id: str) -> int:
    """Removes a namespace, its record and its verdicts from every tier. Returns how many objects it had."""
    removed = store.clear(bytes.fromhex(namespace_id))
    forget_namespaces(store, [namespace_id])
    return removed


def forget_namespaces(store: Store, ids: Sequence[str], kept: Container[str] = ()) -> None:
    """Removes the verdicts of these namespaces, and their records other than the `kept` ones."""
    records = read_records(store)
    pairs = {compared_pair(own, other) for own in records if own.id in ids for other in records}
    for pair in filter(None, pairs):
        store.remove(pair.keys())
    for each in ids:
        if each not in kept:
            remove_record(store, each)


def peers_left(store: Store, chosen: Sequence[str]) -> list[NamespaceRecord]:
    """Returns the other namespaces that the engines of the chosen ones read."""
    records = read_records(store)
    own, others = ([each for each in records if (each.id in chosen) == is_own] for is_own in (True, False))
    return [other for other in others if any(a.sharing and not relate(store, a, other).causes for a in own)]


def _pairs(store: Store, records: list[NamespaceRecord]) -> list[NamespacePair]:
    """Returns every pair of one kind among a few namespaces. Of many, it pairs each with its nearest."""
    alike = ((a, b) for a, b in combinations(records, 2) if a.kind == b.kind)
    pairs = sorted((relate(store, a, b) for a, b in alike if a.facts != b.facts), key=lambda p: len(p.causes))
    if len(records) <= EVERY_PAIR_UP_TO:
        return pairs
    nearest, seen = [], set[str]()
    for pair in pairs:
        # Two that share do not explain what keeps either from a third.
        if compared_pair(pair.first, pair.second) or not pair.causes:
            nearest.append(pair)
        elif not seen.issuperset(ids := {pair.first.id, pair.second.id}):
            seen |= ids
            nearest.append(pair)
    return nearest


def title(record: NamespaceRecord) -> str:
    tag = record.facts.get("tag")
    return f"{record.id} ({record.model}{f', tag {tag}' if tag else ''})"


def matching(records: list[NamespaceRecord], name: str) -> list[NamespaceRecord]:
    """Returns the namespaces that a user can mean by an id, the start of one, a tag or a model's name."""
    start = name.strip().lower()
    return [
        record
        for record in records
        if (len(start) >= 4 and record.id.startswith(start))
        or (name and name in (record.facts.get("tag"), record.model))
    ]
