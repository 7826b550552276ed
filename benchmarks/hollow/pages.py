"""The contents of a cache that no model writes.

Every 8 bytes hold a salt, their page and their place in it, so a loaded page shows exactly where it came
from. They also read as ordinary numbers in any float type of 16 or 32 bits, as a model's KV would.
Where many requests reuse the pages, each step stamps a few words of the blocks that it completes instead.
"""

import ctypes
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.figures import require
from benchmarks.hollow.served import Served

WORD_BITS, PAGE_BITS, SALT_BITS = 18, 26, 8
STAMP_STRIDE = 512
"""A stamp takes one word in so many, which is one in 4 KiB."""


def as_finite(numbers: np.ndarray) -> np.ndarray:
    """Spreads numbers of 52 bits over the four 16-bit parts of a word.

    Each part starts with the bits 001, so no exponent is all ones (infinity, NaN) or all zeros (subnormal).
    """
    parts = [((numbers >> 13 * part) & 0x1FFF | 0x2000) << 16 * part for part in range(4)]
    return np.bitwise_or.reduce(parts)


class Pages:
    def __init__(self, worker: Any) -> None:
        cache = worker.model_runner.kv_cache_config
        layers = worker.vllm_config.compilation_config.static_forward_context
        self._allocations: dict[int, int] = {}
        self._groups = [
            [self._view(layers[name].kv_cache, cache.num_blocks) for name in group.layer_names]
            for group in cache.kv_cache_groups
        ]
        self._block_tokens = worker.cache_config.block_size
        self._advise(mmap.MADV_HUGEPAGE)  # As an accelerator's memory is mapped.
        self.drop()

    def drop(self) -> None:
        """Gives the memory back until the next `fill`, so that more engines fit."""
        self._advise(mmap.MADV_DONTNEED)

    def fill(self, salt: int) -> None:
        for layers in self._groups:
            for pages in layers:
                np.bitwise_or(*_marks(pages, salt), out=pages)

    def verify(self, saved: Served, loaded: Served, salt: int) -> None:
        """Every page that the hit needed holds what its source held when the salt was `salt`."""
        blocks = loaded.hit // self._block_tokens
        for layers, sources, targets in zip(self._groups, saved.tables, loaded.tables, strict=True):
            pairs = np.array([(s, t) for s, t in zip(sources, targets[:blocks], strict=False) if t])
            require(len(pairs), "a cache group loaded nothing")
            for pages in layers:
                (of_page, of_word), step = _marks(pages, salt), max(1, 2**16 // pages.shape[1])
                for start in range(0, len(pairs), step):
                    source, target = pairs[start : start + step].T
                    require(
                        (pages[target] == of_page[source] | of_word).all(), "a loaded page has wrong bytes"
                    )

    def stamp(self, stamps: list[tuple[int, int]]) -> None:
        """Each pair is a block and a number of 32 bits, which every page of that block gets."""
        for words, blocks, values in self._stamped(stamps):
            words[blocks] = values

    def verify_stamps(self, stamps: list[tuple[int, int]]) -> None:
        for words, blocks, values in self._stamped(stamps):
            require((words[blocks] == values).all(), "a page of a hit has wrong bytes")

    def _stamped(self, stamps: list[tuple[int, int]]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each layer: the words that take stamps, the blocks, and what their words should hold."""
        if not stamps:
            return
        (layers,), (blocks, numbers) = self._groups, np.array(stamps).T
        sampled = [pages[:, ::STAMP_STRIDE] for pages in layers]
        places = as_finite(np.arange(len(layers) * sampled[0].shape[1])).reshape(len(layers), -1)
        of_block = as_finite(numbers << WORD_BITS)[:, None]
        for words, of_place in zip(sampled, places, strict=True):
            yield words, blocks, of_block | of_place

    def _view(self, tensor: torch.Tensor, blocks: int) -> np.ndarray:
        """A layer as `[block, word]`."""
        storage = tensor.untyped_storage()
        words = torch.empty(0, dtype=torch.int64).set_(storage)
        self._allocations[storage.data_ptr()] = storage.nbytes()
        stride = tensor.stride(0) * len(tensor) // blocks * tensor.element_size() // 8
        first = (tensor.data_ptr() - storage.data_ptr()) // 8
        return words.as_strided((blocks, tensor.nbytes // blocks // 8), (stride, 1), first).numpy()

    def _advise(self, advice: int) -> None:
        for address, length in self._allocations.items():
            skip = -address % mmap.PAGESIZE
            size = (length - skip) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(size), advice)


def _marks(pages: np.ndarray, salt: int) -> tuple[np.ndarray, np.ndarray]:
    """A column of marks for a layer's pages, and a row for a page's words. Their OR is the content.

    A page is numbered by its address, because the layers of two cache groups share their memory.
    """
    blocks, words = pages.shape
    require(words <= 2**WORD_BITS and salt < 2**SALT_BITS, "a page or a salt is too large to be marked")
    numbers = (pages.ctypes.data + np.arange(blocks) * pages.strides[0]) // pages[0].nbytes % 2**PAGE_BITS
    return as_finite((salt << PAGE_BITS | numbers) << WORD_BITS)[:, None], as_finite(np.arange(words))
