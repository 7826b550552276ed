"""The path for a store that moves KV pages itself, straight from and to the device."""

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvpool.device import Copy, Device
from kvpool.keys import Key
from kvpool.layout import SKIP, Section, allocations
from kvpool.store import Arena, DirectStore
from kvpool.transfer.finite import FiniteCheck
from kvpool.transfer.split import KeyBatch, SectionShare
from kvpool.utils.rounding import round_up

SCRATCH_BYTES = 2**23
_OBJECT_ALIGNMENT = 64


def scanned_sections(shares: Sequence[SectionShare]) -> list[Section]:
    """Returns the further sections that a device must be opened with, for `DirectPath` to scan the pages."""
    return [share.check.narrowed.section for share in shares if share.check]


class DirectPath:
    """Hands a batch's pages to a direct store, and scans them for NaN and infinity.

    The pages never pass through host memory, so their scanned layers are copied to a scratch buffer. The
    lock guards that buffer.
    """

    def __init__(self, store: DirectStore, device: Device, shares: Sequence[SectionShare]) -> None:
        self._store, self._device, self._shares = store, device, shares
        size = max([SCRATCH_BYTES, *map(_stride, scanned_sections(shares))])
        memory = np.empty(size + _OBJECT_ALIGNMENT, np.uint8)
        self._scratch = Arena(memory[-memory.ctypes.data % _OBJECT_ALIGNMENT :][:size])
        self._lock = threading.Lock()

    def register(self) -> None:
        """Lets the store reach the KV cache."""
        self._store.register(allocations(share.section for share in self._shares))

    def unregister(self) -> None:
        self._store.register([])

    def put(self, batch: KeyBatch, blocks: NDArray[np.int64]) -> int:
        """Stores the batch's objects that the store lacks, and returns how many those were."""
        return self._store.put_pages(batch.keys(), *batch.share.section.pieces(blocks))

    def get(self, keys: Sequence[Key], section: Section, blocks: NDArray[np.int64]) -> None:
        self._store.get_pages(keys, *section.pieces(blocks))

    def bad_chunks(self, check: FiniteCheck | None, blocks: NDArray[np.int64]) -> list[int]:
        """Returns the rows of `blocks` whose pages hold a NaN or an infinity."""
        if check is None:
            return []
        section, bad = check.narrowed.section, []
        stride = _stride(section)
        count = self._scratch.memory.size // stride
        for first in range(0, len(blocks), count):
            rows = blocks[first : first + count]
            offsets = np.arange(len(rows), dtype=np.int64)[:, None] * stride
            with self._lock:
                if (rows == SKIP).any():
                    self._scratch.memory[: len(rows) * stride] = 0
                self._device.gather(Copy(section, rows, self._scratch, offsets, range(len(section.layers))))
                bad += [first + row for row in check.narrowed.bad_chunks(self._scratch, offsets)]
        return bad


def _stride(section: Section) -> int:
    return round_up(section.object_bytes, _OBJECT_ALIGNMENT)
