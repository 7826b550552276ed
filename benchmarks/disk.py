"""The disk store against `fio` on the same device, and the opening of a pool of a million objects."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import xxhash

from benchmarks.figures import duration, in_turns, note, report, require
from kvpool.config import Settings, format_size
from kvpool.keys import Key
from kvpool.store import Role, Store, StoreContext, open_store, reading, writing
from kvpool.testing import make_keys, save
from kvpool_backends.disk.drive import DiskDrive
from kvpool_backends.disk.records import JournalEvent, make_records, stamped

MIB = 2**20
SIZES = {"192 KiB objects": 192 * 2**10, "2.5 MiB objects": 5 * MIB // 2}
THREADS = Settings.of({}).threads
FIO_DEPTH = 8
SPEED_GOAL, CPU_GOAL = 0.9, 1 / 1.3
LARGE_POOL_OBJECT = 4000
"""The index does not depend on the size, and a million of these take 8 GB."""

OPENER = """
import json, sys, time
import psutil
from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually, load, make_keys, save
from kvpool_backends.disk import DiskBackend

def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu

def private_memory():
    info = psutil.Process().memory_info()
    return info.rss - info.shared

def hit():
    assert eventually(lambda: all(store.exists(keys))) and all(load(store, keys))

def open_and_hit():
    global store
    store = open_store(StoreContext(settings, Role.WORKER))
    hit()

def fail_and_hit():
    store.backend.exists = lambda keys: 1 / 0
    try:
        store.exists(keys)
    except StoreError:
        del store.backend.exists
    hit()

def evict():
    objects = store.status()["objects"]
    while store.status()["objects"] >= objects:
        objects += save(store, make_keys(256, int(sys.argv[4])))

settings = Settings.of({"backend": "disk", "disk": {"path": sys.argv[1], "capacity": sys.argv[2]}})
keys, before = [bytes.fromhex(sys.argv[3])], private_memory()
found = {"open": timed(open_and_hit), "memory": private_memory() - before}
time.sleep(float(sys.argv[5]))  # The staging memory is being faulted in.
found |= {"fault": timed(fail_and_hit), "evict": timed(evict), "evicting_memory": private_memory() - before}
print(json.dumps(found))
"""


class Cost(NamedTuple):
    wall: float
    cpu: float


def _measured(work: Callable[[], object]) -> Cost:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return Cost(time.perf_counter() - wall, time.process_time() - cpu)


def _fio(file: Path, pattern: str, block: int, size: int) -> Cost:
    """Returns the cost of one pass, by fio's own count, which leaves out its start and its preallocation."""
    options = f"--name=disk --ioengine=libaio --direct=1 --iodepth={FIO_DEPTH} --output-format=json --thread"
    command = ["fio", *options.split(), f"--rw={pattern}", f"--bs={block}", f"--size={size}"]
    output = subprocess.check_output([*command, f"--filename={file.name}"], cwd=file.parent)
    (job,) = json.loads(output[output.index(b"{") :])["jobs"]
    require(job[pattern]["io_bytes"] == size, "fio moved another number of bytes")
    busy = (job["usr_cpu"] + job["sys_cpu"]) / 100
    return Cost(size / job[pattern]["bw_bytes"], busy * job["job_runtime"] / 1000)


def _open(directory: Path, **disk: Any) -> closing[Store]:
    settings = Settings.of({"backend": "disk", "disk": {"path": directory, **disk}, "timeout": 60})
    return closing(open_store(StoreContext(settings, Role.WORKER)))


