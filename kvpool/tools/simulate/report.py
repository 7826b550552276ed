"""Replays a trace at several capacities, and gathers the results of `kvpool simulate`."""

from collections.abc import Iterable
from typing import Any

from kvpool.tools.simulate.replay import ceiling, replay, replay_lru
from kvpool.tools.simulate.trace import RequestTrace

_SWEEP_POINTS = 8


def sweep(trace: RequestTrace) -> list[int]:
    """Returns capacities in tokens that halve from one that fits the whole trace."""
    return [max(trace.distinct_tokens >> shift, trace.block_tokens) for shift in range(_SWEEP_POINTS)]


def simulation_report(
    trace: RequestTrace, capacities: Iterable[int], bytes_per_token: int | None
) -> dict[str, Any]:
    """Returns the hit rates at these capacities in tokens, as JSON data."""
    engine_share = 1 - trace.lookup_tokens / trace.input_tokens
    points = [
        {
            "capacity_tokens": tokens,
            "capacity_gib": tokens * bytes_per_token / 2**30 if bytes_per_token else None,
            "hit_rate": (hit_rate := replay(trace, tokens)),
            "total_hit_rate": engine_share + hit_rate * (1 - engine_share),
            "lru_hit_rate": replay_lru(trace, tokens),
        }
        for tokens in capacities
    ]
    return {
        "requests": trace.request_count,
        "input_tokens": trace.input_tokens,
        "distinct_tokens": trace.distinct_tokens,
        "bytes_per_token": bytes_per_token,
        "engine_hit_rate": engine_share,
        "unlimited_hit_rate": ceiling(trace),
        **(points[0] if len(points) == 1 else {}),
        "points": points,
        "warnings": trace.warnings,
    }
