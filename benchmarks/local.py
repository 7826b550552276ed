"""Saves and loads through the local pool, against a flat single-threaded memcpy of the same bytes."""

import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.figures import Figure, in_turns, report
from kvpool.bench.pool import DIRECTIONS, Case, measure
from kvpool.bench.shapes import SHAPES
from kvpool.bench.stores import private_pool
from kvpool.config import Settings

GOALS = {"llama-8b": 1.4}


def ceiling(size: int, rounds: int) -> None:
    """What a second core adds to the flat copy itself. No strided copy can be expected to gain more."""

    def copy(core: int, part: slice) -> None:
        os.sched_setaffinity(0, {core})
        np.copyto(target[part], source[part])

    cores, seconds = sorted(os.sched_getaffinity(0))[:2], defaultdict(list)
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    with ThreadPoolExecutor(2) as threads:
        for counts, _, count in in_turns([1, 2], rounds):
            parts = [slice(size * n // count, size * (n + 1) // count) for n in range(count)]
            started = time.perf_counter()
            list(threads.map(copy, cores * 2, parts))
            seconds[count] += [time.perf_counter() - started] * counts
    report("ceiling: memcpy on two cores", "flat", seconds[2], seconds[1])


def main(small: bool = False) -> None:
    size, rounds = (8 << 20, 1) if small else (512 << 20, 7)
    ceiling(size, rounds)
    with private_pool(Settings.of({}), 2 * size) as target:
        for name, shape in SHAPES.items():
            for block_tokens in [64] if small else [16, 64]:
                result = measure(Case(shape, block_tokens, size, rounds), target)
                for way in DIRECTIONS:
                    speed, flat = result["gb_per_second"][way], result["baseline_gb_per_second"][way]
                    cores = result["cpu_seconds"][way] * speed * 1e9 / result["bytes"]
                    low, high = result["spread"][way]
                    Figure(
                        f"{way}, against memcpy",
                        f"{shape.description}, {block_tokens}-token blocks",
                        result["ratio_to_memcpy"][way],
                        low,
                        high,
                        goal=GOALS.get(name, 1.0),
                        detail=f"{speed:.1f} GB/s on {cores:.1f} cores against {flat:.1f}",
                    ).publish()
