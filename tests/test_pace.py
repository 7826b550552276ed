import pytest

from kvpool.connector.scheduler.cost_model import PROBE_SECONDS, LoadCostModel
from kvpool.transfer import JobResult
from tests.rig import Engine, Setup, pool, prompt

SIZE, TOKENS = 2**30, 8000


def measured(*load_seconds, size=SIZE):
    """Computing the hit takes a second."""
    pace = LoadCostModel()
    pace.on_prefill_ended(TOKENS, 1.0)
    for seconds in load_seconds:
        pace.on_load_ended("disk", size, seconds, now=0)
    return pace


def test_a_tier_that_is_slower_than_computing_is_declined_and_no_other():
    pace = measured(3, 3)
    assert not pace.is_worth_loading("disk", SIZE, TOKENS, now=1)
    assert pace.is_worth_loading("memory", SIZE, TOKENS, now=1)


@pytest.mark.parametrize("loads", [(), (3,), (0.2, 3), (1.1, 1.1)], ids=["none", "one", "one slow", "close"])
def test_nothing_is_declined_without_clear_evidence(loads):
    assert measured(*loads).is_worth_loading("disk", SIZE, TOKENS, now=1)


def test_nothing_is_declined_before_a_prefill_was_timed():
    pace = LoadCostModel()
    for _ in range(3):
        pace.on_load_ended("disk", SIZE, 100, now=0)
    assert pace.is_worth_loading("disk", SIZE, TOKENS, now=1)


def test_the_latency_of_small_loads_is_not_held_against_a_large_one():
    assert measured(0.5, 0.5, size=SIZE // 100).is_worth_loading("disk", SIZE, TOKENS, now=1)


def test_one_probe_goes_through_and_a_fast_one_ends_the_declining():
    pace, later = measured(3, 3), PROBE_SECONDS + 1
    assert pace.is_worth_loading("disk", SIZE, TOKENS, later)
    pace.on_load_started("disk", SIZE, later)
    assert not pace.is_worth_loading("disk", SIZE, TOKENS, later)
    pace.on_load_ended("disk", SIZE, 0.2, later)
    assert pace.is_worth_loading("disk", SIZE, TOKENS, later)


def test_a_stream_of_small_hits_neither_hides_the_evidence_nor_stands_in_for_the_probe():
    pace = measured(3, 3)
    for _ in range(100):
        pace.on_load_ended("disk", SIZE // 100, 0.03, now=PROBE_SECONDS - 1)
    assert not pace.is_worth_loading("disk", SIZE, TOKENS, now=PROBE_SECONDS - 1)
    assert pace.is_worth_loading("disk", SIZE, TOKENS, now=PROBE_SECONDS + 1)


def test_short_prefills_say_nothing_of_a_long_one():
    pace = LoadCostModel()
    for _ in range(20):
        pace.on_prefill_ended(TOKENS // 100, 0.01)
        pace.on_load_ended("disk", SIZE, 3, now=0)
    assert pace.is_worth_loading("disk", SIZE, TOKENS, now=1)
    pace.on_prefill_ended(TOKENS, 1.0)
    assert not pace.is_worth_loading("disk", SIZE, TOKENS, now=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "declines", "load_ends_well", "third_hit"),
    [
        ("kv_both", True, True, 0),
        ("kv_both", True, False, 0),
        ("kv_both", False, True, 192),
        ("kv_consumer", True, True, 192),
    ],
    ids=["slow", "timing out", "turned off", "consumer"],
)
def test_an_engine_declines_after_two_slow_loads_and_a_probe_brings_it_back(
    role, declines, load_ends_well, third_hit, tmp_path, monkeypatch
):
    def hit(engine, tokens):
        external = engine.generate(tokens).external
        engine.forget()
        return external

    store = {"backend": "disk", "disk": {"path": tmp_path}, "timeout": 60, "lookup_timeout": 60}
    tokens = prompt(200)
    with Engine(Setup(), pool(**store)) as writer:
        hit(writer, tokens)
    monkeypatch.setattr("kvpool.connector.scheduler.cost_model.PROBE_SECONDS", 3600)
    with Engine(Setup(), pool(role, decline_slow_hits=declines, **store)) as engine:
        assert hit(engine, prompt(200, seed=1)) == 0
        with monkeypatch.context() as slow:
            slow.setattr(
                "kvpool.transfer.progress.JobResult", lambda job, *_: JobResult(job, load_ends_well, 1000)
            )
            hits = [hit(engine, tokens) for _ in range(3)]
        assert hits == [192 * load_ends_well] * 2 + [third_hit]
        assert engine.counters["missed_tokens", "declined"] == 192 - third_hit
        monkeypatch.setattr("kvpool.transfer.progress.JobResult", lambda job, ok, *_: JobResult(job, ok, 0))
        with monkeypatch.context() as later:
            later.setattr("kvpool.connector.scheduler.cost_model.PROBE_SECONDS", 0)
            assert hit(engine, tokens) == 192
        assert hit(engine, tokens) == 192
