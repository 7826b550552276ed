"""The `kvpool` command. A plug-in can add a subcommand under the entry-point group `kvpool.commands`."""

import logging
import sys
from collections.abc import Iterable
from importlib import import_module, metadata
from typing import Annotated

import typer

from kvpool.errors import ConfigError, KVPoolError
from kvpool.utils import plugins

COMMANDS = {
    **dict.fromkeys(("serve", "reload", "stop"), "serve"),
    **{name: name for name in ("master", "status", "doctor", "explain", "config")},
    **dict.fromkeys(("warm", "lookup", "prefetch", "pin", "unpin", "forget"), "prompts"),
    **{name: name for name in ("clear", "record", "simulate", "bench", "migrate")},
}
"""The module that has each command's function, in the order of `--help` and of the manual."""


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


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """Returns the command with these of kvpool's own subcommands. Only their modules are imported."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in names:
        app.command()(getattr(import_module(f"{__name__}.{COMMANDS[name]}"), name))
    return app


def main() -> None:
    """Exits with 0 on success, 1 when the work failed, and 2 for bad arguments or settings."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    app = make_app([name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS)
    for name in plugins.installed("commands"):
        app.command(name)(plugins.load("commands", name))
    try:
        app()
    except KVPoolError as error:
        print(f"kvpool: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
