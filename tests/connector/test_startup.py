"""kvpool beside other versions of vLLM, and in engines that do not use it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import vllm
from vllm.config import KVTransferConfig
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

import kvpool.connector
from kvpool.connector import compat
from kvpool.errors import UnsupportedError
from tests.rig import Engine, Setup, pool, prompt
from tests.rig.setups import altered


@pytest.fixture
def version(monkeypatch):
    def pretend(number):
        monkeypatch.setattr(vllm, "__version__", number)
        compat.warn_if_untested.cache_clear()

    yield pretend
    compat.warn_if_untested.cache_clear()


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(compat.log, "warning", lambda message, *args: said.append(message % args))
    return said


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
    version("0.29.1")
    with pytest.raises(SystemExit, match=r"^kvpool: .*needs vLLM 0\.30 to 0\.35, and this is 0\.29\.1"):
        getattr(kvpool.connector, name)


def test_a_newer_vllm_starts_with_a_warning_and_shares_only_with_its_own_version(version, warnings):
    tested = compat.engine_generation()
    version("0.36.2")
    with Engine(Setup(tp=2), pool(local={"memory": "64MiB"}, timeout=30, lookup_timeout=30)) as engine:
        engine.generate(prompt(200))
        engine.forget()
        assert engine.generate(prompt(200)).external == 192
    assert ["0.36.2" in warning for warning in warnings] == [True]
    assert (tested, compat.engine_generation()) == ("0.35", "0.36.2")


def test_a_newer_vllm_that_lacks_a_hook_is_refused_by_its_name(version, monkeypatch):
    version("1.0.0")
    monkeypatch.delattr(KVConnectorBase_V1, "has_pending_push_work")
    with pytest.raises(SystemExit, match=r"lacks KVConnectorBase_V1\.has_pending_push_work,"):
        _ = kvpool.connector.KVPoolConnector


def test_a_vllm_that_lacks_an_imported_name_is_refused_by_that_name(monkeypatch):
    monkeypatch.delitem(sys.modules, "kvpool.connector.connector", raising=False)
    monkeypatch.delattr("vllm.distributed.kv_events.KVCacheEvent")
    with pytest.raises(SystemExit, match=r"^kvpool: vLLM .* lacks .*KVCacheEvent"):
        _ = kvpool.connector.KVPoolConnector


def test_each_look_at_the_stack_that_finds_nothing_takes_the_safe_side_and_says_so(warnings, monkeypatch):
    with Engine(Setup(), pool(local={"memory": "64MiB"})) as engine:
        assert (engine.connector.pool_config.wrapped, warnings) == (False, [])
        config = altered(engine.config, kv_transfer_config=KVTransferConfig(**pool()))
        unseen = kvpool.connector.KVPoolConnector(
            config, KVConnectorRole.WORKER, engine.ranks[0].cache_config
        )
    assert (
        unseen.pool_config.wrapped
        and unseen.pool_config.requires_prefetch
        and not unseen.pool_config.switches_policy
    )
    assert (compat.model_runner(), compat.ask_workers(print), compat.reservation_release()) == (
        None,
        [],
        None,
    )
    subjects = (
        "whether another connector wraps it",
        "the engine's model",
        "the engine's workers",
        "the scheduler",
    )
    assert all(subject in warning for subject, warning in zip(subjects, warnings, strict=True))
    monkeypatch.delattr(ECConnectorBase, "bind_encoder_cache_query")
    with pytest.raises(UnsupportedError, match="cannot find the scheduler"):
        compat.encoder_cache_query()


def test_only_one_module_for_each_engine_looks_at_the_stack_or_at_its_version():
    root = Path(kvpool.__file__).parents[1]
    signs = re.compile(r"currentframe|_getframe|inspect\.stack|vllm\.__version__|version\(.vllm")
    sources = [*root.glob("kvpool/**/*.py"), *root.glob("backends/**/*.py")]
    found = {str(path.relative_to(root)) for path in sources if signs.search(path.read_text())}
    assert found == {"kvpool/connector/compat.py", "kvpool/sglang/engine.py"}
