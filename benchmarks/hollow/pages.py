"""The contents of a cache that no step writes.

Every 8 bytes hold their own position plus a salt, so a loaded page shows exactly which page it came from.
"""

import ctypes
import mmap
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import Served
from benchmarks.figures import require


class Pages:
    def __init__(self, worker: Any) -> None:
        cache = worker.model_runner.kv_cache_config
        layers = worker.vllm_config.compilation_config.static_forward_context
        self._memory: dict[int, np.ndarray] = {}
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
        for address, words in self._memory.items():
            first = (salt << 48) + address // 8
            torch.arange(first, first + len(words), out=torch.from_numpy(words))

    def verify(self, saved: Served, loaded: Served, salt: int) -> None:
        """Every page that the hit needed holds what its source held when the salt was `salt`."""
        blocks = loaded.hit // self._block_tokens
        for layers, sources, targets in zip(self._groups, saved.tables, loaded.tables, strict=True):
            pairs = np.array([(s, t) for s, t in zip(sources, targets[:blocks], strict=False) if t])
            require(len(pairs), "a cache group loaded nothing")
            for pages in layers:
                words, step = pages.shape[1], max(1, 2**16 // pages.shape[1])
                for start in range(0, len(pairs), step):
                    source, target = pairs[start : start + step].T
                    found = pages[target]
                    found -= np.arange(words)
                    expected = (salt << 48) + (pages.ctypes.data + source[:, None] * pages.strides[0]) // 8
                    require((found == expected).all(), "a loaded page has wrong bytes")

    def _view(self, tensor: torch.Tensor, blocks: int) -> np.ndarray:
        """A layer as `[block, word]`."""
        storage = tensor.untyped_storage()
        words = torch.empty(0, dtype=torch.int64).set_(storage)
        self._memory[storage.data_ptr()] = words.numpy()
        stride = tensor.stride(0) * len(tensor) // blocks * tensor.element_size() // 8
        first = (tensor.data_ptr() - storage.data_ptr()) // 8
        return words.as_strided((blocks, tensor.nbytes // blocks // 8), (stride, 1), first).numpy()

    def _advise(self, advice: int) -> None:
        for address, words in self._memory.items():
            skip = -address % mmap.PAGESIZE
            size = (words.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(size), advice)
