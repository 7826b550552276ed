"""The time that a connector takes from the scheduler's thread and the model's, against the peer's."""

from collections import defaultdict
from typing import Any

from benchmarks.contenders import MOONCAKE, PEER, K, Stage
from benchmarks.figures import in_turns, report, require
from benchmarks.models import SHALLOW, THIN

ASYNC_PEER = "peer with lookup_async"
SCALING_GOAL = 0.8
"""The cost should follow the new blocks, and not the context."""
DECODE_STEPS = 64
"""One chunk, so that each request saves once."""
SCHEDULER, MODEL = "scheduler's thread", "model's thread"


def long_request(tokens: int, rounds: int) -> None:
    seconds = defaultdict(list)
    with Stage(SHALLOW, 16, tokens) as stage:
        engines = {name: stage.start(name) for name in (MOONCAKE, PEER)}
        engines[ASYNC_PEER] = stage.start(PEER, lookup_async=True)
        turns = [(name, tokens) for name in engines] + [(MOONCAKE, tokens // 4)]
        for counts, seed, (name, length) in in_turns(turns, rounds):
            length = length if counts else min(length, 2 * K)
            saved = engines[name].save(seed, length)
            loaded = engines[name].load(seed, length, saved)
            engines[name].end_turn()
            for kind, served in (("miss", saved), ("hit", loaded)) if counts else ():
                seconds[SCHEDULER, kind, name, length].append(served.in_scheduler)
                seconds[MODEL, kind, name, length].append(served.in_model)
    for kind in ("miss", "hit"):
        case, ours = f"{tokens / K:g} K {kind}", seconds[SCHEDULER, kind, MOONCAKE, tokens]
        for peer, name in ((PEER, "the other connector"), (ASYNC_PEER, "the other with lookup_async")):
            report(f"{SCHEDULER}, against {name}", case, ours, seconds[SCHEDULER, kind, peer, tokens], 2)
        quarters = [4 * each for each in seconds[SCHEDULER, kind, MOONCAKE, tokens // 4]]
        report(f"{SCHEDULER}, against 4 prompts of a quarter", case, ours, quarters, SCALING_GOAL)
        ours, theirs = (seconds[MODEL, kind, name, tokens] for name in (MOONCAKE, PEER))
        report(f"{MODEL}, against the other connector", case, ours, theirs, 1)


def _decode(bench: Any, seed: int, requests: int, context: int, saving: bool) -> list[float]:
    """Each thread's seconds per step. The requests share `context`, and end chunks at different steps."""
    bench.pages.fill(0)
    running = [
        bench.add(bench.request(seed, context, 4 * DECODE_STEPS, (seed * requests + n, 1 + n % DECODE_STEPS)))
        for n in range(requests)
    ]
    bench.run(lambda: all(request.num_output_tokens for request in running))
    before = bench.thread_seconds()
    for _ in range(DECODE_STEPS):
        bench.core.step()
    after = bench.thread_seconds()
    require(len(bench.scheduler.running) == requests, "not every request was decoding")
    bench.run(lambda: running[-1].num_output_tokens > 2 * DECODE_STEPS)
    bench.abort(running)
    for request in running[:: max(1, requests // 4)]:
        again = bench.add(bench.request_of(list(request.all_token_ids)))
        bench.run()
        saved = bench.outcome(again).hit > request.num_prompt_tokens
        require(saved == saving, f"generated tokens were {'' if saved else 'not '}saved")
        bench.forget()
    return [(end - start) / DECODE_STEPS for start, end in zip(before, after, strict=True)]


def decode_step(requests: int, context: int, rounds: int, saving: bool) -> None:
    seconds = defaultdict(list)
    with Stage(THIN, 16, context + requests * 6 * DECODE_STEPS) as stage:
        engines = {
            MOONCAKE: stage.start(MOONCAKE, save_decode=saving, chunk_tokens=64),
            PEER: stage.start(PEER, save_decode_cache=saving),
        }
        turns = [(MOONCAKE, K // 4), (PEER, K // 4)] + [(MOONCAKE, context)] * saving
        for _, seed, (name, length) in in_turns(turns, rounds, warm_up=0):
            for thread, spent in zip(
                (SCHEDULER, MODEL), engines[name].call(_decode, seed, requests, length, saving), strict=True
            ):
                seconds[thread, name, length].append(spent)
            engines[name].end_turn()
    case = f"decode step of {requests}, {'saving' if saving else 'not saving'}"
    for thread, goal in ((SCHEDULER, 2), (MODEL, 1)):
        ours, theirs = (seconds[thread, name, K // 4] for name in (MOONCAKE, PEER))
        report(f"{thread}, against the other connector", case, ours, theirs, goal)
    if saving:
        long, short = (seconds[SCHEDULER, MOONCAKE, length] for length in (context, K // 4))
        report(
            f"{SCHEDULER} at {context / K:g} K of context, against 256 tokens",
            case,
            long,
            short,
            SCALING_GOAL,
        )


def main(small: bool = False) -> None:
    if small:
        long_request(K, rounds=1)
        return decode_step(4, K, rounds=1, saving=True)
    long_request(128 * K, rounds=5)
    for saving in (False, True):
        decode_step(256, 8 * K, rounds=7, saving=saving)
