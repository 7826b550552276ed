"""The Yuanrong store against real workers, and the settings of vllm-ascend's backend for it."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvpool.backend import name_of
from kvpool.config import load_settings
from kvpool.errors import ConfigError, StoreError
from kvpool.store import check_store
from kvpool.testing import StoreConformance, eventually, load, make_keys, save
from kvpool_backends.yuanrong import settings as yuanrong_settings
from tests.stores.conftest import counted, works
from tests.support.harness import Engine, check, connector, prompt, wait_for_hit
from tests.support.node_server import node_server
from tests.support.yuanrong import YuanrongWorker

MIB = 2**20


@pytest.fixture(scope="module")
def worker(isolated, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, YuanrongWorker(megabytes=128) as worker:
        patch.setenv("DATASYSTEM_CLIENT_LOG_DIR", str(tmp_path_factory.mktemp("logs")))
        yield worker


@pytest.fixture
def connect(opened):
    return lambda worker, **more: opened(backend="yuanrong", yuanrong=worker.section, **more)


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    def write(content):
        (path := tmp_path / "yuanrong.json").write_text(json.dumps(content))
        monkeypatch.setenv("YR_CONFIG_PATH", str(path))
        return path

    return write


def test_the_file_of_vllm_ascend_is_read_and_what_has_no_effect_is_reported(config_file, monkeypatch):
    warnings = []
    monkeypatch.setattr(yuanrong_settings.log, "warning_once", warnings.append)
    config_file({"worker_addr": "[::1]:31501", "enable_remote_h2d": True, "connect_timeout_ms": 9000})
    assert load_settings(inline={"backend": "Yuanrong"}).section("yuanrong").host_and_port == ("::1", 31501)
    assert {warning.split()[0] for warning in warnings} == {"yuanrong.enable_remote_h2d"}
    inline = {"backend": "yuanrong", "yuanrong": {"Worker-Addr": " node-1:9 "}}
    assert load_settings(inline=inline).section("yuanrong").host_and_port == ("node-1", 9)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "needs yuanrong.worker_addr"),
        ([], "must hold a JSON object"),
        *(({"worker_addr": each}, "as host:port") for each in ("node", "a:0", "a:70000", "tcp://a:1", 31501)),
    ],
)
def test_a_bad_file_names_the_cause(config_file, content, message):
    config_file(content)
    with pytest.raises(ConfigError, match=message):
        check_store(load_settings(inline={"backend": "yuanrong"}))


@pytest.mark.slow
class TestYuanrong(StoreConformance):
    @pytest.fixture
    def settings(self, worker):
        return {"backend": "yuanrong", "yuanrong": worker.section}


@pytest.mark.engine
def test_an_engine_that_was_only_renamed_hits_after_a_restart(worker, config_file):
    env = {"YR_CONFIG_PATH": config_file(worker.section | {"enable_remote_h2d": False})}
    config = connector(backend="yuanrong", lookup_rpc_port="0", staging_memory="16MiB", hold_memory="16MiB")
    with Engine(kv_transfer_config=config, env=env) as engine:
        wait_for_hit(engine, tokens := prompt(200), 192)
    with Engine(kv_transfer_config=config, env=env) as engine:
        check(engine.generate(tokens), 192, tokens)


@pytest.mark.slow
def test_as_a_tier_it_outlives_the_node_server(worker):
    keys = make_keys(64, 2**16)
    with node_server(local={"tiers": ["yuanrong"]}, yuanrong=worker.section, timeout=30) as node:
        save(node.open(), keys)
        eventually(lambda: node.status()["tiers"]["yuanrong"]["written"] == 64)
        node.close_clients()
        node.stop()
        node.start()
        store = node.open()
        eventually(lambda: set(store.exists(keys)) == {2})
        assert all(load(store, keys))


@pytest.mark.slow
def test_bytes_that_a_stranger_left_under_our_name_are_replaced(worker, connect):
    store, keys = connect(worker), make_keys(2)
    script = (
        f"import os, yr.datasystem as yr\nclient = yr.KVClient('127.0.0.1', {worker.port})\nclient.init()\n"
        f"client.set({name_of(keys[0])!r}, bytes(100))\n"
        f"client.set({name_of(keys[1])!r}, bytes(4160))\nos._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert load(store, keys) == [False, False] and counted(store.stats, "checksum_rejections") == 2
    assert save(store, keys) == 2 and all(load(store, keys))


@pytest.mark.slow
def test_a_full_worker_evicts_the_oldest_and_refuses_what_can_never_fit(worker, connect):
    store, first = connect(worker), make_keys(6, MIB)
    save(store, first)
    for _ in range(30):
        assert save(store, last := make_keys(6, MIB)) == 6
    assert all(load(store, last)) and not any(store.exists(first))
    store = connect(worker, timeout=3, staging_memory="320MiB")
    with pytest.raises(StoreError, match="no room for them"):
        save(store, make_keys(1, 130 * MIB))
    assert store.supervisor.up and works(store)


@pytest.mark.slow
def test_a_frozen_or_killed_worker_costs_misses_never_holds_the_gil_and_is_found_again(worker, connect):
    store, keys = connect(worker, timeout=2), make_keys(4)
    eventually(lambda: save(store, keys) == 0)
    gaps, done = [0.0], threading.Event()

    def watch():
        while (start := time.monotonic()) and not done.wait(0.01):
            gaps.append(time.monotonic() - start)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(watch)
        worker.freeze()
        try:
            with pytest.raises(StoreError, match=r"RPC unavailable|no answer") as failure:
                load(store, keys)
        finally:
            done.set()
            worker.resume()
    assert max(gaps) < 1 < sum(gaps) and "\n" not in str(failure.value)
    eventually(lambda: all(load(store, keys)))

    worker.kill()
    with pytest.raises(StoreError):
        store.exists(keys)
    eventually(lambda: "no worker answers" in store.supervisor.problem)
    worker.start()
    eventually(lambda: works(store))
    assert load(store, keys) == [False] * 4


@pytest.mark.slow
def test_what_one_worker_took_is_loaded_through_another(worker, connect):
    with YuanrongWorker(megabytes=64, joins=worker) as second:
        writer, reader, keys = connect(worker), connect(second), make_keys(64, 2**16)
        eventually(lambda: save(writer, keys) == 0)
        assert all(reader.exists(keys)) and all(load(reader, keys))
