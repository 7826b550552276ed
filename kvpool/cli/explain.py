import json
import time
from dataclasses import asdict
from itertools import combinations
from typing import Annotated, Any

import typer

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.cli.output import matching, open_pool, title, working
from kvpool.config import load_settings
from kvpool.errors import ConfigError
from kvpool.namespace.diff import REMEDIES, FactDifference, differences
from kvpool.namespace.registry import NamespaceRecord, read_records

Names = Annotated[
    list[str] | None,
    typer.Argument(help="Only these namespaces: each an id, its first digits, a tag or a model's name."),
]
Pair = tuple[NamespaceRecord, NamespaceRecord, list[FactDifference]]

EVERY_PAIR_UP_TO = 4


def explain(namespaces: Names = None, file: ConfigFile = None, as_json: AsJson = False) -> None:
    """List the namespaces seen in the pool, and exactly what keeps them apart."""
    settings = load_settings(file)
    with working("Reading the pool's records"), open_pool(settings) as store:
        records = read_records(store)
        info = store.info()
    if namespaces:
        for name in namespaces:
            if not matching(records, name):
                raise ConfigError(f"No namespace on record matches {name!r}. `kvpool explain` lists them.")
        records = list({r.id: r for name in namespaces for r in matching(records, name)}.values())
    pairs = _pairs(records)
    if as_json:
        print(json.dumps(_as_data(records, pairs) | {"warnings": info.warnings}, indent=2))
        return
    print(f"{settings.backend}: {info.description}")
    for warning in info.warnings:
        print(f"Warning: {warning}")
    for record in records:
        _describe(record)
    for first, second, causes in pairs:
        print(f"\n{title(first)} and {title(second)} cannot share:")
        for cause in causes:
            print(f"  {cause.fact}: {cause.ours}, against {cause.theirs}\n    {cause.remedy}")
    if not records:
        print("No engine has recorded a namespace here. Check that the engines use these same settings.")
    elif not pairs and not namespaces:
        print("\nThere is no other namespace to compare with. An engine that is not above uses another pool.")


def _pairs(records: list[NamespaceRecord]) -> list[Pair]:
    """Every pair of one kind among a few namespaces. Of many, each one and its nearest."""
    alike = ((a, b) for a, b in combinations(records, 2) if a.kind == b.kind)
    pairs = [(a, b, differences(a.facts, b.facts)) for a, b in alike if a.facts != b.facts]
    pairs.sort(key=lambda pair: len(pair[2]))
    if len(records) <= EVERY_PAIR_UP_TO:
        return pairs
    nearest, seen = [], set[str]()
    for pair in pairs:
        if not seen.issuperset(ids := {pair[0].id, pair[1].id}):
            seen |= ids
            nearest.append(pair)
    return nearest


def _describe(record: NamespaceRecord) -> None:
    print(f"\n{title(record)}, recorded {time.strftime('%Y-%m-%d %H:%M %Z', time.localtime(record.written))}")
    for name, value in record.facts.items():
        if value:
            print(f"  {name:<17} {value}")
    if "private" in record.facts:
        print(f"  {REMEDIES['private']}")


def _as_data(records: list[NamespaceRecord], pairs: list[Pair]) -> dict[str, Any]:
    return {
        "namespaces": [
            {"id": r.id, "model": r.model, "recorded": r.written, "facts": r.facts} for r in records
        ],
        "pairs": [
            {"ours": first.id, "theirs": second.id, "differences": [asdict(cause) for cause in causes]}
            for first, second, causes in pairs
        ],
    }
