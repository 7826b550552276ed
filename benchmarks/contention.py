"""A small hit that arrives behind a huge one, or behind a huge save, over Mooncake."""

import time
from collections import defaultdict
from typing import Any

from benchmarks.contenders import MOONCAKE, PEER, K, Stage
from benchmarks.figures import in_turns, report
from benchmarks.models import LLAMA

SMALL = K // 4
HEAD_START = 0.05
ALONE, HIT, SAVE = "alone", "behind a hit", "behind a save"


def _small_hit(bench: Any, seed: int, huge: int) -> dict[str, float]:
    """Seconds until the small hit is ready, by what is ahead of it."""
    saved, ready = bench.save(seed, SMALL), {}
    for ahead in (ALONE, SAVE, HIT):
        bench.pages.fill(0)
        first = None
        if ahead != ALONE:
            first = bench.add(bench.request(1000 + seed, huge))
            bench.run(lambda first=first: first.num_computed_tokens)
            start = time.monotonic()
            bench.run(lambda start=start: time.monotonic() > start + HEAD_START)
        small = bench.add(bench.request(seed, SMALL))
        bench.run()
        served = bench.outcome(small)
        bench.check(seed, SMALL, saved, served)
        if first:
            bench.expect(bench.outcome(first), huge if ahead == HIT else 0)
        bench.forget()
        ready[ahead] = served.ready
    return ready


def main(small: bool = False) -> None:
    huge, rounds = (K // 2, 1) if small else (8 * K, 3)
    seconds = defaultdict(list)
    with Stage(LLAMA, 16, huge + SMALL) as stage:
        as_many_threads = {"VLLM_MOONCAKE_LOAD_RECV_THREADS": 2}
        engines = {MOONCAKE: stage.start(MOONCAKE), PEER: stage.start(PEER, as_many_threads)}
        for counts, seed, name in in_turns(list(engines), rounds):
            for ahead, ready in engines[name].call(_small_hit, seed, huge).items():
                seconds[name, ahead] += [ready] * counts
            engines[name].end_turn()
    for ahead in (HIT, SAVE):
        case, ours = f"{ahead} of {huge / K:g} K", seconds[MOONCAKE, ahead]
        report(f"hit of {SMALL} tokens, against the other connector", case, ours, seconds[PEER, ahead], 1)
        report(
            f"hit of {SMALL} tokens, against the same hit alone", case, ours, seconds[MOONCAKE, ALONE], 0.5
        )
