"""One engine whose two ranks are on two hosts, which are network namespaces."""

import contextlib
import json

import pytest

from kvpool.testing import eventually
from tests.conftest import kill, servers_in
from tests.support.harness import Server, check, connector, prompt
from tests.support.servers import Master, Network, StorageNode, free_port

pytestmark = pytest.mark.engine


@pytest.fixture
def network():
    with Network() as network:
        yield network


@contextlib.contextmanager
def on_two_hosts(hosts, runtime_dir, config, parallelism):
    flags = ["--kv-transfer-config", json.dumps(config), f"--{parallelism}-parallel-size", 2, "--nnodes", 2]
    flags += ["--master-addr", hosts[0].address, "--master-port", free_port()]

    def serve(rank, *more):
        host, directory = hosts[rank], runtime_dir / f"host{rank}"
        directory.mkdir(0o700, exist_ok=True)
        env = {"XDG_RUNTIME_DIR": directory, "VLLM_HOST_IP": host.address}
        env["GLOO_SOCKET_IFNAME"] = "eth0" if host.netns else "lo"
        where = {"host": host.address, "netns": host.netns, "env": env}
        return Server("llama", *flags, "--node-rank", rank, *more, **where, wait=False)

    with serve(1, "--headless") as follower, serve(0) as leader:
        yield leader.ready()
        follower.kill()


def test_the_usual_flag_hits_from_the_memory_of_both_hosts_also_after_a_restart(network, runtime_dir):
    tokens, hosts = prompt(200), (network.add_host(), network.add_host())
    with on_two_hosts(hosts, runtime_dir, connector(), "tensor") as server:
        check(server.generate(tokens), 0, tokens)
        server.forget()
        check(server.generate(tokens), 192, tokens)
    assert len(servers_in(runtime_dir)) == 2
    with on_two_hosts(hosts, runtime_dir, connector(), "tensor") as server:
        check(server.generate(tokens), 192, tokens)
        assert server.metric("vllm:kvpool_hit_tokens_total", tier="memory") == 192
        # The other host's server dies, and its rank starts an empty one.
        kill(*servers_in(runtime_dir / "host1"))
        eventually(lambda: servers_in(runtime_dir / "host1"))
        for hit in 0, 192:
            server.forget()
            check(server.generate(tokens), hit, tokens)


def test_mooncake_hits(network, runtime_dir):
    tokens, storage = prompt(200), network.add_host()
    with Master(host=storage) as master, StorageNode(master, "64MB", host=storage):
        config = connector(backend="mooncake", mooncake=master.section, staging_memory="16MiB")
        hosts = network.add_host(), network.add_host()
        with on_two_hosts(hosts, runtime_dir, config, "pipeline") as server:
            check(server.generate(tokens), 0, tokens)
            server.forget()
            check(server.generate(tokens), 192, tokens)
