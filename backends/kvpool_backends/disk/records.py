"""The journal's records, as arrays that the native code reads in place.

docs/reference/object-format.md describes each.
"""

import time
from collections.abc import Sequence
from enum import IntEnum
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvpool.erasure.log import SLOTS
from kvpool.keys import KEY_BYTES, NAMESPACE, PROBE_PREFIX, TABLE, Key
from kvpool.remote.header import HEADER_BYTES
from kvpool.utils.memory import PAGE

RECORD = np.dtype(
    [
        ("key", f"V{KEY_BYTES}"),
        ("time", "<u8"),
        ("segment", "<u4"),
        ("page", "<u4"),
        ("event", "u1"),
        ("directory", "u1"),
        ("unused", "<u2"),
        ("check", "<u4"),
    ]
)
BATCH_GAP = 20_000
"""The records of one call are a nanosecond apart. A gap this long ends the call."""

Records: TypeAlias = NDArray[np.void]
Mask: TypeAlias = NDArray[np.bool_]


class JournalEvent(IntEnum):
    """What a record says has happened to its object."""

    NONE = 0
    """The record is damaged, or its object was not found."""
    RESERVED = ord("W")
    """It has a slot, counts against the capacity, and is being written."""
    COMMITTED = ord("C")
    """The slot that was reserved is written."""
    STORED = ord("S")
    """Both at once."""
    READ = ord("R")
    DROPPED = ord("D")
    TAIL = ord("T")
    """It names no object, but the place of the next slot."""
    HANDOVER = ord("H")
    """It names no object, but says that a reader counts on the saves that follow."""


def make_records(keys: Sequence[Key], event: JournalEvent = JournalEvent.NONE) -> Records:
    records = np.zeros(len(keys), RECORD)
    records["key"] = np.frombuffer(b"".join(keys), RECORD["key"])
    return stamped(records, event) if event else records


def stamped(records: Records, event: JournalEvent) -> Records:
    """Returns a copy that says `event` happened now."""
    records = copy_of(records.tobytes())
    records["event"], records["time"] = event, time.time_ns() + np.arange(len(records))
    return records


def copy_of(data: bytes) -> Records:
    return np.frombuffer(bytearray(data), RECORD)


def join(*pieces: Records) -> Records:
    return copy_of(b"".join(piece.tobytes() for piece in pieces))


def keys_of(records: Records) -> list[Key]:
    keys: list[Key] = records["key"].tolist()
    return keys


def key_bytes(records: Records) -> NDArray[np.uint8]:
    """Returns the keys as the rows of a matrix, without copying them."""
    return records.view(np.uint8).reshape(-1, RECORD.itemsize)[:, :KEY_BYTES]


def key_field_is(records: Records, field: slice, value: bytes) -> Mask:
    """Returns for each record whether this part of its key is `value`."""
    columns = key_bytes(records)[:, field]
    if columns.shape[1] != len(value):
        return np.zeros(len(records), np.bool_)
    return np.asarray((columns == np.frombuffer(value, np.uint8)).all(axis=1))


def are_probes(records: Records) -> Mask:
    return key_field_is(records, slice(len(PROBE_PREFIX)), PROBE_PREFIX)


def are_records(records: Records) -> Mask:
    return key_field_is(records, NAMESPACE, TABLE)


def are_erasure_logs(records: Records) -> Mask:
    """Tells them by their shard suffix, since encryption masks a key's chunk."""
    return are_records(records) & key_field_is(records, slice(-8, None), SLOTS[0][-8:])


def pages_of(records: Records) -> NDArray[np.int64]:
    """Returns the length of each object's slot, which holds its value and then its record."""
    sizes = key_bytes(records)[:, -4:].view(">u4")[:, 0].astype(np.int64)
    return (sizes + (HEADER_BYTES + RECORD.itemsize + PAGE - 1)) // PAGE


def is_any(records: Records, *events: JournalEvent) -> Mask:
    wanted = np.zeros(256, np.bool_)
    wanted[list(events)] = True
    return np.asarray(wanted[records["event"]])
