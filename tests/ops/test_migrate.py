"""`kvpool migrate` on files as LMCache's users write them."""

import json
import os

import pytest
import yaml

from kvpool.config import load_settings
from tests.ops.commands import kvpool

GIB = 2**30


@pytest.fixture(autouse=True)
def no_lmcache_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LMCACHE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def migrate(tmp_path):
    def migrate(content, *arguments, code=0):
        (file := tmp_path / "lmcache.yaml").write_text(content)
        return kvpool("migrate", file, *arguments, code=code)

    return migrate


def test_the_output_loads_and_names_what_has_no_equal(migrate, tmp_path):
    result = migrate(
        "chunk_size: 256\nlocal_cpu: True\nmax_local_cpu_size: 5.5\nuse_layerwise: true\n"
        'local_disk: "file:///nvme0/kv"\nmax_local_disk_size: "100"\nremote_url: "redis://cache:6379"\n'
        "remote_serde: cachegen\nlookup_timeout_ms: 500\nblocking_timeout_secs: 10\n"
        "save_decode_cache: False\n"
        'save_decode_cach: 1\n"a\\nbackend": disk\nextra_config: {use_odirect: true, novel: 1}\n',
        "--ranks=8",
    )
    (tmp_path / "kvpool.yaml").write_text(result.out)
    found = load_settings(tmp_path / "kvpool.yaml").shown()
    assert (found["backend"], found["local"]["tiers"]) == ("local", ["disk", "valkey"])
    assert (found["local"]["memory"], found["disk"]["capacity"]) == (44 * GIB, 800 * GIB)
    assert (found["disk"]["path"], found["valkey"]["url"]) == ("/nvme0/kv", "valkey://cache:6379")
    assert (found["chunk_tokens"], found["layerwise"], found["save_decode"]) == (256, True, False)
    assert (found["lookup_timeout"], found["timeout"]) == (0.5, 10)
    for said in (result.out, result.err):
        assert "remote_serde has no equal" in said and "extra_config.novel has no equal" in said
        assert "use_odirect is not needed" in said and "save_decode_cach has no equal" in said


def test_variables_override_the_file_and_suffice_alone(migrate, monkeypatch, tmp_path):
    assert "Name LMCache's YAML file" in kvpool("migrate", code=2).err
    monkeypatch.setenv("LMCACHE_MAX_LOCAL_CPU_SIZE", "0.5")
    monkeypatch.setenv("LMCACHE_EXTRA_CONFIG", json.dumps({"save_chunk_meta": False}))
    alone = kvpool("migrate", "--json").json
    assert alone["settings"] == {"backend": "local", "local": {"memory": "0.5GiB"}}
    assert "--ranks" in alone["notes"][0] and "save_chunk_meta" in alone["notes"][1]
    both = migrate("chunk_size: 8\nmax_local_cpu_size: 9", "--json").json["settings"]
    assert both == alone["settings"] | {"chunk_tokens": 8}
    monkeypatch.setenv("LMCACHE_CONFIG_FILE", str(tmp_path / "lmcache.yaml"))
    assert kvpool("migrate", "--json").json["settings"] == both


PASSWORD = {"password": "${VALKEY_PASSWORD}"}


