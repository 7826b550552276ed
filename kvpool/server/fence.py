"""Keeps what is being erased from moving between memory and one tier. It belongs to the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvpool.erasure import Erasure
from kvpool.keys import NO_TENANT, Key, tenant_of


class ErasureFence:
    """Says which objects a tier may deliver and take. Its `TierEraser` sets it."""

    def __init__(self) -> None:
        self.unswept: list[Erasure] = []
        """What the tier may still have. It is not read."""
        self.in_memory: list[Erasure] = []
        """What memory may still have. It is neither read nor written."""
        self.hides_tenants = False
        """Set while the node may have missed an erasure, and cannot find out."""
        self.before_write: Callable[[], Awaitable[None]] | None = None
        self.recent_writes: dict[asyncio.Task[Any], Sequence[Key]] = {}
        """Those that may have landed after the sweep for an erasure that the node has yet to hear of."""

    def may_read(self, keys: Sequence[Key]) -> NDArray[np.bool_]:
        allowed = _not_covered(keys, self.unswept + self.in_memory)
        if self.hides_tenants:
            allowed &= np.array([tenant_of(key) in (None, NO_TENANT) for key in keys], np.bool_)
        return allowed

    async def may_write(self, keys: Sequence[Key]) -> NDArray[np.bool_]:
        """The task that calls this must be the one that writes. Raises `StoreError` if the tier is down."""
        if self.before_write and (task := asyncio.current_task()):
            await self.before_write()
            self.recent_writes[task] = keys
        return _not_covered(keys, self.in_memory)

    def recently_written(self, erasures: Iterable[Erasure]) -> list[Key]:
        keys = list({key for batch in self.recent_writes.values() for key in batch})
        return [keys[index] for index in np.flatnonzero(~_not_covered(keys, erasures))]


def _not_covered(keys: Sequence[Key], erasures: Iterable[Erasure]) -> NDArray[np.bool_]:
    allowed = np.ones(len(keys), np.bool_)
    for erasure in erasures:
        allowed &= ~erasure.covered(keys)
    return allowed
