"""See csrc/disk. Records travel as contiguous arrays of `kvpool_backends.disk.records.RECORD`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MOVED: int
SKIPPED: int
DAMAGED: int

def transfer(
    directories: Sequence[bytes],
    records: NDArray[np.void],
    values: Sequence[memoryview],
    is_write: bool,
    is_direct: bool,
) -> bytes:
    """Returns for each record `MOVED`, `SKIPPED`, `DAMAGED` or an `errno`."""

def preallocate(descriptor: int, size: int) -> bool:
    """Returns False if the file system cannot."""

def punch_hole(descriptor: int, offset: int, size: int) -> bool:
    """Returns False if the file system cannot."""

def seal(records: NDArray[np.void]) -> None:
    """Sets each record's checksum."""

def verify(records: NDArray[np.void]) -> None:
    """Zeroes each record whose checksum is wrong."""

def fingerprints(records: NDArray[np.void]) -> bytes:
    """Returns a 64-bit hash of each record's key."""

class Table:
    """Where each object of one directory lies. See csrc/disk/table.h."""

    def apply(self, records: NDArray[np.void]) -> bytes: ...
    def locate(self, records: NDArray[np.void], directory: int = 0, with_reserved: bool = False) -> None: ...
    def states(self, records: NDArray[np.void]) -> bytes: ...
    def totals(self) -> tuple[int, int]: ...
    def namespaces(self) -> dict[bytes, tuple[int, int]]: ...
    def segments(self) -> dict[int, int]: ...
    def uses_segment(self, segment: int) -> bool: ...
