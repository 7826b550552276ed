"""What encryption adds to the CPU time of a save and a load, against one bare pass of AES-GCM."""

import os
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from benchmarks.figures import Figure, duration, in_turns, require
from kvpool.config import Settings
from kvpool.keys import Key
from kvpool.store import Role, Store, StoreContext, open_store, reading, writing
from kvpool.testing import load, make_keys, save
from tests.support.servers import Valkey

MIB = 2**20
OBJECTS = {"2.5 MiB": 5 * MIB // 2, "192 KiB": 192 * 2**10}


def batches(store: Store, keys: list[Key], size: int) -> list[list[Key]]:
    step = store.batch_bytes // size
    return [keys[start : start + step] for start in range(0, len(keys), step)]


def put(store: Store, keys: list[Key]) -> None:
    with writing(store, keys) as lease:
        require((lease.offsets >= 0).all(), "a save found no room")


def get(store: Store, keys: list[Key]) -> None:
    with reading(store, keys) as lease:
        require(lease.complete, "a miss")


def aes_pass(source: memoryview, target: memoryview) -> None:
    Cipher(algorithms.AES(bytes(32)), modes.GCM(bytes(12))).encryptor().update_into(source, target)


def thread_seconds(work: Any, each: list[Any]) -> float:
    """Sealing and opening run on the caller's thread, and the store's own work on others."""
    started = time.thread_time()
    for item in each:
        work(item)
    return time.thread_time() - started


def compare(stores: dict[str, Store], name: str, total: int, rounds: int) -> None:
    size, seconds = OBJECTS[name], defaultdict(list)
    step = stores["plain"].batch_bytes // size * size
    source, target = np.ones(step, np.uint8).data, np.ones(step + 16, np.uint8).data
    for counts, _, kind in in_turns([*stores, "AES"], rounds):
        keys = make_keys(total // step * step // size, size)
        if kind == "AES":
            taken = thread_seconds(partial(aes_pass, source), [target] * (total // step))
            seconds[kind] += [taken] * counts
            continue
        store = stores[kind]
        for direction, work in ("save", put), ("load", get):
            taken = thread_seconds(partial(work, store), batches(store, keys, size))
            seconds[kind, direction] += [taken] * counts
        store.remove(keys)
        require(save(store, keys[:1]) and all(load(store, keys[:1])), "a round trip failed")
    for direction in "save", "load":
        encrypted, plain = (np.array(seconds[kind, direction]) for kind in ("encrypted", "plain"))
        ratios = (plain + seconds["AES"]) / encrypted
        shown = [duration(float(np.median(each))) for each in (encrypted, plain, seconds["AES"])]
        spread = map(float, (np.median(ratios), ratios.min(), ratios.max()))
        detail = "{} against {} and {}".format(*shown)
        Figure(
            "encrypted, against plain and one AES pass", f"{direction}, {name}", *spread, 1, detail
        ).publish()


def main(small: bool = False) -> None:
    with ExitStack() as stack:
        server = stack.enter_context(Valkey())
        key_file = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        print(os.urandom(32).hex(), file=key_file, flush=True)
        stores = {}
        for kind, given in ("plain", {}), ("encrypted", {"encryption": {"key_file": key_file.name}}):
            settings = Settings.of({"backend": "valkey", "valkey": {"url": server.url}} | given)
            stores[kind] = stack.enter_context(closing(open_store(StoreContext(settings, Role.WORKER))))
        for name in OBJECTS:
            compare(stores, name, 16 * MIB if small else 256 * MIB, 1 if small else 9)
