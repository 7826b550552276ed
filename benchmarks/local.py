"""Saves and loads through the local pool, against a flat single-threaded memcpy of the same bytes."""

import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from benchmarks.figures import Figure, in_turns, report
from kvpool.config import Settings
from kvpool.tools.bench.pool import DIRECTIONS, BenchCase, measure
from kvpool.tools.bench.shapes import SHAPES
from kvpool.tools.bench.stores import private_pool

GOALS = {"llama-8b": 1.4}


def ceiling(size: int, rounds: int) -> None:
    """What a second core adds to the flat copy itself. No strided copy can be expected to gain more."""

    def copy(part: slice) -> None:
        np.copyto(target[part], source[part])

    source, target, seconds = np.ones(size, np.uint8), np.ones(size, np.uint8), defaultdict(list)
    with ExitStack() as stack:
        threads = [
            stack.enter_context(ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {core})))
            for core in (sorted(os.sched_getaffinity(0)) * 2)[:2]
        ]
        for counts, _, count in in_turns([1, 2], rounds):
            parts = [slice(size * n // count, size * (n + 1) // count) for n in range(count)]
            started = time.perf_counter()
            for copying in [thread.submit(copy, part) for thread, part in zip(threads, parts, strict=False)]:
                copying.result()
            seconds[count] += [time.perf_counter() - started] * counts
    report("ceiling: memcpy on two cores", "flat", seconds[2], seconds[1])


def main(small: bool = False) -> None:
    size, rounds = (8 << 20, 1) if small else (512 << 20, 15)
    ceiling(size, 3 * rounds)
    with private_pool(Settings.of({}), 2 * size) as target:
        for name, shape in SHAPES.items():
            for block_tokens in [64] if small else [16, 64]:
                result = measure(BenchCase(shape, block_tokens, size, rounds), target)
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
