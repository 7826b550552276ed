"""What an erasure covers, and how a store is swept of it."""

import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import NAMESPACE, NAMESPACE_BYTES, TABLE, TENANT_BYTES, Key, tenant_of
from kvpool.store import Store

EVERYTHING = b""
SCOPE_LENGTHS = (len(EVERYTHING), TENANT_BYTES, NAMESPACE_BYTES)
MAX_REMEMBERED = 384
"""A store's log has only the latest so many erasures."""


class Erasure(NamedTuple):
    """One order to erase. A client carries out each that it has not seen, so no two clocks are compared."""

    serial: int
    """Nanoseconds since 1970 on its maker's clock, but after every erasure that its maker knew of."""
    scope: bytes
    """A namespace, a tenant's id, or `EVERYTHING`."""

    @property
    def time(self) -> float:
        return self.serial / 1e9

    def covers(self, key: Key) -> bool:
        """Returns whether the object must go. The pool's own records never do."""
        return key[NAMESPACE] != TABLE and self.scope in (EVERYTHING, key[NAMESPACE], tenant_of(key))

    def covered(self, keys: Sequence[Key]) -> NDArray[np.bool_]:
        return np.fromiter(map(self.covers, keys), np.bool_, len(keys))


def new_erasures(scopes: Iterable[bytes], known: Iterable[Erasure]) -> list[Erasure]:
    first = max([time.time_ns(), *(each.serial + 1 for each in known)])
    return [Erasure(serial, scope) for serial, scope in enumerate(dict.fromkeys(scopes), first)]


def widened(missed: Collection[Erasure]) -> list[Erasure]:
    """Returns the least to carry out for these erasures. Whoever missed a whole log may have missed more."""
    if len(missed) >= MAX_REMEMBERED or any(each.scope == EVERYTHING for each in missed):
        return [Erasure(max(missed).serial, EVERYTHING)]
    return list({each.scope: each for each in sorted(missed)}.values())


def sweep(erasures: Collection[Erasure], store: Store) -> int:
    """Removes from a store all that these erasures cover, and returns how many objects that were."""
    removed = 0
    for _, scope in widened(erasures):
        if scope == EVERYTHING:
            removed += store.clear_all()
        else:
            removed += store.clear_tenant(scope) if len(scope) == TENANT_BYTES else store.clear(scope)
    return removed
