"""`kvpool clear`."""

import json
import sys
from typing import Annotated

import typer

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.cli.output import working
from kvpool.config import load_settings
from kvpool.errors import ConfigError, KVPoolError
from kvpool.tools.namespaces import choose_namespaces, clear_namespace, open_pool, peers_left, title

Name = Annotated[
    str, typer.Argument(help="An id from `kvpool explain`, its first digits, a tag or a model's name.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def clear(namespace: Name, file: ConfigFile = None, yes: Yes = False, as_json: AsJson = False) -> None:
    """Drop a namespace on every tier, or those of one model that share. It asks first."""
    settings = load_settings(file)
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError("Nothing was cleared: there is no terminal to ask on. Pass --yes to go ahead.")
    with open_pool(settings) as store:
        with working("Reading the pool's records"):
            chosen, name = choose_namespaces(store, namespace)
        if not yes:
            print(f"Drop {name} from {store.info().description}? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise KVPoolError("Nothing was cleared.")
        with working(f"Clearing {name}"):
            peers = peers_left(store, chosen)
            removed = sum(clear_namespace(store, each) for each in chosen)
        tiers = list(store.tiers)
    if as_json:
        more = {"namespaces": chosen if len(chosen) > 1 else [], "peers": [each.id for each in peers]}
        report = {"namespace": chosen[0], "removed": removed, "tiers": tiers}
        print(json.dumps(report | {name: ids for name, ids in more.items() if ids}))
    else:
        print(f"Removed {removed:,} objects of {name} from {', '.join(tiers)}.")
        for peer in peers:
            print(f"Its engines still hit on {title(peer)}. Give the model's name to clear all that share.")
