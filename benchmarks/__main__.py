"""Runs the benchmarks, each in its own process and network, and writes their figures into the docs."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks import MODEL, page
from benchmarks.figures import RESULTS_VARIABLE
from benchmarks.race_tables import CHART
from tests.support.servers import private_network

ROOT = Path(__file__).parents[1]
RESULTS = "benchmarks/results.json"
BENCHMARKS = (
    "race",
    "local",
    "connectors",
    "long_prompts",
    "sglang",
    "stores",
    "tiers",
    "disk",
    "shared_fetch",
    "clear",
    "valkey_full",
    "s3",
    "encryption",
    "threads",
    "release",
    "no_pool",
    "declining",
    "contention",
    "index",
    "object_sizes",
    "tolerance",
    "live_estimate",
)
ORDERLY_END = "import signal; signal.signal(signal.SIGTERM, signal.default_int_handler)"
"""So that a benchmark that is told to end stops its servers."""
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)
NEED_MODEL = {"tolerance"}


def machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    name = cpu[1] if cpu else platform.machine()
    return f"{cores} cores of {name} with {memory:.0f} GiB, under vLLM {version('vllm')}"


def install_packages(name: str) -> None:
    """Installs what a benchmark needs and cannot fetch from inside its private network."""
    if name == "sglang":
        from tests.support.sglang_engine import installation  # It needs the tests' CPU platform.

        installation()


def run(name: str, race_arguments: Sequence[str] = ()) -> dict[str, Any] | None:
    """None if it failed. Its memory is the most by which the machine's available memory fell."""
    install_packages(name)
    busy = psutil.cpu_percent(1) > 40
    started, free = time.monotonic(), [psutil.virtual_memory().available]
    is_race = name == "race"  # It downloads first, and then makes its own network.
    network = nullcontext(True) if is_race else private_network()
    with tempfile.NamedTemporaryFile("r") as lines, network as private:
        if not private:
            print(
                "No private network could be made: Mooncake's clients listen on every interface.",
                file=sys.stderr,
            )
        env = os.environ | {RESULTS_VARIABLE: lines.name} | ({} if is_race else {"HF_HUB_OFFLINE": "1"})
        for users in ("KVPOOL_CONFIG", "MOONCAKE_CONFIG_PATH"):
            env.pop(users, None)
        call = f"main(arguments={[*race_arguments]!r})" if is_race else "main()"
        command = [sys.executable, "-c", f"{ORDERLY_END}; from benchmarks.{name} import main; {call}"]
        with subprocess.Popen(command, cwd=ROOT, env=env) as process:
            while process.returncode is None:
                free.append(psutil.virtual_memory().available)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
        figures = [json.loads(line) for line in lines]
    usage = {
        "machine": machine(),
        "busy": busy,
        "seconds": round(time.monotonic() - started),
        "memory": free[0] - min(free),
    }
    print(f"{name} took {usage['seconds']} s and {usage['memory'] / 2**30:.1f} GiB.", flush=True)
    return None if process.returncode else usage | {"figures": figures}


def write(results: page.Results, root: Path) -> None:
    import matplotlib  # A run that leaves the docs alone does not need it.

    from benchmarks import charts

    ordered = {name: results[name] for name in BENCHMARKS if name in results}
    (root / RESULTS).write_text(json.dumps(ordered, indent=1, ensure_ascii=False) + "\n")
    for path in (root / "README.md", root / "docs/reference/benchmarks.md"):
        path.write_text(page.render(path.read_text(), ordered))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvpool"}):
        charts.race(page.figures_of(ordered, "race")).savefig(root / CHART, metadata={"Date": None})


def parse(arguments: list[str]) -> tuple[Sequence[str], bool, list[str]]:
    """Returns the benchmarks to run, whether the docs stay as they are, and the race's arguments."""
    if arguments[:1] == ["race"] and not set(arguments[1:2]) & set(BENCHMARKS):
        from benchmarks.race.options import parse as parse_race

        race = parse_race(arguments[1:])
        return ["race"], bool(race.keep_docs or race.model or race.contenders), arguments[1:]
    more = "`python -m benchmarks race --help` has the race's other options."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=more)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--keep-docs", action="store_true", help="only print the figures")
    parser.add_argument("--trace", help="the race's agent traffic; default: made up")
    parser.add_argument(
        "--render", action="store_true", help="run none, and write the docs from results.json"
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    names = () if options.render else options.names or BENCHMARKS
    return names, options.keep_docs, [f"--trace={options.trace}"] * bool(options.trace)


def main(arguments: list[str]) -> int:
    (names, keep_docs, race_arguments), failed = parse(arguments), []
    if not names:
        write(page.read(ROOT / RESULTS), ROOT)
    if NEED_MODEL & set(names):
        from huggingface_hub import hf_hub_download

        for file in MODEL_FILES:
            hf_hub_download(MODEL, file)
    for name in names:
        print(f"\n{name}", flush=True)
        if (result := run(name, race_arguments)) is None:
            failed.append(name)
        elif not keep_docs:
            write(page.read(ROOT / RESULTS) | {name: result}, ROOT)
    if failed:
        print(f"These failed, and the docs keep their earlier figures: {', '.join(failed)}.", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
