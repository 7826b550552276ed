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
    *(serve.serve, serve.reload, serve.stop, master.master),
    *(status.status, doctor.doctor, explain.explain, config.config),
    *(prompts.warm, prompts.lookup, prompts.prefetch, prompts.pin, prompts.unpin, prompts.forget),
    clear.clear,
    *(record.record, simulate.simulate, bench.bench),
    migrate.migrate,
)
"""In the order of `--help` and of the manual: run, inspect, act on prompts, erase, measure and migrate."""


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvpool {metadata.version('kvpool')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A KV-cache pool for vLLM, vllm-ascend and SGLang."""


def make_app() -> typer.Typer:
    """Returns the command with kvpool's own subcommands."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in COMMANDS:
        app.command()(command)
    return app


def main() -> None:
    """Exits with 0 on success, 1 when the work failed, and 2 for bad arguments or settings."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    app = make_app()
    for name in plugins.installed("commands"):
        app.command(name)(plugins.load("commands", name))
    try:
        app()
    except KVPoolError as error:
        print(f"kvpool: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
