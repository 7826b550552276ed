"""Hit until ready, and save: kvpool against vLLM's `MooncakeStoreConnector`, with compute left out."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.contenders import LOCAL, MOONCAKE, PEER, TIERED, K, Stage
from benchmarks.figures import in_turns, report
from benchmarks.models import DEEPSEEK, LLAMA, LLAMA_TP8, WINDOW, Model

OURS = (MOONCAKE, LOCAL, TIERED)
SHAPES = (LLAMA, LLAMA_TP8, DEEPSEEK, WINDOW)


def compare(
    model: Model, block_tokens: int, tokens: int, ours: Sequence[str] = OURS, rounds: int = 5
) -> None:
    saves, hits = defaultdict(list), defaultdict(list)
    with Stage(model, block_tokens, tokens) as stage:
        engines = {name: stage.start(name) for name in (PEER, *ours)}
        for counts, seed, name in in_turns(list(engines), rounds):
            saved = engines[name].save(seed, tokens)
            loaded = engines[name].load(seed, tokens, saved)
            engines[name].end_turn()
            if counts:
                saves[name].append(saved.done)
                hits[name].append(loaded.ready)
    case = f"{model.name}, block {block_tokens}, {tokens / K:g} K"
    over_tcp = 1.1 if model is LLAMA else 5 if model is LLAMA_TP8 and block_tokens == 16 else None
    from_memory = 10 if model in SHAPES else None
    for name in ours:
        report(f"hit, {name}", case, hits[name], hits[PEER], over_tcp if name == MOONCAKE else from_memory)
        if name != TIERED:  # Its save would be timed without the writes to Mooncake, which follow it.
            report(f"save, {name}", case, saves[name], saves[PEER], over_tcp if name == MOONCAKE else None)


def main(small: bool = False) -> None:
    if small:
        return compare(WINDOW, 16, K // 4, rounds=1)
    for model, block_tokens in itertools.product(SHAPES, (16, 64)):
        compare(model, block_tokens, 2 * K)
    for model in (LLAMA, LLAMA_TP8):
        compare(model.in_whole_blocks(), 16, 2 * K, (MOONCAKE, LOCAL))
