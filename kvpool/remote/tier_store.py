"""Moves a backend's objects straight between its store and a node server's arena.

The backend reads into and writes from the arena itself, where each object has room for its header. Only
encrypted objects pass through staging memory, since clients read the arena and must find plain text there.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.backend import Backend
from kvpool.errors import StoreError
from kvpool.keys import Key
from kvpool.remote.envelope import Locations
from kvpool.remote.store import RemoteStore
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

T = TypeVar("T")
Transfer: TypeAlias = Callable[[Sequence[Key], Locations, Locations, Callable[[], None]], T]


class ArenaInUseError(StoreError):
    """A transfer has failed, and the backend may still touch its part of the arena."""

    def __init__(self, cause: StoreError, settled: Future[None]) -> None:
        super().__init__(str(cause))
        self.settled = settled
        """Done once it no longer can. Until then, that memory must not be reused."""


class TierStore(RemoteStore):
    """A `RemoteStore` for a node server, which calls `read_into` and `write_from` in place of leasing."""

    def __init__(self, backend: Backend) -> None:
        assert backend.client.node_memory is not None
        self._node = backend.client.node_memory
        super().__init__(backend)

    def read_into(self, keys: Sequence[Key], starts: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Reads verified objects to these offsets in the arena, and returns for each whether it arrived."""
        return self._move(self._read, keys, starts, for_writing=False) >= 0

    def written_at(self, keys: Sequence[Key]) -> NDArray[np.float64]:
        """Under `max_age`, returns when each object was first written, or 0 if it is absent."""
        return np.array(self._ask("exists", keys, self._objects.written_at), np.float64)

    def write_from(
        self, keys: Sequence[Key], starts: NDArray[np.int64], written: NDArray[np.float64] | None = None
    ) -> NDArray[np.bool_]:
        """Stores the objects at these offsets in the arena, and returns for each whether the store has it.

        Under `max_age`, `written` has their dates.
        """
        has = np.ones(len(keys), np.bool_)
        if lacking := self._lacking(keys):
            new = [keys[index] for index in lacking]
            write = partial(self._write, written=None if written is None else written[lacking].tolist())
            has[lacking] = self._move(write, new, starts[lacking], for_writing=True)
            if refused := np.count_nonzero(~has):
                log.fault("%s", self.refusal(int(refused), len(new)), subject=self.backend.name)
        return has

    def _move(
        self, transfer: Transfer[T], keys: Sequence[Key], starts: NDArray[np.int64], for_writing: bool
    ) -> T:
        arena = Locations(self._node.memory, starts)
        if self._envelope.changes_payloads:
            buffer, staged = self._stage(keys, for_writing)
            moved = self._through(buffer, partial(transfer, keys, arena, staged))
            self.staging.release(buffer)
            return moved
        settled = Future[None]()
        try:
            return transfer(keys, arena, arena, partial(settled.set_result, None))
        except StoreError as error:
            raise ArenaInUseError(error, settled) from error

    def _register_memory(self) -> None:
        if self._envelope.changes_payloads:
            super()._register_memory()
        else:
            self.loan_bytes, self.batch_bytes = len(self._node.memory), self.backend.batch_bytes
            self.backend.register(self._node.memory.data, self._node.descriptor)
