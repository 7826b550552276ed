"""Copies between an accelerator's KV cache and host memory, on torch's streams and events.

The model's thread only records fences. A thread that copies waits for its fence, and then runs the copy on
the pipeline, by the path that start-up has proven for its section.
"""

import threading
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.accelerator.access import BOUNCED, ArenaAccess
from kvpool.accelerator.dma import DmaQueue
from kvpool.accelerator.paths import PathChooser, describe
from kvpool.accelerator.pinning import ArenaPinner
from kvpool.accelerator.pipeline import TilePipeline
from kvpool.accelerator.proof import MIN_OBJECT_BYTES, trial_lease
from kvpool.accelerator.repack import Repacker
from kvpool.accelerator.stream_buffer import StreamBuffer
from kvpool.accelerator.tiling import MAX_ITEMS, Ints
from kvpool.config import format_size
from kvpool.device import Copy, Device, record_fence, settings_in_effect
from kvpool.errors import KVPoolError
from kvpool.layout import Section
from kvpool.store import Arena, Store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)


class AcceleratorDevice(Device):
    """The base class for a device that torch has streams and events for. It proves a path before using it."""

    slot_bytes = 32 << 20
    """The size of a stream buffer. Its DMA must outlast the time that Python takes to fill the next one."""
    slots_per_direction = 2
    """How many stream buffers saves have, and how many loads have."""
    stream_priority = 0
    piece_bytes = 32 << 20
    """How much is pinned at a time. It bounds how long the model can wait for the driver's lock."""
    direct_bytes = 64 << 10
    """Where a section's DMA segments are this long on average, batched copies skip the staging."""
    repacker: type[Repacker] = Repacker
    """The plug-in's own repacker, which `device.kernel` turns off."""
    batched = False
    """Whether the plug-in has a `copy_batch`. After start-up: whether that is in use."""

    def __init__(self, sections: Sequence[Section], module: Any = None) -> None:
        """`module` has the device's streams and events, as `torch.cuda` does."""
        super().__init__(sections)
        self.device = sections[0].device
        self.module = module or torch.get_device_module(self.device)
        self._settings = settings_in_effect()
        self._thread = threading.local()
        self._lock = threading.Lock()  # guards the three below
        self._arenas: dict[Arena, ArenaAccess] = {}
        self._serving = self._closed = False
        self._enter_thread_once()
        self._queues = [DmaQueue(self.module)]
        self._pipeline = TilePipeline(self._make_stream_buffers(), self._queues[0])
        # The allocator may have handed us memory that work queued on the model's stream still uses.
        self._wait_for_model()
        self._choose_paths()

    @abstractmethod
    def pin(self, memory: NDArray[np.uint8]) -> None:
        """Makes whole pages of host memory reachable by DMA, or raises.

        `UnsupportedError` means that no memory can be pinned, and its message names what must be upgraded.
        """

    @abstractmethod
    def unpin(self, memory: NDArray[np.uint8]) -> None: ...

    def copy_batch(
        self, slot: StreamBuffer, targets: Ints, sources: Ints, sizes: Ints, to_device: bool
    ) -> None:
        """Queues copies between these addresses on the stream of `slot`. The arrays outlive the copies."""
        raise NotImplementedError

    def enter_thread(self) -> None:
        """Prepares the calling thread to use the device. It is called once in each thread."""
        self.module.set_device(self.device)

    def free_memory(self) -> int | None:
        """Returns the device's free bytes, or None if the device cannot tell."""
        return int(self.module.mem_get_info(self.device)[0]) if hasattr(self.module, "mem_get_info") else None

    def fence(self) -> object:
        self._begin_pinning()
        return record_fence(self.module, self.device)

    def wait(self, fence: Any) -> None:
        if fence is not None:
            self._enter_thread_once()
            fence.synchronize()

    def gather(self, copy: Copy, after: object = None) -> None:
        self._copy(copy, after, to_device=False)

    def scatter(self, copy: Copy, after: object = None) -> None:
        self._copy(copy, after, to_device=True)

    def attach(self, arena: Arena) -> None:
        if arena.memory.size:
            self._access_to(arena)

    def settle(self, arena: Arena) -> float:
        """Pins an arena without pauses, and returns the share of it that is pinned."""
        self._begin_pinning()
        pinner = self._access_to(arena).pinner
        pinner.pin_now(range(len(pinner.pinned)))
        return pinner.pinned_bytes / arena.memory.size

    def prove_store(self, store: Store) -> None:
        """Proves the copies on the store's memory, and logs the path.

        If the store is down or full, the first copy in each direction does the proof, as for a new arena.
        """
        chooser, arena = PathChooser(self._pipeline, self._wait_for_model), None
        for section, path in self._paths.items():
            with trial_lease(store, section.object_bytes, section.shards) as lease:
                if lease:
                    chooser.prove_chunk(lease, self._access_to(arena := lease.arena), section, path)
        if arena is None:
            with trial_lease(store, MIN_OBJECT_BYTES, 1) as lease:
                if lease:
                    chooser.prove_dma(lease, self._access_to(arena := lease.arena))
        later = "" if arena else " The store is down or full, so the first copies will prove its memory."
        log.info("kvpool has proven its copy path on %s: %s.%s", self.device, self.describe(arena), later)

    def describe(self, arena: Arena | None = None) -> str:
        """Returns the path that copies take at present, in words."""
        repacking = " and ".join(dict.fromkeys(map(describe, self._paths.values())))
        if arena is None:
            return f"{repacking}, {self._queues[0].description}"
        access = self._access_to(arena)
        if access.queue is None or not access.pinner.pinned.any():
            return f"{repacking}, {self._queues[0].description} through {BOUNCED}"
        return f"{repacking}, {access.queue.description} on pinned memory"

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            arenas = list(self._arenas.values())
        self._pipeline.close()
        for access in arenas:
            access.pinner.stop()

    def _make_stream_buffers(self) -> list[StreamBuffer]:
        count, size, free = 2 * self.slots_per_direction, self.slot_bytes, self.free_memory()
        if free is not None and free < self._settings.keep_free + 2 * count * size:
            size //= 8
            message = "The device has only %s free, so kvpool stages %s at a time, which is slower."
            log.warning(message, format_size(free), format_size(size))
        layers = [(section, layer) for section in self.sections for layer in section.layers]
        buffer_bytes = max(size, *(s.shards * s.blocks_per_object * layer.block_bytes for s, layer in layers))
        items = max(MAX_ITEMS, *(section.blocks_per_object for section in self.sections))
        words = 4 * items + 16 * sum(len(layer.regions) for _, layer in layers)
        return [
            StreamBuffer(self.module, self.device, buffer_bytes, words, self.stream_priority)
            for _ in range(count)
        ]

    def _choose_paths(self) -> None:
        settings, chooser = self._settings, PathChooser(self._pipeline, self._wait_for_model)
        if settings.batch and not self.batched:
            log.warning("device.batch is set, but this driver has no batched copies that kvpool can use.")
        batches = DmaQueue(self.module, self.copy_batch)
        self.batched = self.batched and settings.batch is not False and chooser.batches_work(batches)
        if self.batched:
            self._queues.insert(0, batches)
            self._pipeline.queue = batches
        repacker = self.repacker if settings.kernel else None
        self._paths = {each: chooser.choose(each, self.direct_bytes, repacker) for each in self.sections}

    def _wait_for_model(self) -> None:
        self.wait(record_fence(self.module, self.device))

    def _enter_thread_once(self) -> None:
        if not hasattr(self._thread, "entered"):
            self.enter_thread()
            self._thread.entered = True

    def _begin_pinning(self) -> None:
        """Starts pinning in the background. That could break graph capture, so only serving calls this."""
        if not self._serving:
            with self._lock:
                self._serving = True
                for access in self._arenas.values():
                    access.pinner.begin()

    def _access_to(self, arena: Arena) -> ArenaAccess:
        with self._lock:
            if self._closed:
                raise KVPoolError("The device is closed.")
            if arena not in self._arenas:
                pinner = ArenaPinner(arena, self, self._settings, lambda: self._forget(arena))
                self._arenas[arena] = ArenaAccess(arena, pinner, self._queues)
                arena.on_close(pinner.stop)
                if self._serving:
                    pinner.begin()
            return self._arenas[arena]

    def _forget(self, arena: Arena) -> None:
        with self._lock:
            self._arenas.pop(arena, None)

    def _copy(self, copy: Copy, after: object, to_device: bool) -> None:
        self._enter_thread_once()
        self._begin_pinning()
        # The thread waits before it takes a stream buffer, so that other copies can use those meanwhile.
        self.wait(after)
        if copy.arena.memory.size:
            access = None if copy.arena.is_transient else self._access_to(copy.arena)
            self._pipeline.run(copy, self._paths[copy.section], access, to_device)
