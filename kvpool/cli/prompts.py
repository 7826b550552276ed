"""`kvpool lookup`, `prefetch`, `pin`, `unpin`, `forget` and `warm`."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from kvpool.admin.operations import (
    ForgetPrompt,
    ListPins,
    LookUpPrompt,
    Operation,
    PinPrompt,
    PrefetchPrompt,
    Report,
    UnpinById,
    UnpinPrompt,
)
from kvpool.cli.output import working
from kvpool.cli.prompt_options import PromptOptions, with_prompt_options
from kvpool.config import format_size
from kvpool.errors import ConfigError, KVPoolError, StoreError

_FILE = typer.Argument(
    metavar="FILE",
    show_default=False,
    help="A JSON list of token ids, or with --engine text, chat messages or a request's body. `-` is "
    "standard input.",
)
PromptFile = Annotated[Path, _FILE]


@with_prompt_options
def lookup(options: PromptOptions, path: PromptFile) -> None:
    """Show how much of a prompt is pooled. That does not count as a use of it."""
    _show(options, _run(options, path, LookUpPrompt, "Looking the prompt up"), _print_hit)


@with_prompt_options
def prefetch(options: PromptOptions, path: PromptFile) -> None:
    """Bring a prompt from the tiers into memory."""
    _show(options, _run(options, path, PrefetchPrompt, "Fetching the prompt"), _print_hit)


@with_prompt_options
def pin(
    options: PromptOptions,
    path: Annotated[Path | None, _FILE] = None,
    as_list: Annotated[bool, typer.Option("--list", help="List the pins.")] = False,
) -> None:
    """Keep a prompt in memory until it is unpinned, also through restarts."""
    if bool(path) == as_list:
        raise ConfigError("Give either a prompt's file, or --list.")
    if path:
        report = _run(options, path, partial(PinPrompt, label=path.name), "Pinning the prompt")
        return _show(options, report, _print_pinned)
    with options.opened() as (pool, _):
        _show(options, pool.run(ListPins(options.tenant)), _print_pins)


@with_prompt_options
def unpin(
    options: PromptOptions,
    path: Annotated[Path | None, _FILE] = None,
    pin_id: Annotated[str | None, typer.Option("--id", help="An id from `kvpool pin --list`.")] = None,
) -> None:
    """Let a pinned prompt be evicted again."""
    if (path is None) == (pin_id is None):
        raise ConfigError("Give either a prompt's file, or --id.")
    if path:
        return _show(options, _run(options, path, UnpinPrompt, "Unpinning the prompt"), _print_unpinned)
    with options.opened() as (pool, _):
        _show(options, pool.run(UnpinById(pin_id or "")), _print_unpinned)


@with_prompt_options
def forget(
    options: PromptOptions,
    path: PromptFile,
    keep: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="TOKENS", help="Keep this many leading tokens, even if others share more."
        ),
    ] = None,
) -> None:
    """Remove a prompt from every tier, except for a start that other prompts share."""
    report = _run(options, path, partial(ForgetPrompt, keep=keep), "Removing the prompt")
    _show(options, report, partial(_print_forgotten, keep))
    if keep is None and report["kept_whole"] and report["prefix_tokens"]:
        raise KVPoolError(
            "The prompt is still pooled: all of its whole chunks may be a system prompt that others need. "
            f"To remove it and them, pass --keep {report['last_branch']}."
        )


@with_prompt_options
def warm(
    options: PromptOptions,
    folder: Annotated[Path, typer.Argument(help="Each file in it and below it is a document.")],
    pins: Annotated[bool, typer.Option("--pin", help="Pin each document too.")] = False,
    parallel: Annotated[int, typer.Option(min=1, max=256, help="How many documents to send at once.")] = 8,
) -> None:
    """Compute a folder of documents on an engine, and confirm that they are pooled."""
    from kvpool.admin.warm import FolderWarmer, documents_in

    if options.engine is None:
        raise ConfigError("Pass --engine URL: the address of the vLLM server that computes the documents.")
    paths, console = documents_in(folder), Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    with options.opened() as (pool, source), bar:
        task = bar.add_task("Warming", total=len(paths))
        report = FolderWarmer(pool, source, pins).run(folder, paths, parallel, partial(bar.advance, task))
    _show(options, report, _print_warmed)
    if report["failed"] or not report["pooled"]:
        raise typer.Exit(1)


def _run(options: PromptOptions, path: Path, operation: Callable[..., Operation], doing: str) -> Report:
    with options.opened() as (pool, source):
        prompt = source.read(path)
        with working(doing):
            return pool.run(operation(*source.fields_of(prompt)))


def _show(options: PromptOptions, report: Report, print_text: Callable[[Report], None]) -> None:
    if options.as_json:
        print(json.dumps(report, indent=2))
    else:
        print_text(report)
        for warning in report.get("warnings", ()):
            print(f"Warning: {warning}", file=sys.stderr)
    if problem := report.get("not_saved"):
        raise StoreError(f"That holds now, but may not after a restart: {problem}. Set local.state_dir.")
    if problem := report.get("problem"):
        raise StoreError(problem)


def _print_hit(report: Report) -> None:
    places = ", ".join(f"{count:,} in {tier}" for tier, count in report["tokens_by_tier"].items() if count)
    whose = f" for {report['model']}" if report["model"] is not None else ""
    print(
        f"{report['tokens']:,} of {report['prompt_tokens']:,} tokens are pooled{whose}"
        f"{places and ': '}{places}."
    )
    if report["too_short"] and not report["tokens"]:
        print(f"The prompt is too short: the pool keeps whole chunks of {report['chunk_tokens']} tokens.")
    elif report["prefix_tokens"] > report["tokens"]:
        print(f"A longer prompt that starts with it would load {report['prefix_tokens']:,}.")
    elif report["pooled"]:
        print(f"That is all it can be: the pool keeps whole chunks of {report['chunk_tokens']} tokens.")
    for other in report["namespaces"] if len(report["namespaces"]) > 1 else ():
        print(f"  An engine of namespace {other['namespace']} would load {other['tokens']:,}.")


def _print_pinned(report: Report) -> None:
    print(f"Pinned as {report['id']}. {_use(report)}")
    _print_hit(report)
    if not report["pooled"]:
        print("The rest is pinned as soon as an engine computes it.")


def _print_unpinned(report: Report) -> None:
    missing = "That prompt was not pinned. `kvpool pin --list` shows those that are."
    print(f"Unpinned {report['id']}. {_use(report)}" if report["was_pinned"] else missing)


def _print_pins(report: Report) -> None:
    table = Table("id", "file", "model", "tenant", "tokens", "in memory", "pinned", box=None, pad_edge=False)
    for each in report["pins"]:
        held = f"{format_size(each['bytes_in_memory'])} of {format_size(each['bytes'])}"
        cells = (
            *(each["id"], each["label"], each["model"], each["tenant"] or "none", f"{each['tokens']:,}"),
            "over the budget" if each["over_budget"] else held,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each["pinned_at"])),
        )
        table.add_row(*(Text(_printable(cell)) for cell in cells))
    if report["pins"]:
        Console(width=1000).print(table)  # No id or name is cut short to fit a terminal.
    retained = f" That includes {report['retained']:,} that requests asked for." if report["retained"] else ""
    print(_use(report) + retained)


def _print_forgotten(keep: int | None, report: Report) -> None:
    removed, kept = max(report["tokens_before"] - report["prefix_tokens"], 0), report["kept_tokens"]
    more = f", and {count:,} that continued it" if (count := report["continuation_tokens"]) else ""
    if report["tokens_before"] or more:
        print(f"Removed {removed:,} tokens of the prompt{more}, from {' and '.join(report['tiers'])}.")
    else:
        print("An engine would have loaded none of the prompt. Any pieces of it are removed.")
    if report["was_pinned"]:
        print("It is no longer pinned.")
    if kept and keep is None:
        print(f"Its first {kept:,} tokens stay, since other prompts or pins start with them.")
    for tier in report["unlisted_tiers"]:
        print(f"The {tier} store lists no keys, so prompts that only it has were neither spared nor removed.")


def _print_warmed(report: Report) -> None:
    for each in report["documents"]:
        pooled = f"{each['tokens']:,} of {each['prompt_tokens']:,} tokens{', pinned' * bool(each['pin'])}"
        print(_printable(f"{each['outcome']:<10}  {each['file']}: {each['cause'] or pooled}"))
    count = len(report["documents"])
    print(f"{report['pooled']:,} of {count:,} documents are pooled, with {report['tokens']:,} tokens.")


def _use(report: Report) -> str:
    return f"Pins take {format_size(report['pinned_bytes'])} of a budget of {format_size(report['budget'])}."


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
