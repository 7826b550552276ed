"""A store that turns slow and then recovers, with `decline_slow_hits` on and off."""

import time
from collections import defaultdict
from functools import partial
from statistics import mean
from typing import Any

from benchmarks.contenders import K, Served, Stage
from benchmarks.figures import duration, in_turns, note, report, require
from benchmarks.models import LLAMA_TP8
from benchmarks.relay import Relay
from tests.support.servers import Valkey

TOKENS = 2 * K
COMPUTE_SECONDS = 0.2
"""The hollow model sleeps this long for such a prompt."""
SLOW_RATE = 32 * 2**20
"""Bytes per second: the hit takes a second."""


def _ask(bench: Any, saved: Served) -> tuple[bool, float]:
    """Whether the whole prompt was loaded, and the time to its first token."""
    bench.pages.fill(0)
    served = bench.serve(0, TOKENS)
    if is_whole := served.hit >= TOKENS:
        bench.check(0, TOKENS, saved, served)
    return is_whole, served.done


def main(small: bool = False) -> None:
    rounds, requests = (1, 1) if small else (2, 8)
    seconds, loads, recoveries = defaultdict(list), [], []
    with Stage(LLAMA_TP8, 16, TOKENS) as stage:
        relay = stage.enter_context(Relay(stage.enter_context(Valkey()).port))
        store = {"backend": "valkey", "valkey": {"url": f"valkey://127.0.0.1:{relay.port}"}}
        engines = {on: stage.kvpool(**store, namespace=str(on), decline_slow_hits=on) for on in (True, False)}
        for engine in engines.values():
            engine.call(lambda bench: setattr(bench.worker, "seconds_per_token", COMPUTE_SECONDS / TOKENS))
        saved = {on: engine.save(0, TOKENS) for on, engine in engines.items()}
        for _, _, on in in_turns(list(engines), rounds, warm_up=0):
            ask = partial(engines[on].call, _ask, saved[on])
            for phase, rate in (("healthy", float("inf")), ("throttled", SLOW_RATE)):
                relay.rate = rate
                loaded, times = zip(*(ask() for _ in range(requests)), strict=True)
                require(on or all(loaded), "a hit was declined with the setting off")
                require(small or not (on and rate == SLOW_RATE and all(loaded)), "no slow hit was declined")
                seconds[phase, on].append(mean(times))
                loads += [(phase, sum(loaded))] * on
            relay.rate, recovered = float("inf"), time.monotonic()
            while not (small or ask()[0]):
                require(time.monotonic() < recovered + 60, "the recovery went unnoticed")
            recoveries += [time.monotonic() - recovered] * on
    for phase in ("healthy", "throttled"):
        case = f"{phase} store"
        report(
            "mean time to first token, against never declining",
            case,
            seconds[phase, True],
            seconds[phase, False],
            0.95 if phase == "healthy" else 2,
        )
        counts = ", ".join(str(count) for kind, count in loads if kind == phase)
        note(f"hits loaded, of {requests} a round", case, counts)
    note("time until a hit is loaded again", "recovered store", ", ".join(map(duration, recoveries)))
