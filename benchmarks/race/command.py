"""Runs the race: every contender of each platform once a round, in rotating order."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from http.client import HTTPException
from pathlib import Path

from benchmarks import race_tables
from benchmarks.figures import Figure, in_turns, note, require
from benchmarks.race import traffic
from benchmarks.race.contenders import CONTENDERS, KVPOOL, NONE, Venue, contenders_on
from benchmarks.race.heat import Outcome, run_heat
from benchmarks.race.options import parse
from benchmarks.race.platforms import Platform
from benchmarks.race.scores import score
from benchmarks.serving import ServerError
from kvpool.config import format_size
from tests.support.servers import private_network

FAILURES = (ServerError, OSError, HTTPException, RuntimeError, AssertionError, subprocess.SubprocessError)
"""What a server that does not start, or dies, raises in the code that runs it."""


def main(small: bool = False, arguments: Sequence[str] = ()) -> list[Figure]:
    options = parse(["--rounds=1"] * small + [*arguments], small)
    logs, figures, broken = Path(tempfile.mkdtemp(prefix="kvpool-race-")), [], False
    print(f"The servers' logs go to {logs}.", file=sys.stderr)
    source = f"come from `{options.trace.name}`" if options.trace else "are made up"
    for platform in options.platforms:
        names = [name for name in contenders_on(platform) if name in (options.contenders or CONTENDERS)]
        workloads = traffic.workloads(platform.scale, options.requests)
        heats, failures = _race(platform, names, workloads, options.rounds, logs)
        setting = f"Each contender has {format_size(platform.memory)}. Rounds: {options.rounds}. "
        setting += f"The conversations {source}. {' '.join(map(str, workloads))}"
        figures.append(note(race_tables.SETTING, platform.name, setting))
        figures += score(platform, workloads, heats, failures)
        broken |= NONE in failures or KVPOOL in failures
    print(f"\n{race_tables.standings(figures)}\n{race_tables.ratios(figures)}")
    require(not broken, f"kvpool or vLLM itself failed; see the logs in {logs}")
    if small:
        shutil.rmtree(logs)
    return figures


def _race(
    platform: Platform, names: Sequence[str], workloads: Sequence[traffic.Workload], rounds: int, logs: Path
) -> tuple[dict[str, list[dict[str, Outcome]]], dict[str, str]]:
    """Returns the heats of those that ran every round, and for each of the others the cause."""
    platform.prepare()
    heats, failures, search_paths = {name: [] for name in names}, {}, {}
    for name in names:
        try:
            search_paths[name] = CONTENDERS[name].provide(platform)
        except ServerError as error:
            failures[name] = str(error)
    # Mooncake's clients listen on every interface. RDMA and Ascend's link need the host's network.
    needs_host = platform.mooncake_protocol != "tcp" or (platform.is_ascend and not platform.is_stand_in)
    with nullcontext(False) if needs_host else private_network() as private:
        if not private:
            print(
                "There is no private network: Mooncake's clients listen on every interface.", file=sys.stderr
            )
        for _, number, name in in_turns(names, rounds, warm_up=0):
            if name in failures:
                continue
            directory = logs / f"{'npu-' * platform.is_ascend}{name}-round-{number + 1}"
            directory.mkdir()
            started = time.monotonic()
            try:
                heats[name].append(
                    run_heat(CONTENDERS[name], Venue(platform, directory, search_paths[name]), workloads)
                )
            except FAILURES as error:
                failures[name] = (
                    f"in round {number + 1}, {(str(error).strip() or repr(error)).splitlines()[-1]}"
                )
            verdict = (
                f"failed {failures[name]}" if name in failures else f"{time.monotonic() - started:.0f} s"
            )
            print(f"{platform.name}, round {number + 1} of {rounds}, {name}: {verdict}", file=sys.stderr)
    return {name: own for name, own in heats.items() if name not in failures}, failures
