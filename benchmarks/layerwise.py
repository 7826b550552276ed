"""How much of a copy layer-wise transfer hides behind the forward pass, on a throttled device.

The threads, the node server and the bytes are real. A layer's compute is a sleep, since an accelerator's
leaves the host's cores free. Each round times the pass alone, the copy alone, and both together.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from statistics import median

import numpy as np
import torch

from benchmarks.figures import Figure, duration, in_turns, require
from kvpool.config import Settings
from kvpool.device import Copy
from kvpool.keys import CHUNK_BYTES, make_chunk_keys
from kvpool.layout import Section
from kvpool.tools.bench.shapes import SHAPES
from kvpool.tools.bench.stores import BenchTarget, private_pool
from kvpool.transfer import ChunkBlocks, LoadJob, PrefetchJob, SaveJob, TransferWorker
from kvpool_backends.cpu import CpuDevice

SHAPE = SHAPES["llama-8b"]
BLOCK_TOKENS = 64
COPY_TO_COMPUTE = 0.75
"""The link is throttled so that copying a layer takes this share of the time of computing it."""
GOAL = 0.8


class ThrottledDevice(CpuDevice):
    """All copies share one link of `rate` bytes a second."""

    def __init__(self, sections: Sequence[Section], rate: float) -> None:
        super().__init__(sections)
        self._rate, self._link = rate, threading.Lock()

    def gather(self, copy: Copy, after: object = None) -> None:
        with self._crossing(copy):
            super().gather(copy)

    def scatter(self, copy: Copy, after: object = None) -> None:
        with self._crossing(copy):
            super().scatter(copy)

    @contextmanager
    def _crossing(self, copy: Copy) -> Iterator[None]:
        edges = copy.section.layer_offsets
        size = (copy.offsets >= 0).sum() * (edges[copy.layers.stop] - edges[copy.layers.start])
        with self._link:
            end = time.perf_counter() + size / self._rate
            yield
            time.sleep(max(0.0, end - time.perf_counter()))


class Model:
    """Calls the transfers as the connector's hooks do. A step returns the seconds that it took."""

    def __init__(self, target: BenchTarget, chunks: int, layer_seconds: float) -> None:
        self._namespace, self._layer_seconds = target.namespace, layer_seconds
        self._cache = SHAPE.allocate(2 * chunks, BLOCK_TOKENS)
        [self._share] = SHAPE.shares(self._cache, 1)
        self._names = [layer.name for layer in self._share.section.layers]
        self._sources, self._targets = np.arange(2 * chunks).reshape(2, chunks, 1)
        rate = chunks * self._share.chunk_bytes / (SHAPE.layers * layer_seconds * COPY_TO_COMPUTE)
        device = ThrottledDevice([self._share.section], rate)
        self._transfers = TransferWorker(target.store, device, [self._share], target.settings)
        self._jobs = itertools.count()

    def compute(self) -> float:
        start = time.perf_counter()
        self._forward()
        return time.perf_counter() - start

    def save(self, layerwise: bool) -> float:
        """Until a new prompt is committed: with its forward pass if `layerwise`, else the copy alone."""
        self._chunk_keys = make_chunk_keys(
            self._namespace, [secrets.token_bytes(CHUNK_BYTES) for _ in self._sources]
        )
        start = time.perf_counter()
        saving = self._transfers.save(
            SaveJob(next(self._jobs), {0: ChunkBlocks(self._chunk_keys, self._sources)})
        )
        if layerwise:
            self._forward(after=lambda layer: saving.layer_computed(self._share, layer))
        saving.step_computed()
        self._finish()
        return time.perf_counter() - start

    def load(self, layerwise: bool) -> float:
        """The prompt saved last, likewise. The time includes the hold that a layer-wise load needs first."""
        self._cache[:, self._targets.ravel()] = 0
        chunks, start = {0: ChunkBlocks(self._chunk_keys, self._targets)}, time.perf_counter()
        if layerwise:
            self._transfers.prefetch(hold := PrefetchJob(next(self._jobs), {0: self._chunk_keys}))
            self._finish()
            load = self._transfers.load_layerwise(LoadJob(next(self._jobs), chunks, hold.id), self._names)
            self._forward(before=lambda layer: load.wait(self._names[layer]))
        else:
            self._transfers.load(LoadJob(next(self._jobs), chunks))
        self._finish()
        seconds = time.perf_counter() - start
        require(torch.equal(*self._cache.chunk(2, dim=1)), "the loaded bytes differ")
        return seconds

    def close(self) -> None:
        self._transfers.close()

    def _forward(
        self, before: Callable[[int], None] = lambda _: None, after: Callable[[int], None] = lambda _: None
    ) -> None:
        for layer in range(SHAPE.layers):
            before(layer)
            time.sleep(self._layer_seconds)
            after(layer)

    def _finish(self) -> None:
        self._transfers.wait_idle(60)
        require([report.ok for report in self._transfers.take_results()] == [True], "a transfer failed")


def main(small: bool = False) -> None:
    chunks, layer_seconds, rounds = (1, 0.001, 1) if small else (8, 0.01, 5)
    # A save starts early only on what it may keep leased, which is an eighth of the pool.
    memory = 16 * chunks * SHAPE.block_bytes(BLOCK_TOKENS)
    with (
        private_pool(Settings.of({}), memory) as target,
        closing(Model(target, chunks, layer_seconds)) as model,
    ):
        compute: list[float] = []
        times: dict[tuple[str, bool], list[float]] = {}
        for counts, _, layerwise in in_turns([False, True], rounds):
            taken = {"save": model.save(layerwise), "load": model.load(layerwise)}
            for way, seconds in taken.items() if counts else ():
                times.setdefault((way, layerwise), []).append(seconds)
            if counts and layerwise:
                compute.append(model.compute())
    for way in "save", "load":
        copy, both = times[way, False], times[way, True]
        hidden = [(a + b - together) / b for a, b, together in zip(compute, copy, both, strict=True)]
        Figure(
            f"layer-wise {way}, share of the copy hidden",
            f"{SHAPE.description}, {chunks * BLOCK_TOKENS} tokens",
            median(hidden),
            min(hidden),
            max(hidden),
            GOAL,
            "compute {}, copy {}, together {}".format(*(duration(median(t)) for t in (compute, copy, both))),
        ).publish()
