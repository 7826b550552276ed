"""The copy path that all accelerators share. A device plug-in adds only what its driver alone can do."""

from kvpool.accelerator.device import AcceleratorDevice
from kvpool.accelerator.repack import Repacker, alignment
from kvpool.accelerator.stream_buffer import Slot
from kvpool.accelerator.tiling import Wave

__all__ = ["AcceleratorDevice", "Repacker", "Slot", "Wave", "alignment"]
