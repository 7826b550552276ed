"""Times saves and loads through the whole path of one rank: its threads, the store and the copy."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.accelerator import AcceleratorDevice
from kvpool.config import Settings, format_size
from kvpool.errors import ConfigError, KVPoolError, StoreError
from kvpool.eviction.probes import room_for_probes
from kvpool.layout import SKIP
from kvpool.sharing.stored_layout import chunk_tokens_for
from kvpool.store import capabilities_of
from kvpool.tools.bench.stores import BenchTarget
from kvpool.tools.cache_shapes import CacheShape
from kvpool.tools.round_trip import RoundTrip
from kvpool.utils.rounding import cdiv

WARM_UP_ROUNDS = 2
MEMORY_PER_BYTE = 6
"""The cache, the pool and the flat copy each take twice the prompt."""
DIRECTIONS = ("save", "load")
HostCopy = Callable[[NDArray[np.uint8], NDArray[np.uint8]], object]
"""Copies its second argument into its first."""


@dataclass(frozen=True)
class BenchCase:
    """One prompt to measure."""

    shape: CacheShape
    block_tokens: int
    size: int
    """Bytes of KV in the prompt, at most."""
    rounds: int
    device: str = "cpu"
    skipped: int = 0
    """Leading blocks that a load leaves out, as it does when the engine's own cache has them."""

    def chunk(self, settings: Settings) -> tuple[int, int]:
        """Returns the blocks in a chunk of one cache group, and the bytes in a chunk of all groups."""
        shape, tokens = self.shape, settings.chunk_tokens
        if "chunk_tokens" not in settings.model_fields_set and not capabilities_of(settings).direct:
            tokens = chunk_tokens_for(
                shape.groups * shape.layers, shape.block_bytes(1) // shape.heads, tokens
            )
        while tokens > settings.chunk_tokens and shape.groups * shape.block_bytes(tokens) > self.size:
            tokens //= 2  # A small `size` is measured all the same.
        blocks = cdiv(tokens, self.block_tokens)
        return blocks, self.shape.groups * blocks * self.shape.block_bytes(self.block_tokens)

    def check(self, settings: Settings) -> None:
        if self.size < (least := self.chunk(settings)[1]):
            raise ConfigError(f"--size must hold a chunk of {self.shape.description}: {format_size(least)}.")
        if self.skipped >= (blocks := self.size // least * self.chunk(settings)[0]):
            raise ConfigError(f"--skip-blocks must leave some of the prompt's {blocks} blocks to load.")
        if MEMORY_PER_BYTE * self.size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            need = format_size(MEMORY_PER_BYTE * self.size)
            raise ConfigError(f"--size {format_size(self.size)} needs {need} of memory, more than there is.")
        try:
            torch.zeros(1, device=self.device).cpu()
        except Exception as error:  # Each of torch's backends raises a type of its own.
            raise ConfigError(
                f"--device: torch cannot use {self.device!r}: {error}".splitlines()[0]
            ) from None


class _Sample(NamedTuple):
    """The bytes of one transfer, and its times in seconds."""

    size: int
    flat: float
    wall: float
    cpu: float
    server_cpu: float


def measure(case: BenchCase, target: BenchTarget, memcpy: HostCopy = np.copyto) -> dict[str, Any]:
    """Returns a case's figures. Each round saves a new prompt from scattered blocks, and loads it.

    `memcpy` is the baseline for a cache in host memory.
    """
    shape, store, settings, server = case.shape, target.store, target.settings, target.server
    per_object, chunk_bytes = case.chunk(settings)
    chunks = case.size // chunk_bytes
    size, used = chunks * chunk_bytes, shape.groups * chunks * per_object
    if not server and size > (room := room_for_probes(store.status())):
        raise StoreError(
            f"The store has room for {format_size(room)}, and a benchmark evicts nothing. "
            "Give a smaller --size, or leave out --configured."
        )
    cache = shape.allocate(2 * used, case.block_tokens, case.device)
    sources, targets = np.random.default_rng(0).permutation(2 * used).reshape(2, shape.groups, chunks, -1)
    loaded = targets.copy()
    loaded.reshape(shape.groups, -1)[:, : case.skipped] = SKIP
    sizes = {"save": size, "load": size * int((loaded != SKIP).sum()) // used}
    baseline, flat_copies = _flat_copies(sizes["save"], sizes["load"], cache[0].device, memcpy)
    samples: dict[str, list[_Sample]] = {direction: [] for direction in DIRECTIONS}

    with closing(RoundTrip(store, settings, shape, cache, per_object)) as trip:
        device, arena = trip.device, store.arena()
        pinned = device.settle(arena) if arena and isinstance(device, AcceleratorDevice) else None
        transfers = partial(trip.save, sources), partial(trip.load, loaded)
        for number in range(WARM_UP_ROUNDS + case.rounds):
            trip.new_prompt(chunks)
            if number == WARM_UP_ROUNDS + case.rounds - 1:
                for layer in cache:
                    layer[targets.ravel()] = 0
            for direction, transfer, flat_copy in zip(DIRECTIONS, transfers, flat_copies, strict=True):
                device.wait(device.fence())
                flat = _timed(flat_copy, None)[0]
                times = _timed(partial(_must_succeed, transfer), server)
                if number >= WARM_UP_ROUNDS:
                    samples[direction].append(_Sample(sizes[direction], flat, *times))
        path = device.describe(arena) if isinstance(device, AcceleratorDevice) else None
    for layer in cache:
        wanted = layer[sources.ravel()]
        wanted[np.flatnonzero(loaded == SKIP)] = 0
        if not torch.equal(wanted, layer[targets.ravel()]):
            raise KVPoolError("The bytes that were loaded differ from those that were saved.")

    def each(summary: Callable[[Sequence[float]], Any], figure: Callable[[_Sample], float]) -> dict[str, Any]:
        return {name: summary([round(figure(row), 4) for row in rows]) for name, rows in samples.items()}

    median = statistics.median
    return {
        "shape": shape.description,
        "block_tokens": case.block_tokens,
        "tokens": chunks * per_object * case.block_tokens,
        "bytes": size,
        "rounds": case.rounds,
        "device": f"{cache[0].device} ({type(device).__name__})",
        "skipped_blocks": case.skipped,
        "path": path,
        "pinned_share": pinned,
        "baseline": baseline,
        f"ratio_to_{baseline}": each(median, lambda s: s.flat / s.wall),
        "spread": each(lambda ratios: [min(ratios), max(ratios)], lambda s: s.flat / s.wall),
        "gb_per_second": each(median, lambda s: s.size / s.wall / 1e9),
        "baseline_gb_per_second": each(median, lambda s: s.size / s.flat / 1e9),
        "cpu_seconds": each(median, lambda s: s.cpu),
        "server_cpu_seconds": each(median, lambda s: s.server_cpu) if server else None,
        "threads": {
            "per_direction": settings.threads,
            "copy": getattr(device, "threads", None),
            "cores": len(os.sched_getaffinity(0)),
        },
    }


def _must_succeed(transfer: Callable[[], bool]) -> None:
    if not transfer():
        raise StoreError("A transfer failed; the warning above says why. A smaller --size may fit the store.")


def _flat_copies(
    size: int, loaded: int, device: torch.device, memcpy: HostCopy
) -> tuple[str, list[Callable[[], object]]]:
    """Returns the baseline's name, and its copy for saves and for loads: the same bytes, in one piece."""
    if device.type == "cpu":
        one, other = np.ones(size, np.uint8), np.ones(size, np.uint8)
        return "memcpy", [lambda: memcpy(one, other), lambda: memcpy(other[:loaded], one[:loaded])]
    near = torch.ones(size, dtype=torch.uint8, device=device)
    far = torch.ones(size, dtype=torch.uint8, pin_memory=True)
    return "pinned_copy", [lambda: far.copy_(near), lambda: near[:loaded].copy_(far[:loaded])]


def _timed(call: Callable[[], object], server: int | None) -> tuple[float, float, float]:
    """Returns the seconds that a call takes: on the clock, of this process's CPU, and of the server's."""
    theirs, ours, start = _cpu_seconds(server), time.process_time(), time.perf_counter()
    call()
    return time.perf_counter() - start, time.process_time() - ours, _cpu_seconds(server) - theirs


def _cpu_seconds(pid: int | None) -> float:
    # On Linux, this clock id reads another process's CPU time: see clock_getcpuclockid(3).
    return time.clock_gettime(~pid << 3 | 2) if pid else 0.0
