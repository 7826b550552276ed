"""One engine whose two pipeline stages are on two hosts, which are network namespaces."""

import contextlib
import json

import pytest

from tests.conftest import servers_in
from tests.support.harness import EngineError, Server, check, connector, prompt
from tests.support.servers import Master, Network, StorageNode, free_port

pytestmark = pytest.mark.engine


@pytest.fixture
def network():
    with Network() as network:
        yield network


@contextlib.contextmanager
def two_stages(network, runtime_dir, config):
    hosts = network.add_host(), network.add_host()
    flags = ["--kv-transfer-config", json.dumps(config), "--pipeline-parallel-size", 2, "--nnodes", 2]
    flags += ["--master-addr", hosts[0].address, "--master-port", free_port()]

    def serve(rank, *more):
        host, directory = hosts[rank], runtime_dir / f"host{rank}"
        directory.mkdir(0o700)
        env = {"XDG_RUNTIME_DIR": directory, "VLLM_HOST_IP": host.address}
        env["GLOO_SOCKET_IFNAME"] = "eth0" if host.netns else "lo"
        where = {"host": host.address, "netns": host.netns, "env": env}
        return Server("llama", *flags, "--node-rank", rank, *more, **where, wait=False)

    with serve(1, "--headless") as follower, serve(0) as leader:
        yield leader.ready()
        follower.kill()


def test_the_local_backend_is_refused_with_the_remedy(network, runtime_dir):
    with pytest.raises(EngineError) as failure, two_stages(network, runtime_dir, connector()):
        pass
    assert len(servers_in(runtime_dir)) == 2
    assert "Use a shared backend" in failure.value.log


def test_mooncake_hits(network, runtime_dir):
    tokens, storage = prompt(200), network.add_host()
    with Master(host=storage) as master, StorageNode(master, "64MB", host=storage):
        config = connector(backend="mooncake", mooncake=master.section, staging_memory="16MiB")
        with two_stages(network, runtime_dir, config) as server:
            check(server.generate(tokens), 0, tokens)
            server.forget()
            check(server.generate(tokens), 192, tokens)
