"""Pins an arena in pieces, so that the device can reach it by DMA.

One thread per arena makes every driver call, so an error that the driver remembers per thread never reaches
the model's. Other threads read which pieces are pinned, and ask for the ones that they use; the condition
guards those requests. A piece stays pinned until `stop`, which is called when no copy can be using it.
"""

import mmap
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvpool.config import format_size
from kvpool.config.settings import DeviceSettings
from kvpool.errors import UnsupportedError
from kvpool.store import Arena
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.released_paths import keep_released_names
from kvpool.utils.rounding import round_up

log = RateLimitedLogger(__name__)

# Pinning holds the driver's lock, without which the model cannot launch kernels.
SHARE_FOR_USED = 0.10
"""The largest share of time that is spent on pinning pieces that copies have used."""
SHARE_FOR_UNUSED = 0.02
"""The same, for the rest of the arena."""
LONGEST_PAUSE = 5.0
"""The longest pause in seconds, so that one slow call does not delay the next by minutes."""
CANNOT_PIN = "This device cannot pin host memory"
"""What the log says if the plug-in's `pin` raises `UnsupportedError`."""
_MAX_PAGE_TABLE_BYTES = 4 << 20
"""The most device memory that is put down to pinning one piece. The engine allocated whatever is beyond."""


class PinningDriver(Protocol):
    """What `ArenaPinner` needs of a device."""

    piece_bytes: int

    def enter_thread(self) -> None: ...
    def free_memory(self) -> int | None: ...
    def pin(self, memory: NDArray[np.uint8]) -> None: ...
    def unpin(self, memory: NDArray[np.uint8]) -> None: ...