class Rank:
    """Saves and loads as a rank's threads do, less the copy between the KV cache and the lease."""

    def __init__(self, store: Store, block: int, size: int) -> None:
        self._store, self._block, self._size = store, block, size
        self._batches: list[list[Key]] = []
        arena = store.arena()
        assert arena is not None
        noise = np.random.SFC64(0).random_raw(MIB // 8).view(np.uint8)
        arena.memory[: len(arena.memory) // MIB * MIB].reshape(-1, MIB)[:] = noise

    def write(self) -> Cost:
        keys = make_keys(self._size // self._block // 8, self._block, b"disk-vs-fio-", shards=8)
        step = self._store.batch_bytes // self._block
        self._batches = [keys[start : start + step] for start in range(0, len(keys), step)]
        return self._on_threads(self._write)

    def read(self) -> Cost:
        return self._on_threads(self._read)

    def checksum(self) -> Cost:
        """Returns the cost of hashing as many bytes once, which both directions do and fio does not."""
        arena = self._store.arena()
        assert arena is not None
        pieces = [arena.memory[: self._size - done] for done in range(0, self._size, len(arena.memory))]
        return _measured(lambda: [xxhash.xxh3_64_intdigest(piece.data) for piece in pieces])

    def _on_threads(self, work: Callable[[list[Key]], None]) -> Cost:
        with ThreadPoolExecutor(THREADS) as threads:
            return _measured(lambda: list(threads.map(work, self._batches)))

    def _write(self, keys: list[Key]) -> None:
        with writing(self._store, keys) as lease:
            require((lease.offsets >= 0).all(), "no room")

    def _read(self, keys: list[Key]) -> None:
        with reading(self._store, keys) as lease:
            require(lease.complete, "a miss")


def against_fio(directory: Path, case: str, block: int, size: int, rounds: int, is_full: bool) -> None:
    """A pool that `is_full` evicts as much as it writes."""
    size = max(size // (8 * block), 1) * 8 * block
    costs: dict[tuple[str, str], list[Cost]] = defaultdict(list)
    ways = ("write",) if is_full else ("write", "read")
    checksums: list[float] = []
    deletions: list[float] = []
    with tempfile.TemporaryDirectory(dir=directory) as name:
        flat = Path(name, "flat")
        with _open(Path(name), **({"capacity": 2 * size} if is_full else {})) as store:
            rank = Rank(store, block, size)
            for _ in range(2 * is_full):
                rank.write()
            for counts, _, who in in_turns(["kvpool", "fio"], rounds, warm_up=int(rounds > 1)):
                if who == "fio":
                    found = [_fio(flat, way, block, size) for way in ways]
                    deletions += [_measured(flat.unlink).wall] * counts
                else:
                    found = [rank.write() if way == "write" else rank.read() for way in ways]
                    checksums += [rank.checksum().cpu] * counts
                    if not is_full:
                        store.clear(b"disk-vs-fio-")
                for way, cost in zip(ways, found, strict=True):
                    costs[who, way] += [cost] * counts
    for way in ways:
        ours, theirs = (list(zip(*costs[who, way], strict=True)) for who in ("kvpool", "fio"))
        case_now = f"{case}, pool full" if is_full else case
        report(f"disk {way}, against fio", case_now, ours[0], theirs[0], SPEED_GOAL)
        if is_full:  # The pool frees as much as it writes, and fio frees nothing.
            with_deletion = [wall + deletion for wall, deletion in zip(theirs[0], deletions, strict=True)]
            report(
                "disk write, against fio and deleting its file", case_now, ours[0], with_deletion, SPEED_GOAL
            )
        report(f"disk {way} CPU, against fio", case_now, ours[1], theirs[1], CPU_GOAL)
        with_checksum = [cpu + checksum for cpu, checksum in zip(theirs[1], checksums, strict=True)]
        report(f"disk {way} CPU, against fio and XXH3", case_now, ours[1], with_checksum, CPU_GOAL)


def _make_large_pool(directory: Path, objects: int, shards: int) -> tuple[Key, int]:
    """Returns a key that can be read, and the capacity that is just full. Other slots stay unwritten."""
    drive = DiskDrive(directory)
    drive.prepare()
    for _ in range(objects // 1024):
        places = make_records(make_keys(1024 // shards, LARGE_POOL_OBJECT, b"a-large-pool", shards))
        places = stamped(places, JournalEvent.RESERVED)
        drive.reserve(places, 2**30, None, 60)
        drive.commit(places, np.zeros(len(places), np.uint8), 60)
    drive.close()
    with _open(directory) as store:
        save(store, keys := make_keys(1, LARGE_POOL_OBJECT))
        return keys[0], store.status()["used"] * 64 // 63 + 2**17


def _drop_from_page_cache(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def opening(directory: Path, objects: int, shards: int, rounds: int) -> None:
    case, runs = f"{objects:,} objects, {shards} a chunk", []
    with tempfile.TemporaryDirectory(dir=directory) as name:
        key, capacity = _make_large_pool(Path(name), objects, shards)
        for _ in range(rounds):
            _drop_from_page_cache(Path(name, "kvpool-2/journal"))
            arguments = name, capacity, key.hex(), LARGE_POOL_OBJECT, 0.5 * (rounds > 1)
            runs.append(
                json.loads(subprocess.check_output([sys.executable, "-c", OPENER, *map(str, arguments)]))
            )

    def cost(step: str) -> str:
        wall, cpu = (duration(median(run[step][part] for run in runs)) for part in (0, 1))
        return f"{wall}, {cpu} of CPU"

    def memory(name: str) -> str:
        return format_size(max(median(run[name] for run in runs), 0))

    report("disk first hit, against 1 s", case, [run["open"][0] for run in runs], [1.0] * rounds, 1.0)
    note("disk opening", case, f"{cost('open')}, {memory('memory')}")
    note("disk hit after a failed call", case, cost("fault"))
    note("disk first eviction", case, f"{cost('evict')}, then {memory('evicting_memory')}")


def main(small: bool = False) -> None:
    directory = Path("/var/tmp")  # /tmp is often in memory.
    size, rounds = (20 * MIB, 1) if small else (640 * MIB, 5)
    for case, block in list(SIZES.items())[: 1 if small else None]:
        for is_full in (False,) if small else (False, True):
            against_fio(directory, case, block, size, rounds, is_full)
    for shards in (8,) if small else (8, 1):
        opening(directory, 2**12 if small else 2**20, shards, 1 if small else 3)
