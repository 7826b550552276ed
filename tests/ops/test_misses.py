"""Each token that is looked up is a hit, or a miss with its true reason.

`test_metrics.py` scrapes the reasons that a real engine readily gives. These need a steered scheduler.
"""

from unittest import mock

import pytest
from vllm.lora.request import LoRARequest

from kvpool.connector.metrics import MISS_REASONS
from kvpool.connector.scheduler.cost_model import LoadCostModel
from tests.connector.conftest import world
from tests.rig import Engine, Setup, prompt
from tests.simulation.world import simulated

__all__ = ["world"]

TOKENS = prompt(200)
FAILING = {"switch_failure_policy": False}


def outcomes(engine, **options):
    """Where the three chunks of a prompt went: by reason, and `hit`."""
    engine.counters.clear()
    result = engine.generate(TOKENS, **options)
    found = {reason: engine.counters["missed_tokens", reason] for reason in MISS_REASONS}
    found["hit"] = engine.counters["hit_tokens"]
    assert found["hit"] == result.external
    assert sum(found.values()) == engine.counters["lookup_tokens"] == 192
    return {name: tokens for name, tokens in found.items() if tokens}


def warmed(world, connector=None):
    engine = world.engine(Setup(), connector)
    engine.warm(TOKENS)
    return engine


def test_timeout(world):
    engine = warmed(world, simulated(lookup_timeout=0.1))
    with world.paused("lookup"):
        assert outcomes(engine) == {"timeout": 192}


def test_declined(world):
    engine = warmed(world)
    with mock.patch.object(LoadCostModel, "is_worth_loading", return_value=False):
        assert outcomes(engine) == {"declined": 192}


def test_not_held_for_the_part_that_is_past_hold_memory(world):
    warmed(world)
    chunk_bytes = sum(len(world.pool.objects[key]) for key in world.pool.keys) // 3
    engine = world.engine(Setup(), simulated(hold_memory=chunk_bytes, **FAILING))
    assert outcomes(engine) == {"hit": 64, "not_held": 128}


def test_not_held_within_hold_timeout(world):
    engine = warmed(world, simulated(hold_timeout=0.1, **FAILING))
    result = engine.add(TOKENS)
    with world.paused("receive"):
        engine.run(lambda: result.finish)
    assert (result.external, engine.counters["missed_tokens", "not_held"]) == (0, 192)


@pytest.mark.parametrize("settings", [{}, FAILING], ids=["streamed", "held"])
def test_load_failed_is_counted_once(world, settings):
    engine = warmed(world, simulated(**settings))
    world.pool.damage(world.pool.keys[-1])
    assert outcomes(engine) == {"hit": 128, "load_failed": 64}


def test_adapter(world, tmp_path):
    unreadable = LoRARequest("tuned", 1, str(tmp_path))
    assert outcomes(warmed(world), lora_request=unreadable) == {"adapter": 192}


def test_not_ready(world):
    warmed(world)
    with mock.patch.object(Engine, "handshake"):
        engine = world.engine(Setup())
    assert outcomes(engine) == {"not_ready": 192}


def test_unused(world):
    engine = warmed(world)
    ask = engine.connector.get_num_new_matched_tokens

    def outbid(*arguments):  # As `MultiConnector` does to a child whose offer it passes over.
        return None if ask(*arguments)[0] is None else 0, False

    with mock.patch.object(engine.connector, "get_num_new_matched_tokens", outbid):
        assert outcomes(engine) == {"unused": 192}
