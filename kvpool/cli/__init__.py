"""The `kvpool` command. A plug-in can add a subcommand under the entry-point group `kvpool.commands`."""

import logging
import sys
from importlib import metadata
from typing import Annotated

import typer

from kvpool.cli import (
    bench,
    clear,
    config,
    doctor,
    explain,
    master,
    migrate,
    prompts,
    record,
    serve,
    simulate,
    status,
)
from kvpool.errors import ConfigError, KVPoolError
from kvpool.utils import plugins

COMMANDS = (
    bench.bench,
    clear.clear,
    config.config,
    doctor.doctor,
    explain.explain,
    master.master,
    migrate.migrate,
    record.record,
    serve.reload,
    serve.serve,
    simulate.simulate,
    status.status,
    serve.stop,
    prompts.lookup,
    prompts.prefetch,
    prompts.pin,
    prompts.unpin,
    prompts.forget,
    prompts.warm,
)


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
    for command in COMMANDS:
        app.command()(command)
    for name in plugins.installed("commands"):
        app.command(name)(plugins.load("commands", name))
    try:
        app()
    except KVPoolError as error:
        print(f"kvpool: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
