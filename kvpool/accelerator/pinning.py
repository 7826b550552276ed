"""Pins an arena in pieces, so that the device can reach it by DMA.

One thread per arena makes every driver call: it pins piece after piece, sleeps, and unpins when told to stop.
Transfer threads only read which pieces are pinned. A piece stays pinned until `stop`, which is called when no
copy can be using it.
"""

import mmap
import threading
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvpool.log import Log
from kvpool.store import Arena

log = Log(__name__)


class Driver(Protocol):
    piece_bytes: int

    def enter_thread(self) -> None: ...
    def pin(self, memory: NDArray[np.uint8]) -> None: ...
    def unpin(self, memory: NDArray[np.uint8]) -> None: ...


class Pins:
    def __init__(self, arena: Arena, driver: Driver, on_stop: Callable[[], object]) -> None:
        self._memory, self._address, self._driver, self._on_stop = (
            arena.memory,
            arena.address,
            driver,
            on_stop,
        )
        # Drivers pin whole pages. The arena's ragged ends, if it has any, make two pieces that stay unpinned.
        first = -(-arena.address // mmap.PAGESIZE) * mmap.PAGESIZE
        last = max(first, (arena.address + arena.memory.size) // mmap.PAGESIZE * mmap.PAGESIZE)
        self.borders = np.array([0, *range(first, last, driver.piece_bytes), last, 2**63 - 1], np.int64)
        self.pinned = np.zeros(len(self.borders) - 1, np.bool_)
        """Per piece. Piece `i` lies between borders `i` and `i + 1`."""
        self.settled = threading.Event()
        """Set once every piece is pinned, or pinning has failed."""
        self._begin, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvpool-pin", daemon=True)
        self._thread.start()

    def begin(self) -> None:
        self._begin.set()

    def stop(self) -> None:
        """Returns once nothing is pinned. Harmless to repeat."""
        self._stop.set()
        self._begin.set()
        self._thread.join()
        self._memory = np.empty(0, np.uint8)
        self._on_stop()

    def _run(self) -> None:
        self._begin.wait()
        try:
            self._pin_all()
        except Exception as error:
            log.fault(
                "Pinned only %d of %d MiB of the pool (%s). The rest goes through a bounce buffer, which is "
                "slower. Raise the locked-memory limit (ulimit -l), or make the pool smaller.",
                np.diff(self.borders)[self.pinned].sum() >> 20,
                self._memory.size >> 20,
                error,
            )
        self.settled.set()
        self._stop.wait()
        for piece in np.flatnonzero(self.pinned):
            self.pinned[piece] = False
            try:
                self._driver.unpin(self._piece(int(piece)))
            except Exception as error:
                log.fault("Could not unpin a piece of the pool: %s", error)

    def _pin_all(self) -> None:
        self._driver.enter_thread()
        pause = 0.0
        for piece in range(1, len(self.pinned) - 1):
            if self._stop.wait(pause):
                return
            started = time.monotonic()
            self._driver.pin(self._piece(piece))
            self.pinned[piece] = True
            # Pinning holds the driver's lock, without which the model cannot launch kernels.
            pause = 3 * (time.monotonic() - started)

    def _piece(self, index: int) -> NDArray[np.uint8]:
        return self._memory[self.borders[index] - self._address : self.borders[index + 1] - self._address]
