"""What one Mooncake master sustains here, and from that an estimate for a cluster of 1,000 accelerators."""

from contextlib import closing

import numpy as np
import psutil

from benchmarks.contenders import cluster
from benchmarks.figures import duration, note, require
from kvpool.backend import name_of
from kvpool.testing import make_keys
from kvpool_backends.mooncake.session import MooncakeSession

BATCH, PAYLOAD = 512, 64

ACCELERATORS, TP = 1000, 8
HEADS, LAYERS, HEAD_BYTES = 8, 80, 512
"""Llama-3.1-70B."""
PROMPT, REUSED, REQUESTS = 16384, 0.75, 3
"""Tokens of a prompt, the share of them that the pool supplies, and requests per second on one engine."""
POOL_BYTES = 2**40
"""Per engine, which is one host."""
LINK_BYTES = 200e9 / 8


def measure_master(objects: int) -> dict[str, float]:
    """The master's CPU seconds per key for each call, and its resident bytes per object."""
    with cluster(2**28) as master:
        setup = {"local_hostname": "127.0.0.1", "metadata_server": "P2PHANDSHAKE", "protocol": "tcp"}
        setup |= {"global_segment_size": 0, "local_buffer_size": 0, "rdma_devices": ""}
        with closing(MooncakeSession(setup | {"master_server_addr": master.address}, {}, 10)) as session:
            process, buffer = psutil.Process(master.process.pid), np.zeros(BATCH * PAYLOAD, np.uint8)
            session.register(buffer.ctypes.data, buffer.size)
            addresses = [[buffer.ctypes.data + n * PAYLOAD] for n in range(BATCH)]
            pieces = addresses, [[PAYLOAD]] * BATCH
            names = list(map(name_of, make_keys(objects)))
            calls = {
                "put": lambda batch: not any(session.put(batch, *pieces)),
                "exists": lambda batch: all(session.exists(batch)),
                "get": lambda batch: set(session.get(batch, *pieces)) == {PAYLOAD},
            }
            costs, resident = {}, process.memory_info().rss
            for name, call in calls.items():
                before = sum(process.cpu_times()[:2])
                for start in range(0, objects, BATCH):
                    require(call(names[start : start + BATCH]), f"a {name} failed")
                costs[name] = (sum(process.cpu_times()[:2]) - before) / objects
            return costs | {"memory": (process.memory_info().rss - resident) / objects}


def main(small: bool = False) -> None:
    cost = measure_master(BATCH * (2 if small else 200))
    for call in ("exists", "get", "put"):
        note(f"master's CPU time per key, {call}", "measured", duration(cost[call]))
    note("master's memory per object", "measured", f"{cost['memory']:.0f} bytes")
    engines, token_bytes = ACCELERATORS // TP, HEADS * LAYERS * HEAD_BYTES
    tokens = engines * REQUESTS * PROMPT
    for direction, share in (("loaded", REUSED), ("saved", 1 - REUSED)):
        rate = REQUESTS * PROMPT * share * token_bytes
        text = f"{rate / 1e9:.1f} GB/s, {rate / LINK_BYTES:.0%} of 200 Gbit/s"
        note(f"{direction} per host", "estimate", text)
    for chunk in (64, 512):
        case, keys = f"estimate, chunk_tokens: {chunk}", tokens / chunk * HEADS
        objects = engines * POOL_BYTES / (chunk * token_bytes / HEADS)
        # A save asks once more whether its objects exist.
        rates = {"exists": keys * (2 - REUSED), "get": keys * REUSED, "put": keys * (1 - REUSED)}
        note(
            "objects",
            case,
            f"{objects / 1e6:.1f} million, {objects * cost['memory'] / 2**30:.1f} GiB on the master",
        )
        note("lookups per second", case, f"{engines * REQUESTS} calls with {keys:,.0f} keys in all")
        cores = sum(rate * cost[call] for call, rate in rates.items())
        note("master's load", case, f"{sum(rates.values()):,.0f} keys per second, {cores:.1f} cores")
