"""Valkey and disk: verified objects in host memory, against the raw speed of the same socket or device."""

import fcntl
import mmap
import os
import socket
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.figures import in_turns, report, require
from kvpool.backend import name_of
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


def _compare(work: str, case: str, ours: Work, raw: Work, rounds: int, prepare: Work = lambda: None) -> None:
    seconds = defaultdict(list)
    for counts, _, read in in_turns([ours, raw], rounds):
        prepare()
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
        requests = [f"GET {name_of(key)}\r\n".encode() for key in keys]

        def drain(thread: int) -> None:
            plain, buffer = sockets[thread], buffers[thread]
            for start in range(8 * thread, len(keys), 8 * THREADS):
                plain.sendall(b"".join(requests[start : start + 8]))
                require(plain.recv_into(buffer, 0, socket.MSG_WAITALL) == len(buffer), "a short reply")

        raw = partial(_on_threads, drain, THREADS)
        _compare("Valkey read, against raw sockets", "1 MiB objects", read, raw, rounds)


def disk(
    size: int, rounds: int, case: str, direct: bool, raw_direct: bool = False, cached: bool = False
) -> None:
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as directory,  # /tmp is often in memory.
        connect(backend="disk", disk={"path": directory, "direct_reads": direct}) as store,
    ):
        _, read = _fill(store, size)
        flat = Path(directory, "flat")
        flat.write_bytes(np.random.SFC64(0).random_raw(size // 8))
        # As kvpool's staging: a buffer on small pages slows a direct read, and an unaligned one any read.
        buffer = mmap.mmap(-1, 8 * MIB, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)

        def raw() -> None:
            with flat.open("rb", buffering=0) as file:
                with suppress(OSError):  # kvpool, too, reads as the file system allows.
                    fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT if raw_direct else 0)
                while file.readinto(buffer):
                    pass

        def prepare() -> None:
            for path in filter(Path.is_file, Path(directory).rglob("*")):
                with path.open("rb", buffering=0) as file:
                    os.fsync(file.fileno())
                    while cached and file.readinto(buffer):
                        pass
                    if not cached:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        _compare("disk read, against one file", case, read, raw, rounds, prepare)


def main(small: bool = False) -> None:
    size, rounds = (8 * MIB, 1) if small else (256 * MIB, 15)
    valkey(size, rounds)
    disk(size, rounds, "from the device", direct=True)
    disk(size, rounds, "from the device, that file with O_DIRECT", direct=True, raw_direct=True)
    disk(size, rounds, "from the device, direct_reads: false", direct=False)
    disk(size, rounds, "from the page cache", direct=True, cached=True)
