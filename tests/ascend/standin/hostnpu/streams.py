"""Streams whose work runs as late as it may: only once something waits for it.

A stream is a queue of calls. A wait on the host, or a stream's wait for an event when its own turn comes,
runs just the calls that it depends on, in the thread that waits. So streams overtake each other, and bytes
that nobody waited for are not there. Any thread may queue and wait. One lock lets one call run at a time.
"""

import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from hostnpu.memory import Operand, on_npu
from hostnpu.nested import leaves, replace_each

HEAD_START_SECONDS = 0.002
"""A wait for the model's stream first sleeps so long, so that a copy that should have waited gets ahead."""

_running = threading.RLock()
_current = threading.local()
_streams = []


def device_index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch._C._accelerator_getDeviceIndex() if index is None else index


def set_device(device):
    torch._C._accelerator_setDeviceIndex(device_index(device))
    _current.has_context = True


def has_context():
    """Whether this thread has set a device."""
    return hasattr(_current, "has_context")


class Stream:
    def __init__(self, device=None, priority=0):
        self.device_index = device_index(device)
        self.device = torch.device("npu", self.device_index)
        self.npu_stream = self.stream_id = len(_streams)
        self._calls = deque()
        _streams.append(self)

    def enqueue(self, call):
        self._calls.append(call)

    def run_until(self, done):
        if len(self._calls) > 1 and self is default_stream(self.device_index) and not done():
            time.sleep(HEAD_START_SECONDS)
        # The calls are the device's work, which no mode of the waiting thread may see or change.
        with torch.inference_mode(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            while not done():
                with _running:
                    if not done():
                        self._calls.popleft()()

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return not self._calls or self.record_event().query()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class _Mark:
    """A place in a stream's queue."""

    def __init__(self, stream):
        self.stream, self.time = stream, None
        stream.enqueue(self._reach)

    def _reach(self):
        self.time = time.monotonic()

    def run_to(self):
        if self.time is None:
            self.stream.run_until(lambda: self.time is not None)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._mark = self.stream = None

    def record(self, stream=None):
        self.stream = stream or current_stream()
        self._mark = _Mark(self.stream)

    def wait(self, stream=None):
        if self._mark:
            (stream or current_stream()).enqueue(self._mark.run_to)

    def synchronize(self):
        if self._mark:
            self._mark.run_to()

    def query(self):
        """Tells whether the work had run, and then runs it, or a loop that polls would never end."""
        done = self._mark is None or self._mark.time is not None
        self.synchronize()
        return done

    def elapsed_time(self, end):
        return 1000 * (end._mark.time - self._mark.time)


@cache
def _default_stream(index):
    return Stream(index)


def default_stream(device=None):
    return _default_stream(device_index(device))


def current_stream(device=None):
    index = device_index(device)
    return vars(_current).get(index) or _default_stream(index)


def set_stream(stream):
    vars(_current)[stream.device_index] = stream


@contextmanager
def stream(chosen):
    before = current_stream(chosen and chosen.device)
    set_stream(chosen or before)
    try:
        yield
    finally:
        set_stream(before)


def synchronize(device=None):
    for each in list(_streams):
        if each.device_index == device_index(device):
            each.synchronize()


def launch(function, /, *arguments, **keywords):
    """Queues `function` on the current stream of its tensors' device, and returns that stream.

    It gets CPU views in place of the `npu` tensors, and CPU tensors as they were at the launch.
    """
    devices = set()

    def keep(tensor):
        if not on_npu(tensor):
            return tensor.clone()
        devices.add(tensor.device.index)
        return Operand(tensor)

    def call():
        with ExitStack() as stack:
            positional, named = replace_each(Operand, lambda each: stack.enter_context(each.on_host()), kept)
            function(*positional, **named)

    kept = replace_each(torch.Tensor, keep, (arguments, keywords))
    if len(devices) > 1:
        raise RuntimeError(f"The operands are on several devices: {sorted(devices)}.")
    target = current_stream(*devices)
    target.enqueue(call)
    return target


def launch_into(results, compute, /, *arguments, **keywords):
    """Like `launch`, and what `compute` returns is copied into the tensors `results`, which it returns."""

    def fill(targets, /, *arguments, **keywords):
        values = compute(*arguments, **keywords)
        for target, value in zip(leaves(targets), leaves(values), strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(value)

    launch(fill, results, *arguments, **keywords)
    return results
