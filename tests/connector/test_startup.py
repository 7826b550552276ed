"""kvpool beside other versions of vLLM, and in engines that do not use it."""

import subprocess
import sys

import pytest
import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

import kvpool.connector
from kvpool.connector import startup


@pytest.fixture
def version(monkeypatch):
    def pretend(number):
        monkeypatch.setattr(vllm, "__version__", number)
        startup.check_vllm.cache_clear()

    yield pretend
    startup.check_vllm.cache_clear()


def test_registering_imports_nothing_more_and_survives_a_vllm_without_factories():
    code = """
import sys, types
sys.modules["vllm"] = types.ModuleType("vllm")
import kvpool.connector
kvpool.connector.register()
print(*sorted(name for name in sys.modules if name.startswith(("kvpool", "numpy", "torch", "pydantic"))))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "kvpool",
        "kvpool.connector",
    ]


def test_registering_twice_is_harmless():
    kvpool.connector.register()
    kvpool.connector.register()
    assert (
        KVConnectorFactory.get_connector_class_by_name("KVPoolConnector") is kvpool.connector.KVPoolConnector
    )


@pytest.mark.parametrize("name", ["KVPoolConnector", "KVPoolECConnector"])
def test_an_older_vllm_gets_one_message(version, name):
    version("0.32.1")
    with pytest.raises(SystemExit, match=r"^kvpool: .*needs vLLM 0\.35 or later, and this is 0\.32\.1"):
        getattr(kvpool.connector, name)


def test_a_newer_vllm_starts_with_a_warning_and_shares_only_with_its_own_version(version, monkeypatch):
    warnings, tested = [], startup.engine_generation()
    monkeypatch.setattr(startup.log, "warning", lambda message, *args: warnings.append(message % args))
    version("0.36.2")
    assert issubclass(kvpool.connector.KVPoolConnector, KVConnectorBase_V1)
    assert ["0.36.2" in warning for warning in warnings] == [True]
    assert (tested, startup.engine_generation()) == ("0.35", "0.36.2")


def test_a_newer_vllm_that_lacks_a_hook_is_refused_by_its_name(version, monkeypatch):
    version("1.0.0")
    monkeypatch.delattr(KVConnectorBase_V1, "has_pending_push_work")
    with pytest.raises(SystemExit, match=r"lacks KVConnectorBase_V1\.has_pending_push_work,"):
        _ = kvpool.connector.KVPoolConnector
