"""Copies for a KV cache in host memory, through the native engine in `csrc/copy`."""

import os
from collections.abc import Sequence

from kvpool.device import Copy, Device
from kvpool.layout import Section
from kvpool_native._copy import Plan, available_stores

MAX_THREADS = 4
"""The most threads that copy at once in one process. The ranks of a host share its memory bus."""


def plan(section: Section) -> Plan:
    """Returns the native engine's plan for copying a section."""
    layers = [[(r.view.numpy(), r.offset, r.pitch) for r in layer.regions] for layer in section.layers]
    return Plan(layers, section.blocks_per_object)


class CpuDevice(Device):
    """Copies a cache in host memory. It needs no fences, since the model's thread queues no work."""

    def __init__(self, sections: Sequence[Section]) -> None:
        super().__init__(sections)
        self.threads = min(MAX_THREADS, len(os.sched_getaffinity(0)))
        self.stores = available_stores()[-1]
        self._plans = {section: plan(section) for section in sections}

    def gather(self, copy: Copy, after: object = None) -> None:
        self._run(copy, to_cache=False)

    def scatter(self, copy: Copy, after: object = None) -> None:
        self._run(copy, to_cache=True)

    def _run(self, copy: Copy, to_cache: bool) -> None:
        bad_chunks = self._plans[copy.section].run(
            to_cache,
            copy.blocks,
            copy.arena.memory,
            copy.offsets,
            copy.layers.start,
            copy.layers.stop,
            self.threads,
            self.stores,
            copy.scan.layers if copy.scan else {},
        )
        if copy.scan:
            copy.scan.bad_chunks = bad_chunks
