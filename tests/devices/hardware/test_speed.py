"""`kvpool bench` on the device under test. A wrong byte fails a case; a slow copy is only reported."""

from dataclasses import replace

import pytest

from kvpool.config import Settings
from kvpool.tools.bench.pool import BenchCase, measure
from kvpool.tools.bench.shapes import ASCEND_SHAPES, SHAPES
from tests.devices.hardware.machine import DEVICE, OTHER_BATCHING, QUICK, VARIANTS

CASES = [(name, 16, skipped, "default") for name in SHAPES for skipped in (0, 1)]
CASES += [(name, 64, 0, "default") for name in SHAPES]
CASES += [(name, 128, 0, "default") for name in ASCEND_SHAPES]
CASES += [("llama-8b", 16, 0, variant) for variant in VARIANTS if variant not in ("default", OTHER_BATCHING)]
if OTHER_BATCHING in VARIANTS:
    CASES += [(name, 16, 0, OTHER_BATCHING) for name in SHAPES]
    CASES += [(name, 128, 0, OTHER_BATCHING) for name in ASCEND_SHAPES]


def title(case):
    name, block_tokens, skipped, variant = case
    return f"{name}, {block_tokens}-token blocks, {'one skipped, ' * skipped}{variant}"


@pytest.mark.parametrize("case", CASES, ids=title)
def test_speed(pool, case, record_property):
    name, block_tokens, skipped, variant = case
    shape, size, rounds = (SHAPES | ASCEND_SHAPES)[name], 512 << 20, 5
    if QUICK:
        shape, size, rounds = replace(shape, layers=1), 512 << 10, 1
    settings = Settings.of({**pool.settings.given, "device": VARIANTS[variant]})
    result = measure(
        BenchCase(shape, block_tokens, size, rounds, str(DEVICE), skipped), replace(pool, settings=settings)
    )
    kept = "bytes", "path", "pinned_share", "baseline", "spread", "gb_per_second", "baseline_gb_per_second"
    ratio = result[f"ratio_to_{result['baseline']}"]
    record_property("speed", {"case": title(case), "ratio": ratio} | {key: result[key] for key in kept})
