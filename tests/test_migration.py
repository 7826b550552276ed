"""Configs written for other connectors, given to kvpool unchanged."""

import json
import logging
from pathlib import Path

import pytest

from kvpool.config import load_settings, migration
from kvpool.errors import ConfigError


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    migration.log._warned.clear()
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(migration.log.logger, "handlers", [handler])
    return messages


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    path = tmp_path / "mooncake.json"
    content = {"metadata_server": "P2PHANDSHAKE", "protocol": "ascend", "global_segment_size": "2GB"}
    path.write_text(json.dumps(content | {"master_server_address": "127.0.0.1:50088"}))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path))


def test_an_ascend_config_stays_on_its_cluster(cluster, warnings):
    found = load_settings(
        inline={
            "lookup_rpc_port": "0",
            "load_async": True,
            "use_layerwise": "true",
            "consumer_is_to_put": True,
        }
    )
    mooncake = found.section("mooncake")
    assert (found.backend, found.layerwise, found.save_decode) == ("mooncake", True, True)
    assert (mooncake.master_server_address, mooncake.global_segment_size) == ("127.0.0.1:50088", 2**31)
    assert [message.split()[0] for message in warnings] == ["lookup_rpc_port", "load_async"]


def test_a_vllm_config_keeps_its_tag_timeout_and_segment(cluster):
    found = load_settings(
        inline={
            "cache_prefix": "release-7",
            "lookup_timeout_s": 2.5,
            "enable_lookup": "False",
            "store_chunk_size": 256,
            "preferred_segment": "node-a:12345",
            "mooncake": {"replica_num": 2},
        }
    )
    mooncake = found.section("mooncake")
    assert (found.namespace, found.lookup_timeout, found.load, found.chunk_tokens) == (
        "release-7",
        2.5,
        False,
        256,
    )
    assert (mooncake.preferred_segment, mooncake.replica_num) == ("node-a:12345", 2)


def test_the_extra_config_of_vllms_recipes_loads(cluster, warnings):
    inline = {"load_async": True, "lookup_async": True, "enable_offload": False}
    assert load_settings(inline=inline).backend == "mooncake"
    assert [message.split()[0] for message in warnings] == list(inline)


def test_the_extra_configs_of_vllms_offloading_and_lmcache_examples_load():
    found = load_settings(inline={"cpu_bytes_to_use": 1e10, "block_size": 128, "eviction_policy": "arc"})
    assert (found.section("local").memory, found.chunk_tokens) == (10**10, 128)
    assert load_settings(inline={"discard_partial_chunks": False, "lmcache_rpc_port": "producer1"}).load


def test_our_spelling_wins_over_theirs_and_their_new_over_their_old():
    assert load_settings(inline={"layerwise": False, "use_layerwise": True}).layerwise is False
    assert load_settings(inline={"enable_lookup": False, "consumer_is_to_load": True}).load is False
    assert load_settings(inline={"save_decode_cache": True, "consumer_is_to_put": False}).save_decode is True


def test_what_has_no_effect_is_reported_once(warnings, monkeypatch):
    monkeypatch.setenv("VLLM_MOONCAKE_LOAD_RECV_THREADS", "4")
    for _ in range(2):
        assert (
            load_settings(inline=dict.fromkeys(migration.NO_EFFECT, 1) | {"cache_prefix": "auto"}).namespace
            == ""
        )
    assert len(warnings) == len(migration.NO_EFFECT) + 2
    assert all("has no effect" in message for message in warnings)


@pytest.mark.parametrize(
    ("inline", "reason"),
    [
        ({"backend": "memcache"}, "no memcache backend: MemCache holds no data without an Ascend NPU"),
        ({"backend": "Mooncake-MemFabric"}, "no mooncake_memfabric backend"),
        ({"layerwise_num_shared_buffers": 2}, "share device buffers"),
        ({"num_cpu_blocks": 1000}, "local: {memory: 64GiB}"),
        ({"shared_storage_path": "/kv"}, "backend: disk"),
        ({"lmcache.mp.port": 5555}, "starts kvpool's node server"),
        ({"lmcache.max_local_cpu_size": 20}, "kvpool migrate"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(inline, reason):
    with pytest.raises(ConfigError, match=reason):
        load_settings(inline=inline)


def test_the_migration_page_names_every_key():
    page = (Path(__file__).parents[1] / "docs/start/migration.md").read_text()
    names = [*migration.HONOURED, *migration.NO_EFFECT, *migration.REFUSED, *migration.REFUSED_BACKENDS]
    assert [
        name
        for name in [*names, *migration.REPLACED, *migration.ENGINE_KEYS, *migration.IDLE_VARIABLES]
        if f"`{name}`" not in page
    ] == []