class ArenaPinner:
    """Pins the pieces that copies use first, and the rest slowly, within the limits of the settings."""

    def __init__(
        self, arena: Arena, driver: PinningDriver, settings: DeviceSettings, on_stop: Callable[[], object]
    ) -> None:
        self._memory, self._address = arena.memory, arena.address
        self._driver, self._settings, self._on_stop = driver, settings, on_stop
        # Drivers pin whole pages. Partial pages at the arena's ends make two pieces that stay unpinned.
        first = round_up(arena.address, mmap.PAGESIZE)
        last = max(first, (arena.address + arena.memory.size) // mmap.PAGESIZE * mmap.PAGESIZE)
        self.borders = np.array([0, *range(first, last, driver.piece_bytes), last, 2**63 - 1], np.int64)
        self.pinned = np.zeros(len(self.borders) - 1, np.bool_)
        """Whether each piece is pinned. Piece `i` lies between borders `i` and `i + 1`."""
        self._changed = threading.Condition()
        self._pending: dict[int, None] = dict.fromkeys(range(1, len(self.pinned) - 1) if settings.pin else ())
        self._used: dict[int, None] = {}
        """The pending pieces that copies have used, in the order of their first use."""
        self._waiters = 0
        self._begun = self._stopping = False
        self._ended = not self._pending
        self._device_bytes = 0
        self._thread = threading.Thread(target=self._run, name="kvpool-pin", daemon=True)
        self._thread.start()

    @property
    def pinned_bytes(self) -> int:
        return int(np.diff(self.borders)[self.pinned].sum())

    def piece_of(self, addresses: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the index of the piece that each address lies in."""
        return self.borders.searchsorted(addresses, "right") - 1

    def begin(self) -> None:
        """Starts pinning in the background. Until then, only the pieces given to `pin_now` are pinned."""
        with self._changed:
            self._begun = True
            self._changed.notify_all()

    def note_use(self, pieces: Iterable[int]) -> None:
        """Moves these pieces ahead of those that no copy has used."""
        with self._changed:
            if new := [piece for piece in pieces if piece in self._pending and piece not in self._used]:
                self._used.update(dict.fromkeys(new))
                self._changed.notify_all()

    def pin_now(self, pieces: Iterable[int]) -> None:
        """Pins these pieces without pauses. Returns once they are pinned, or pinning has ended."""
        with self._changed:
            self.note_use(pieces)
            self._waiters += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended or (self._pending and not self._used))
            self._waiters -= 1

    def cancel(self) -> None:
        """Drops the pieces that are still to be pinned. Those that are pinned stay so."""
        with self._changed:
            self._pending.clear()
            self._used.clear()
            self._changed.notify_all()

    def stop(self) -> None:
        """Unpins every piece, and returns once that is done. A second call does nothing."""
        with self._changed:
            self._stopping = True
            self.cancel()
        self._thread.join()
        self._memory = np.empty(0, np.uint8)
        self._on_stop()

    def _run(self) -> None:
        if not self._ended:
            self._pin_and_report()
        with self._changed:
            self._ended = True
            self.cancel()
            self._changed.wait_for(lambda: self._stopping)
        for piece in np.flatnonzero(self.pinned).tolist():
            self.pinned[piece] = False
            try:
                self._driver.unpin(self._piece(piece))
            except Exception as error:
                log.fault("Could not unpin a piece of the pool: %s", error)

    def _pin_and_report(self) -> None:
        try:
            reason = self._pin_all()
        except UnsupportedError as error:
            reason = (
                f"{CANNOT_PIN}. {str(error).rstrip('.')}. Upgrade it, or set `device: {{pin: false}}` to "
                "accept the slower copies without this warning."
            )
        except Exception as error:
            reason = (
                f"The driver refused more ({error}). Raise the locked-memory limit (ulimit -l), "
                "or make the pool smaller."
            )
        sizes = format_size(self.pinned_bytes), format_size(self._memory.size)
        if reason:
            message = "kvpool has pinned only %s of the pool's %s, and copies the rest more slowly. %s"
            log.warning(message, *sizes, reason)
        elif not self._stopping:
            message = "kvpool has finished pinning: %s of the pool's %s, for %s of device memory."
            log.info(message, *sizes, format_size(self._device_bytes))

    def _pin_all(self) -> str | None:
        """Pins piece after piece. Returns the reason, if a limit stopped it."""
        began = ended = 0.0
        while (piece := self._next_piece(began, ended)) is not None:
            if not began:
                self._driver.enter_thread()
            began = time.monotonic()
            free = self._driver.free_memory()
            if reason := self._limit_reached(free):
                return reason
            self._driver.pin(self._piece(piece))
            self.pinned[piece] = True
            if free is not None:
                self._device_bytes += min(
                    max(free - (self._driver.free_memory() or 0), 0), _MAX_PAGE_TABLE_BYTES
                )
            ended = time.monotonic()
            with self._changed:
                self._pending.pop(piece, None)
                self._used.pop(piece, None)
                self._changed.notify_all()
        return None

    def _next_piece(self, began: float, ended: float) -> int | None:
        """Returns the next piece to pin, or None if none is left.

        It first pauses in proportion to the previous call, which took from `began` to `ended`.
        """
        with self._changed:
            while self._pending:
                piece = next(iter(self._used or self._pending))
                if self._used and self._waiters:
                    return piece
                share = SHARE_FOR_USED if self._used else SHARE_FOR_UNUSED
                pause = min(began + (ended - began) / share, ended + LONGEST_PAUSE) - time.monotonic()
                if self._begun and pause <= 0:
                    return piece
                self._changed.wait(pause if self._begun else None)
            return None

    def _limit_reached(self, free: int | None) -> str | None:
        """Returns why no more may be pinned, or None. The device keeps the page tables in its own memory."""
        if free is not None and free < self._settings.keep_free + _MAX_PAGE_TABLE_BYTES:
            return (
                f"The device has {format_size(free)} free, and device.keep_free is "
                f"{format_size(self._settings.keep_free)}. Lower the engine's --gpu-memory-utilization."
            )
        if self._device_bytes >= self._settings.page_table_memory:
            return (
                f"Pinning has taken {format_size(self._device_bytes)} of device memory. Raise "
                "device.page_table_memory, and lower the engine's --gpu-memory-utilization to match."
            )
        return None

    def _piece(self, index: int) -> NDArray[np.uint8]:
        return self._memory[self.borders[index] - self._address : self.borders[index + 1] - self._address]


keep_released_names(__name__)
