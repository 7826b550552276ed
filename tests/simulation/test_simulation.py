import time
from collections import Counter

import pytest

from tests.simulation import world
from tests.simulation.breaks import BREAKS
from tests.simulation.scenario import FAMILIES, QUICK, first_violation, simulate
from tests.simulation.store import FAULTS

pytestmark = pytest.mark.slow


def test_the_quick_seeds_violate_nothing_and_reach_every_kind_of_event():
    counts = sum((simulate(seed)[0] for seed in QUICK), Counter())
    events = [
        *(f"fault: {fault}" for fault in (*FAULTS, "restart")),
        *(f"tokens loaded: {family}" for family in FAMILIES),
        *(f"aborts while {state}" for state in ("WAITING", "WAITING_FOR_REMOTE_KVS", "RUNNING", "PREEMPTED")),
        *("preemptions", "failed loads", "failed saves", "layer-wise loads", "layer-wise saves"),
        *("tokens declined", "tokens given back", "loads cancelled"),
        *("tokens audited", "verdicts", "objects put together"),
        *("waits for a shared load", "bursts that loaded once"),
        *("tails checked", "hits on a tail", "states of answers checked", "stops"),
        *("objects checked", "hits that were due", "hits on another's work", "weight updates and wakes"),
    ]
    assert [event for event in events if not counts[event]] == []


def test_a_seed_replays_exactly():
    first = [simulate(seed) for seed in range(10)]
    assert [simulate(seed) for seed in reversed(range(10))] == first[::-1]
    assert len({trace for _, trace in first}) == 10


def test_a_module_that_binds_the_real_clock_by_name_is_noticed(monkeypatch):
    monkeypatch.setattr("kvpool.transfer.progress.monotonic", time.monotonic, raising=False)
    with pytest.raises(AssertionError, match=r"kvpool\.transfer\.progress keeps the real clock"):
        simulate(0)


def test_a_module_that_the_world_has_not_patched_is_noticed(monkeypatch):
    others = [module for module in world._our_modules() if module.__name__ != "kvpool.transfer.progress"]
    monkeypatch.setattr(world, "_our_modules", lambda: others)
    with pytest.raises(AssertionError, match=r"kvpool\.transfer\.progress has read the real clock"):
        list(map(simulate, range(5)))


@pytest.mark.parametrize("name", BREAKS)
def test_the_quick_seeds_catch_a_deliberate_break_and_name_the_seed(name):
    with BREAKS[name]():
        caught = first_violation(QUICK)
    assert caught, "No seed noticed."
    seed, error = caught
    assert isinstance(error, AssertionError), "The break itself is out of date."
    assert f"--seed {seed}" in error.__notes__[-1]
    simulate(seed)
