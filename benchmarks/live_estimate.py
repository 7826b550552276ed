"""How far the node server's sampled estimate is from a replay of every chunk, and what it costs."""

import time
from unittest import mock

from benchmarks.figures import duration, note
from kvpool.config import format_size
from kvpool.server.traffic import estimate
from kvpool.server.traffic.estimate import HitRateEstimator
from kvpool.traffic import RequestReport
from tests.support.traffic import conversations, model, report

CHUNK_BYTES = 2**23
"""64 tokens of Llama 3 8B."""
SECONDS_APART = 0.2


def replay(reports: list[RequestReport], capacity: int) -> tuple[list[float], float, int]:
    """Returns the four hit rates, the CPU seconds for a request, and the bytes of the shadows."""
    estimator, started = HitRateEstimator(capacity), time.process_time()
    for number, each in enumerate(reports):
        for _ in estimator.replay(each, number * SECONDS_APART):
            pass
    seconds = (time.process_time() - started) / len(reports)
    size = sum(shadow.index.usage()["index_bytes"] for shadow in estimator.shadows)
    return [estimator.hit_rate(shadow) for shadow in estimator.shadows], seconds, size


def main(small: bool = False) -> None:
    llama = model(chunk_bytes=CHUNK_BYTES)
    turns = conversations(200 if small else 12_000, live=300, turn_chunks=100)
    reports = [report(llama, [*prompt, *answer], len(prompt) * 64) for _, prompt, answer in turns]
    for capacity in 2**38, 2**40:
        sampled, seconds, size = replay(reports, capacity)
        with mock.patch.object(estimate, "MAX_SHADOW_CHUNKS", 2**40):
            exact = replay(reports, capacity)[0]
        error = max(abs(ours - theirs) for ours, theirs in zip(sampled, exact, strict=True))
        detail = (
            f"hit rates {exact[0]:.2f} to {exact[-1]:.2f}, off by {error:.3f} at most; "
            f"{duration(seconds)} a request, {format_size(size)}"
        )
        note("the live estimate", f"a pool of {format_size(capacity)}", detail)
