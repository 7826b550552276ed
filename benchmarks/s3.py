"""The s3 store on MinIO: a long prompt's lookup over a distant link, and loads beside obstore's own."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import cycle
from typing import Any

import numpy as np

from benchmarks.figures import in_turns, note, report, require, within_limit
from kvpool.config import Settings
from kvpool.store import Role, Store, StoreContext, open_store, reading
from kvpool.testing import make_keys, save
from kvpool_backends.s3.names import PACK_BYTES
from tests.support.node_server import node_server
from tests.support.s3_servers import MinIO, Proxy, credentials
from tests.support.s3_traffic import HEADS, hit_of, new_chunks, save_prompt
from tests.support.servers import private_network

LATENCY = 0.02
MOST_REQUESTS = 40
LOAD_GOAL = 0.8
VALUE_BYTES = 2**20
"""One head of one chunk of Llama-8B."""
OBSTORE_THREADS = 8
"""As many requests as a rank has under way."""


def _open(section: dict[str, Any], role: Role, **settings: Any) -> closing[Store]:
    return closing(open_store(StoreContext(Settings.of({"backend": "s3", "s3": section} | settings), role)))


def _look_up_once(
    proxy: Proxy, section: dict[str, Any], as_tier: bool, chunks: list[bytes], end: int
) -> tuple[float, int]:
    """Returns the seconds and the requests of a new client's first lookup."""
    with ExitStack() as stack:
        if as_tier:
            store = stack.enter_context(node_server(local={"tiers": ["s3"]}, s3=section)).open(Role.LOOKUP)
        else:
            store = stack.enter_context(_open(section, Role.LOOKUP))
        proxy.requests.clear()
        started = time.perf_counter()
        require(hit_of(store, chunks) == end, "a lookup did not find its hit")
        return time.perf_counter() - started, len(proxy.requests)


def _lookups(server: MinIO, ranks: int, small: bool) -> None:
    section, chunks = server.new_bucket(), new_chunks(32 if small else 2048)
    with ExitStack() as stack:
        writers = [stack.enter_context(_open(section, Role.TOOL, timeout=60)) for _ in range(ranks)]
        save_prompt(writers, chunks, decoded=len(chunks) // 64)
        counts = [writer.status()["requests"] for writer in writers]
    written = ", ".join(f"{sum(each[kind] for each in counts)} to {kind}" for kind in ("put", "list"))
    note("S3 requests to save a prompt", f"TP {ranks}, {len(chunks) * HEADS} objects", written)
    half = len(chunks) // 2
    prompts = {
        "hit": (chunks, len(chunks)),
        "half a hit": (new_chunks(half, after=chunks[:half]), half),
        "miss": (new_chunks(len(chunks)), 0),
    }
    timeout = Settings.of({}).lookup_timeout
    with Proxy(server) as proxy:
        proxy.latency, distant = LATENCY, section | {"endpoint": proxy.endpoint}
        for way in ["backend"] if small else ["backend", "tier"]:
            for name, (asked, end) in prompts.items():
                rounds = [
                    _look_up_once(proxy, distant, way == "tier", asked, end) for _ in range(1 if small else 2)
                ]
                seconds, requests = zip(*rounds, strict=True)
                case = f"{way}, {name}, saved at TP {ranks}"
                report("S3 lookup, against lookup_timeout", case, seconds, [timeout] * len(seconds), goal=1)
                within_limit(
                    f"S3 lookup, against {MOST_REQUESTS} requests", case, max(requests), MOST_REQUESTS
                )


def _loads(server: MinIO, heads: int, small: bool) -> None:
    section, size = server.new_bucket(), PACK_BYTES * (1 if small else 24)
    keys, raw = make_keys(size // VALUE_BYTES // heads, VALUE_BYTES, shards=heads), server.client(section)
    names, data = [f"plain/{number}" for number in range(size // PACK_BYTES)], os.urandom(PACK_BYTES)
    for name in names:
        raw.put(name, data, use_multipart=False)
    with _open(section, Role.WORKER) as store:
        step = store.batch_bytes // (heads * VALUE_BYTES) * heads
        batches = [keys[at : at + step] for at in range(0, len(keys), step)]
        for batch in batches:
            save(store, batch)

        def load(batch: list[bytes]) -> bool:
            with reading(store, batch) as lease:
                return lease.complete

        def get(name: str) -> bool:
            return len(raw.get(name).bytes()) == PACK_BYTES

        def get_into_a_buffer(name: str) -> bool:
            np.copyto(buffers[name], np.frombuffer(raw.get(name).bytes(), np.uint8))
            return True

        buffers = dict(zip(names, cycle(np.ones((OBSTORE_THREADS, PACK_BYTES), np.uint8))))
        work = {
            "ours": (load, batches, Settings.of({}).threads),
            "theirs": (get, names, OBSTORE_THREADS),
            "theirs, copied": (get_into_a_buffer, names, OBSTORE_THREADS),
        }
        seconds: dict[str, list[float]] = {who: [] for who in work}
        for counts, _, who in in_turns(list(work), 1 if small else 5):
            move, items, threads = work[who]
            with ThreadPoolExecutor(threads) as pool:
                started = time.perf_counter()
                require(all(pool.map(move, items)), "a load missed")
                seconds[who] += [time.perf_counter() - started] * counts
    case = f"{heads} of Llama-8B's heads on a rank"
    report("S3 load, against obstore", case, seconds["ours"], seconds["theirs"], LOAD_GOAL)
    report("S3 load, against obstore and a copy", case, seconds["ours"], seconds["theirs, copied"], LOAD_GOAL)


def main(small: bool = False) -> None:
    with private_network(), credentials(), MinIO() as server:
        for heads in [HEADS] if small else [HEADS, 1]:
            _loads(server, heads, small)
        for ranks in [2] if small else [1, 8]:
            _lookups(server, ranks, small)
