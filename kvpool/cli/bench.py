"""`kvpool bench`."""

import json
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.config import format_size, load_settings, parse_size
from kvpool.errors import ConfigError, UnsupportedError


def bench(
    file: ConfigFile = None,
    as_json: AsJson = False,
    shape: Annotated[
        str,
        typer.Option(
            help="llama-8b, llama-8b-tp8, deepseek-v3, window-hybrid, or all of those. In vllm-ascend's "
            "layout: ascend-llama-8b, ascend-qwen3-32b-tp8, ascend-deepseek-v3, or ascend for all three."
        ),
    ] = "llama-8b",
    block_tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Tokens per block; repeatable. Default: 64, or 128 on Ascend."),
    ] = None,
    size: Annotated[
        str, typer.Option(help="The size of the prompt's KV. The run needs six times as much memory.")
    ] = "512MiB",
    rounds: Annotated[int, typer.Option(min=1, help="How many rounds to time.")] = 9,
    device: Annotated[str, typer.Option(help="Where the cache is, such as cuda or npu:1.")] = "cpu",
    configured: Annotated[
        bool,
        typer.Option("--configured", help="Measure the configured store, if the prompt fits its free room."),
    ] = False,
    skip_blocks: Annotated[
        int, typer.Option(min=0, help="Leading blocks that each load leaves out, as if the engine had them.")
    ] = 0,
) -> None:
    """Measure saves and loads through a private local pool, beside a flat copy of the same bytes."""
    settings = load_settings(file)
    try:
        prompt_bytes = parse_size(size)
    except ValueError as error:
        raise ConfigError(f"--size: {error}") from None
    if find_spec("torch") is None:
        raise UnsupportedError("kvpool bench needs torch. Run it where the engine is installed.")
    from kvpool.tools.bench.pool import BenchCase
    from kvpool.tools.bench.report import bench_report, shapes_named

    cases = [
        BenchCase(each, tokens, prompt_bytes, rounds, device, skip_blocks)
        for each in shapes_named(shape)
        for tokens in block_tokens or [each.default_block_tokens]
    ]
    report = bench_report(settings, cases, configured)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(f"Store: {report['store']}. Cache: {report['device']}.")
        _print(report["cases"])


def _print(results: list[dict[str, Any]]) -> None:
    baseline, threads = results[0]["baseline"], results[0]["threads"]
    print(f"{threads['per_direction']} threads per direction, {threads['cores']} cores.", end=" ")
    print(f"Medians of {results[0]['rounds']} rounds, with the range of the ratio.")
    for result in results:
        size = format_size(result["bytes"])
        print(
            f"\n{result['shape']}, {result['block_tokens']}-token blocks, {result['tokens']:,} tokens, {size}"
        )
        if result["path"]:
            print(f"  by {result['path']}")
        for way, ratio in result[f"ratio_to_{baseline}"].items():
            low, high = result["spread"][way]
            server = result["server_cpu_seconds"]
            print(
                f"  {way}  {ratio:.2f} of {baseline.replace('_', ' ')} ({low:.2f} to {high:.2f})"
                f"  {result['gb_per_second'][way]:5.1f} GB/s  CPU {result['cpu_seconds'][way] * 1e3:.0f} ms"
                + (f", server {server[way] * 1e3:.1f} ms" if server else "")
            )
