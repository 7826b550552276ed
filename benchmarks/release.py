"""Saves, hits and steps on the local pool, against the last release of kvpool."""

import time
from collections import defaultdict
from typing import Any

from benchmarks.contenders import LOCAL, RELEASED, K, Stage
from benchmarks.figures import in_turns, report
from benchmarks.models import DEEPSEEK, DEFAULT_BLOCK_TOKENS, LLAMA, LLAMA_TP8, THIN, WINDOW, Model

TRANSFER_GOAL, STEP_GOAL = 0.97, 0.99
"""The checks for wrong KV may add 3% to a save, and nothing to a step that can be measured."""
DECODE_STEPS = 64


def transfers(model: Model, tokens: int, rounds: int) -> None:
    saves, hits = defaultdict(list), defaultdict(list)
    with Stage(model, DEFAULT_BLOCK_TOKENS, tokens) as stage:
        engines = {name: stage.start(name) for name in (RELEASED, LOCAL)}
        for counts, seed, name in in_turns(list(engines), rounds):
            saved = engines[name].save(seed, tokens)
            loaded = engines[name].load(seed, tokens, saved)
            engines[name].call(lambda bench: bench.empty_store())
            if counts:
                saves[name].append(saved.done)
                hits[name].append(loaded.ready)
    case = f"{model.name}, {tokens / K:g} K"
    report("save, against the release", case, saves[LOCAL], saves[RELEASED], TRANSFER_GOAL)
    report("hit, against the release", case, hits[LOCAL], hits[RELEASED], TRANSFER_GOAL)


def steps(requests: int, rounds: int) -> None:
    """Times whole steps of an engine that computes nothing, where the connector's part is largest."""

    def decode(bench: Any, seed: int) -> float:
        prompts = [
            bench.request(seed, 256, 4 * DECODE_STEPS, (n, 1 + n % DECODE_STEPS)) for n in range(requests)
        ]
        running = [bench.add(request) for request in prompts]
        bench.run(lambda: all(request.num_output_tokens for request in running))
        started = time.perf_counter()
        for _ in range(DECODE_STEPS):
            bench.core.step()
        seconds = time.perf_counter() - started
        bench.abort(running)
        bench.empty_store()
        return seconds / DECODE_STEPS

    seconds = defaultdict(list)
    with Stage(THIN, DEFAULT_BLOCK_TOKENS, K + requests * 6 * DECODE_STEPS) as stage:
        engines = {name: stage.start(name, chunk_tokens=64) for name in (RELEASED, LOCAL)}
        for counts, seed, name in in_turns(list(engines), rounds):
            step = engines[name].call(decode, seed)
            seconds[name] += [step] * counts
    report(
        "decode step, against the release",
        f"{requests} requests",
        seconds[LOCAL],
        seconds[RELEASED],
        STEP_GOAL,
    )


def main(small: bool = False) -> None:
    if small:
        transfers(WINDOW, K // 2, rounds=1)
        return steps(4, rounds=1)
    for model, tokens in ((LLAMA, 4 * K), (LLAMA_TP8, 32 * K), (DEEPSEEK, 8 * K), (WINDOW, 8 * K)):
        transfers(model, tokens, rounds=41)
    for requests in (8, 256):
        steps(requests, rounds=41)
