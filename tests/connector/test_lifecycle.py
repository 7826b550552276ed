"""The phases that a request goes through, and the table of them in the manual."""

import re
from pathlib import Path

import pytest

from kvpool.connector.scheduler.state import MOVES, Deferral, RequestPhase, RequestState
from tests.rig import Setup, prompt
from tests.simulation.world import simulated

TOKENS = prompt(100)
PAGE = Path(__file__).parents[2] / "docs/developers/architecture.md"


@pytest.fixture
def phases(monkeypatch):
    """The phases that requests have entered, without repeats."""
    entered, move_to = [], RequestState.move_to

    def note(state, phase):
        if phase is not state.phase:
            entered.append(phase.name)
        move_to(state, phase)

    monkeypatch.setattr(RequestState, "move_to", note)
    return entered


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "OFFERED LOADING ADMITTED RUNNING FINISHED"),
        ({"switch_failure_policy": False}, "PREFETCHING OFFERED LOADING ADMITTED RUNNING FINISHED"),
        ({"layerwise": True}, "PREFETCHING OFFERED ADMITTED RUNNING FINISHED"),
    ],
    ids=["plain", "prefetched", "layer-wise"],
)
def test_a_miss_and_then_a_hit(world, phases, settings, expected):
    engine = world.engine(Setup(), simulated(**settings))
    assert engine.warm(TOKENS).external == 0
    assert phases == ["MISSED", "ADMITTED", "RUNNING", "FINISHED"]
    phases.clear()
    assert engine.generate(TOKENS).external == 64
    assert phases == expected.split()


def test_a_failed_load_leads_back_to_a_miss(world, phases):
    engine = world.engine(Setup())
    engine.warm(TOKENS)
    phases.clear()
    with world.paused("receive"):
        result = engine.add(TOKENS)
        engine.run(lambda: "LOADING" in phases)
        world.pool.evict(world.pool.keys)
    engine.run()
    assert (result.finish, engine.counters["missed_tokens", "load_failed"]) == ("length", 64)
    assert " ".join(phases) == "OFFERED LOADING LOAD_FAILED LOOKING_UP MISSED ADMITTED RUNNING FINISHED"


def test_a_preempted_request_loads_what_it_had_saved(world, phases):
    engine = world.engine(Setup())
    result = engine.add(TOKENS, 20)
    engine.run(lambda: len(result.tokens) > 5)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    phases.clear()
    engine.run()
    assert engine.counters["hit_tokens"] == 64
    assert " ".join(phases) == "PREEMPTED LOOKING_UP OFFERED LOADING ADMITTED RUNNING FINISHED"


def test_the_manual_has_every_phase_with_its_moves_and_every_deferral():
    rows = dict(re.findall(r"^\| `([A-Z_]+)` \|.*\| (.*) \|$", PAGE.read_text(), re.MULTILINE))
    waits = {"LOOKING_UP", "PREFETCHING", "OFFERED", "MISSED"}
    for phase in RequestPhase:
        named = set(re.findall(r"`(\w+)`", rows[phase.name])) | (
            waits if "waiting" in rows[phase.name] else set()
        )
        assert named == {each.name for each in MOVES[phase]}, phase
    assert {deferral.name for deferral in Deferral} <= rows.keys()


def test_a_deferral_is_logged_once_with_its_reason(world, caplog):
    engine = world.engine(Setup())
    with caplog.at_level("DEBUG", "kvpool.connector.scheduler.state"), world.paused("lookup"):
        engine.add(TOKENS)
        for _ in range(3):
            engine.step()
    [line] = [line for line in caplog.messages if "defers" in line]
    assert Deferral.LOOKUP.value in line
