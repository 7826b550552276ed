"""Says of two recorded namespaces whether they share, and if not, what keeps them apart."""

from typing import NamedTuple

from kvpool.namespace.diff import FactDifference, differences
from kvpool.namespace.namespace import code_facts, family_facts
from kvpool.namespace.peers import pair_of, pair_of_engines
from kvpool.namespace.registry import NamespaceRecord
from kvpool.namespace.verdicts import ComparedPair, read_verdicts
from kvpool.store import Store

_KEPT_FROM_FORMAT_1 = ("tag", "vllm", "weights", "model_config", "dtype", "quantization", "kv_cache_dtype")
_NOT_COMPARED = (
    "Their code differs, and their KV has not been compared yet. That happens when one first meets a prefix "
    "that the other has stored, unless their pages are packed."
)
_FORMAT_REMEDY = "An engine reads format 1 only as it would have stored that itself. Upgrade kvpool on both."


class NamespacePair(NamedTuple):
    """Two namespaces, with the facts that keep them from sharing, or else how they share."""

    first: NamespaceRecord
    second: NamespaceRecord
    causes: list[FactDifference]
    how: str = ""


def relate(store: Store, first: NamespaceRecord, second: NamespaceRecord) -> NamespacePair:
    if first.key_format != second.key_format:
        if first.id == second.previous or second.id == first.previous:
            return NamespacePair(
                first, second, [], "The engines of format 2 read what was stored in format 1."
            )
        cause = FactDifference("format", str(first.key_format), str(second.key_format), _FORMAT_REMEDY)
        kept = ({name: each.facts.get(name, "") for name in _KEPT_FROM_FORMAT_1} for each in (first, second))
        return NamespacePair(first, second, [*differences(*kept), cause])
    if not (first.sharing and second.sharing):
        return NamespacePair(first, second, differences(first.facts, second.facts))
    if first.sharing.family != second.sharing.family and not first.is_same_plain_model(second):
        return NamespacePair(
            first, second, differences(family_facts(first.facts), family_facts(second.facts))
        )
    if first.facts.get("byte_format", "").startswith("direct"):  # It neither compares nor translates.
        return NamespacePair(first, second, differences(first.facts, second.facts))
    if (pair := compared_pair(first, second)) is None:
        return NamespacePair(first, second, [], "They only cut their objects differently.")
    verdicts = read_verdicts(store, pair)
    mismatches = [each for each in verdicts if not each.is_match]
    findings = " ".join(f"{each.words}." for each in mismatches or verdicts)
    if verdicts and not mismatches:
        return NamespacePair(first, second, [], f"Their KV has been compared. {findings}")
    if mismatches:
        cause = FactDifference(
            "comparison", "mismatch", "mismatch", f"Their KV has been compared, and differs. {findings}"
        )
    else:
        cause = FactDifference("comparison", "none yet", "none yet", _NOT_COMPARED)
    return NamespacePair(
        first, second, [cause, *differences(code_facts(first.facts), code_facts(second.facts))]
    )


def compared_pair(first: NamespaceRecord, second: NamespaceRecord) -> ComparedPair | None:
    """Returns the pair whose verdicts decide whether these two share, if their code alone differs."""
    if first.sharing and second.sharing and first.sharing.family == second.sharing.family:
        return pair_of(first.sharing.family, first.sharing.code, second.sharing.code)
    return pair_of_engines(first, second)


def is_predecessor(old: NamespaceRecord, new: NamespaceRecord) -> bool:
    """Returns whether an engine of the namespace `new` may read the format 1 of `old`."""
    if old.kind != "KV" or old.key_format != 1 or new.sharing is None:
        return False
    return all(old.facts.get(name) == new.facts.get(name) for name in _KEPT_FROM_FORMAT_1)
