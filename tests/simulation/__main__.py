"""Runs the simulation: many seeds, one seed step by step, or the quick set against each deliberate break."""

import argparse
import sys
import time
import traceback
from collections import Counter

from tests.simulation.breaks import BREAKS
from tests.simulation.scenario import QUICK, first_violation, simulate


def run(seeds):
    counts, failed, started = Counter(), [], time.process_time()
    for done, seed in enumerate(seeds, 1):
        try:
            counts += simulate(seed)[0]
        except Exception:
            failed.append(seed)
            traceback.print_exc()
        if done % 250 == 0 or done == len(seeds):
            seconds = time.process_time() - started
            print(f"{done} seeds in {seconds:.0f} s of CPU; violations in: {failed or 'none'}", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:12,} {name}")
    return not failed


def run_breaks():
    missed = 0
    for name, patch in BREAKS.items():
        with patch():
            caught = first_violation(QUICK)
        print(
            f"{name}: " + (f"caught by seed {caught[0]}: {caught[1]!r}" if caught else "MISSED"), flush=True
        )
        missed += not caught
    return not missed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--seeds", type=int, default=len(QUICK), help="how many seeds to run")
    what.add_argument("--seed", type=int, help="replay one seed, and print what happens")
    what.add_argument("--breaks", action="store_true", help="check that the quick set catches each break")
    parser.add_argument("--first", type=int, default=0, help="where --seeds starts")
    options = parser.parse_args()
    if options.seed is not None:
        return simulate(options.seed, print)
    return run_breaks() if options.breaks else run(range(options.first, options.first + options.seeds))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
