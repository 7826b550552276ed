"""The options that subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path | None, typer.Option("--config", "-c", help="The YAML settings file. Default: $KVPOOL_CONFIG.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
