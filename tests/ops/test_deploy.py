"""The deployment files: their schemas, that their parts agree, and their own command lines and probes."""

import configparser
import contextlib
import json
import re
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from kvpool.config import load_settings
from kvpool.testing import eventually
from kvpool_backends.mooncake.address import DEFAULT_PORTS
from kvpool_backends.mooncake.cluster.figures import DEFAULT_METRICS_PORT
from kvpool_backends.mooncake.settings import VARIABLES
from tests.ops.commands import WITHOUT_TORCH, kvpool
from tests.support.machines import Machine
from tests.support.servers import free_port, private_network

DEPLOY = Path(__file__).parents[2] / "configs" / "deploy"
MANIFESTS = {
    (manifest["kind"], manifest["metadata"]["name"]): manifest
    for file in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for manifest in yaml.safe_load_all(file.read_text())
}
NODE_SETTINGS = yaml.safe_load(MANIFESTS["ConfigMap", "kvpool-node"]["data"]["kvpool.yaml"])
COMPOSE_CLUSTER = yaml.safe_load((DEPLOY / "compose.cluster.yaml").read_text())["services"]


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
    assert (service["Environment"], service["StateDirectory"]) == ("XDG_STATE_HOME=/var/lib", "kvpool")


@pytest.mark.slow
def test_the_containers_of_compose_meet_at_the_socket():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    pool, engine, dockerfile = services["pool"], services["engine"], (DEPLOY / "Dockerfile").read_text()
    local = served(load_settings(DEPLOY / "kvpool.yaml"), int(pool["stop_grace_period"].removesuffix("s")))
    assert engine_socket(engine["command"]) == local.socket
    assert size(pool["mem_limit"]) > local.memory
    node = COMPOSE_CLUSTER["pool"]
    assert size(node["mem_limit"]) > local.memory + size(node["command"][node["command"].index("--lend") + 1])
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
    lent = size(NODE_SETTINGS["mooncake"]["global_segment_size"])
    assert size(server["resources"]["limits"]["memory"]) > local.memory + lent
    assert node["securityContext"]["runAsGroup"] in engine["securityContext"]["supplementalGroups"]
    assert node["nodeSelector"] == engine["nodeSelector"]
    given = {VARIABLES[each["name"]]: each["valueFrom"]["fieldRef"]["fieldPath"] for each in server["env"]}
    assert node["hostNetwork"] and given == {"local_hostname": "status.hostIP"}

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
def test_the_commands_of_the_containers_make_a_cluster_that_passes_its_probes(tmp_path):
    """On one small machine with no RDMA and no cluster DNS, and with no torch, as in the image."""
    port, metrics_port = free_port(), free_port()
    changes = {"kvpool-master": f"127.0.0.1:{port}", "9003": str(port + 1), "9470": str(metrics_port)}
    changes |= {COMPOSE_CLUSTER["pool"]["command"][3]: f"127.0.0.1:{port}", "rdma": "tcp"}
    changes |= {"128GiB": "32MiB", "64GiB": "16MiB", "16GiB": "16MiB", "0.0.0.0": "127.0.0.1"}
    changes |= {"/run/kvpool": str(tmp_path), "/etc/kvpool": str(tmp_path)}

    def here(value):
        pattern = "|".join(map(re.escape, changes))
        return json.loads(re.sub(pattern, lambda match: changes[match[0]], json.dumps(value)))

    small = {"timeout": 30, "staging_memory": "16MiB"}
    (file := tmp_path / "kvpool.yaml").write_text(json.dumps(here(NODE_SETTINGS) | small))
    master, node = here(pod("Deployment", "kvpool-master")[1]), here(pod("DaemonSet", "kvpool-node")[1])
    service = MANIFESTS["Service", "kvpool-master"]["spec"]
    assert [each["port"] for each in service["ports"]] == [DEFAULT_PORTS[""], DEFAULT_METRICS_PORT]
    assert master["command"] == COMPOSE_CLUSTER["master"]["command"]
    with private_network(), contextlib.ExitStack() as stack:

        def start(command, *more, **settings):
            machine = stack.enter_context(Machine(command=WITHOUT_TORCH, **settings))
            return machine.start(*command[1:], *more)

        commands = [
            start(master["command"], "--host", "127.0.0.1", "--port", port),
            start(node["command"]),
            start(here(COMPOSE_CLUSTER["pool"]["command"]), local={"memory": "16MiB"}, **small),
        ]
        eventually(lambda: probes_pass(master) and probes_pass(node))

        def lent():
            cluster = kvpool("status", "-c", file, "--json").json["cluster"]
            return cluster["healthy"] and sorted(each["capacity"] for each in cluster.get("nodes", ()))

        eventually(lambda: lent() == [2**24, 2**25])
        for command in reversed(commands):
            command.stop()
