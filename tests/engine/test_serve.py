"""`vllm serve`, as its user sees it."""

import json
import sys

import pytest

from tests.conftest import servers_in
from tests.support.harness import Engine, EngineError, Server, check, connector, prompt, wait_for_hit
from tests.support.process import ROOT, SHUTDOWN, tracebacks

pytestmark = pytest.mark.engine


def serve(config, **options):
    return Server("llama", "--kv-transfer-config", json.dumps(config), **options)


def test_with_no_settings_the_pool_starts_itself_and_survives_a_forced_shutdown(runtime_dir):
    tokens, config = prompt(300), {"kv_connector": "KVPoolConnector", "kv_role": "kv_both"}
    with serve(config) as first:
        check(first.generate(tokens), 0, tokens)
        wait_for_hit(first, tokens, 256)  # With the default deadlines, a busy machine may miss.
        node_servers = servers_in(runtime_dir)
        first.kill()
    assert len(node_servers) == 1
    assert "kvpool backend: local (the default)" in first.log
    assert "kvpool stop" in first.log

    with serve(config) as second:
        assert servers_in(runtime_dir) == node_servers
        check(second.generate(tokens, kv_transfer_params={"skip_save": True}), 256, tokens)
    assert tracebacks(first.log) + tracebacks(second.log) == []
    assert SHUTDOWN in second.log


@pytest.mark.parametrize(
    ("file", "stopping", "counts"),
    [(".venv/vllm/x.py", False, 1), (".venv/vllm/x.py", True, 0), ("backends/kvpool_backends/x.py", True, 1)],
)
def test_only_vllms_own_tracebacks_at_shutdown_are_excused(file, stopping, counts):
    log = f'{SHUTDOWN * stopping}\nTraceback (most recent call last):\n  File "{ROOT / file}", line 1\n'
    assert len(tracebacks(log)) == counts


def test_settings_come_from_a_file_and_the_connector_from_its_module_path(runtime_dir, tmp_path):
    file = tmp_path / "kvpool.yaml"
    file.write_bytes(b"\xef\xbb\xbfchunk_tokens: '100'\r\nlocal:\r\n  memory: 8MiB\r\n")
    tokens = prompt(300)
    with serve(connector(config=str(file)) | {"kv_connector_module_path": "kvpool.connector"}) as server:
        check(server.generate(tokens), 0, tokens)
        server.forget()
        check(server.generate(tokens), 2 * 112, tokens)  # 100 tokens, rounded up to blocks of 16.
    assert "The pool is smaller than the device's cache" in server.log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chunk_token": 64}, "did you mean chunk_tokens?"),
        ({"local": {"memory": "plenty"}}, "local.memory: 'plenty' is not a size"),
        (
            {"config": "/nonexistent/kvpool.yaml"},
            "Cannot read the kvpool settings file /nonexistent/kvpool.yaml",
        ),
        ({"backend": "disk"}, "The disk store needs disk.path"),
        ({"local": {"tiers": ["disk"]}}, "The disk store needs disk.path"),
        ({"backend": "mooncake"}, "The mooncake store needs mooncake.master_server_address"),
    ],
    ids=["key", "value", "file", "disk", "tier", "mooncake"],
)
def test_a_bad_setting_stops_start_up_with_one_message(runtime_dir, settings, message):
    with pytest.raises(EngineError) as failure:
        serve(connector(**settings))
    assert failure.value.log.count(message) == 1
    assert "Traceback" not in failure.value.log
    assert not servers_in(runtime_dir)


def test_an_engine_that_does_not_use_kvpool_imports_none_of_it(runtime_dir):
    with Engine() as engine:
        check(engine.generate(prompt(100)), 0, prompt(100))
        modules = engine.run(lambda llm: [name for name in sys.modules if name.startswith("kvpool")])
    assert sorted(modules) == ["kvpool", "kvpool.connector"]
    assert not list(runtime_dir.iterdir())
