"""The interface of what protects an object outside the machine's memory: a checksum, or encryption."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import Key

HEADER_BYTES = 64


class Locations(NamedTuple):
    """Where some objects lie. A stored one has its header just before its start."""

    memory: NDArray[np.uint8]
    starts: NDArray[np.int64]
    """Per object, the offset of its payload."""

    def of(self, indices: NDArray[np.intp]) -> "Locations":
        return Locations(self.memory, self.starts[indices])

    def stored_views(self, sizes: NDArray[np.int64]) -> list[memoryview]:
        """Returns each object's header and payload, as a backend takes them."""
        memory, firsts, ends = self.memory.data, self.starts - HEADER_BYTES, self.starts + sizes
        return [memory[first:end] for first, end in zip(firsts.tolist(), ends.tolist(), strict=True)]


class Envelope(ABC):
    """Turns payloads into stored objects, and back. Any thread may call.

    `plain` and `stored` may be the same place. They must be, unless the envelope `changes_payloads`.
    Where they are, objects of one size may swap places.
    """

    changes_payloads: bool

    @abstractmethod
    def seal(self, keys: Sequence[Key], plain: Locations, stored: Locations) -> Locations:
        """Writes the objects as they are to be stored, and returns where they lie."""

    @abstractmethod
    def open(self, keys: Sequence[Key], plain: Locations, stored: Locations) -> NDArray[np.int64]:
        """Returns where each payload lies, or `MISSING` if it is not what was sealed under its key."""
