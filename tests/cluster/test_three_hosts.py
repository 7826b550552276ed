"""Three hosts in network namespaces, set up with the manual's commands, through every loss."""

import contextlib
import itertools
import json
import re
import shlex
import signal
import time
from pathlib import Path

import pytest

from tests.cluster.status import cluster_of, has_nodes, status_of
from tests.conftest import servers_in
from tests.support.harness import Server, check, prompt, wait_until
from tests.support.machines import Machine
from tests.support.process import tracebacks
from tests.support.servers import Network

pytestmark = pytest.mark.engine

PAGE = (Path(__file__).parents[2] / "docs/guides/clusters.md").read_text()
SET_UP = PAGE.partition("## Set it up")[2].partition("\n## ")[0]
_, MASTER, JOIN, ENGINE, STATUS = map(shlex.split, re.findall(r"```sh\n(.*?)```", SET_UP, re.S))
WHOLE = 192
ATTEMPTS = 8

seeds = itertools.count()


class Node:
    """A machine with its server and its engine. Its settings only keep the memory small."""

    def __init__(self, stack, host):
        self.machine = stack.enter_context(Machine(host, local={"memory": "64MiB"}, staging_memory="16MiB"))
        self._stack = stack

    def join(self):
        assert JOIN[0] == "kvpool"
        self.server = self.machine.start(*JOIN[1:])

    def start_engine(self):
        assert ENGINE[:3] == ["vllm", "serve", "MODEL"]
        host = self.machine.host
        where = {"host": host.address, "netns": host.netns, "env": self.machine.env}
        self.engine = Server("llama", *ENGINE[3:], **where, wait=False)
        self._stack.callback(self.engine.kill)

    def pooled(self, tokens):
        """How much of a prompt the pool gave. The output must be right, whatever that is."""
        output = self.engine.generate(tokens)
        check(output, output.pooled, tokens)
        return output.pooled

    def compute(self):
        """Returns a new prompt that this node has computed, and that only the pool has."""
        tokens = prompt(200, next(seeds))
        assert self.pooled(tokens) == 0
        self.engine.forget()
        return tokens

    def publish(self):
        """Like `compute`, and waits until the cluster has the prompt too."""
        tokens = self.compute()
        status_of(self.machine, lambda status: not status.facts["tiers"]["mooncake"]["backlog"])
        return tokens


def hits_on_what_it_computes(reader, writer):
    """With default settings, an engine misses while its client reconnects, and declines hits for a while
    after a slow load. So each attempt has a new prompt, which the reader has never computed."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        if reader.pooled(writer.publish()) == WHOLE:
            return
    pytest.fail(f"{reader.machine.host} never hit on {writer.machine.host}:\n{reader.engine.log[-3000:]}")


def all_share(*nodes):
    for node in nodes:
        cluster_of(node.machine, has_nodes(len(nodes)))
    for reader, writer in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
        hits_on_what_it_computes(reader, writer)


def test_engines_share_through_the_loss_of_a_node_and_of_the_master():
    with Network("10.0.0") as network, contextlib.ExitStack() as stack:
        assert network.real, "This test needs the right to make network namespaces."
        a, b, c = nodes = [Node(stack, network.add_host()) for _ in range(3)]
        assert (a.machine.host.address, MASTER[0], STATUS[0]) == (JOIN[-1], "kvpool", "kvpool")

        # In any order: two nodes before their master, and an engine before its node.
        a.join(), b.join()
        for node in a, b:
            node.server.wait_for("serves 64 MiB")
        for node in nodes:
            node.start_engine()
        master = a.machine.start(*MASTER[1:])
        for node in nodes:
            node.engine.ready()
        assert servers_in(c.machine.directory)
        c.join()
        c.server.wait_for("takes its place")
        all_share(a, b, c)

        def rows_in_use():
            rows = json.loads(c.machine.run(*STATUS[1:], "--json"))["cluster"].get("nodes", [])
            return all(row["used"] >= WHOLE * 2048 for row in rows) and rows

        # A status has older figures, or none, if the master is late with them.
        summary = r"Cluster at 10.0.0.1:50051: healthy, 3 nodes, .*iB of 192 MiB used"
        wait_until(lambda: re.search(summary, b.machine.run(*STATUS[1:])), "the cluster's summary")
        rows = wait_until(rows_in_use, "each node to hold a prompt")
        assert [row["address"].partition(":")[0] for row in rows] == ["10.0.0.1", "10.0.0.2", "10.0.0.3"]
        assert all(row["capacity"] == 2**26 for row in rows)
        assert not any("The running node server has" in node.engine.log for node in nodes)

        # A node dies. It takes only its own prompts, and its engine starts no server outside the cluster.
        kept, lost = [a.publish() for _ in range(3)], c.publish()
        c.server.kill()
        assert c.pooled(kept[0]) == 0
        wait_until(lambda: "This node has joined a cluster" in c.engine.log, "the engine to say so")
        cluster_of(b.machine, has_nodes(2))
        assert b.pooled(lost) == 0
        assert WHOLE in (b.pooled(tokens) for tokens in kept)
        all_share(a, b)
        assert not servers_in(c.machine.directory)
        c.join()
        all_share(a, b, c)

        # The master dies with its supervisor. Each node still hits on its own memory.
        master.kill()
        for node in nodes:
            down = cluster_of(node.machine, lambda cluster: "no master answers" in cluster.get("problem", ""))
            assert (down["healthy"], down["master"]) == (False, "10.0.0.1:50051")
            assert any(node.pooled(node.compute()) == WHOLE for _ in range(ATTEMPTS))
        master = a.machine.start(*MASTER[1:])
        all_share(a, b, c)

        for node in nodes:
            assert not tracebacks(node.engine.log)
            node.server.stop()
        master.stop(signal.SIGINT)
