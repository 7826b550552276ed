"""The copy path that all accelerators share. A device plug-in adds only what its driver alone can do."""

from kvpool.accelerator.device import AcceleratorDevice
from kvpool.accelerator.repack import Repacker, alignment
from kvpool.accelerator.stream_buffer import StreamBuffer
from kvpool.accelerator.tiling import CopyTile

__all__ = ["AcceleratorDevice", "CopyTile", "Repacker", "Slot", "StreamBuffer", "Wave", "alignment"]

# The names of release 0.1.0.
Slot, Wave = StreamBuffer, CopyTile
