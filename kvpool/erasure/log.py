"""The log of erasures that each store holds for its clients.

An erasure is first announced in the log. Clients then stop reading and writing what it covers, and after
`GRACE_POLLS` its announcer sweeps the store and marks it as swept. A client that finds it later need not
sweep that store again.

No store can append or lock. So each change writes the whole log to a free one of some well-known keys, and
then removes the copies that it has read. Readers merge all copies, which keeps both of two changes at once.
"""

import math
import random
import struct
import time
from collections.abc import Mapping
from typing import TypeAlias

from kvpool.config import Settings
from kvpool.erasure.scope import MAX_REMEMBERED, SCOPE_LENGTHS, Erasure
from kvpool.errors import StoreError
from kvpool.keys import NAMESPACE_BYTES, TABLE, Key, make_chunk_key, make_shard_suffix
from kvpool.store import Store, capabilities_of, get_bytes, put_bytes

LogEntries: TypeAlias = dict[Erasure, bool]
"""For each erasure, whether the store has been swept of it."""

_ENTRY = struct.Struct(f">Q?B{NAMESPACE_BYTES}s")
"""The serial, whether it is swept, the scope's length, and the scope."""
LOG_BYTES = MAX_REMEMBERED * _ENTRY.size
SLOTS = [make_chunk_key(TABLE, bytes([3, slot])) + make_shard_suffix(LOG_BYTES) for slot in range(32)]

NEAR_POLL_SECONDS, DISTANT_POLL_SECONDS = 0.5, 2.0
GRACE_POLLS = 3
REREAD_SECONDS = 10.0
"""A poll sees only which slots are taken. Reading them now and then also keeps them from eviction."""
_WRITE_ATTEMPTS = 4


def poll_seconds(settings: Settings, store: str) -> float:
    """Returns how often the clients of a store look for erasures. A distant one charges for each look."""
    return DISTANT_POLL_SECONDS if capabilities_of(settings, store).lookup_seconds else NEAR_POLL_SECONDS


class RecordAccess:
    """Reads and writes single records of a store."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def read(self, key: Key) -> bytes | None:
        return get_bytes(self.store, [key]).get(key)

    def write(self, key: Key, data: bytes) -> None:
        if not put_bytes(self.store, key, data):
            raise StoreError("The store has no room for the record of an erasure.")


class ErasureLog:
    """One client's view of one store's log. One thread at a time may call."""

    def __init__(self) -> None:
        self.entries: LogEntries = {}
        """As of the last `read`."""
        self._taken: list[Key] = []
        self._read_at = -math.inf

    def may_have_changed(self, store: Store) -> bool:
        """Returns whether the log is worth reading. It costs one lookup."""
        taken = taken_slots(store)
        return taken != self._taken or bool(taken and time.monotonic() - self._read_at > REREAD_SECONDS)

    def read(self, records: RecordAccess) -> LogEntries:
        copies: dict[Key, bytes | None] = {}
        for _ in range(_WRITE_ATTEMPTS):  # A copy that is gone has been replaced by a later one.
            copies = {key: records.read(key) for key in taken_slots(records.store)}
            if None not in copies.values():
                break
        self.entries = merged(*(_decode(data) for data in copies.values() if data))
        self._taken, self._read_at = [key for key, data in copies.items() if data], time.monotonic()
        return self.entries

    def lacks(self, entries: Mapping[Erasure, bool]) -> bool:
        return merged(self.entries, entries) != self.entries

    def add(self, entries: Mapping[Erasure, bool], records: RecordAccess) -> None:
        """Returns once the log has been seen to have these entries, or raises `StoreError`."""
        for _ in range(_WRITE_ATTEMPTS):
            self.read(records)
            if not self.lacks(entries):
                return
            if not (free := [key for key in SLOTS if key not in self._taken]):
                free = [self._taken.pop()]
                records.store.remove(free)
            records.write(slot := random.SystemRandom().choice(free), _encode(merged(self.entries, entries)))
            if self._taken and records.store.exists([slot])[0]:
                records.store.remove(self._taken)
        raise StoreError("The store does not keep the record of an erasure.")


def taken_slots(store: Store) -> list[Key]:
    return [key for key, found in zip(SLOTS, store.exists(SLOTS), strict=True) if found]


def merged(*logs: Mapping[Erasure, bool]) -> LogEntries:
    """Returns the latest erasures of all these logs. Each is swept if any log says so."""
    latest = sorted(set[Erasure]().union(*logs))[-MAX_REMEMBERED:]
    return {erasure: any(log.get(erasure) for log in logs) for erasure in latest}


def _encode(entries: LogEntries) -> bytes:
    packed = (_ENTRY.pack(e.serial, is_swept, len(e.scope), e.scope) for e, is_swept in entries.items())
    return b"".join(packed).ljust(LOG_BYTES, b"\0")


def _decode(data: bytes) -> LogEntries:
    return {
        Erasure(serial, scope[:length]): is_swept
        for serial, is_swept, length, scope in _ENTRY.iter_unpack(data)
        if 0 < serial < 2**63 and length in SCOPE_LENGTHS
    }
