"""How long a client of the node server waits while ten million objects are saved, and then cleared."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.figures import Figure, duration, note, require
from benchmarks.index import KEYS, OBJECT_BYTES, look_up, prompt, save
from kvpool.keys import NAMESPACE
from kvpool.store import Store
from kvpool.testing import make_keys
from tests.support.node_server import node_server

MOST_SECONDS = 0.05


def timed_save(store: Store, number: int, shards: int) -> float:
    keys, started = prompt(number, shards), time.perf_counter()
    save(store, keys)
    return time.perf_counter() - started


def main(small: bool = False) -> None:
    objects = 20 * KEYS if small else 10**7
    for shards in (8,) if small else (8, 1):
        with node_server((objects + KEYS) * OBJECT_BYTES) as server, ThreadPoolExecutor(1) as other:
            store, own = server.open(), make_keys(64, OBJECT_BYTES)
            save(store, own)
            slowest_save = max(timed_save(store, number, shards) for number in range(objects // KEYS))
            started, waits = time.perf_counter(), []
            clearing = other.submit(server.open().clear, prompt(0, shards)[0][NAMESPACE])
            while not (waits and clearing.done()):
                asked = time.perf_counter()
                look_up(store, own)
                waits.append(time.perf_counter() - asked)
            took, longest = time.perf_counter() - started, max(waits)
            require(clearing.result() == objects, "the clear left objects")
        case, ratio = f"{objects:,} objects, {shards} to a chunk", MOST_SECONDS / longest
        detail = f"{duration(longest)} at worst, of {len(waits):,} lookups in {duration(took)}"
        Figure("a wait during a clear, against 50 ms", case, ratio, ratio, ratio, 1, detail).publish()
        note("the slowest save while filling", case, duration(slowest_save))
