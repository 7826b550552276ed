"""The comparison of `connectors`, for those prompts of 32 K and 128 K tokens that fit in about 14 GiB."""

import itertools

from benchmarks.connectors import OURS, SHAPES, compare
from benchmarks.contenders import LOCAL, MOONCAKE, K
from benchmarks.models import LLAMA, LLAMA_TP8

CASES = [
    *itertools.product(SHAPES, (16, 64), [32 * K]),
    (LLAMA_TP8, 64, 128 * K),  # In 16-token blocks, the peer's one call overflows Mooncake's queues.
]


def main(small: bool = False) -> None:
    if small:
        return compare(LLAMA_TP8.in_whole_blocks(), 64, 4 * K, [MOONCAKE], rounds=1)
    for model, block_tokens, tokens in CASES:
        ours = (MOONCAKE, LOCAL) if model is LLAMA else OURS  # A second node server would be 4 GiB more.
        compare(model, block_tokens, tokens, ours, rounds=3)