@pytest.mark.parametrize(
    ("url", "extra", "store", "section"),
    [
        ("rediss://me:hunter2,/@@h:1/2", {}, "valkey", {"url": "valkeys://me@h:1/2", **PASSWORD}),
        ("redis://h?password=hunter2", {}, "valkey", {"url": "valkey://h", **PASSWORD}),
        ("redis://hunter2@h", {}, "valkey", {"url": "valkey://h"}),
        ("redis-cluster://a:1,b:2", {}, "valkey", {"url": "valkey://a:1"}),
        (
            "valkey://h:1",
            {
                "valkey_username": "a b",
                "valkey_password": "hunter2",
                "tls_enable": True,
                "valkey_database": 3,
            },
            "valkey",
            {"url": "valkeys://a%20b@h:1/3", **PASSWORD},
        ),
        ("valkey://h", {"valkey_enable_ttl": True}, "valkey", {"url": "valkey://h", "expiry": "86400s"}),
        (
            "redis-sentinel://:hunter2@a:1,redis-sentinel://:hunter2@b:2,c:3",
            {},
            "valkey",
            {
                "url": "valkey://a:1",
                **PASSWORD,
                "sentinel": {"primary": "redismaster", "others": ["b:2", "c:3"]},
            },
        ),
        (
            "mooncakestore://m:50051/",
            {"protocol": "rdma", "global_segment_size": GIB},
            "mooncake",
            {"master_server_address": "m:50051", "protocol": "rdma", "global_segment_size": str(GIB)},
        ),
        (
            "mooncakestore://m:1/?device=mlx5_0",
            {},
            "mooncake",
            {"master_server_address": "m:1", "device_name": "mlx5_0"},
        ),
        ("s3://our-kv/team/", {}, "s3", {"bucket": "s3://our-kv/team"}),
        ("fs://localhost:0/mnt/kv", {}, "disk", {"path": "/mnt/kv"}),
        (
            "s3://our.kv.s3.us-east-2.amazonaws.com",
            {"s3_region": "us-east-2", "aws_secret_access_key": "hunter2"},
            "s3",
            {"bucket": "our.kv", "region": "us-east-2"},
        ),
    ],
)
def test_a_remote_store_carries_over_without_its_secrets(migrate, url, extra, store, section):
    result = migrate(yaml.safe_dump({"local_cpu": False, "remote_url": url, "extra_config": extra}))
    assert yaml.safe_load(result.out) == {"backend": store, store: section}
    assert "hunter2" not in result.out + result.err


def test_a_node_server_lends_mooncake_what_all_workers_did(migrate):
    content = f"remote_url: mooncakestore://m:1\nextra_config: {{global_segment_size: {GIB}}}"
    assert (
        migrate(content, "--ranks=8", "--json").json["settings"]["mooncake"]["global_segment_size"] == 8 * GIB
    )


def test_the_settings_in_a_kv_transfer_config_carry_over(migrate):
    config = {"kv_connector": "LMCacheConnectorV1", "kv_connector_extra_config": {"lmcache.chunk_size": 128}}
    assert migrate(json.dumps(config), "--json").json["settings"]["chunk_tokens"] == 128


def test_several_disks_become_a_list(migrate):
    found = migrate("local_cpu: false\nlocal_disk: file:///a/, /b\nmax_local_disk_size: 2", "--json").json
    assert found["settings"] == {"backend": "disk", "disk": {"path": ["/a/", "/b"], "capacity": "2GiB"}}


def test_stores_that_do_not_carry_over_are_named(migrate):
    found = migrate("remote_url: lm://h:65432\nlocal_disk: /kv", "--json").json
    assert found["settings"] == {"backend": "local", "local": {"memory": "5GiB"}}
    assert "max_local_disk_size" in found["notes"][0] and "lm:// has no equal" in found["notes"][1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_local_cpu_size: 5GB", "max_local_cpu_size must be a number without a unit"),
        ("max_local_cpu_size: nan", "must be a number of GB"),
        ("local_cpu: perhaps", "local_cpu must be true or false"),
        ("remote_url: :hunter2@h", "remote_url must be a URL"),
        ("extra_config: [1]", "extra_config must be a mapping"),
        ("chunk_size: 0", "do not carry over"),
        ("backend: disk", "no setting of LMCache's"),
        ("", "no setting of LMCache's"),
        ("- a", "must hold `key: value` lines"),
    ],
)
def test_a_bad_file_prints_nothing_but_the_cause(migrate, content, message):
    result = migrate(content, code=2)
    assert message in result.err and "hunter2" not in result.err and not result.out
