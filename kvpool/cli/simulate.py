"""`kvpool simulate`."""

import json
import re
import sys
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.config import load_settings, parse_size
from kvpool.errors import ConfigError
from kvpool.tools.simulate import model_size
from kvpool.tools.simulate.replay import behind_engine
from kvpool.tools.simulate.report import simulation_report, sweep
from kvpool.tools.simulate.trace import read_trace

_TOKENS = re.compile(r"(\d{1,18}(?:\.\d+)?(?:e\d{1,2})?)\s*([kmgb]?)", re.IGNORECASE | re.ASCII)
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_BAR_WIDTH = 24


def simulate(
    trace: Annotated[Path, typer.Argument(help="A trace from `record`, or in Mooncake's format.")],
    capacity_tokens: Annotated[
        list[str] | None,
        typer.Option(
            help="A size in tokens, such as 3M. Repeat it, or list several. Default: a range of sizes."
        ),
    ] = None,
    capacity: Annotated[
        list[str] | None,
        typer.Option(help="A size such as 64GiB. Needs a recorded trace, --model or --bytes-per-token."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A directory, config.json or hub name, which gives the bytes per token."),
    ] = None,
    element_bytes: Annotated[
        int, typer.Option(min=1, max=8, help="The bytes of one value in the cache: 1 for FP8.")
    ] = 2,
    bytes_per_token: Annotated[
        int | None, typer.Option(min=1, max=2**40, help="The bytes of one token's KV, in place of --model.")
    ] = None,
    block_tokens: Annotated[
        int, typer.Option(min=1, max=2**24, help="Tokens per hash id, unless the trace says.")
    ] = 512,
    plot: Annotated[Path | None, typer.Option(help="Draw the curves into this PNG, SVG or PDF.")] = None,
    file: ConfigFile = None,
    as_json: AsJson = False,
    engine_tokens: Annotated[
        str | None, typer.Option(help="Put an engine's own cache of so many tokens in front of the pool.")
    ] = None,
) -> None:
    """Replay a trace through the real eviction policy, beside LRU and a pool without a limit."""
    if file:
        load_settings(file)  # No setting changes the policy, but a bad file is still an error.
    if plot and not find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: pip install matplotlib.")
    if model and not bytes_per_token:
        bytes_per_token = model_size.bytes_per_token(model, element_bytes)
    sizes = [_tokens(item) for text in capacity_tokens or () for item in _split(text)]
    engine = _tokens(engine_tokens, "--engine-tokens") if engine_tokens is not None else None

    requests = read_trace(trace, block_tokens)
    if engine:
        requests = behind_engine(requests, engine)
    bytes_per_token = bytes_per_token or requests.bytes_per_token
    sizes += [_tokens_in(item, bytes_per_token) for text in capacity or () for item in _split(text)]
    for warning in requests.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    console = Console(stderr=True)
    sizes = sorted(set(sizes or sweep(requests)))
    tracked = track(sizes, "Replaying", console=console, transient=True, disable=not console.is_terminal)
    report = simulation_report(requests, tracked, bytes_per_token)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if plot:
        _draw(report, plot)


def _split(text: str) -> list[str]:
    """Splits a list at its commas, unless they all separate thousands."""
    return [text.replace(",", "")] if re.fullmatch(r"\d{1,3}(,\d{3})+", text.strip()) else text.split(",")


def _tokens(text: str, option: str = "--capacity-tokens") -> int:
    match = _TOKENS.fullmatch(text.strip().replace("_", ""))
    tokens = Decimal(match[1]) * _SCALES[match[2].lower()] if match else 0
    if not 1 <= tokens <= 2**56 or tokens % 1:
        raise ConfigError(f"{option}: {text!r} is not a number of tokens, such as 500000 or 3M.")
    return int(tokens)


def _tokens_in(text: str, bytes_per_token: int | None) -> int:
    if not bytes_per_token:
        raise ConfigError("--capacity is in bytes, so it needs --model or --bytes-per-token.")
    try:
        return min(parse_size(text) // bytes_per_token, 2**56)
    except ValueError as error:
        raise ConfigError(f"--capacity: {error}.") from None


def _print(report: dict[str, Any]) -> None:
    most = report["unlimited_hit_rate"]
    print(f"{report['requests']:,} requests, {report['input_tokens']:,} input tokens")
    columns = {"Hit rate": "hit_rate", "LRU": "lru_hit_rate"}
    if own := report["engine_hit_rate"]:
        print(f"The engine's own cache hits {own:.3f} of them. Only Total counts those tokens.")
        columns = {"Total": "total_hit_rate"} | columns
    sized = ["GiB"] if report["bytes_per_token"] else []
    numbers = [Column(name, justify="right") for name in ("Tokens", *sized, *columns, "Unlimited")]
    table = Table(*numbers, "Share of unlimited", box=None)
    for point in report["points"]:
        table.add_row(
            f"{point['capacity_tokens']:,}",
            *(f"{point['capacity_gib']:,.1f}" for _ in sized),
            *(f"{rate:.3f}" for rate in (*(point[field] for field in columns.values()), most)),
            ("#" * round(_BAR_WIDTH * point["hit_rate"] / (most or 1))).ljust(_BAR_WIDTH, "."),
        )
    Console().print(table)


def _draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    unit, field = ("GiB", "capacity_gib") if report["bytes_per_token"] else ("tokens", "capacity_tokens")
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    sizes = [point[field] for point in report["points"]]
    for label, rate in (("kvpool", "hit_rate"), ("LRU", "lru_hit_rate")):
        axes.plot(sizes, [point[rate] for point in report["points"]], marker="o", label=label)
    axes.axhline(report["unlimited_hit_rate"], color="grey", linestyle="--", label="Unlimited")
    axes.set(xscale="log", xlabel=f"Capacity, {unit}", ylabel="Hit rate", ylim=(0, None))
    axes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"--plot: cannot write {path}: {error}.") from None
