"""The `kvpool` command. A subcommand is a module here, or a function under an entry point."""

import logging
import pkgutil
import sys
from importlib import import_module

import typer

from kvpool import plugins
from kvpool.errors import ConfigError, KVPoolError


def main() -> None:
    """Exits with 0 on success, 1 when the work failed, and 2 for bad arguments or settings."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    app = typer.Typer(
        help="A KV-cache pool for vLLM and vllm-ascend.",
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
