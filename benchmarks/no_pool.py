"""kvpool against the same engine without a connector, by link speed, concurrency, prompt length and reuse.

As `python -m benchmarks.no_pool` it runs the chosen cells, and fails if one of them misses the goal.
"""

import argparse
import itertools
import os
import sys
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import mean, median

from benchmarks.contenders import K
from benchmarks.figures import Figure, note, report, require
from benchmarks.tables import extremes
from benchmarks.testbed import LOCAL, NO_POOL, Testbed
from benchmarks.workloads import REUSES, Workload

GOAL = 0.95
CACHE_TOKENS, BURST_TOKENS = 16 * K, 24 * K
LINKS = {"100M": "100 Mbit/s", "1G": "1 Gbit/s", "10G": "10 Gbit/s", LOCAL: "local pool"}
DOCUMENT_TOKENS = {"short": K // 2, "long": 8 * K}
DOCUMENTS_ONE_AT_A_TIME = {"short": 5, "long": 3}
SHARED_DOCUMENTS_ONE_AT_A_TIME = {"short": 2, "long": 1}
CONCURRENCIES = ("1", "burst")
PASSES = ("new engine", "running engine")
"""Each engine serves its cell twice, with other documents. The first time, it has yet to measure its link."""


def workload_of(reuse: str, concurrency: str, length: str) -> Workload:
    tokens, at_once = DOCUMENT_TOKENS[length], concurrency == "burst"
    if at_once:
        return Workload(reuse, at_once, tokens, BURST_TOKENS // tokens)
    counts = SHARED_DOCUMENTS_ONE_AT_A_TIME if reuse == "shared" else DOCUMENTS_ONE_AT_A_TIME
    return Workload(reuse, at_once, tokens, counts[length])


def compare(testbed: Testbed, workload: Workload, chosen: list[str], rounds: int) -> list[Figure]:
    """One workload over each of the chosen links, in turns with no pool."""
    passes = [workload.documents() for _ in PASSES]
    runs = defaultdict(list)
    with testbed.stores(chosen, list(itertools.chain(*passes)) if workload.is_pooled else []):
        order = deque([NO_POOL, *chosen])
        for _ in range(rounds):
            for contender, played in testbed.run(list(order), workload, passes).items():
                for engine, run in zip(PASSES, played, strict=True):
                    runs[contender, engine].append(run)
            order.rotate(len(order) // 2)
    local_runs = [run for engine in PASSES for run in runs.get((LOCAL, engine), ())]
    require(not workload.is_pooled or all(run.hit_tokens for run in local_runs), "the local pool gave no hit")
    seconds = {name: [run.seconds for run in own] for name, own in runs.items()}
    first_token = {name: [median(run.first_tokens) for run in own] for name, own in runs.items()}
    figures = []
    for link in chosen:
        case = f"{workload}, {LINKS[link]}"
        for engine in reversed(PASSES):
            for measure, times in (("throughput", seconds), ("first token", first_token)):
                figures.append(
                    report(f"{measure}, {engine}", case, times[link, engine], times[NO_POOL, engine], GOAL)
                )
        hit = mean(run.hit_tokens for run in runs[link, PASSES[-1]]) / sum(map(len, passes[-1]))
        figures.append(note("documents' tokens hit", case, f"{hit:.0%}"))
    return figures


def sweep(
    workloads: Sequence[Workload],
    chosen: Sequence[str],
    rounds: int,
    cache_tokens: int = CACHE_TOKENS,
) -> bool:
    """Prints the figures, and returns whether every cell was measured and meets the goal."""
    with Testbed(cache_tokens) as testbed:
        possible = [link for link in chosen if link == LOCAL or testbed.can_limit]
        require(possible, "a limited link needs `tc` and the right to make a network namespace")
        if left_out := [LINKS[link] for link in chosen if link not in possible]:
            note("left out", ", ".join(left_out), "no link could be limited")
        figures = [each for workload in workloads for each in compare(testbed, workload, possible, rounds)]
    print(f"\n{extremes(figures)}")
    return not left_out and not any(figure.missed for figure in figures)


def main(small: bool = False) -> None:
    if small:
        sweep([Workload("shared", True, K // 4, 2)], ["10G", LOCAL], rounds=1, cache_tokens=K)
    else:
        choose([])


def choose(arguments: list[str]) -> bool:
    parser = argparse.ArgumentParser("python -m benchmarks.no_pool", description=__doc__)
    axes = {"link": LINKS, "reuse": REUSES, "concurrency": CONCURRENCIES, "length": DOCUMENT_TOKENS}
    for name, values in axes.items():
        parser.add_argument(f"--{name}", nargs="+", choices=list(values), default=list(values))
    parser.add_argument("--rounds", type=int, default=2, help="runs of each cell (default: 2)")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for users in ("KVPOOL_CONFIG", "MOONCAKE_CONFIG_PATH"):
        os.environ.pop(users, None)
    shapes = itertools.product(options.reuse, options.concurrency, options.length)
    workloads = list(dict.fromkeys(workload_of(*shape) for shape in shapes))
    return sweep(workloads, list(dict.fromkeys(options.link)), options.rounds)


if __name__ == "__main__":
    sys.exit(not choose(sys.argv[1:]))
