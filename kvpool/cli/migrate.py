"""`kvpool migrate`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
import yaml

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.config import load_settings
from kvpool.tools.lmcache import LMCacheMigration, read_lmcache

Source = Annotated[
    Path | None, typer.Argument(metavar="[FILE]", help="LMCache's YAML. Default: $LMCACHE_CONFIG_FILE.")
]
Ranks = Annotated[
    int, typer.Option(min=1, max=1024, help="The ranks on a node. LMCache's sizes are per rank.")
]


def migrate(
    source: Source = None, ranks: Ranks = 1, file: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Print kvpool's settings for LMCache's file and LMCACHE_* variables, and name what has no equal."""
    if file:
        load_settings(file)  # No setting changes the result, but a bad file is still an error.
    migration = LMCacheMigration(read_lmcache(source), ranks)
    if as_json:
        print(json.dumps({"settings": migration.settings, "notes": migration.notes}, indent=2))
        return
    comments = "".join(f"# {note}\n" for note in migration.notes)
    print(comments + yaml.safe_dump(migration.settings, sort_keys=False), end="")
    if not sys.stdout.isatty():  # The output goes to a file, which its user may never open.
        print(comments, end="", file=sys.stderr)
