"""`mooncake.json` and Mooncake's variables, as people write them."""

import json
import socket

import pytest

from kvpool.config import load_settings
from kvpool.errors import ConfigError
from kvpool.store import Role, StoreContext
from kvpool_backends.mooncake import options, settings
from kvpool_backends.mooncake.address import own_address
from tests.support.servers import private_network


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(content=None, inline=None, **variables):
        if content is not None:
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (tmp_path / "mooncake.json").write_bytes(data)
            variables["MOONCAKE_CONFIG_PATH"] = tmp_path / "mooncake.json"
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            return load_settings(inline={"backend": "mooncake", "mooncake": inline}).section("mooncake")

    return read


@pytest.fixture(params=["file", "variable", "inline"])
def segment_size(read, request):
    return {
        "file": lambda size: read({"global_segment_size": size}),
        "variable": lambda size: read(MOONCAKE_GLOBAL_SEGMENT_SIZE=size),
        "inline": lambda size: read(inline={"global_segment_size": size}),
    }[request.param]


def test_a_size_has_one_grammar_wherever_it_is_written(segment_size):
    for size in ("1GB", "1gb", "1 GB", "1024MB", "1024mb", "1073741824", "1073741824B", 2**30):
        assert segment_size(size).global_segment_size == 2**30
    assert segment_size("1.5GB").global_segment_size == 3 * 2**29
    assert segment_size("1TB").global_segment_size == 2**40
    for size in (-5, "50%", "", True):
        with pytest.raises(ConfigError, match="global_segment_size"):
            segment_size(size)


def test_a_file_has_the_defaults_of_the_connector_that_it_was_written_for(read):
    found = [read(content) for content in ({}, {"protocol": "ascend"}, {"mode": "standalone-store"}, None)]
    assert [(each.protocol, each.global_segment_size) for each in found] == [
        ("rdma", 2**32),
        ("ascend", 2**30),
        ("rdma", 0),
        ("tcp", 0),
    ]


def test_variables_override_the_file_and_the_section_overrides_both(read):
    content = {"master_server_address": "file:1", "local_hostname": "file", "preferred_segment": False}
    variables = {"MOONCAKE_MASTER": "variable", "MOONCAKE_PREFERRED_SEGMENT": "node:1"}
    found = read(content, MOONCAKE_REQUESTER_LOCAL_HOSTNAME="10.0.0.2", **variables)
    assert (found.master_server_address, found.local_hostname) == ("variable:50051", "10.0.0.2")
    assert found.preferred_segment == "node:1"
    assert read(content, {"master_server_address": "own:2"}, **variables).master_server_address == "own:2"
    assert read(content, MOONCAKE_MASTER="").master_server_address == "file:1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(read, encoding):
    content = {"metadata_server": "", "tenant_id": None, "enable_ssd_offload": "false", "Protocol": " TCP"}
    found = read(json.dumps(content, indent=2).replace("\n", "\r\n").encode(encoding))
    assert (found.metadata_server, found.tenant_id) == ("P2PHANDSHAKE", "default")
    assert (found.enable_ssd_offload, found.protocol) == (False, "tcp")


def test_keys_without_effect_are_reported(read, monkeypatch):
    monkeypatch.setattr(settings.log, "warning_once", (reports := []).append)
    monkeypatch.setattr("kvpool.config.migration.log.warning_once", reports.append)
    read({"protocl": "tcp", "enable_ssd_prefetch": True, "enable_offload": False})
    assert "did you mean protocol" in reports[0] and "enable_ssd_prefetch has no effect" in reports[1]
    assert len(reports) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"protocol": "tcp",\n}', r"line \d, is not valid JSON.*no comma before a closing bracket"),
        (b"[]", "must hold a JSON object"),
        (b"\xff\xfd\xfc", "not JSON in UTF-8"),
        (b" " * 2**21, "larger than the limit"),
        ({"master_server_address": "http://host:1"}, "master_server_address.*host:port"),
        ({"master_server_address": "host:port"}, "master_server_address.*host:port"),
        ({"master_server_address": "a:1;b:1"}, "name one master"),
        ({"protocol": "tcp."}, "protocol: 'tcp.' is not a protocol"),
        ({"mode": "standalone-store", "global_segment_size": 1}, "must be 0"),
        ({"enable_ssd_offload": True, "ssd_offload_path": "ssd"}, "absolute path"),
        ({"device_name": "a", "device_name_per_gpu": ["b"]}, "not both"),
        ({"replica_num": 2, "prefer_alloc_in_same_node": True}, "stores nothing with both"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_each_rank_passes_mooncake_the_rdma_device_of_its_physical_gpu(read, monkeypatch):
    section = read({"device_name_per_gpu": ["mlx5_0", "mlx5_1", "mlx5_2"], "tenant_id": "team"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0,5")

    def arguments(device):
        return options.setup_arguments(section, StoreContext(load_settings(), Role.WORKER, device=device))

    assert [arguments(f"cuda:{index}")["rdma_devices"] for index in (0, 1)] == ["mlx5_2", "mlx5_0"]
    assert {"protocol": "rdma", "tenant_id": "team"}.items() <= arguments("cuda:0").items()
    with pytest.raises(ConfigError, match="no entry for GPU 5"):
        arguments("cuda:2")


@pytest.mark.parametrize(("listens_on", "facing"), [("::", "127.0.0.1"), ("::1", "::1")])
def test_a_master_whose_name_has_both_families_is_tried_over_ipv4_first(listens_on, facing, monkeypatch):
    resolve = socket.getaddrinfo

    def ipv6_first(host, *arguments, **options):
        hosts = ("::1", "127.0.0.1") if host == "localhost" else (host,)
        return [found for each in hosts for found in resolve(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", ipv6_first)
    with (
        private_network(),
        socket.create_server((listens_on, 0), family=socket.AF_INET6, dualstack_ipv6=True) as master,
    ):
        assert own_address(f"localhost:{master.getsockname()[1]}", "", False, 30) == facing
