"""Saves and loads through the local pool, against a flat memcpy of the same bytes on all cores."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np

from benchmarks.figures import Figure
from benchmarks.goals import LOCAL_COPY_RATIO
from kvpool.config import Settings
from kvpool.tools.bench.pool import DIRECTIONS, BenchCase, HostCopy, measure
from kvpool.tools.bench.shapes import SHAPES
from kvpool.tools.bench.stores import private_pool


@contextmanager
def memcpy_on_all_cores() -> Iterator[HostCopy]:
    """Yields a flat copy, of which one thread on each core makes an equal part."""

    def memcpy(target: np.ndarray, source: np.ndarray) -> None:
        parts = zip(threads, *(np.array_split(each, len(threads)) for each in (target, source)), strict=True)
        for copying in [thread.submit(np.copyto, *part) for thread, *part in parts]:
            copying.result()

    with ExitStack() as stack:
        threads = [
            stack.enter_context(ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {core})))
            for core in os.sched_getaffinity(0)
        ]
        yield memcpy


def main(small: bool = False) -> None:
    size, rounds = (8 << 20, 1) if small else (512 << 20, 15)
    with private_pool(Settings.of({}), 2 * size) as target, memcpy_on_all_cores() as memcpy:
        for shape in SHAPES.values():
            for block_tokens in [64] if small else [16, 64]:
                result = measure(BenchCase(shape, block_tokens, size, rounds), target, memcpy)
                for way in DIRECTIONS:
                    speed, flat = result["gb_per_second"][way], result["baseline_gb_per_second"][way]
                    cores = result["cpu_seconds"][way] * speed * 1e9 / result["bytes"]
                    low, high = result["spread"][way]
                    Figure(
                        f"{way}, against memcpy on all cores",
                        f"{shape.description}, {block_tokens}-token blocks",
                        result["ratio_to_memcpy"][way],
                        low,
                        high,
                        goal=LOCAL_COPY_RATIO,
                        detail=f"{speed:.1f} GB/s on {cores:.1f} cores against {flat:.1f}",
                    ).publish()
