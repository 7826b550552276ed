"""The comparison of `connectors`, for those prompts of 32 K and 128 K tokens that fit in about 14 GiB."""

from benchmarks.connectors import compare
from benchmarks.contenders import DEEPSEEK, LLAMA, LLAMA_TP8, LOCAL, MOONCAKE, WINDOW, K

CASES = [
    (LLAMA, 16, 32 * K, [MOONCAKE, LOCAL]),
    (LLAMA_TP8, 16, 32 * K, [MOONCAKE, LOCAL]),
    (LLAMA_TP8, 64, 128 * K, [MOONCAKE, LOCAL]),
    (DEEPSEEK, 64, 32 * K, [MOONCAKE, LOCAL]),
    (WINDOW, 16, 32 * K, [MOONCAKE, LOCAL]),
]


def main(small: bool = False) -> None:
    for case in [(LLAMA_TP8, 64, 4 * K, [MOONCAKE])] if small else CASES:
        compare(*case, rounds=1 if small else 3)
