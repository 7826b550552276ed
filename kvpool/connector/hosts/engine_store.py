"""The scheduler's view of the store: an object exists if every host whose ranks load it has it.

The scheduler's thread calls `span` and `reaches` and sets `directory`, and the lookup threads do the rest.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.connector.hosts.channel import HostCall
from kvpool.connector.hosts.other_hosts import OtherHost, OtherHosts
from kvpool.connector.metadata import HostInvitation, KVPoolHandshakeMetadata
from kvpool.errors import StoreError
from kvpool.keys import CHUNK_KEY, NAMESPACE, Key, ShardSuffix, size_of, split_keys
from kvpool.namespace.peers import PeerDirectory
from kvpool.namespace.registry import TABLE
from kvpool.sharing.translation import LayoutTranslation
from kvpool.store import Lease, Store, StoreInfo
from kvpool.utils.threads import completed

_SUFFIX = slice(CHUNK_KEY.stop, None)
_LOOK_SECONDS = 0.1


class _HostPart(NamedTuple):
    """The objects of each chunk that lie in one pool."""

    host: OtherHost | None
    """None for the scheduler's own."""
    suffixes: frozenset[ShardSuffix]
    capacity: int | None


class EngineStore(Store):
    """A scheduler's store client, which also asks the other hosts' pools if the engine spans any.

    Objects are read and written in the scheduler's own pool only, as those are the pool's records.
    """

    directory: PeerDirectory
    """It says which objects of its peers make up the engine's own."""

    def __init__(self, own: Store, timeout: float) -> None:
        self._own, self._timeout = own, timeout
        self.batch_bytes, self.loan_bytes = own.batch_bytes, own.loan_bytes
        self.erasure_look: Future[int] = completed(0)
        """The latest look for erasures. An absent object may be an erased one, so a miss waits for it."""
        self._others: OtherHosts | None = None
        self._parts: list[_HostPart] = []
        self._places: set[str | None] = set()
        self._peer_suffixes: dict[LayoutTranslation, list[frozenset[ShardSuffix]]] = {}
        self._other_tiers: dict[str, None] = {}
        """The tiers that any other host has reported."""

    def span(self, workers: Sequence[KVPoolHandshakeMetadata]) -> None:
        """Learns which pool each rank reaches, and listens for the other hosts if there are any."""
        own, by_pool = self._own.info().place, defaultdict(list)
        for worker in workers:
            by_pool[worker.pool_id or own].append(worker)
        self._places = {own, *by_pool} - {None}
        if len(self._places) < 2:
            return
        self._others = OtherHosts([r[0].rank for pool, r in by_pool.items() if pool != own], self._timeout)
        hosts = {host.rank: host for host in self._others.hosts}
        for ranks in by_pool.values():
            suffixes = frozenset(suffix for each in ranks for suffix in each.suffixes)
            self._parts.append(_HostPart(hosts.get(ranks[0].rank), suffixes, ranks[0].capacity))

    @property
    def own(self) -> Store:
        """The client of the scheduler's own pool."""
        return self._own

    @property
    def invitations(self) -> dict[int, HostInvitation]:
        """By the rank that answers for each other host. Empty if all ranks reach the scheduler's pool."""
        return self._others.invitations if self._others else {}

    @property
    def tiers(self) -> Sequence[str]:  # type: ignore[override]
        own = self._own.tiers
        return tuple(dict.fromkeys([*own, *self._other_tiers])) if self._other_tiers else own

    def reaches(self, place: str) -> bool:
        """Returns whether a pool of the engine is known to have this `StoreInfo.place`."""
        return place in self._places

    def learn_place(self) -> None:
        """Asks the scheduler's own pool for its place again, since a restart can change that."""
        self._places.add(self._own.info().place)

    def is_in_own_pool(self, suffix: ShardSuffix) -> bool:
        """Returns whether the scheduler's own pool has the objects with this suffix."""
        return not self._parts or any(part.host is None and suffix in part.suffixes for part in self._parts)

    def exists(self, keys: Sequence[Key]) -> bytes:
        """Returns for each key the farthest tier in which a host has it, or 0 if any host lacks it."""
        found = self._exists_on_hosts(self._others, keys) if self._others else self._own.exists(keys)
        if 0 in found and self.erasure_look.running():
            wait([self.erasure_look], _LOOK_SECONDS)
        return found

    def _exists_on_hosts(self, others: OtherHosts, keys: Sequence[Key]) -> bytes:
        indices = self._divide(keys)
        parts = {host: [keys[index] for index in own] for host, own in indices.items() if own}
        asked = {host: others.ask(host, HostCall.EXISTS, part) for host, part in parts.items() if host}
        farthest, is_absent = np.zeros(len(keys), np.uint8), np.zeros(len(keys), bool)
        for host, part in parts.items():
            if host:
                answer = others.result(host, asked[host])
                found = self._tier_numbers(answer.tiers)[np.frombuffer(answer.result, np.uint8)]
            else:
                found = np.frombuffer(self._own.exists(part), np.uint8)
            farthest[indices[host]] = np.maximum(farthest[indices[host]], found)
            is_absent[indices[host]] |= found == 0
        farthest[is_absent] = 0
        return farthest.tobytes()

    def promote_ahead(self, hit: str, keys: Sequence[Key]) -> None:
        if (others := self._others) is None:
            return self._own.promote_ahead(hit, keys)
        for host, indices in self._divide(keys).items():
            part = [keys[index] for index in indices]
            if host is None:
                self._own.promote_ahead(hit, part)
            else:
                with suppress(StoreError):  # It waits, so that a withdrawal cannot overtake the hint.
                    others.result(host, others.ask(host, HostCall.PROMOTE_AHEAD, part, hit))

    def expect_handover(self) -> None:
        if others := self._others:
            for host in others.hosts:
                with suppress(StoreError):
                    others.ask(host, HostCall.EXPECT_HANDOVER)
        self._own.expect_handover()

    def take_removed(self) -> list[Key]:
        removed = self._own.take_removed()
        if others := self._others:
            for host in others.hosts:
                with suppress(StoreError):
                    removed += split_keys(others.result(host, others.ask(host, HostCall.TAKE_REMOVED)).result)
        return removed

    def info(self) -> StoreInfo:
        """With several hosts, the capacity is what they hold of whole chunks when the first one is full."""
        info = self._own.info()
        if not self._others:
            return info
        whole = sum(map(size_of, frozenset().union(*(part.suffixes for part in self._parts))))
        fits = [p.capacity * whole // sum(map(size_of, p.suffixes)) for p in self._parts if p.capacity]
        description = f"{info.description}, and the pools of other hosts ({len(self._others.hosts)})"
        return replace(info, description=description, capacity=min(fits, default=None))

    def close(self) -> None:
        if self._others:
            self._others.close()
        self._own.close()

    @property
    def moves_objects(self) -> bool:
        return self._own.moves_objects

    def status(self) -> dict[str, Any]:
        return self._own.status()

    def call(self, name: str, arguments: Any = None) -> Any:
        return self._own.call(name, arguments)

    def reserve(self, keys: Sequence[Key]) -> Lease:
        return self._own.reserve(keys)

    def commit(self, loan: Lease) -> None:
        self._own.commit(loan)

    def acquire(self, keys: Sequence[Key]) -> Lease:
        return self._own.acquire(keys)

    def release(self, loan: Lease) -> None:
        self._own.release(loan)

    def remove(self, keys: Sequence[Key]) -> None:
        self._own.remove(keys)

    def clear(self, namespace: bytes) -> int:
        return self._own.clear(namespace)

    def _divide(self, keys: Sequence[Key]) -> dict[OtherHost | None, list[int]]:
        """Returns, by host, the indices of the keys that it must have. The scheduler's own comes first."""
        indices: dict[OtherHost | None, list[int]] = {None: [], **{part.host: [] for part in self._parts}}
        by_namespace: dict[bytes, list[int]] = defaultdict(list)
        for index, key in enumerate(keys):
            by_namespace[key[NAMESPACE]].append(index)
        indices[None] += by_namespace.pop(TABLE, [])
        for namespace, own in by_namespace.items():
            for part, suffixes in zip(self._parts, self._suffixes_in(namespace), strict=True):
                indices[part.host] += [index for index in own if keys[index][_SUFFIX] in suffixes]
        return indices

    def _suffixes_in(self, namespace: bytes) -> list[frozenset[ShardSuffix]]:
        """Returns, for each part, the key endings that its ranks load from this namespace."""
        peer = next((each for each in self.directory.peers if each.id == namespace), None)
        if peer is None:
            return [part.suffixes for part in self._parts]
        if (translation := peer.translation) not in self._peer_suffixes:
            self._peer_suffixes[translation] = [
                frozenset(translation.their_suffixes(list(part.suffixes))) for part in self._parts
            ]
        return self._peer_suffixes[translation]

    def _tier_numbers(self, names: Sequence[str]) -> NDArray[np.uint8]:
        """Returns a table from what another host's `exists` answers to the number of that tier here."""
        self._other_tiers |= dict.fromkeys(names)
        tiers = self.tiers
        return np.array([0, *(tiers.index(name) + 1 for name in names)], np.uint8)
