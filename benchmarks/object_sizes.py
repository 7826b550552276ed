"""The CPU time that a GB takes at gpt-oss-20b's shape, whose heads are small, beside Llama-70B's."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from benchmarks.figures import in_turns, report
from kvpool.config import Settings
from kvpool.sharing.stored_layout import chunk_tokens_for
from kvpool.tools.bench.pool import DIRECTIONS, BenchCase, measure
from kvpool.tools.bench.stores import BenchTarget, configured_store, private_pool
from kvpool.tools.cache_shapes import CacheShape
from tests.support.servers import Valkey

GOAL = 1 / 1.2
BLOCK = 64
LLAMA = CacheShape("Llama-70B", groups=1, layers=80, heads=8, width=256)
GPT_OSS = CacheShape("gpt-oss-20b, either of its two groups", groups=1, layers=12, heads=8, width=128)
WINDOW = 128
CHUNK = chunk_tokens_for(2 * GPT_OSS.layers, GPT_OSS.block_bytes(1) // GPT_OSS.heads, BLOCK)


@contextmanager
def _store(name: str, size: int) -> Iterator[BenchTarget]:
    patient = {"timeout": 60}
    if name == "local":
        with private_pool(Settings.of(patient), 2 * size) as target:
            yield target
    elif name == "disk":
        with (
            tempfile.TemporaryDirectory(dir="/var/tmp") as path,
            configured_store(Settings.of(patient | {"backend": "disk", "disk": {"path": path}})) as target,
        ):
            yield target
    else:
        with (
            Valkey() as server,
            configured_store(Settings.of(patient | {"backend": name, name: {"url": server.url}})) as target,
        ):
            yield replace(target, server=server.process.pid)


def _seconds_per_gb(target: BenchTarget, shape: CacheShape, tokens: int, size: int) -> dict[str, float]:
    """Returns the CPU time of the rank and of any server, by direction, with objects of so many tokens."""
    settings = Settings.of({**target.settings.given, "chunk_tokens": tokens})
    found = measure(BenchCase(shape, BLOCK, size, rounds=3), replace(target, settings=settings))
    server = found["server_cpu_seconds"] or dict.fromkeys(DIRECTIONS, 0)
    return {way: (found["cpu_seconds"][way] + server[way]) * 1e9 / found["bytes"] for way in DIRECTIONS}


def main(small: bool = False) -> None:
    size, rounds = (24 * 2**20, 1) if small else (120 * 2**20, 3)
    cases = [(LLAMA, BLOCK), (GPT_OSS, CHUNK), (GPT_OSS, WINDOW), (GPT_OSS, BLOCK)]
    for name in ["local"] if small else ["local", "disk", "valkey"]:
        costs = defaultdict(list)
        with _store(name, size) as target:
            for _, _, (shape, tokens) in in_turns(cases, rounds, warm_up=0):
                for way, seconds in _seconds_per_gb(target, shape, tokens, size).items():
                    costs[shape, tokens, way].append(seconds)
        # A save has the window's objects too, at the end of each chunk. A hit loads only the last of those.
        pairs = zip(costs[GPT_OSS, CHUNK, "save"], costs[GPT_OSS, WINDOW, "save"], strict=True)
        saves = [(CHUNK * full + WINDOW * window) / (CHUNK + WINDOW) for full, window in pairs]
        for way, ours in ("save", saves), ("load", costs[GPT_OSS, CHUNK, "load"]):
            work, theirs = f"{way}, CPU per GB", costs[LLAMA, BLOCK, way]
            report(work, f"{name}, default chunks of {CHUNK}", ours, theirs, GOAL)
            report(work, f"{name}, chunk_tokens: {BLOCK}", costs[GPT_OSS, BLOCK, way], theirs, GOAL)
