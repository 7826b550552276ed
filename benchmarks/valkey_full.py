"""A full Valkey: the share of its memory that holds prefixes which a request can still hit.

Each case has a server of its own, and they all run at once. The traffic is paced, because the server tells
how old a key is only to the second.
"""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import mean

from benchmarks.figures import Figure, require
from kvpool.config import Settings, format_size
from kvpool.keys import Key, size_of
from kvpool.store import Role, Store, StoreContext, open_store, reading, writing
from kvpool.testing import make_keys
from tests.support.servers import Valkey

GOAL = 0.85
PLAIN = ("--maxmemory-policy", "allkeys-lru")
MANUAL = (*PLAIN, "--maxmemory-samples", "64")
RELEASED_RIGHTS = "~kvpool1-* +exists +get +getex +set +unlink +scan +info +cluster|slots"
"""With these alone, the store sends the commands of release 0.1.0."""
REREAD_SHARE = 0.3
WARM_UP_TURNS, TURNS = 1.5, 2.5
"""How many times the server's memory has been written at the first measurement, and at the last."""


@dataclass(frozen=True)
class Workload:
    object_bytes: int
    chunks: int
    shards: int
    prompts: int
    """How many prompts would fill the server if nothing were wasted."""

    @property
    def memory(self) -> int:
        return self.object_bytes * self.chunks * self.shards * self.prompts


WORKLOADS = (
    Workload(16 * 2**10, chunks=16, shards=8, prompts=64),
    Workload(192 * 2**10, chunks=16, shards=2, prompts=48),
    Workload(2**20, chunks=12, shards=1, prompts=40),
    Workload(5 * 2**19, chunks=8, shards=1, prompts=40),
)


def prefix_objects(store: Store, keys: Sequence[Key], shards: int) -> int:
    """Returns how many objects lie in the prompt's whole chunks before the first gap."""
    return (store.exists(keys) + b"\0").index(0) // shards * shards


def serve(store: Store, keys: Sequence[Key], shards: int) -> int:
    """Loads a prompt's hit and saves the rest, as an engine does. Returns the bytes written."""
    hit, written = prefix_objects(store, keys, shards), 0
    step = max(store.batch_bytes // size_of(keys[0]), 1)
    for start in range(0, hit, step):
        with reading(store, keys[start : min(start + step, hit)]):
            pass
    for start in range(hit, len(keys), step):
        with writing(store, keys[start : start + step]) as lease:
            written += int((lease.offsets >= 0).sum()) * size_of(keys[0])
    return written


def usable_shares(
    workload: Workload, flags: Sequence[str], turn_seconds: float, as_released: bool = False
) -> list[float]:
    """Returns the usable share of `maxmemory` at several moments of continuing traffic."""
    users: tuple[str, ...] = ("--user", "released", "on", ">released", *RELEASED_RIGHTS.split())
    users += ("--user", "census", "on", ">census", "~*", "+@all", "-touch")
    with ExitStack() as stack:
        server = stack.enter_context(Valkey("--maxmemory", workload.memory, *flags, *users))

        def connect(login: str) -> Store:
            section = {"url": f"valkey://{login}{server.address}"}
            # The deadline has no part in the figure, and a dozen servers at once can stall a small machine.
            settings = Settings.of({"backend": "valkey", "valkey": section, "timeout": 60})
            return stack.enter_context(closing(open_store(StoreContext(settings, Role.TOOL))))

        store = connect("released:released@" * as_released)
        # A lookup would count as a use, so the census has a user who may not TOUCH.
        census = connect("census:census@")
        chance, prompts, shares = random.Random(0), list[list[Key]](), list[float]()
        started, turns = time.monotonic(), 0.0
        while turns < TURNS:
            if prompts and chance.random() < REREAD_SHARE:
                keys = chance.choice(prompts[-workload.prompts * 3 // 2 :])
            else:
                prompts.append(
                    keys := make_keys(workload.chunks, workload.object_bytes, shards=workload.shards)
                )
            turns += serve(store, keys, workload.shards) / workload.memory
            if turns >= WARM_UP_TURNS + len(shares) * (TURNS - WARM_UP_TURNS) / 5:
                usable = sum(prefix_objects(census, keys, workload.shards) for keys in prompts)
                shares.append(usable * workload.object_bytes / workload.memory)
            time.sleep(max(started + turns * turn_seconds - time.monotonic(), 0))
        return shares


def main(small: bool = False) -> None:
    workloads = [Workload(2**20, chunks=2, shards=1, prompts=16)] if small else WORKLOADS
    turn_seconds = 0.5 if small else 36.0
    with ThreadPoolExecutor(3 * len(workloads)) as threads:
        runs = [
            (
                workload,
                threads.submit(usable_shares, workload, MANUAL, turn_seconds),
                threads.submit(usable_shares, workload, PLAIN, turn_seconds),
                threads.submit(usable_shares, workload, PLAIN, turn_seconds, as_released=True),
            )
            for workload in workloads
        ]
    for workload, manual, plain, released in runs:
        shares = manual.result()
        require(all(shares), "the server held no prefix")
        detail = (
            f"{mean(plain.result()):.2f} with the default maxmemory-samples, "
            f"and {mean(released.result()):.2f} as 0.1.0 used it"
        )
        case = f"{format_size(workload.object_bytes)} objects"
        work = "Usable prefix in a full Valkey"
        Figure(work, case, mean(shares), min(shares), max(shares), GOAL, detail).publish()


if __name__ == "__main__":
    main()
