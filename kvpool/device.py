"""The Device interface: copies between a rank's KV cache and objects in host memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.config.settings import DeviceSettings
from kvpool.layout import SKIP, Section
from kvpool.store import Arena, Store
from kvpool.utils import plugins

_opening: ContextVar[DeviceSettings | None] = ContextVar("device settings", default=None)


def settings_in_effect() -> DeviceSettings:
    """Returns the `device` settings of the plug-in that `open_device` is constructing, or else the defaults.

    The settings are not passed to the constructor, so that they reach a base class through any plug-in's.
    """
    return _opening.get() or DeviceSettings.parse({})


@dataclass(eq=False)
class ScanRequest:
    """Asks a device to look for NaN and infinity as it gathers. One that cannot do so cheaply ignores it."""

    layers: dict[int, tuple[int, int, int]]
    """By layer: the size of one value, a mask, and the masked bits of a value that is not finite."""
    bad_chunks: list[int] | None = None
    """The chunks in which the device found such a value. It stays None if the device did not scan."""


@dataclass(frozen=True, eq=False)
class Copy:
    """Some layers of some chunks of one section, and the objects that they go to or come from."""

    section: Section
    blocks: NDArray[np.int64]
    """`[chunks, blocks_per_object]` block ids, or `SKIP`."""
    arena: Arena
    offsets: NDArray[np.int64]
    """`[chunks, shards]`: where each object starts in the arena. Those below zero are left out."""
    layers: range
    scan: ScanRequest | None = None

    def __post_init__(self) -> None:
        section, chunks = self.section, len(self.blocks)
        if self.blocks.shape != (chunks, section.blocks_per_object):
            raise ValueError(f"Each chunk needs {section.blocks_per_object} blocks; got {self.blocks.shape}.")
        if self.offsets.shape != (chunks, section.shards):
            raise ValueError(f"{chunks} chunks need {section.shards} objects each; got {self.offsets.shape}.")
        if self.layers.step != 1 or not 0 <= self.layers.start <= self.layers.stop <= len(section.layers):
            raise ValueError(f"{self.layers} is not within the section's {len(section.layers)} layers.")
        if chunks and not SKIP <= self.blocks.min() <= self.blocks.max() < section.num_blocks:
            raise ValueError(f"A block id is outside the cache's {section.num_blocks} blocks.")
        last = int(self.offsets.max(initial=-1))
        if last >= 0 and last + section.object_bytes > self.arena.memory.size:
            raise ValueError("An object reaches past the end of its arena.")


class Device(ABC):
    """Copies between one rank's KV cache and objects in host memory.

    Any thread may call `gather` and `scatter`, several at once. Both return, or raise, only when no byte of
    the copy is still moving.
    """

    def __init__(self, sections: Sequence[Section]) -> None:
        """Compiles and allocates all that the copies of these sections will need."""
        self.sections = sections

    def fence(self) -> object:
        """Returns a marker for the work that the model's thread, which calls this, has queued so far."""
        return None

    @abstractmethod
    def gather(self, copy: Copy, after: object = None) -> None:
        """Copies from the cache into objects, once the work before the fence `after` has ended."""

    @abstractmethod
    def scatter(self, copy: Copy, after: object = None) -> None:
        """Copies from objects into the cache, once the work before the fence `after` has ended."""

    def wait(self, fence: object) -> None:  # noqa: B027
        """Blocks until the work before `fence` has ended."""

    def attach(self, arena: Arena) -> None:  # noqa: B027
        """Starts to prepare an arena for fast copies. This is optional: a copy attaches its arena itself."""

    def prove_store(self, store: Store) -> None:  # noqa: B027
        """Tries the copies on the store's own memory, at start-up, while nothing else uses the cache."""

    def close(self) -> None:  # noqa: B027
        """Frees streams and buffers, and unpins memory. A second call does nothing."""

    @staticmethod
    def read_private_format(tensor: torch.Tensor) -> Iterator[torch.Tensor] | None:
        """Returns a tensor's raw bytes in pieces if the device keeps it in a format of its own, else None.

        Viewing such a tensor as bytes would convert all of it, or fail. A piece is flat, is uint8, and is
        valid until the next one is asked for.
        """
        return None


def record_fence(module: Any, device: torch.device) -> Any:
    """Returns an event after the work that this thread has queued on `device`. `module` is like `torch.cuda`.

    The event's `synchronize` sleeps, where the default would spin.
    """
    event = module.Event() if module is torch.cpu else module.Event(blocking=True)
    event.record(module.current_stream(device))
    return event


def device_class(kind: str) -> type[Device]:
    """Returns the plug-in named after a torch device type, or plain torch copies where there is none."""
    plug_in: type[Device] = plugins.load(
        "devices", kind if kind in plugins.installed("devices") else "generic"
    )
    return plug_in


def open_device(
    sections: Sequence[Section], settings: DeviceSettings | None = None, store: Store | None = None
) -> Device:
    """Opens the device on which these sections lie.

    Nothing else may use the cache meanwhile: an accelerator tries its copies on a few blocks, and restores
    them. Given the `store`, it tries them on the store's memory too.
    """
    token = _opening.set(settings)
    try:
        device = device_class(sections[0].device.type)(sections)
    finally:
        _opening.reset(token)
    try:
        if store is not None:
            device.prove_store(store)
    except BaseException:
        device.close()
        raise
    return device
