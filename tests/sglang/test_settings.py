"""Every argument of SGLang's is classed, and a setting that is not keeps engines apart."""

from fnmatch import fnmatchcase
from importlib.resources import files

import pytest

from kvpool.namespace.setting_table import read_table
from tests.support.sglang_engine import SGLangProcess

pytestmark = pytest.mark.slow

TABLE = read_table(files("kvpool") / "sglang/sglang_settings.yaml")
NO_EFFECT = {"covered", "harmless"}


@pytest.fixture(scope="module")
def sglang():
    with SGLangProcess() as process:
        yield process


@pytest.fixture(scope="module")
def defaults(sglang):
    def read(child):
        from sglang.srt.server_args import ServerArgs

        return ServerArgs(model_path="dummy").resolved_dict()

    return sglang.execute(read)


def sort(sglang, arguments, **variables):
    def run(child):
        import os
        from unittest import mock

        from kvpool.sglang.sglang_settings import sort_settings

        with mock.patch.dict(os.environ, variables):
            return dict(sort_settings(arguments))

    return sglang.execute(run)


def test_every_argument_of_sglang_is_classed(defaults):
    assert len(defaults) > 500
    assert defaults.keys() == TABLE["arguments"].keys(), "Mend kvpool/sglang/sglang_settings.yaml."
    effects = {kind.effect for section in TABLE.values() for kind in section.values()}
    assert effects == NO_EFFECT | {"changes_kv", "other_weights", "simulates", "adapter"}


def test_every_pattern_matches_a_variable_of_sglangs(sglang):
    def read(child):
        from kvpool.sglang.sglang_settings import variables

        return variables()

    names = sglang.execute(read)
    assert len(names) > 900
    assert [each for each in TABLE["environment"] if not any(fnmatchcase(n, each) for n in names)] == []


def test_no_default_has_an_effect_and_every_other_value_has_the_one_in_the_table(sglang, defaults):
    assert sort(sglang, defaults) == {}
    found = sort(sglang, dict.fromkeys([*defaults, "new_in_a_later_release"], "other"))
    assert found.pop("unknown") == {"new_in_a_later_release": "other"}
    assert {(effect, name) for effect, names in found.items() for name in names} == {
        (kind.effect, name) for name, kind in TABLE["arguments"].items() if kind.effect not in NO_EFFECT
    }


def test_a_variable_counts_unless_it_is_known_to_be_harmless(sglang):
    variables = {"SGLANG_INT4_WEIGHT": "1", "SGLANG_SIMULATE_UNIFORM_EXPERTS": "1", "SGLANG_LOG_MS": "1"}
    assert sort(sglang, {}, SGLANG_SERVICE_HOST="10.0.0.1", **variables) == {
        "changes_kv": {"SGLANG_INT4_WEIGHT": "1"},
        "simulates": {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "1"},
    }
