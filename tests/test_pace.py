"""The measurements behind batch sizes and declined hits. `test_never_slower.py` has their effects."""

from types import SimpleNamespace

import pytest

from kvpool.connector.scheduler.cost_model import LoadCostModel
from kvpool.transfer.jobs import TOO_SLOW, JobResult
from kvpool.utils.pace import SMALLEST_BATCH_BYTES, LinkPace

SIZE, TOKENS = 2**30, 800


def fetched(model, seconds, size=SIZE):
    model.on_fetch_ended("disk", size, JobResult(0, True, seconds, link_seconds=seconds))


def measured(*load_seconds, size=SIZE):
    """Computing the hit takes 0.1 s."""
    model = LoadCostModel()
    model.on_prefill_ended(TOKENS, 0.1 / TOKENS)
    for seconds in load_seconds:
        fetched(model, seconds, size)
    return model


@pytest.mark.parametrize("loads", [(0.09, 0.09), (3,)], ids=["twice a little", "once by far"])
def test_a_tier_that_is_slower_than_computing_is_declined_and_no_other(loads):
    model = measured(*loads)
    assert not model.is_worth_loading("disk", SIZE, TOKENS)
    assert model.is_worth_loading("valkey", SIZE, TOKENS)


@pytest.mark.parametrize("loads", [(), (0.3,), (0.02, 0.3), (0.07, 0.07)], ids=str)
def test_nothing_is_declined_without_clear_evidence(loads):
    assert measured(*loads).is_worth_loading("disk", SIZE, TOKENS)


def test_one_load_that_was_given_up_is_evidence_for_hits_of_any_size():
    model = measured()
    model.on_fetch_ended("disk", SIZE, JobResult(0, False, 0.25, TOO_SLOW, link_seconds=2))
    assert not model.is_worth_loading("disk", 100 * SIZE, 100 * TOKENS)


@pytest.mark.parametrize(("seconds", "is_loaded"), [(4, True), (100, False)])
def test_before_a_prefill_was_timed_only_a_very_slow_hit_is_declined(seconds, is_loaded):
    model = LoadCostModel()
    fetched(model, seconds)
    assert model.is_worth_loading("disk", SIZE, TOKENS) == is_loaded


def test_the_latency_of_small_loads_is_not_held_against_a_large_one():
    assert measured(0.05, 0.05, size=SIZE // 100).is_worth_loading("disk", SIZE, TOKENS)


def test_a_stream_of_small_hits_does_not_hide_the_evidence_and_one_fast_probe_ends_it():
    model = measured(3)
    for _ in range(100):
        fetched(model, 0.03, SIZE // 100)
    assert not model.is_worth_loading("disk", SIZE, TOKENS)
    fetched(model, 0.005, SIZE // 10)
    assert model.is_worth_loading("disk", SIZE, TOKENS)


def test_a_long_prefill_corrects_what_short_ones_have_said_of_it():
    model = measured(30, size=100 * SIZE)
    assert not model.is_worth_loading("disk", 100 * SIZE, 100 * TOKENS)
    model.on_prefill_ended(100 * TOKENS, 40 / (100 * TOKENS))
    for _ in range(20):
        model.on_prefill_ended(TOKENS, 0.1 / TOKENS)
    assert model.is_worth_loading("disk", 100 * SIZE, 100 * TOKENS)


@pytest.fixture
def move(monkeypatch):
    """Moves a batch of the size that a pace asks for, on a clock of its own, and returns how long it took."""
    clock, pace = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), LinkPace(0.25)
    monkeypatch.setattr("kvpool.utils.pace.time", clock)

    def move(rate, latency=0.0):
        with pace.moving(size := pace.batch_bytes(2**26)):
            clock.now += (seconds := latency + size / rate)
        return size, seconds

    return move


def test_batches_grow_on_a_fast_link_and_shrink_at_once_when_it_turns_slow(move):
    assert [move(1e10)[0] for _ in range(6)] == [2**18, 2**20, 2**22, 2**24, 2**26, 2**26]
    assert [move(16e6)[1] for _ in range(3)][1:] == pytest.approx([0.25, 0.25], rel=0.01)


def test_a_store_whose_round_trip_is_longer_than_a_batch_should_be_still_gets_large_ones(move):
    assert [move(1e9, latency=0.3)[0] for _ in range(10)][-1] == 2**26


def test_no_batch_on_a_very_slow_link_takes_much_over_a_second(move):
    sizes, seconds = zip(*(move(2e5) for _ in range(10)), strict=True)
    assert set(sizes) == {SMALLEST_BATCH_BYTES} and max(seconds) < 1.5
