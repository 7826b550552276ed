"""The released Python names, entry points and extras. An addition passes these tests, and a removal fails."""

import functools
import importlib
import importlib.metadata
import inspect
import re
from pathlib import Path

import pytest
import yaml

SIGNATURES = yaml.safe_load(Path(__file__).with_name("signatures.yaml").read_text())
ABSTRACT_METHODS = {
    "kvpool.backend:Backend": "exists put get remove",
    "kvpool.store:Store": "open exists reserve commit acquire release remove clear info close",
    "kvpool.store:DirectStore": "open exists reserve commit acquire release remove clear info close "
    "register put_pages get_pages",
    "kvpool.device:Device": "gather scatter",
    "kvpool.accelerator:AcceleratorDevice": "pin unpin",
}
ENTRY_POINTS = {
    "console_scripts": ["kvpool"],
    "vllm.general_plugins": ["kvpool"],
    "kvpool.stores": ["local", "disk", "mooncake", "valkey"],
    "kvpool.devices": ["cpu", "cuda", "npu"],
}


def find(module, name):
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def assert_accepts_old_calls(function, old_parameters):
    """Each old parameter must keep its name, its place and its default, and a new one must be optional."""
    old = inspect.signature(eval(f"lambda {old_parameters}: None")).parameters
    new = {name: each for name, each in inspect.signature(function).parameters.items() if name != "self"}
    for place, (name, parameter) in enumerate(old.items()):
        assert name in new, f"{name} is gone"
        assert new[name].kind in (parameter.kind, parameter.POSITIONAL_OR_KEYWORD), (
            f"{name} is passed otherwise"
        )
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert list(new).index(name) == place, f"{name} has moved"
        if parameter.default is not parameter.empty:
            assert new[name].default is not parameter.empty, f"{name} has become required"
            assert parameter.default in (..., new[name].default), f"{name} has another default"
    for added in (each for name, each in new.items() if name not in old):
        optional = added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert optional, f"{added.name} is new and required"


@pytest.mark.parametrize("module", SIGNATURES)
def test_a_module_keeps_its_names_and_signatures(module):
    for line in SIGNATURES[module]:
        name, parameters, value = re.fullmatch(r"([\w.]+)(?:\((.*)\)| = (.*))?", line).groups()
        try:
            found = find(module, name)
            if parameters is not None:
                assert_accepts_old_calls(found, parameters)
            if value is not None:
                assert found == eval(value)
        except (AssertionError, AttributeError) as error:
            pytest.fail(f"{module}.{line}: {error}")


@pytest.mark.parametrize("name", ABSTRACT_METHODS)
def test_a_subclass_needs_no_new_method(name):
    assert find(*name.split(":")).__abstractmethods__ <= set(ABSTRACT_METHODS[name].split())


def test_errors_are_caught_as_before():
    from kvpool.errors import ConfigError, KVPoolError, StoreError, UnsupportedError

    assert all(issubclass(error, KVPoolError) for error in (ConfigError, StoreError, UnsupportedError))
    assert issubclass(KVPoolError, Exception) and issubclass(ConfigError, ValueError)


@pytest.mark.parametrize("group", ENTRY_POINTS)
def test_entry_points_load(group):
    points = importlib.metadata.distribution("kvpool").entry_points.select(group=group)
    for name in ENTRY_POINTS[group]:
        assert callable(points[name].load())


def test_the_vllm_plugin_is_the_released_function():
    (point,) = importlib.metadata.distribution("kvpool").entry_points.select(group="vllm.general_plugins")
    assert point.load() is find("kvpool.connector", "register")


@pytest.mark.parametrize(
    ("extra", "package"),
    [("mooncake", "mooncake"), ("valkey", "valkey"), ("plot", "matplotlib"), ("testing", "pytest")],
)
def test_an_extra_brings_its_package(extra, package):
    requirements = importlib.metadata.requires("kvpool")
    assert any(re.fullmatch(f"{package}.*extra == .{extra}.", line) for line in requirements)
