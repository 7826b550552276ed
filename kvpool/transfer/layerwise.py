"""A load from prefetched bytes that runs beside the forward pass that needs it.

A receiving thread copies layer after layer. The model's thread waits for the layer it needs, and copies it
itself if nobody else is copying, so threads that are busy with a slow store never stall a step. The condition
guards the count of layers copied and the claim on the next one.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvpool.device import Copy, Device
from kvpool.errors import KVPoolError
from kvpool.layout import Section
from kvpool.transfer.progress import JobProgress


class LayerwiseLoad:
    """One load job that is copied layer by layer, in the order in which the model needs the layers."""

    def __init__(
        self, device: Device, copies: Sequence[Copy], order: Sequence[str], progress: JobProgress
    ) -> None:
        """`order` names every layer, in the order in which the model will need them."""
        self._device, self._progress = device, progress
        self._fence = device.fence()
        self._order = order
        self._position = {name: position for position, name in enumerate(order)}
        self._by_layer: dict[str, list[tuple[Copy, int]]] = {}
        for copy in _merged(copies):
            for index, layer in enumerate(copy.section.layers):
                self._by_layer.setdefault(layer.name, []).append((copy, index))
        self._copied = 0
        self._claimed = False
        self._changed = threading.Condition()

    def copy_all(self) -> None:
        self._advance(len(self._order))

    def wait(self, layer: str) -> None:
        """Returns once the layer is in the cache. If it never will be, the step must not go on."""
        self._advance(self._position[layer] + 1)
        if not self._progress.ok:
            raise KVPoolError(
                "kvpool could not copy prefetched KV into the cache; the log above has the cause."
            )

    def _advance(self, goal: int) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._copied >= goal or not self._claimed)
                if self._copied >= goal:
                    return
                self._claimed = True
            with self._progress.failing_on_error():
                for copy, index in self._by_layer.get(self._order[self._copied], ()):
                    self._device.scatter(replace(copy, layers=range(index, index + 1)), self._fence)
            with self._changed:
                self._claimed = False
                self._copied += 1
                last = self._copied == len(self._order)
                self._changed.notify_all()
            if last:
                self._progress.end_task()


def _merged(copies: Sequence[Copy]) -> list[Copy]:
    """Returns one copy per section and arena, since a layer of one batch is too little for a launch."""
    alike: dict[tuple[Section, object], list[Copy]] = {}
    for copy in copies:
        alike.setdefault((copy.section, copy.arena), []).append(copy)
    return [
        replace(
            same[0],
            blocks=np.concatenate([copy.blocks for copy in same]),
            offsets=np.concatenate([copy.offsets for copy in same]),
        )
        for same in alike.values()
    ]
