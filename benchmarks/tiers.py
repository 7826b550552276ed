"""The node server's path to its tiers: 8 ranks through it against the same ranks straight to the store.

Each rank is a process with a cache of its own, which it saves and loads through the Python API. The server's
own CPU time is measured over a simulated link, since a real store's client would hide it.
"""

import itertools
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from benchmarks.figures import in_turns, report, require
from kvpool import Pool
from kvpool.config import Settings
from kvpool.store import Store
from kvpool.testing import make_keys
from kvpool.utils import plugins
from kvpool.utils.memory import PAGE
from tests.support.node_server import node_server
from tests.support.servers import Master, StorageNode, Valkey

RANKS = 8
CHUNK_TOKENS = 64
KIB, MIB = 2**10, 2**20
OBJECTS = {"2.5 MiB": 5 * MIB // 2, "192 KiB": 192 * KIB}
LINK_PLUGIN = str(Path(__file__).parent / "link")
LINK_CALL_RATE = 40e6
"""So slow that two cores can feed many calls, as a server's cores can at a real link's speed."""
THROUGH, STRAIGHT = "through the server", "straight"


def rank(number: int, settings: dict[str, Any], chunks: int, size: int, orders: Connection) -> None:
    """Saves or loads the prompts that it is told to, and answers whether all went well."""
    torch.set_num_threads(1)
    cache = torch.zeros(chunks, 1, CHUNK_TOKENS, size // CHUNK_TOKENS // 2, dtype=torch.int16)
    if "link" not in settings:  # The simulated link carries only zeros.
        cache.numpy()[:] = np.random.default_rng(number).integers(0, 2**14, cache.shape, np.int16)
    expected, (tier,) = cache.clone(), settings["local"]["tiers"]
    with ExitStack() as stack:
        pools = {}
        for way, backend in (THROUGH, "local"), (STRAIGHT, tier):
            pools[way] = stack.enter_context(Pool(Settings.of(settings | {"backend": backend}), guest=True))
            pools[way].register([cache], model=f"rank {number}, {way}")
        orders.send(True)
        for order, way, prompt in iter(orders.recv, None):
            if order == "wipe":
                orders.send(cache.zero_() is cache)
            elif order == "check":
                orders.send(torch.equal(cache, expected))
            else:
                tokens = np.full(chunks * CHUNK_TOKENS, prompt)
                orders.send(getattr(pools[way], order)(tokens, range(chunks)) == len(tokens))


class Node:
    """A node server over one tier, and the ranks."""

    poll_seconds = 0.01

    def __init__(self, stack: ExitStack, tier: str, section: dict[str, Any], rank_bytes: int, size: int):
        self.bytes = RANKS * (rank_bytes // size) * size
        given = {"local": {"tiers": [tier]}, tier: section}
        self._server = stack.enter_context(
            node_server(4 * self.bytes, env={"PYTHONPATH": LINK_PLUGIN}, **given)
        )
        self._tier, self._ranks = tier, []
        for number in range(RANKS):
            ours, theirs = multiprocessing.Pipe()
            arguments = number, self._server.settings, rank_bytes // size, size, theirs
            (process := multiprocessing.get_context("fork").Process(target=rank, args=arguments)).start()
            stack.callback(process.join)
            stack.callback(ours.send, None)
            self._ranks.append(ours)
        require(all(each.recv() for each in self._ranks), "a rank did not start")
        self._store: Store = self._server.open()
        self._store.wait_warm(120)

    def order(self, order: str, way: str = "", prompt: int = 0) -> None:
        for each in self._ranks:
            each.send((order, way, prompt))
        answers = [each.recv() for each in self._ranks]
        require(all(answers), f"a rank failed to {order}, {way}")

    def save(self, way: str, prompt: int) -> None:
        """Returns once the tier has every object."""
        self.order("save", way, prompt)
        while way == THROUGH:
            time.sleep(self.poll_seconds)
            if not (status := self._store.status()["tiers"][self._tier])["backlog_objects"]:
                break
        require(way == STRAIGHT or not status["dropped"], "a write to the tier was dropped")

    def empty_memory(self) -> None:
        """Evicts every object, by reserving all the room."""
        self._store.release(self._store.reserve(make_keys(1, self._store.info().capacity - PAGE)))
        require(not self._store.status()["objects"], "memory still has objects")

    def server_seconds(self) -> float:
        """Returns the server's CPU time so far, from the clock that the kernel keeps for each process."""
        return time.clock_gettime(~self._server.pid << 3 | 2)


def measure(node: Node, ways: list[str], rounds: int) -> dict[tuple[str, str, str], list[float]]:
    """Returns the rounds' seconds by clock, direction and way."""
    seconds = defaultdict(list)
    for counts, prompt, way in in_turns(ways, rounds, warm_up=2 if rounds > 1 else 0):
        for direction in "save", "load":
            if direction == "load":
                node.order("wipe")
                node.empty_memory()
            wall, cpu = time.perf_counter(), node.server_seconds()
            node.save(way, prompt) if direction == "save" else node.order("load", way, prompt)
            seconds["wall", direction, way] += [time.perf_counter() - wall] * counts
            seconds["cpu", direction, way] += [node.server_seconds() - cpu] * counts
        node.order("check")
    return seconds


def checksum_seconds(total: int, size: int, rounds: int) -> list[float]:
    """Times one pass of the checksum over as many bytes, which are too many for the CPU's cache as well."""
    memory, seconds = np.ones(total, np.uint8).data, []
    for _ in range(rounds):
        started = time.thread_time()
        for start in range(0, total, size):
            xxhash.xxh3_64_digest(memory[start : start + size])
        seconds.append(time.thread_time() - started)
    return seconds


@contextmanager
def store(tier: str, capacity: int) -> Iterator[dict[str, Any]]:
    """Yields the settings of a store with room for every round."""
    if tier == "link":
        yield {"call_rate": LINK_CALL_RATE}
    elif tier == "disk":
        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:  # /tmp is often in memory.
            yield {"path": directory}
    elif tier == "valkey":
        with Valkey() as server:
            yield {"url": server.url}
    else:
        with Master() as master, StorageNode(master, f"{capacity // MIB}MB"):
            yield master.section


def main(small: bool = False) -> None:
    sys.path.append(LINK_PLUGIN)
    plugins.installed.cache_clear()
    rank_bytes, rounds = (MIB, 1) if small else (40 * MIB, 5)
    objects = {"192 KiB": OBJECTS["192 KiB"]} if small else OBJECTS
    tiers = ("link",) if small else ("link", "disk", "valkey", "mooncake")
    for tier, (name, size) in itertools.product(tiers, objects.items()):
        with ExitStack() as stack:
            section = stack.enter_context(store(tier, RANKS * rank_bytes * (2 * rounds + 8)))
            seconds = measure(Node(stack, tier, section, rank_bytes, size), [THROUGH, STRAIGHT], rounds)
        for direction in "save", "load":
            ours, theirs = (seconds["wall", direction, way] for way in (THROUGH, STRAIGHT))
            case = f"{'simulated link' if tier == 'link' else tier}, {name}"
            report(f"{direction} through the server, against straight", case, ours, theirs, 0.8)
    for name, size in objects.items():
        with ExitStack() as stack:
            node = Node(stack, "link", {"call_rate": 0}, 2 * rank_bytes, size)
            node.poll_seconds = 0.5  # Each poll costs the server CPU time of its own.
            seconds, one_pass = measure(node, [THROUGH], rounds), checksum_seconds(node.bytes, size, rounds)
        for direction in "save", "load":
            ours = seconds["cpu", direction, THROUGH]
            report("the server's CPU, against one checksum", f"{direction}, {name}", ours, one_pass, 1 / 1.5)
