"""Every setting of vLLM is classed, and one that is not keeps engines apart."""

import dataclasses
import typing

import pytest
from vllm import envs
from vllm.config import CacheConfig, VllmConfig

from kvpool.connector.identity.namespace import with_loaded_weights
from kvpool.connector.identity.vllm_settings import ENVIRONMENT, sort_settings, table
from tests.connector.configs import config_of, differences, loaded

EFFECTS = {"covered", "changes_kv", "changes_media", "simulates", "adapter", "nested", "harmless"}


def config_classes(annotation, found):
    """Every config class that `annotation` names, or that one of those holds."""
    is_config = dataclasses.is_dataclass(annotation) and annotation.__module__.startswith("vllm.config")
    if is_config and annotation not in found:
        found.append(annotation)
        for field in dataclasses.fields(annotation):
            config_classes(field.type, found)
    for argument in typing.get_args(annotation):
        config_classes(argument, found)
    return found


def unclassed_fields():
    classes = config_classes(VllmConfig, [])
    assert len(classes) > 25
    return [
        f"{each.__name__}.{field.name}"
        for each in classes
        for field in dataclasses.fields(each)
        if field.name not in table().get(each.__name__, {})
    ]


def unclassed_variables():
    names = [name for name in envs.environment_variables if name.startswith("VLLM_")]
    assert len(names) > 200
    return [name for name in names if name not in table()[ENVIRONMENT]]


@pytest.mark.parametrize("unclassed", [unclassed_fields, unclassed_variables])
def test_every_setting_of_vllm_is_classed(unclassed):
    assert unclassed() == [], "Say in kvpool/connector/identity/vllm_settings.yaml whether these change KV."


def test_the_table_has_only_known_effects():
    assert {kind.effect for section in table().values() for kind in section.values()} == EFFECTS


def test_a_default_engine_has_no_setting_to_add(model):
    found = sort_settings(config_of(model))
    assert found.changes_kv == found.changes_media == found.simulates == found.unknown == {}


def with_new_field(model, value):
    config = config_of(model)
    newer = dataclasses.make_dataclass(
        "Newer", [("novelty", object, None)], bases=(CacheConfig,), kw_only=True
    )
    config.cache_config.__class__, config.cache_config.novelty = newer, value
    return loaded(config)


def test_a_field_that_kvpool_has_never_seen_goes_into_the_namespace(model):
    one, same, other = (with_new_field(model, value) for value in ("secret-1", "secret-1", "secret-2"))
    assert (differences(one, same), differences(one, other)) == (set(), {"unknown_settings"})
    assert "cache_config.novelty" in one.facts["unknown_settings"]
    assert "secret" not in str(one.facts)


def test_a_variable_that_kvpool_has_never_seen_does_too_if_vllm_defines_it(model, monkeypatch):
    usual = loaded(config_of(model))
    monkeypatch.setenv("VLLM_SERVICE_HOST", "10.0.0.7")
    monkeypatch.setitem(envs.environment_variables, "VLLM_NOVELTY", lambda: None)
    assert not differences(usual, loaded(config_of(model)))
    monkeypatch.setenv("VLLM_NOVELTY", "1")
    assert differences(usual, loaded(config_of(model))) == {"unknown_settings"}


@pytest.mark.parametrize(
    ("arguments", "variables", "facts"),
    [
        ({}, {"VLLM_VIDEO_LOADER_BACKEND": "opencv_dynamic"}, {"settings"}),
        ({}, {"VLLM_VIDEO_LOADER_BACKEND": "opencv", "VLLM_PORT": "9000"}, set()),
        ({"attention_config": {"use_prefill_query_quantization": True}}, {}, {"settings"}),
        ({"additional_config": {"combine_quant_mode": 2}}, {}, {"settings"}),
        ({"additional_config": {"enable_cpu_binding": False}}, {}, set()),
        ({"additional_config": {"novelty": 1}}, {}, {"unknown_settings"}),
    ],
    ids=str,
)
def test_a_setting_counts_as_the_table_says(model, monkeypatch, arguments, variables, facts):
    usual = loaded(config_of(model))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert differences(usual, loaded(config_of(model, **arguments))) == facts


def test_simulated_routing_is_never_shared_not_even_after_an_update(model, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    engines = [loaded(config_of(model), weights_id="v1") for _ in range(2)]
    assert differences(*engines) == {"private"}
    assert differences(*(with_loaded_weights(each, "same") for each in engines)) == {"private"}
