"""The comparison of `connectors` at vLLM's default block size, for long prompts that fit in about 14 GiB."""

import itertools

from benchmarks.connectors import PEERS, SHAPES, compare
from benchmarks.contenders import MOONCAKE, K
from benchmarks.models import DEFAULT_BLOCK_TOKENS, LLAMA_TP8

CASES = [*((model, 32 * K) for model in SHAPES), (LLAMA_TP8, 128 * K)]


def main(small: bool = False) -> None:
    if small:
        return compare(MOONCAKE, LLAMA_TP8.in_whole_blocks(), DEFAULT_BLOCK_TOKENS, 4 * K, rounds=1)
    for (model, tokens), ours in itertools.product(CASES, PEERS):
        compare(ours, model, DEFAULT_BLOCK_TOKENS, tokens, rounds=3)
