"""Hit until ready, and save: kvpool against vLLM's `MooncakeStoreConnector`, with compute left out."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.contenders import (
    DEEPSEEK,
    LLAMA,
    LLAMA_TP8,
    LOCAL,
    MOONCAKE,
    PEER,
    TIERED,
    WINDOW,
    K,
    Model,
    Stage,
)
from benchmarks.figures import in_turns, report

OURS = (MOONCAKE, LOCAL, TIERED)


def compare(
    model: Model, block_tokens: int, tokens: int, ours: Sequence[str] = OURS, rounds: int = 5
) -> None:
    saves, hits = defaultdict(list), defaultdict(list)
    with Stage(model, block_tokens, tokens) as stage:
        engines = {name: stage.start(name) for name in (PEER, *ours)}
        for counts, seed, name in in_turns(list(engines), rounds):
            length = tokens if counts else min(tokens, 2 * K)
            saved = engines[name].save(seed, length)
            loaded = engines[name].load(seed, length, saved)
            engines[name].end_turn()
            if counts:
                saves[name].append(saved.done)
                hits[name].append(loaded.ready)
    case = f"{model.name}, block {block_tokens}, {tokens / K:g} K"
    over_tcp = 1.1 if model is LLAMA else 5 if model is LLAMA_TP8 and block_tokens == 16 else None
    for name in ours:
        report(f"hit, {name}", case, hits[name], hits[PEER], over_tcp if name == MOONCAKE else 10)
        if name != TIERED:  # Its save would be timed without the writes to Mooncake, which follow it.
            report(f"save, {name}", case, saves[name], saves[PEER], over_tcp if name == MOONCAKE else None)


def main(small: bool = False) -> None:
    if small:
        return compare(WINDOW, 16, K // 4, rounds=1)
    for model, block_tokens in itertools.product((LLAMA, LLAMA_TP8, DEEPSEEK, WINDOW), (16, 64)):
        compare(model, block_tokens, 2 * K)
