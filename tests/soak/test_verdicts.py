"""The soak is too long for CI. These show that its checks can fail."""

from types import SimpleNamespace

import pytest

from tests.soak import __main__ as soak
from tests.soak import load as loads
from tests.soak.usage import ALLOWANCE, leaks

RIGHT = [1, 2, 3]


def answering(tokens, cached=0):
    def post(path, body):
        if tokens is None:
            raise ConnectionResetError
        return {
            "choices": [{"token_ids": tokens}],
            "usage": {"prompt_tokens_details": {"cached_tokens": cached}},
        }

    return type("Engine", (), {"post": staticmethod(post)})


@pytest.fixture(autouse=True)
def no_engine(monkeypatch):
    monkeypatch.setattr(loads, "reference", lambda model, tokens: RIGHT)


def test_a_wrong_output_and_a_failed_request_are_problems_unless_the_engine_was_killed():
    engines = {"good": answering(RIGHT), "wrong": answering([1, 2, 4]), "dead": answering(None)}
    load = loads.Load(engines | {"killed": answering(None)}, rate=1)
    with load.without("killed", drain=False):
        for name in load.engines:
            load.ask(name, 0, "salt")
    wrong, dead = load.problems
    assert "wrong gave [1, 2, 4]" in wrong and "dead failed" in dead
    assert load.interrupted == 1


def test_an_engine_that_never_hits_is_a_problem(monkeypatch):
    ticks = iter(range(0, 10**6, 50))
    monkeypatch.setattr(soak, "time", SimpleNamespace(monotonic=lambda: next(ticks), sleep=lambda _: None))
    load = loads.Load({"a": answering(RIGHT, cached=128), "b": answering(RIGHT)}, rate=1)
    assert soak.hits_come_back(load) == ["The engine b did not hit what a saved"]


@pytest.mark.parametrize("what", ALLOWANCE)
def test_steady_growth_is_a_leak_and_a_warm_up_or_a_spike_is_not(what):
    def samples(values):
        flat = dict.fromkeys(ALLOWANCE, 10)
        return [flat | {what: value} for value in values]

    (leak,) = leaks("engine", samples(range(0, 240, 2)))
    assert what in leak
    assert leaks("engine", samples([0] * 25 + [500] * 90 + [900] + [500] * 4)) == []
