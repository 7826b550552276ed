"""Proves a copy path at start-up, on a few blocks of the real cache and on memory that the store lends."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.accelerator.stream_buffer import StreamBuffer
from kvpool.device import Copy
from kvpool.errors import KVPoolError, StoreError
from kvpool.keys import CHUNK_BYTES, NAMESPACE_BYTES, make_chunk_key, make_shard_suffix
from kvpool.layout import SKIP, Section
from kvpool.store import Arena, Lease, Store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

MOST_BLOCKS = 4
"""How many blocks a proof overwrites at most."""
LEAST_OBJECT = 64
"""The size of an object that fits any gap in an arena."""


class PathTrial(NamedTuple):
    """One part of a copy path that is about to be tried, in the log's words."""

    subject: str
    setting: str | None
    """The `device` setting that turns it off."""
    instead: str | None
    """What takes over if it fails."""

    def passes(self, attempt: Callable[[], object], slot: StreamBuffer) -> bool:
        """Runs the attempt, and logs its failure. Raises if that failure has left the device unusable."""
        try:
            attempt()
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        else:
            return True
        failure = f"kvpool's trial of {self.subject} failed ({cause})"
        try:
            slot.drain()
        except Exception:
            # After an illegal access, CUDA fails every call until the process ends.
            remedy = f"Start again with `device: {{{self.setting}: false}}`." if self.setting else ""
            message = f"{failure}, and left the device unusable. {remedy or 'Check its driver.'}"
            log.error(message)
            raise KVPoolError(message) from None
        log.warning("%s. %s", failure, f"It uses {self.instead} instead." if self.instead else "")
        return False


class _BlockPart(NamedTuple):
    """One region of one block, seen in the cache and in each shard's object."""

    in_cache: torch.Tensor
    """Its dimensions are in memory order, so that a dense page takes one plain copy."""
    order: list[int]
    in_objects: list[NDArray[np.uint8]]

    def read(self) -> torch.Tensor:
        return self.in_cache.to("cpu", copy=True)

    def objects_hold(self, content: torch.Tensor) -> bool:
        by_shard = content.numpy().transpose(np.argsort(self.order)).swapaxes(0, 1)
        return all(np.array_equal(*pair) for pair in zip(self.in_objects, by_shard, strict=True))


def trial_copy(section: Section, lease: Lease | None = None) -> Copy:
    """A copy of one chunk to or from a lease of its objects, or else memory of its own.

    Its blocks are spread over the cache and include the last, where an offset of 32 bits would overflow.
    """
    count = min(section.blocks_per_object, section.num_blocks, MOST_BLOCKS)
    blocks = np.full((1, section.blocks_per_object), SKIP, np.int64)
    blocks[0, :count] = np.linspace(section.num_blocks - 1, 0, count).round()
    if lease:
        arena, offsets = lease.arena, lease.offsets
    else:
        arena = Arena(np.zeros(section.shards * section.object_bytes, np.uint8))
        offsets = np.arange(section.shards) * section.object_bytes
    return Copy(section, blocks, arena, offsets.reshape(1, -1), range(len(section.layers)))


@torch.inference_mode()
def prove_round_trip(copy: Copy, run: Callable[[bool], None]) -> None:
    """Saves and loads a `trial_copy`, and raises unless every byte is right. The blocks are restored.

    `run(to_cache)` makes the copy, after the work on this thread's stream. Plain torch copies are the judge.
    """
    parts, random = list(_parts_of(copy)), np.random.default_rng()
    original = [part.read() for part in parts]

    def restore() -> None:
        for part, content in zip(parts, original, strict=True):
            part.in_cache.copy_(content)

    try:
        for part in parts:
            noise = np.frombuffer(bytearray(random.bytes(part.in_cache.numel())), np.uint8)
            part.in_cache.copy_(torch.from_numpy(noise).view(part.in_cache.shape))
        written = [part.read() for part in parts]  # It is read back, since layers may share their memory.
        run(False)
        if not all(part.objects_hold(content) for part, content in zip(parts, written, strict=True)):
            raise KVPoolError("a save gave wrong bytes")
        restore()
        run(True)
        if not all(np.array_equal(p.read(), content) for p, content in zip(parts, written, strict=True)):
            raise KVPoolError("a load gave wrong bytes")
    finally:
        restore()


@contextmanager
def spare_lease(store: Store, size: int, count: int) -> Iterator[Lease | None]:
    """Room for `count` objects that nobody can name, which is given back unpublished.

    It is None if the store is down, or if it could lend that much only by evicting.
    """
    chunk_key = make_chunk_key(secrets.token_bytes(NAMESPACE_BYTES), secrets.token_bytes(CHUNK_BYTES))
    lease = None
    with suppress(StoreError):
        if _has_room(store, size * count):
            lease = store.reserve(
                [chunk_key + make_shard_suffix(size, shard=shard) for shard in range(count)]
            )
    try:
        yield lease if lease and (lease.offsets >= 0).all() else None
    finally:
        if lease:
            store.release(lease)


def _has_room(store: Store, size: int) -> bool:
    """Whether a reservation would evict nothing, as it never does in a store without a memory tier."""
    if "memory" not in store.tiers:
        return True
    usage = store.status()
    if "capacity" not in usage:
        return True
    free = usage["capacity"] - usage.get("used", 0) - usage.get("reserved", 0)
    # The margins are for other ranks that start at the same time, and for gaps too short for a chunk.
    margin = 64 * LEAST_OBJECT if size <= LEAST_OBJECT else usage["capacity"] // 8
    return bool(free >= size + margin)


def _parts_of(copy: Copy) -> Iterator[_BlockPart]:
    section = copy.section
    blocks = [block for block in copy.blocks[0].tolist() if block != SKIP]
    for layer, start in zip(section.layers, section.layer_offsets, strict=False):
        for column, block in enumerate(blocks):
            for region in layer.regions:
                view = region.view[block]
                pages, _, rows, width = view.shape
                order = [*sorted(range(3), key=view.stride, reverse=True), 3]
                first = start + column * layer.block_bytes + region.offset
                strides = rows * region.pitch, region.pitch, 1
                in_objects = [
                    np.ndarray((pages, rows, width), np.uint8, copy.arena.memory, offset + first, strides)
                    for offset in copy.offsets[0].tolist()
                ]
                yield _BlockPart(view.permute(order), order, in_objects)
