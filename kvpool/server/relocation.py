"""Copies the objects of one arena into another, for a reload. It runs on a thread while no client is served.

The copy goes in order of address and frees the old arena behind it, so the two together take little more
memory than the larger one.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import KEY_BYTES
from kvpool.remote.envelope import HEADER_BYTES
from kvpool.server.arena import STEP_BYTES, ServerArena
from kvpool.utils.memory import PAGE, PAGED_BYTES
from kvpool.utils.rounding import round_up
from kvpool_native._index import Index

_THREADS = 4
_KEYS_PER_STEP = 2**12
_ALIGNMENT = 64

Keys = NDArray[np.uint8]
"""A row for each key."""


def shrink_to_fit(index: Index, capacity: int, has_headers: bool, kept: bytes) -> None:
    """Evicts by the policy until the rest fits `capacity`. The objects in `kept` stay."""
    _, ticket = index.acquire(kept, is_use=False)
    while True:
        sizes = _sizes(_all_keys(index)) + HEADER_BYTES * has_headers
        unit = np.where(has_headers & (sizes >= PAGED_BYTES), PAGE, _ALIGNMENT)
        needed, before = int((-(-sizes // unit) * unit).sum()), index.usage()
        if needed <= capacity:
            break
        index.evict(-(-(needed - capacity) * before["used"] // needed))
        if index.usage()["objects"] == before["objects"]:
            break
    index.release(ticket)


def copy_objects(old: Index, source: ServerArena, new: Index, target: ServerArena) -> None:
    """Gives `new` the objects of `old`, with their ages and their order of use."""
    # A client or a tier that still has a lease may be reading, and must not find zeros.
    may_free = not (old.usage()["leases"] or old.usage()["reserved"])
    keys = _all_keys(old)
    offsets, ticket = old.acquire(keys.tobytes(), is_use=False)
    starts = np.frombuffer(offsets, np.int64)
    by_address = np.argsort(starts)
    in_order = starts[by_address]
    allocated = 0
    with ThreadPoolExecutor(_THREADS, "kvpool-relocate") as threads:
        for begin in range(0, len(source.memory), STEP_BYTES):
            first, last = np.searchsorted(in_order, [begin, begin + STEP_BYTES])
            batch = by_address[first:last]
            joined, sizes = keys[batch].tobytes(), _sizes(keys[batch])
            offsets, reservation = new.reserve(joined)
            places = np.frombuffer(offsets, np.int64)
            end = round_up(int((places + sizes).max(initial=0)), STEP_BYTES)
            target.allocate(allocated, end)
            allocated = max(allocated, end)
            moves = np.stack([starts[batch], places, sizes], axis=1)[places >= 0]
            list(threads.map(partial(_copy, source, target), np.array_split(moves, _THREADS)))
            new.set_written_at(joined, old.written_at(joined))
            new.commit(reservation)
            if may_free:
                source.free(begin, begin + STEP_BYTES)
    old.release(ticket)
    # A lookup makes its first key the most recent, so the least recently used are looked up first.
    for at in reversed(range(0, len(keys), _KEYS_PER_STEP)):
        new.lookup(keys[at : at + _KEYS_PER_STEP].tobytes())


def _copy(source: ServerArena, target: ServerArena, moves: NDArray[np.int64]) -> None:
    for start, place, size in moves.tolist():
        target.memory[place : place + size] = source.memory[start : start + size]


def _all_keys(index: Index) -> Keys:
    """Returns every key, the most recently used first."""
    return np.frombuffer(index.used_since(0, index.usage()["objects"]), np.uint8).reshape(-1, KEY_BYTES)


def _sizes(keys: Keys) -> NDArray[np.int64]:
    return keys[:, -4:].copy().view(">u4").ravel().astype(np.int64)
