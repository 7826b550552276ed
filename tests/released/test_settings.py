"""Each released setting, foreign key and variable is still read, and means what it did."""

import json
from pathlib import Path

import pytest
import yaml

from kvpool.config import load_settings
from tests.ops.commands import kvpool
from tests.released.fields import assert_contains

EVERY_SETTING = Path(__file__).with_name("every_setting.yaml")
ACCEPTED_FOREIGN_KEYS = """
    load_async lookup_async lookup_rpc_port mooncake_rpc_port use_scheduler_lookup lookup_prefetch_limit
    lookup_prefetch_ttl_s parallel_prefix_group_lookup discard_partial_chunks store_tp_size
    enable_store_tp_lcm prefill_tp_size prefill_tp_sizes decode_tp_size prefill_pp_size
    prefill_pp_layer_partition prefill_dcp_size prefill_pcp_size decode_dcp_size decode_pcp_size
    enable_cross_layers_blocks layerwise_prefetch_layers layerwise_max_transfer_blocks
    layerwise_independent_layers store_lease_ttl_ms coalesce_prefix_reads shared_pool_prefetch
    register_buffer custom_mem_pool enable_group_semantics qos_priority reuse_pd_transfer_engine
    ascend_local_comm_res_path dspark_aux_hidden_state_layer_ids
"""


def shown(**inline):
    return load_settings(inline=inline).shown()


def test_every_key_is_read():
    found = kvpool("config", "--json", "--config", EVERY_SETTING).json
    assert_contains(found, yaml.safe_load(EVERY_SETTING.read_text()))
    assert shown(mooncake={"device_name": "mlx5_0"})["mooncake"]["device_name"] == "mlx5_0"
    url = "valkey://valkey.invalid"
    assert shown(valkey={"url": url, "password": "secret"}) != shown(valkey={"url": url})


def test_values_are_written_as_before():
    found = shown(
        hold_memory="2GB", staging_memory="3Mi", timeout="250ms", job_timeout="2min", layerwise="on"
    )
    expected = {"hold_memory": 2**31, "staging_memory": 3 * 2**20, "timeout": 0.25, "job_timeout": 120}
    assert_contains(found, expected | {"layerwise": True})


def test_the_file_is_named_by_a_key_or_a_variable(monkeypatch):
    assert_contains(shown(config=str(EVERY_SETTING), threads=5), {"namespace": "blue", "threads": 5})
    monkeypatch.setenv("KVPOOL_CONFIG", str(EVERY_SETTING))
    assert shown()["namespace"] == "blue"


@pytest.mark.parametrize(
    ("foreign", "value", "expected"),
    [
        ("cache_prefix", "blue", {"namespace": "blue"}),
        ("cache_prefix", "auto", {"namespace": ""}),
        ("consumer_is_to_load", False, {"load": False}),
        ("consumer_is_to_put", True, {"save_decode": True}),
        ("enable_lookup", False, {"load": False}),
        ("lookup_timeout_s", 7, {"lookup_timeout": 7}),
        ("preferred_segment", "node:1", {"mooncake": {"preferred_segment": "node:1"}}),
        ("save_decode_cache", True, {"save_decode": True}),
        ("store_chunk_size", 512, {"chunk_tokens": 512}),
        ("use_layerwise", True, {"layerwise": True}),
    ],
)
def test_a_foreign_key_is_honoured(foreign, value, expected):
    assert_contains(shown(**{foreign: value}), expected)


def test_the_other_foreign_keys_are_accepted():
    given = dict.fromkeys(ACCEPTED_FOREIGN_KEYS.split(), 1) | {"layerwise_num_shared_buffers": 0}
    assert shown(**given, namespace="blue")["namespace"] == "blue"


def test_mooncakes_file_and_variables_are_read(monkeypatch, tmp_path):
    (tmp_path / "mooncake.json").write_text(json.dumps({"protocol": "efa", "local_hostname": "file.invalid"}))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
    monkeypatch.setenv("MOONCAKE_MASTER", "master.invalid:50051")
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "1GB")
    monkeypatch.setenv("MOONCAKE_PREFERRED_SEGMENT", "node:1")
    monkeypatch.setenv("MOONCAKE_REQUESTER_LOCAL_HOSTNAME", "node.invalid")
    expected = {
        "protocol": "efa",
        "master_server_address": "master.invalid:50051",
        "global_segment_size": 2**30,
        "preferred_segment": "node:1",
        "local_hostname": "node.invalid",
    }
    assert_contains(shown(), {"backend": "mooncake", "mooncake": expected})
