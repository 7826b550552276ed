"""Runs the cases of `kvpool bench`, and gathers their results."""

from collections.abc import Sequence
from typing import Any

import torch

from kvpool.config import Settings
from kvpool.errors import ConfigError
from kvpool.tools.bench.pool import BenchCase, measure
from kvpool.tools.bench.shapes import ASCEND_SHAPES, SHAPES
from kvpool.tools.bench.stores import configured_store, private_pool
from kvpool.tools.cache_shapes import CacheShape


def shapes_named(name: str) -> list[CacheShape]:
    """Returns the shapes that a value of `--shape` stands for."""
    choices: dict[str, list[CacheShape]] = {key: [shape] for key, shape in (SHAPES | ASCEND_SHAPES).items()}
    choices |= {"ascend": [*ASCEND_SHAPES.values()], "all": [*SHAPES.values()]}
    if name not in choices:
        raise ConfigError(f"--shape must be {', '.join([*choices][:-1])} or all, not {name!r}.")
    return choices[name]


def bench_report(settings: Settings, cases: Sequence[BenchCase], configured: bool) -> dict[str, Any]:
    """Measures cases of one device on the configured store, or on a private node server. Returns the JSON."""
    for case in cases:
        case.check(settings)
    device = str(torch.empty(0, device=cases[0].device).device)  # With its index, as a store expects it.
    memory = 2 * max(case.size for case in cases)
    with configured_store(settings, device) if configured else private_pool(settings, memory) as target:
        results = [measure(case, target) for case in cases]
        store = target.store.info().description if configured else "a private node server"
    return {**results[0], "store": store, "cases": results}
