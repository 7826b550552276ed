"""Proves a copy path at start-up, on a few blocks of the real cache and on memory leased from the store."""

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
from kvpool.store import MEMORY_TIER, Arena, Lease, Store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

MAX_TRIAL_BLOCKS = 4
"""How many blocks a proof overwrites at most."""
MIN_OBJECT_BYTES = 64
"""The size of an object that fits any gap in an arena."""


class PathTrial(NamedTuple):
    """One part of a copy path that is about to be tried, in the log's words."""

    subject: str
    setting: str | None
    """The `device` setting that turns it off."""
    instead: str | None
    """What takes over if it fails."""

    def passes(self, attempt: Callable[[], object], buffer: StreamBuffer) -> bool:
        """Runs the attempt and returns whether it passed. Raises if a failure left the device unusable."""
        try:
            attempt()
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        else:
            return True
        failure = f"kvpool's trial of {self.subject} failed ({cause})"
        try:
            buffer.drain()
        except Exception:
            # After an illegal access, CUDA fails every call until the process ends.
            remedy = f"Start again with `device: {{{self.setting}: false}}`." if self.setting else ""
            message = f"{failure}, and left the device unusable. {remedy or 'Check its driver.'}"
            log.error(message)
            raise KVPoolError(message) from None
        log.warning("%s. %s", failure, f"It uses {self.instead} instead." if self.instead else "")
        return False


class _BlockRegion(NamedTuple):
    """One region of one block, seen in the cache and in each shard's object."""

    in_cache: torch.Tensor
    """The dimensions are in memory order, so that a dense page takes one plain copy."""
    order: list[int]
    in_objects: list[NDArray[np.uint8]]

    def read(self) -> torch.Tensor:
        return self.in_cache.to("cpu", copy=True)

    def objects_hold(self, content: torch.Tensor) -> bool:
        by_shard = content.numpy().transpose(np.argsort(self.order)).swapaxes(0, 1)
        return all(np.array_equal(*pair) for pair in zip(self.in_objects, by_shard, strict=True))


def trial_copy(section: Section, lease: Lease | None = None) -> Copy:
    """Returns a copy of one chunk to or from a lease of its objects, or else to or from new memory.

    Its blocks are spread over the cache and include the last, where an offset of 32 bits would overflow.
    """
    count = min(section.blocks_per_object, section.num_blocks, MAX_TRIAL_BLOCKS)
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

    `run(to_cache)` makes the copy, after the work on this thread's stream. Plain torch copies check it.
    """
    regions, random = list(_block_regions(copy)), np.random.default_rng()
    original = [region.read() for region in regions]

    def restore() -> None:
        for region, content in zip(regions, original, strict=True):
            region.in_cache.copy_(content)

    try:
        for region in regions:
            noise = np.frombuffer(bytearray(random.bytes(region.in_cache.numel())), np.uint8)
            region.in_cache.copy_(torch.from_numpy(noise).view(region.in_cache.shape))
        # The noise is read back, since layers may share their memory.
        written = [region.read() for region in regions]
        run(False)
        if not all(region.objects_hold(content) for region, content in zip(regions, written, strict=True)):
            raise KVPoolError("a save gave wrong bytes")
        restore()
        run(True)
        if not all(np.array_equal(r.read(), content) for r, content in zip(regions, written, strict=True)):
            raise KVPoolError("a load gave wrong bytes")
    finally:
        restore()


@contextmanager
def trial_lease(store: Store, size: int, count: int) -> Iterator[Lease | None]:
    """Leases room for `count` objects under random keys, and releases it without committing.

    It yields None if the store is down, or would have to evict to make the room.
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
    """Returns whether a reservation would evict nothing. Only a store with a memory tier evicts for one."""
    if MEMORY_TIER not in store.tiers:
        return True
    usage = store.status()
    if "capacity" not in usage:
        return True
    free = usage["capacity"] - usage.get("used", 0) - usage.get("reserved", 0)
    # The margins are for other ranks that start at the same time, and for gaps too short for a chunk.
    margin = 64 * MIN_OBJECT_BYTES if size <= MIN_OBJECT_BYTES else usage["capacity"] // 8
    return bool(free >= size + margin)


def _block_regions(copy: Copy) -> Iterator[_BlockRegion]:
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
                yield _BlockRegion(view.permute(order), order, in_objects)
