"""The copy path that all accelerators share. A device plug-in adds only what its driver alone can do."""

from kvpool.accelerator.device import AcceleratorDevice
from kvpool.accelerator.repack import Repacker, alignment
from kvpool.accelerator.slot import Slot
from kvpool.accelerator.waves import Wave

__all__ = ["AcceleratorDevice", "Repacker", "Slot", "Wave", "alignment"]
