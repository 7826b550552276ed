"""The policy against LRU, on workloads of many shapes."""

import pytest

from kvpool.tools.simulate.replay import behind_engine, ceiling, replay, replay_lru
from tests.support.traces import BLOCK, WORKLOADS, generate


@pytest.mark.parametrize("length", [50, 200, 1000, 5000])
@pytest.mark.parametrize("name", WORKLOADS)
def test_it_never_trails_lru_by_a_hundredth(name, length):
    trace = generate(name, length)
    for blocks in 0, 1, 7, 30, 80, 170, 480, 1500:
        assert replay(trace, blocks * BLOCK) >= replay_lru(trace, blocks * BLOCK) - 0.01, blocks
    assert replay(trace, 2**50) == ceiling(trace)


@pytest.mark.parametrize("name", ["popular_documents", "hot_set_and_scans", "system_prompts"])
def test_it_beats_lru_where_reuse_predicts_reuse(name):
    trace = generate(name, 20_000)
    assert replay(trace, 200 * BLOCK) > replay_lru(trace, 200 * BLOCK) + 0.05


@pytest.mark.parametrize("name", ["loop", "agents"])
@pytest.mark.parametrize("engine_blocks", [0, 80])
def test_it_keeps_a_part_of_a_loop_that_is_larger_than_the_pool(name, engine_blocks):
    trace = behind_engine(generate(name, 40_000), engine_blocks * BLOCK)
    assert replay(trace, 200 * BLOCK) > replay_lru(trace, 200 * BLOCK) + 0.1
