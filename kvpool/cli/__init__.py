"""The `kvpool` command. A subcommand is a module here, or a function under an entry point."""

import logging
import pkgutil
import sys
from importlib import import_module, metadata
from typing import Annotated

import typer

from kvpool import plugins
from kvpool.errors import ConfigError, KVPoolError


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvpool {metadata.version('kvpool')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A KV-cache pool for vLLM and vllm-ascend."""


def main() -> None:
    """Exits with 0 on success, 1 when the work failed, and 2 for bad arguments or settings."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            app.command(module.name)(getattr(import_module(f"{__name__}.{module.name}"), module.name))
    for name in plugins.installed("commands"):
        app.command(name)(plugins.load("commands", name))
    try:
        app()
    except KVPoolError as error:
        print(f"kvpool: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
