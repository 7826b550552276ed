"""`kvpool explain`."""

import json
import time
from typing import Annotated

import typer

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.cli.output import working
from kvpool.config import load_settings
from kvpool.namespace.diff import REMEDIES
from kvpool.namespace.registry import NamespaceRecord
from kvpool.tools.namespaces import explain_namespaces, title
from kvpool.utils.released_paths import keep_released_names

Names = Annotated[
    list[str] | None,
    typer.Argument(help="Only these namespaces: each an id, its first digits, a tag or a model's name."),
]


def explain(namespaces: Names = None, file: ConfigFile = None, as_json: AsJson = False) -> None:
    """List the pool's namespaces, and say which of them share KV and what keeps the others apart."""
    settings = load_settings(file)
    with working("Reading the pool's records"):
        report = explain_namespaces(settings, namespaces or ())
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
        return
    print(f"{settings.backend}: {report.store.description}")
    for warning in report.store.warnings:
        print(f"Warning: {warning}")
    for record in report.records:
        _describe(record)
    for first, second, causes, how in report.pairs:
        if not causes:
            print(f"\n{title(first)} and {title(second)} share. {how}")
            continue
        print(f"\n{title(first)} and {title(second)} cannot share:")
        for cause in causes:
            against = "" if cause.ours == cause.theirs else f", against {cause.theirs}"
            print(f"  {cause.fact}: {cause.ours}{against}\n    {cause.remedy}")
    if not report.records:
        print("No engine has recorded a namespace here. Check that the engines use these same settings.")
    elif not report.pairs and not namespaces:
        print("\nThere is no other namespace to compare with. An engine that is not above uses another pool.")


def _describe(record: NamespaceRecord) -> None:
    print(f"\n{title(record)}, recorded {time.strftime('%Y-%m-%d %H:%M %Z', time.localtime(record.written))}")
    for name, value in record.facts.items():
        if value:
            print(f"  {name:<17} {value}")
    if "private" in record.facts:
        print(f"  {REMEDIES['private']}")


keep_released_names(__name__)
