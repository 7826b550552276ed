"""The deployment files: their schemas, that their parts agree, and their own command lines and probes."""

import configparser
import contextlib
import json
import re
import subprocess
import sysconfig
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from kvpool.config import load_settings
from kvpool.testing import eventually
from tests.ops.commands import WITHOUT_TORCH, kvpool
from tests.support.servers import LOOPBACK, Server, free_port, private_network

DEPLOY = Path(__file__).parents[2] / "configs" / "deploy"
MANIFESTS = {
    (manifest["kind"], manifest["metadata"]["name"]): manifest
    for file in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for manifest in yaml.safe_load_all(file.read_text())
}
NODE_SETTINGS = yaml.safe_load(MANIFESTS["ConfigMap", "kvpool-node"]["data"]["kvpool.yaml"])


def pod(kind, name):
    spec = MANIFESTS[kind, name]["spec"]["template"]["spec"]
    return spec, spec["containers"][0]


def size(text):
    return load_settings(inline={"hold_memory": text}).hold_memory


def engine_socket(arguments):
    """Where an engine with these arguments looks for a server that it must not start itself."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(arguments[1:])
    assert parsed.kv_transfer_config.kv_connector == "KVPoolConnector"
    local = load_settings(inline=parsed.kv_transfer_config.kv_connector_extra_config).section("local")
    assert not local.autostart
    return local.socket


def served(settings, grace):
    local = settings.section("local")
    assert not local.autostart and local.socket_mode == "660"
    assert grace >= local.flush_timeout + 10
    return local


@pytest.mark.slow
@pytest.mark.parametrize("name", MANIFESTS, ids="/".join)
def test_a_manifest_fits_the_strict_schema_of_kubernetes(name):
    kubernetes_validate.validate(MANIFESTS[name], "1.33", strict=True)


def test_the_unit_agrees_with_its_settings():
    unit = configparser.ConfigParser()
    unit.read(DEPLOY / "kvpool.service")
    service, settings = unit["Service"], load_settings(DEPLOY / "kvpool.yaml")
    assert served(settings, int(service["TimeoutStopSec"])).socket.parent == Path(
        "/run", service["RuntimeDirectory"]
    )
    assert Path(settings.section("disk").path) == Path("/var/lib", service["StateDirectory"])


@pytest.mark.slow
def test_the_containers_of_compose_meet_at_the_socket():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    pool, engine, dockerfile = services["pool"], services["engine"], (DEPLOY / "Dockerfile").read_text()
    local = served(load_settings(DEPLOY / "kvpool.yaml"), int(pool["stop_grace_period"].removesuffix("s")))
    assert engine_socket(engine["command"]) == local.socket
    assert size(pool["mem_limit"]) > local.memory
    assert engine["group_add"] == pool["user"].split(":")[1:]
    assert f"./kvpool.yaml:{re.search('KVPOOL_CONFIG=(.*)', dockerfile)[1]}:ro" in pool["volumes"]
    for service in (pool, engine):
        assert ["socket", str(local.socket.parent)] in [mount.split(":")[:2] for mount in service["volumes"]]
        assert (DEPLOY / service["build"]["context"] / service["build"]["dockerfile"]).exists()
        assert f" AS {service['build']['target']}\n" in dockerfile


@pytest.mark.slow
def test_the_pods_meet_at_the_socket():
    (node, server), (engine, vllm) = pod("DaemonSet", "kvpool-node"), pod("Deployment", "engine")
    local = served(load_settings(inline=NODE_SETTINGS), node["terminationGracePeriodSeconds"])
    assert engine_socket(vllm["args"]) == local.socket
    assert size(server["resources"]["limits"]["memory"]) > local.memory
    assert node["securityContext"]["runAsGroup"] in engine["securityContext"]["supplementalGroups"]
    assert node["nodeSelector"] == engine["nodeSelector"]

    def host_directory(spec, container):
        (name,) = [m["name"] for m in container["volumeMounts"] if m["mountPath"] == str(local.socket.parent)]
        return next(volume["hostPath"] for volume in spec["volumes"] if volume["name"] == name)

    assert host_directory(node, server) == host_directory(engine, vllm)


def probes_pass(container):
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError):
        for probe in (probe for name, probe in container.items() if name.endswith("Probe")):
            if get := probe.get("httpGet"):
                opener.open(f"http://127.0.0.1:{ports[get['port']]}{get['path']}", timeout=60).close()
        return True


@pytest.mark.slow
def test_the_commands_of_the_pods_make_a_pool_that_passes_its_probes_and_the_doctor(tmp_path):
    """On one small machine with no RDMA and no cluster DNS, and on free ports."""
    changes = {"mooncake-master:": "127.0.0.1:", "$(POD_IP)": "127.0.0.1", "rdma": "tcp", "128GB": "64MB"}
    changes |= {"64GiB": "64MiB", "/run/kvpool": str(tmp_path), "/etc/kvpool": str(tmp_path)}
    changes |= {port: str(free_port()) for port in ("50051", "50052", "9003", "9470")}
    changes |= {"0.0.0.0": "127.0.0.1"}

    def here(text):
        return re.sub("|".join(map(re.escape, changes)), lambda match: changes[match[0]], text)

    (file := tmp_path / "kvpool.yaml").write_text(here(json.dumps(NODE_SETTINGS | {"timeout": 30})))
    pods = [
        ("Deployment", "mooncake-master"),
        ("DaemonSet", "mooncake-storage"),
        ("DaemonSet", "kvpool-node"),
    ]
    with private_network(), contextlib.ExitStack() as stack:
        for name in pods:
            container = json.loads(here(json.dumps(pod(*name)[1])))
            program, *arguments = container["command"]
            command = WITHOUT_TORCH if program == "kvpool" else [Path(sysconfig.get_path("scripts"), program)]
            port = container["ports"][0]["containerPort"]
            server = stack.enter_context(Server([*command, *arguments], LOOPBACK, port))
            eventually(lambda container=container: probes_pass(container))
        checks = kvpool("doctor", "-c", file, "--json").json["checks"]
        assert [check["name"] for check in checks if check["bytes_per_second"]] == ["local", "mooncake"]
        assert subprocess.run([*WITHOUT_TORCH, "status", "-c", file], capture_output=True).returncode == 0
        server.process.terminate()
        assert server.process.wait(120) == 0, server.log
