"""Valkey: verified objects in host memory, against the raw speed of the same socket."""

import mmap
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from valkey import Valkey as Client

from benchmarks.figures import in_turns, report, require
from kvpool.config import Settings
from kvpool.keys import Key
from kvpool.remote.header import HEADER_BYTES
from kvpool.store import Role, Store, StoreContext, open_store
from kvpool.testing import eventually, make_keys, save
from tests.support.servers import Valkey

MIB = 2**20
OBJECT_BYTES = MIB
"""One head of 64 tokens."""
THREADS = Settings.of({}).threads
"""There are as many raw sockets as kvpool has threads."""

Work = Callable[[], object]


def timed(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def connect(**given: Any) -> closing[Store]:
    store = open_store(StoreContext(Settings.of({"timeout": 60, **given}), Role.WORKER))
    eventually(lambda: store.exists(make_keys(1)))
    return closing(store)


def _compare(work: str, case: str, ours: Work, raw: Work, rounds: int) -> None:
    seconds = defaultdict(list)
    for counts, _, read in in_turns([ours, raw], rounds):
        seconds[read] += [timed(read)] * counts
    report(work, case, seconds[ours], seconds[raw], 0.7)


def _on_threads(work: Callable[[int], object], count: int) -> None:
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(work, range(count)))


def _fill(store: Store, size: int) -> tuple[list[Key], Work]:
    """Saves objects, and returns their keys and a function that reads them as the receiving threads do."""
    keys = make_keys(size // OBJECT_BYTES // 8, OBJECT_BYTES, shards=8)
    step = store.batch_bytes // OBJECT_BYTES
    batches = [keys[start : start + step] for start in range(0, len(keys), step)]
    for batch in batches:
        save(store, batch)

    def fetch(number: int) -> None:
        lease = store.acquire(batches[number])
        require(lease.complete, "a miss")
        store.release(lease)

    return keys, partial(_on_threads, fetch, len(batches))


def valkey(size: int, rounds: int) -> None:
    with ExitStack() as stack:
        server = stack.enter_context(Valkey())
        keys, read = _fill(stack.enter_context(connect(backend="valkey", valkey={"url": server.url})), size)
        address = server.host.address, server.port
        sockets = [stack.enter_context(socket.create_connection(address)) for _ in range(THREADS)]
        reply_bytes = len(b"$%d\r\n\r\n" % (OBJECT_BYTES + HEADER_BYTES)) + OBJECT_BYTES + HEADER_BYTES
        buffers = [mmap.mmap(-1, 8 * reply_bytes) for _ in range(THREADS)]
        requests = [b"GET raw-%d\r\n" % number for number in range(len(keys))]
        with Client(*address) as client:
            for number in range(len(keys)):
                client.set(f"raw-{number}", os.urandom(OBJECT_BYTES + HEADER_BYTES))

        def drain(thread: int) -> None:
            plain, buffer = sockets[thread], buffers[thread]
            for start in range(8 * thread, len(keys), 8 * THREADS):
                plain.sendall(b"".join(requests[start : start + 8]))
                require(plain.recv_into(buffer, 0, socket.MSG_WAITALL) == len(buffer), "a short reply")

        raw = partial(_on_threads, drain, THREADS)
        _compare("Valkey read, against raw sockets", "1 MiB objects", read, raw, rounds)


def main(small: bool = False) -> None:
    size, rounds = (8 * MIB, 1) if small else (256 * MIB, 15)
    valkey(size, rounds)
