"""Hit until ready, and save: kvpool against vLLM's `MooncakeStoreConnector`, with compute left out."""

import itertools
from collections import defaultdict

from benchmarks.contenders import EMBEDDED_PEER, LOCAL, MOONCAKE, PEER, K, Stage
from benchmarks.figures import in_turns, report
from benchmarks.goals import LOCAL_HIT_RATIO, MOONCAKE_RATIO
from benchmarks.models import DEEPSEEK, LLAMA, LLAMA_TP8, MOSTLY_WINDOWS, WINDOW, Model

PEERS = {LOCAL: EMBEDDED_PEER, MOONCAKE: PEER}
"""Each store of kvpool's meets the peer whose KV lies as near: memory against memory, and TCP against TCP."""
GOALS = {
    ("hit", LOCAL): LOCAL_HIT_RATIO,
    ("save", LOCAL): 1,
    ("hit", MOONCAKE): MOONCAKE_RATIO,
    ("save", MOONCAKE): MOONCAKE_RATIO,
}
SHAPES = (LLAMA, LLAMA_TP8, DEEPSEEK, WINDOW, MOSTLY_WINDOWS)


def compare(ours: str, model: Model, block_tokens: int, tokens: int, rounds: int) -> None:
    saves, hits, peer = defaultdict(list), defaultdict(list), PEERS[ours]
    with Stage(model, block_tokens, tokens) as stage:
        engines = {name: stage.start(name) for name in (peer, ours)}
        for counts, seed, name in in_turns(list(engines), rounds):
            saved = engines[name].save(seed, tokens)
            loaded = engines[name].load(seed, tokens, saved)
            engines[name].end_turn()
            if counts:
                saves[name].append(saved.done)
                hits[name].append(loaded.ready)
    case = f"{model.name}, block {block_tokens}, {tokens / K:g} K"
    for work, seconds in (("hit", hits), ("save", saves)):
        report(f"{work}, {ours}", case, seconds[ours], seconds[peer], GOALS[work, ours])


def main(small: bool = False) -> None:
    if small:
        for ours in PEERS:
            compare(ours, WINDOW, 16, K // 2, rounds=1)
        return
    models = (*SHAPES, LLAMA.in_whole_blocks(), LLAMA_TP8.in_whole_blocks())
    for model, block_tokens, ours in itertools.product(models, (16, 64), PEERS):
        compare(ours, model, block_tokens, 2 * K, rounds=5)
