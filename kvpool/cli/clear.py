import json
import re
import sys
from typing import Annotated

import typer

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.cli.output import matching, open_pool, title, working
from kvpool.config import load_settings
from kvpool.errors import ConfigError, KVPoolError
from kvpool.keys import NAMESPACE_BYTES
from kvpool.namespace.registry import NamespaceRecord, read_records, remove_record

Name = Annotated[
    str, typer.Argument(help="An id from `kvpool explain`, its first digits, a tag or a model's name.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def clear(namespace: Name, file: ConfigFile = None, yes: Yes = False, as_json: AsJson = False) -> None:
    """Drop one namespace, on every tier. It asks first."""
    settings = load_settings(file)
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError("Nothing was cleared: there is no terminal to ask on. Pass --yes to go ahead.")
    with open_pool(settings) as store:
        with working("Reading the pool's records"):
            chosen, name = _choose(read_records(store), namespace)
        if not yes:
            print(f"Drop {name} from {store.info().description}? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise KVPoolError("Nothing was cleared.")
        with working(f"Clearing {name}"):
            removed = store.clear(bytes.fromhex(chosen))
            remove_record(store, chosen)
        tiers = list(store.tiers)
    if as_json:
        print(json.dumps({"namespace": chosen, "removed": removed, "tiers": tiers}))
    else:
        print(f"Removed {removed:,} objects of {name} from {', '.join(tiers)}.")


def _choose(records: list[NamespaceRecord], name: str) -> tuple[str, str]:
    """The id, and what to call it. A whole id needs no record, since that may have been evicted."""
    found, whole = matching(records, name), name.strip().lower()
    if re.fullmatch(f"[0-9a-f]{{{2 * NAMESPACE_BYTES}}}", whole) and not found:
        return whole, whole
    if len(found) == 1:
        return found[0].id, title(found[0])
    problem = f"{len(found)} namespaces match" if found else "No namespace matches"
    listed = "".join(f"\n  {title(record)}" for record in found or records) or " none"
    raise ConfigError(f"{problem} {name!r}, so nothing was cleared. On record:{listed}")
