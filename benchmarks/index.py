"""The node server's index at a million objects: lookups by 16 processes, memory, and growth of cost.

Every call goes through the real client, socket and server. Objects are 64 bytes and are never touched, so the
time is the index's and the protocol's. Each pool has been turned over until its history is full.
"""

import multiprocessing
import random
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from multiprocessing.connection import Connection

import numpy as np
import psutil

from benchmarks.figures import duration, in_turns, note, report, require
from kvpool.keys import (
    CHUNK,
    CHUNK_BYTES,
    KEY_BYTES,
    PARENT,
    PARENT_BYTES,
    Key,
    make_shard_suffix,
    split_keys,
)
from kvpool.store import Role, Store
from tests.support.node_server import node_server

OBJECT_BYTES = 64
KEYS = 2000
PAUSE_SECONDS = 0.05
"""The mean time between one client's lookups: 20 long prompts a second, more than an engine can prefill."""


def prompt(number: int, shards: int) -> list[Key]:
    ids = np.random.default_rng(number).integers(0, 256, (KEYS // shards, 1, CHUNK_BYTES), np.uint8)
    keys = np.zeros((len(ids), shards, KEY_BYTES), np.uint8)
    keys[:, :, CHUNK] = ids
    keys[1:, :, PARENT] = ids[:-1, :, :PARENT_BYTES]
    keys[:, :, PARENT.stop :] = [
        list(make_shard_suffix(OBJECT_BYTES, shard=shard)) for shard in range(shards)
    ]
    return split_keys(keys.tobytes())


def look_up(store: Store, keys: list[Key]) -> None:
    require(0 not in store.exists(keys), "a lookup missed")


def load(store: Store, keys: list[Key]) -> None:
    lease = store.acquire(keys)
    store.release(lease)
    require(lease.complete, "a load missed")


def save(store: Store, keys: list[Key]) -> None:
    lease = store.reserve(keys)
    store.commit(lease)
    require(lease.offsets.min() >= 0, "a save found no room")


class Pool:
    """A full server, whose `held` prompts are all in it."""

    def __init__(self, stack: ExitStack, objects: int, shards: int) -> None:
        self.objects, self.shards = objects, shards
        server = stack.enter_context(node_server(objects * OBJECT_BYTES))
        self.store = server.open(Role.LOOKUP)
        process = psutil.Process(server.pid)
        empty = process.memory_info()
        count = objects // KEYS
        self.written = count * 2
        for number in range(self.written):
            save(self.store, prompt(number, shards))
        self.held = [n for n in range(self.written) if 0 not in self.store.exists(prompt(n, shards))]
        full = process.memory_info()
        require(self.store.status()["objects"] == objects, "the pool is not full")
        self.private_bytes = (full.rss - full.shared) - (empty.rss - empty.shared)


def client(pool: Pool, numbers: Iterable[int], orders: Connection) -> None:
    prompts = [prompt(number, pool.shards) for number in numbers]
    look_up(pool.store, prompts[0])
    orders.send([])
    while order := orders.recv():
        (seconds, pause), times = order, []
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            if pause:
                time.sleep(min(random.expovariate(1 / pause), seconds))
            keys, started = random.choice(prompts), time.perf_counter()
            look_up(pool.store, keys)
            times.append(time.perf_counter() - started)
        orders.send(times)


def crowd(pool: Pool, case: str, clients: int, seconds: float) -> None:
    context, pipes = multiprocessing.get_context("fork"), []
    for first in range(clients):
        ours, theirs = context.Pipe()
        context.Process(target=client, args=(pool, pool.held[first::clients], theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    for pace, pause in (f"{1 / PAUSE_SECONDS:g} a second each", PAUSE_SECONDS), ("without a pause", 0):
        for pipe in pipes:
            pipe.send((seconds, pause))
        times = [each for pipe in pipes for each in pipe.recv()]
        middle, tail = np.percentile(times, [50, 99])
        text = (
            f"median {duration(middle)}, p99 {duration(tail)}, {len(times) / seconds:,.0f} lookups a second"
        )
        note(f"lookup of {KEYS:,} keys, {clients} processes {pace}", case, text)
    for pipe in pipes:
        pipe.send(None)


def growth(large: Pool, small: Pool, case: str, rounds: int) -> None:
    seconds = defaultdict(list)
    for work in look_up, load, save:
        for counts, number, pool in in_turns([large, small], rounds):
            keys = prompt(pool.written + number if work is save else random.choice(pool.held), pool.shards)
            started = time.perf_counter()
            work(pool.store, keys)
            if counts:
                seconds[work, pool].append(time.perf_counter() - started)
        name = work.__name__.replace("_", "")
        title = f"{name} at {large.objects:,} objects, against {small.objects:,}"
        report(title, case, seconds[work, large], seconds[work, small], 0.8)


def main(small: bool = False) -> None:
    objects, clients, seconds, rounds = (20_000, 2, 0.05, 2) if small else (1_000_000, 16, 1.5, 100)
    for shards in (8,) if small else (8, 1):
        case = "one object a chunk" if shards == 1 else f"{shards} objects a chunk"
        with ExitStack() as stack:
            large, tenth = Pool(stack, objects, shards), Pool(stack, objects // 10, shards)
            note(
                f"index at {objects:,} objects", case, f"{large.private_bytes / objects:.0f} bytes an object"
            )
            crowd(large, case, clients, seconds)
            growth(large, tenth, case, rounds)
