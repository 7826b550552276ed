"""An accelerator for CPU tensors, whose streams run late and out of order.

It serves where the stand-in GPU of cuda_platform cannot: under vLLM's scheduler, and as Ascend's operators.

Whatever is queued on a stream, torch operations included, runs only when something waits for it, or earlier
at random where `eagerness` says so. A missing wait therefore shows as stale bytes, every time. DMA that a
driver would refuse is noted in `violations`.
"""

import ctypes
import mmap
import random
import threading
from collections import deque
from contextlib import contextmanager
from functools import partial

import torch
from torch.overrides import TorchFunctionMode

from kvpool.accelerator import AcceleratorDevice


class Simulator:
    """Stands in for `torch.cuda` or `torch.npu`. It has no `synchronize`: nothing may wait for the device."""

    def __init__(self, eagerness=0.0, seed=0):
        self.eagerness, self.random = eagerness, random.Random(seed)
        self.lock = threading.RLock()
        self.streams, self.violations = [], []
        self.thread = threading.local()
        self.model = self.Stream()
        self.pinned = {}
        self.pin_limit = float("inf")
        self.pageable = []
        """The arenas: DMA may touch them only within one pinned piece."""
        self.operators = []
        """The names of the torch operations that were queued."""

    def Stream(self, device=None, priority=0):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def Event(self, blocking):
        return Event()

    def set_device(self, device):
        self.thread.has_device = True

    def current_stream(self, device=None):
        return getattr(self.thread, "stream", self.model)

    @contextmanager
    def stream(self, stream):
        self.require(hasattr(self.thread, "has_device"), "a thread did not set its device")
        self.thread.stream = stream
        try:
            with _Deferring(stream):
                yield
        finally:
            del self.thread.stream

    def require(self, condition, violation):
        if not condition:
            self.violations.append(violation)

    def pin(self, address, size):
        self.require(hasattr(self.thread, "has_device"), "a thread did not set its device")
        self.require(
            size and not address % mmap.PAGESIZE and not size % mmap.PAGESIZE, "pinned part of a page"
        )
        with self.lock:
            if sum(self.pinned.values()) + size > self.pin_limit:
                raise RuntimeError("out of lockable memory")
            self.pinned[address] = size

    def unpin(self, address):
        with self.lock:
            del self.pinned[address]

    def check_dma(self, address, size):
        if any(start <= address < start + length for start, length in self.pageable):
            within = any(start <= address <= start + length - size for start, length in self.pinned.items())
            self.require(within, "DMA outside one pinned piece")

    def queue_batch(self, stream, targets, sources, sizes):
        def run():
            for target, source, size in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
                self.check_dma(target, size)
                self.check_dma(source, size)
                ctypes.memmove(target, source, size)

        self.require(len(sizes) and sizes.min() > 0, "an empty copy")
        stream.queue(run)

    @property
    def idle(self):
        return not any(stream.waiting for stream in self.streams)


class Stream:
    def __init__(self, simulator):
        self.simulator, self.waiting, self.queued = simulator, deque(), 0
        self.cuda_stream = len(simulator.streams)

    def queue(self, work):
        simulator = self.simulator
        with simulator.lock:
            self.waiting.append(work)
            self.queued += 1
            while simulator.random.random() < simulator.eagerness:
                other = simulator.random.choice(simulator.streams)
                other.run_until(min(other.queued, other.queued - len(other.waiting) + 1))

    def run_until(self, count):
        with self.simulator.lock, torch._C.DisableTorchFunction(), torch.inference_mode():
            while self.queued - len(self.waiting) < count:
                self.waiting.popleft()()


class Event:
    def record(self, stream):
        self.synchronize = partial(stream.run_until, stream.queued)


class _Deferring(TorchFunctionMode):
    """Queues every torch operation that reads or writes data. Until it runs, a new result holds zeros."""

    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        call, name = partial(function, *args, **kwargs or {}), function.__name__
        simulator = self.stream.simulator
        if name in ("index_copy_", "index_select"):
            # torch_npu would copy the whole cache to make it dense, and for a load write that copy back.
            dense = all(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor))
            simulator.require(dense, "an operation on a strided view")
        if name == "copy_":
            for tensor in args[:2]:
                self.stream.queue(partial(simulator.check_dma, tensor.data_ptr(), tensor.nbytes))
        if name.endswith("_") and not name.endswith("__"):
            simulator.operators.append(name)
            self.stream.queue(call)
            return args[0]
        result = function(*args[:2], torch.zeros_like(args[2])) if name == "index_select" else call()
        inputs = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in inputs:
            simulator.operators.append(name)
            result.zero_()
            self.stream.queue(lambda: result.copy_(call()))
        return result


class SimulatedDevice(AcceleratorDevice):
    """A plug-in as a third party writes it, with buffers and pieces so small that copies cross borders."""

    slot_bytes = 4096
    piece_bytes = mmap.PAGESIZE

    def __init__(self, sections, module=None, **overrides):
        vars(self).update(overrides)
        super().__init__(sections, module or Simulator())

    def attach(self, arena):
        self.module.pageable.append((arena.address, arena.memory.size))
        super().attach(arena)

    def pin(self, memory):
        self.module.pin(memory.ctypes.data, memory.size)

    def unpin(self, memory):
        self.module.unpin(memory.ctypes.data)

    def copy_batch(self, slot, targets, sources, sizes, to_device):
        self.module.queue_batch(slot.stream, targets, sources, sizes)


MODES = {
    "plain": {},
    "batched": {"batched": True, "direct_bytes": 2**40},
    "direct": {"batched": True, "direct_bytes": 0},
}
"""The ways in which bytes can cross the link, as overrides for `SimulatedDevice`."""
