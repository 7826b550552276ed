"""Real engines that differ in one thing: each misses and says why once, and `kvpool explain` names it."""

import re

import pytest

from tests.ops.commands import kvpool
from tests.support.harness import Engine, check, checkpoint, connector, prompt, saved, wait_until
from tests.support.node_server import node_server

pytestmark = pytest.mark.engine

TOKENS = prompt(200)
TWIN = "kvpool cannot share KV with namespace"
CAUSES = {
    "weights": ({"seed": 1}, "Load the same checkpoint"),
    "dtype": ({"dtype": "bfloat16"}, "--dtype"),
    "byte_format": ({"settings": {"byte_format": "canonical"}}, "Opaque pages"),
}


@pytest.fixture(scope="module")
def node():
    with node_server(timeout=30) as node:
        yield node


def start(node, seed=0, settings=(), **arguments):
    config = connector(**node.settings | dict(settings))
    return Engine(checkpoint("llama", seed), served_model_name="ours", kv_transfer_config=config, **arguments)


def recorded(node, engine):
    """The id of the engine's namespace, once it is on record."""
    namespace = re.search(r"kvpool namespace (\w+):", engine.log)[1]
    wait_until(lambda: namespace in kvpool("explain", "-c", node.config).out, "the engine's record")
    return namespace


@pytest.fixture(scope="module")
def first(node):
    with start(node) as engine:
        saved(engine, TOKENS)
        check(engine.generate(TOKENS), 192, TOKENS)
        namespace = recorded(node, engine)
    assert TWIN not in engine.log
    return namespace


@pytest.mark.parametrize("fact", CAUSES)
def test_the_one_cause_is_named_with_its_remedy(node, first, fact):
    change, remedy = CAUSES[fact]
    with start(node, **change) as engine:
        saved(engine, TOKENS)
        assert engine.generate(TOKENS).pooled > 0
        second = recorded(node, engine)
        wait_until(lambda: TWIN in engine.log, "the warning")
    (warning,) = [line for line in engine.log.splitlines() if TWIN in line]
    assert f"{TWIN} {first}" in warning and remedy in warning
    assert re.findall(r"\. (\w+) is .*? here and ", warning) == [fact]

    (pair,) = kvpool("explain", first, second[:8], "-c", node.config, "--json").json["pairs"]
    (cause,) = pair["differences"]
    assert (pair["ours"], pair["theirs"], cause["fact"]) == (first, second, fact)
    assert cause["ours"] != cause["theirs"] and remedy in cause["remedy"]
    assert f"  {fact}: " in kvpool("explain", "-c", node.config).out


def test_engines_that_only_cut_their_objects_differently_share_and_nobody_is_warned(node, first):
    with start(node, settings={"chunk_tokens": 128}) as engine:
        check(engine.generate(TOKENS), 128, TOKENS)
        second = recorded(node, engine)
    report = kvpool("explain", first, second, "-c", node.config, "--json").json
    assert (report["pairs"], [each["theirs"] for each in report["shared"]]) == ([], [second])
    assert f"{TWIN} {first}" not in engine.log
    assert "share. They only cut" in kvpool("explain", "-c", node.config).out
    assert f"still hit on {first}" in kvpool("clear", second, "-c", node.config, "--yes").out


def test_a_tag_is_meant_and_clearing_it_leaves_the_other_namespace(node, first):
    with start(node, settings={"namespace": "canary"}) as engine:
        saved(engine, TOKENS)
        recorded(node, engine)
        report = kvpool("explain", first, "canary", "-c", node.config, "--json").json
        assert [cause["fact"] for cause in report["pairs"][0]["differences"]] == ["tag"]
        before = node.status()["namespaces"][first]["objects"]
        assert kvpool("clear", "canary", "-c", node.config, "--yes", "--json").json["removed"] == before > 0
        saved(engine, TOKENS)
        check(engine.generate(TOKENS), 192, TOKENS)
    assert TWIN not in engine.log
    assert node.status()["namespaces"][first]["objects"] == before
