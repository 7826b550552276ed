"""Copies between an accelerator's KV cache and host memory, on torch's streams and events.

The model's thread only records fences. A thread that copies waits for its fence, then borrows slots from its
direction's pool, one for each wave in flight. A slot has its own stream, so one wave is repacked while
another crosses the link, saves never queue ahead of loads, and nothing waits for the whole device.
"""

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.accelerator.pinning import Pins
from kvpool.accelerator.repack import Repacker
from kvpool.accelerator.slot import Slot
from kvpool.accelerator.waves import MAX_ITEMS, Ints, PageRuns, Runs, Wave, waves
from kvpool.device import Copy, Device
from kvpool.errors import KVPoolError
from kvpool.layout import Section
from kvpool.log import Log
from kvpool.store import Arena

log = Log(__name__)


@dataclass(eq=False)
class _Flight:
    slot: Slot
    unbounce: Runs | None = None
    """What is still to be copied from the bounce buffer into the arena, once the stream is done."""


class AcceleratorDevice(Device):
    slot_bytes = 32 << 20
    """One slot keeps the link busy while Python refills the other, so it must take longer than that."""
    slots_per_direction = 2
    stream_priority = 0
    piece_bytes = 32 << 20
    """How much is pinned at a time. It bounds how long the model can wait for the driver's lock."""
    direct_bytes = 64 << 10
    """Where a section's runs are this long on average, batched DMA takes them straight from the cache."""
    repacker: type[Repacker] = Repacker
    batched = False
    """Whether the plug-in has a `copy_batch`. It is tried once at start-up, and not used if that fails."""

    def __init__(self, sections: Sequence[Section], module: Any = None) -> None:
        """`module` has the device's streams and events, as `torch.cuda` does."""
        super().__init__(sections)
        self.device = sections[0].device
        self.module = module or torch.get_device_module(self.device)
        self._thread = threading.local()
        self._lock = threading.Lock()  # guards the three below
        self._pins: dict[Arena, Pins] = {}
        self._serving = self._closed = False
        layers = [(section, layer) for section in sections for layer in section.layers]
        self._room = max(self.slot_bytes, *(s.blocks_per_object * layer.block_bytes for s, layer in layers))
        items = max(MAX_ITEMS, *(section.blocks_per_object for section in sections))
        words = 4 * items + 16 * sum(len(layer.regions) for _, layer in layers)
        slots = [
            Slot(self.module, self.device, self._room, words, self.stream_priority)
            for _ in range(2 * self.slots_per_direction)
        ]
        # The allocator may have handed us memory that work queued on the model's stream still uses.
        self.wait(self._record())
        self.batched = self.batched and self._batches_work(slots[0])
        self._direct = {s: PageRuns.of(s, self.direct_bytes) if self.batched else None for s in sections}
        self._repackers = {s: self._warm_repacker(s, slots[0]) for s in sections if self._direct[s] is None}
        self._free: dict[bool, SimpleQueue[Slot | None]] = {False: SimpleQueue(), True: SimpleQueue()}
        for index, slot in enumerate(slots):
            self._free[index % 2 == 0].put(slot)

    @abstractmethod
    def pin(self, memory: NDArray[np.uint8]) -> None:
        """Makes whole pages of host memory reachable by DMA, or raises."""

    @abstractmethod
    def unpin(self, memory: NDArray[np.uint8]) -> None: ...

    def copy_batch(self, slot: Slot, targets: Ints, sources: Ints, sizes: Ints, to_device: bool) -> None:
        """Queues copies between these addresses on the slot's stream. The arrays outlive the copies."""
        raise NotImplementedError

    def enter_thread(self) -> None:
        """Called once in each thread that uses the device, before it does."""
        self.module.set_device(self.device)

    def fence(self) -> object:
        if not self._serving:
            self._begin_pinning()
        return self._record()

    def wait(self, fence: Any) -> None:
        if fence is not None:
            self._enter()
            fence.synchronize()

    def gather(self, copy: Copy, after: object = None) -> None:
        self._copy(copy, after, to_device=False)

    def scatter(self, copy: Copy, after: object = None) -> None:
        self._copy(copy, after, to_device=True)

    def attach(self, arena: Arena) -> None:
        if arena.memory.size:
            self._pins_of(arena)

    def settle(self, arena: Arena) -> float:
        """Waits for an arena to be pinned, and returns the share of it that is."""
        self._begin_pinning()
        pins = self._pins_of(arena)
        pins.settled.wait()
        return float(np.diff(pins.borders)[pins.pinned].sum() / arena.memory.size)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            pins = list(self._pins.values())
        for free in self._free.values():
            for _ in range(self.slots_per_direction):
                free.get()
            free.put(None)
        for arena_pins in pins:
            arena_pins.stop()

    def _batches_work(self, slot: Slot) -> bool:
        """A driver can export the call and still refuse it, as in some virtual machines."""
        size, bounce = np.array([64]), slot.bounce.numpy()
        bounce[:128] = np.arange(128)
        host, device = np.array([slot.bounce.data_ptr()]), np.array([slot.staging.data_ptr()])
        try:
            for targets, sources, to_device in (device, host, True), (host + size, device, False):
                with self.module.stream(slot.stream):
                    self.copy_batch(slot, targets, sources, size, to_device)
                slot.drain()
            if not np.array_equal(bounce[:64], bounce[64:128]):
                raise KVPoolError("the bytes did not arrive")
        except Exception as error:
            log.warning(
                "Batched copies do not work here (%s). kvpool uses single ones, which are slower.", error
            )
            return False
        return True

    def _warm_repacker(self, section: Section, slot: Slot) -> Repacker:
        def warm(kind: type[Repacker]) -> Repacker:
            repacker = kind(section)
            try:
                with self.module.stream(slot.stream):
                    repacker.warm_up(slot)
            finally:
                slot.drain()
            return repacker

        try:
            return warm(self.repacker)
        except Exception as error:
            if self.repacker is Repacker:
                raise
            log.warning("kvpool could not build its copy kernel (%s). Plain torch copies are slower.", error)
            return warm(Repacker)

    def _record(self) -> object:
        event = self.module.Event(blocking=True)
        event.record(self.module.current_stream(self.device))
        return event

    def _enter(self) -> None:
        if not hasattr(self._thread, "entered"):
            self.enter_thread()
            self._thread.entered = True

    def _begin_pinning(self) -> None:
        """Pinning would break graph capture, so it waits until the engine serves requests."""
        with self._lock:
            self._serving = True
            for pins in self._pins.values():
                pins.begin()

    def _pins_of(self, arena: Arena) -> Pins:
        with self._lock:
            if self._closed:
                raise KVPoolError("The device is closed.")
            if arena not in self._pins:
                self._pins[arena] = pins = Pins(arena, self, lambda: self._forget(arena))
                arena.on_close(pins.stop)
                if self._serving:
                    pins.begin()
            return self._pins[arena]

    def _forget(self, arena: Arena) -> None:
        with self._lock:
            self._pins.pop(arena, None)

    @torch.inference_mode()
    def _copy(self, copy: Copy, after: object, to_device: bool) -> None:
        self._enter()
        if not self._serving:
            self._begin_pinning()
        # On the host, not in a stream: a copy that waits for a forward pass must not keep a slot from others.
        self.wait(after)
        flights: deque[_Flight] = deque()
        repacker = self._repackers.get(copy.section)
        try:
            for wave in waves(copy, self._room, repacker.stretch if repacker else self._room):
                pins = self._pins_of(copy.arena)
                flights.append(_Flight(self._borrow(flights, copy.arena, to_device)))
                self._launch(flights[-1], wave, copy.arena, pins, to_device)
        finally:
            with ExitStack() as landings:  # lands every one, even if some raise
                for flight in reversed(flights):
                    landings.callback(self._land, flight, copy.arena, to_device)

    def _borrow(self, flights: deque[_Flight], arena: Arena, to_device: bool) -> Slot:
        """Blocks only while this thread holds no slot, so threads cannot wait for each other in a ring."""
        while True:
            try:
                slot = self._free[to_device].get(block=not flights)
            except Empty:
                self._land(flights.popleft(), arena, to_device)
                continue
            if slot is None:
                self._free[to_device].put(None)
                raise KVPoolError("The device is closed.")
            return slot

    def _launch(self, flight: _Flight, wave: Wave, arena: Arena, pins: Pins, to_device: bool) -> None:
        slot, direct = flight.slot, self._direct[wave.section]
        runs = wave.direct_runs(direct) if direct else wave.staged_runs(slot.staging.data_ptr()).merged()
        runs = runs.cut(pins.borders)
        pinned = pins.pinned[pins.borders.searchsorted(runs.host, "right") - 1]
        bounced = None if pinned.all() else runs.where(~pinned)
        if bounced and to_device:
            _bounce(bounced, slot, arena, to_device)
        with self.module.stream(slot.stream):
            # The table goes first. Behind the wave, it could wait for the other slot's wave as well.
            repack = None if direct else self._repackers[wave.section].prepare(slot, wave, to_device)
            if repack and not to_device:
                repack()
            self._cross(runs, pinned, slot, arena, to_device)
            if repack and to_device:
                repack()
        if not to_device:
            flight.unbounce = bounced

    def _cross(
        self, runs: Runs, pinned: NDArray[np.bool_], slot: Slot, arena: Arena, to_device: bool
    ) -> None:
        """Queues the DMA, with the bounce buffer standing in for whatever is not pinned."""
        if self.batched:
            host = np.where(pinned, runs.host, slot.bounce.data_ptr() + runs.staged)
            targets, sources = (runs.device, host) if to_device else (host, runs.device)
            slot.arguments = targets, sources, runs.size
            self.copy_batch(slot, targets, sources, runs.size, to_device)
            return
        memory = torch.from_numpy(arena.memory)
        columns = runs.staged, runs.host - arena.address, runs.size, pinned
        for staged, start, size, is_pinned in zip(*(column.tolist() for column in columns), strict=True):
            near = slot.staging[staged : staged + size]
            far = memory[start : start + size] if is_pinned else slot.bounce[staged : staged + size]
            target, source = (near, far) if to_device else (far, near)
            target.copy_(source, non_blocking=True)

    def _land(self, flight: _Flight, arena: Arena, to_device: bool) -> None:
        try:
            flight.slot.drain()
            if flight.unbounce:
                _bounce(flight.unbounce, flight.slot, arena, to_device)
        finally:
            self._free[to_device].put(flight.slot)


def _bounce(runs: Runs, slot: Slot, arena: Arena, to_device: bool) -> None:
    bounce = slot.bounce.numpy()
    for staged, start, size in np.stack([runs.staged, runs.host - arena.address, runs.size], 1).tolist():
        near, far = bounce[staged : staged + size], arena.memory[start : start + size]
        np.copyto(*((near, far) if to_device else (far, near)))
