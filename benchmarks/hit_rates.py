"""The policy's hit rate beside LRU's: on a trace, on variations of it, and through a real node server.

For a trace of your own, run `python -m benchmarks.hit_rates TRACE 1000000 2000000`. Sizes are in tokens.
"""

import argparse
import gzip
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.figures import note
from kvpool.tools.simulate.replay import behind_engine, replay, replay_lru
from kvpool.tools.simulate.trace import RequestTrace, TraceRequest
from tests.support.engine_traffic import EngineTraffic
from tests.support.node_server import node_server
from tests.support.traces import BLOCK, generate

Lines = list[dict[str, Any]]


def main(small: bool = False) -> None:
    for name in ("agents",) if small else ("agents", "chat", "popular_documents", "everything_in_turn"):
        trace, sizes = generate(name, 5000 if small else 100_000), [BLOCK * each for each in (100, 200, 400)]
        compare(name, "simulated", trace, sizes)
        compare(name, "behind an engine", behind_engine(trace, sizes[0] // 2), sizes)
        through_server(name, trace, sizes[1])


def compare(work: str, case: str, trace: RequestTrace, sizes: Sequence[int]) -> None:
    rates = (f"{size:,}: {replay(trace, size):.3f} (LRU {replay_lru(trace, size):.3f})" for size in sizes)
    note(work, case, ", ".join(rates))


def through_server(work: str, trace: RequestTrace, size: int) -> None:
    with node_server(f"{size // trace.block_tokens * EngineTraffic.CHUNK_BYTES}B") as server:
        traffic = EngineTraffic(server.open())
        rate = traffic.play(trace)
    note(work, "through a node server", f"{size:,}: {rate:.3f}, with {traffic.failed_loads} failed loads")


def variations(lines: Lines) -> Iterator[tuple[str, Lines, float]]:
    """Yields other traffic of the same kind, each with the share of the memory that it should get."""
    yield "second half", lines[len(lines) // 2 :], 1
    sessions = defaultdict(list)
    for line in lines:
        sessions[line.get("session")].append(line)
    if None in sessions:
        return
    starts = [session[0]["timestamp"] for session in sessions.values()]
    for seed, share in (1, 1), (2, 1), (3, 0.5), (4, 0.5):
        rng, moved = random.Random(seed), []
        for session in rng.sample(list(sessions.values()), int(share * len(sessions))):
            shift = rng.uniform(min(starts), max(starts)) - session[0]["timestamp"]
            moved += [line | {"timestamp": line["timestamp"] + shift} for line in session]
        moved.sort(key=lambda line: line["timestamp"])
        yield f"{share:.0%} of sessions, new starts {seed}", moved, share


def on_trace(path: Path, sizes: Sequence[int], block_tokens: int) -> None:
    def parse(lines: Lines) -> RequestTrace:
        return RequestTrace(msgspec.convert(lines, list[TraceRequest]), block_tokens)

    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        lines = [json.loads(line) for line in file]
    compare(path.name, "as given", trace := parse(lines), sizes)
    compare(path.name, "behind an engine", behind_engine(trace, sizes[0] // 2), sizes)
    through_server(path.name, trace, sizes[0])
    for case, changed, share in variations(lines):
        compare(path.name, case, parse(changed), [int(share * size) for size in sizes])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--block-tokens", type=int, default=BLOCK)
    arguments = parser.parse_args()
    on_trace(arguments.trace, arguments.sizes, arguments.block_tokens)
