"""Agent conversations, from a trace file or made up. A request is the ids of its blocks of 512 tokens."""

import itertools
import random
from collections.abc import Hashable, Sequence
from pathlib import Path

from kvpool.tools.simulate.trace import read_trace

BLOCK_TOKENS = 512
Blocks = Sequence[Hashable]
"""Equal ids stand for an equal prefix."""


def read(path: Path) -> list[Blocks]:
    """Returns the requests of a trace in the format of `kvpool simulate`, in the file's order."""
    return [blocks for blocks in read_trace(path, BLOCK_TOKENS).requests if blocks]


def made_up() -> list[Blocks]:
    """Returns an hour of 150 coding agents, whose lengths and pauses are near those of recorded ones."""
    chance, timed = random.Random(0), []
    for agent in range(150):
        seconds, blocks = chance.uniform(0, 1800), chance.choice((40, 40, 130, 200))
        for _ in range(round(24 * chance.lognormvariate(0, 0.8))):
            timed.append((seconds, agent, blocks))
            seconds += 20 * chance.lognormvariate(0, 1)
            blocks += round(1.5 * chance.lognormvariate(0, 1))
    return [[(agent, block) for block in range(blocks)] for _, agent, blocks in sorted(timed)]


def conversations_of(requests: Sequence[Blocks]) -> list[int]:
    """Numbers each request's conversation. A request continues one if it repeats most of a request of it."""
    latest: dict[Hashable, tuple[int, int]] = {}
    """By block, the conversation and the length of the last request that had it."""
    numbers, unused = [], itertools.count()
    for blocks in requests:
        known = sum(1 for _ in itertools.takewhile(latest.__contains__, blocks))
        number, length = latest[blocks[known - 1]] if known else (0, 0)
        numbers.append(number if 2 * known > length else next(unused))
        latest.update(dict.fromkeys(blocks, (numbers[-1], len(blocks))))
    return numbers
