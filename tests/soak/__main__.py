"""Real engines under load on a real Mooncake cluster, while its processes are killed and frozen.

Prints its figures as JSON. Exits with 1 if an output was wrong, a request failed or hung, hits did not come
back after a fault, a process grew, or a block or a lease was left held.
"""

import argparse
import itertools
import json
import random
import re
import signal
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from tests.soak.cluster import Cluster
from tests.soak.load import Load
from tests.soak.usage import leaks, measure, trend
from tests.support.servers import private_network

RECOVERY_SECONDS = 120
_salts = itertools.count()


def hits_come_back(load):
    """Waits until each engine loads what another has just computed, which takes every link both ways."""
    names, deadline = sorted(load.engines), time.monotonic() + RECOVERY_SECONDS
    pending = list(zip(names, [*names[1:], names[0]], strict=True))
    while pending and time.monotonic() < deadline:
        salts = {pair: f"probe-{next(_salts)}" for pair in pending}
        for (writer, _), salt in salts.items():
            load.ask(writer, 0, salt)
        time.sleep(0.5)
        pending = [pair for pair, salt in salts.items() if not load.ask(pair[1], 0, salt)]
    return [f"The engine {reader} did not hit what {writer} saved" for writer, reader in pending]


def soak(cluster, options):
    chance, samples, recoveries = random.Random(options.seed), defaultdict(list), defaultdict(list)
    with Load(cluster.engines, options.rate, options.seed) as load:
        faults, started = cluster.faults(load, chance), time.monotonic()
        problems = [f"{problem} before any fault." for problem in hits_come_back(load)]
        rounds = (chance.sample(sorted(faults), len(faults)) for _ in itertools.count())
        for done, name in enumerate(itertools.chain.from_iterable(rounds)):
            elapsed = time.monotonic() - started
            if problems or load.problems or (done >= len(faults) and elapsed > 60 * options.minutes):
                break
            print(
                f"{elapsed:6.0f} s, {load.answered.total():6} requests: {name}", file=sys.stderr, flush=True
            )
            faults[name]()
            mended = time.monotonic()
            problems += [f"{problem} after: {name}." for problem in hits_come_back(load)]
            recoveries[name].append(time.monotonic() - mended)
            for process, pid in cluster.lasting().items():
                samples[process].append(measure(pid))
            time.sleep(options.calm)
    problems += load.problems
    report = {
        "minutes": round(elapsed / 60, 1),
        "requests": load.answered,
        "lost with a killed engine": load.interrupted,
        "slowest request, s": round(load.slowest, 1),
        "faults": Counter({name: len(times) for name, times in recoveries.items()}),
        "longest wait for hits, s": {name: round(max(times), 1) for name, times in recoveries.items()},
    }
    if not problems:
        deadline = time.monotonic() + RECOVERY_SECONDS
        while (held := cluster.outstanding()) and time.monotonic() < deadline:
            time.sleep(1)
        problems += [f"{amount:g} {what} are still held." for what, amount in held.items()]
        report["tokens"] = {name: _tokens(cluster.engines[name]) for name in ("direct", "tiered")}
        report["early and late"] = {
            process: {what: f"{early}, {late}" for what, (early, late) in trend(series).items()}
            for process, series in samples.items()
        }
        problems += [leak for process, series in samples.items() for leak in leaks(process, series)]
    problems += [
        f"The {name} logged a traceback." for name, log in cluster.logs().items() if "Traceback" in log
    ]
    return report | {"problems": problems}


def _tokens(engine):
    """kvpool's counts of tokens. The reasons of the misses show that the faults were felt."""
    counts = re.findall(r"^vllm:kvpool_(\w+)_tokens_total{(.*)} (.+)$", engine.get("/metrics"), re.M)
    return {
        " ".join([kind, *re.findall(r'(?:reason|tier)="(\w+)"', labels)]): int(float(count))
        for kind, labels, count in counts
        if float(count)
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="Every fault happens at least once.")
    parser.add_argument("--rate", type=float, default=2, help="Requests a second.")
    parser.add_argument(
        "--calm", type=float, default=4, help="Seconds between a recovery and the next fault."
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="A directory for the logs of engines and node servers.")
    options = parser.parse_args()
    if options.rate <= 0 or options.calm < 0:
        parser.error("--rate must be above 0, and --calm at least 0")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with private_network() as private, Cluster() as cluster:
        if not private:
            print("Cannot make a network namespace: Mooncake listens on every interface.", file=sys.stderr)
        cluster.start()
        try:
            report = soak(cluster, options)
        finally:
            for name, log in cluster.logs().items() if options.logs else ():
                options.logs.mkdir(parents=True, exist_ok=True)
                (options.logs / f"{name.replace(' ', '-')}.log").write_text(log)
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["problems"]))


if __name__ == "__main__":
    main()
