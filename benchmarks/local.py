"""Saves and loads through the local pool, against a flat single-threaded memcpy of the same bytes."""

from benchmarks.figures import Figure
from kvpool.bench.pool import DIRECTIONS, Case, measure
from kvpool.bench.shapes import SHAPES
from kvpool.bench.stores import private_pool
from kvpool.config import Settings

GOALS = {"llama-8b": 1.4}


def main(small: bool = False) -> None:
    size, rounds = (8 << 20, 1) if small else (512 << 20, 7)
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
