"""Receipts, with which node servers tell an erasure's announcer how far they are.

A node leaves one in the store when it begins, and another when it has ended. The announcer waits for each
node that has begun, and removes the receipts. Nothing says which nodes exist, or which are down.
"""

import hashlib
from collections.abc import Iterable

import msgspec

from kvpool.erasure.log import RecordAccess
from kvpool.erasure.scope import Erasure
from kvpool.keys import TABLE, Key, make_chunk_key, make_shard_suffix

RECEIPT_BYTES = 1024
WAIT_SECONDS = 300.0
"""How long an announcer waits for a node that has begun."""
_PLACES = 1024
_CHOICES = 8
_UNFINISHED = "It has begun, and has not said that it has finished."


class NodeReceipt(msgspec.Struct, frozen=True):
    """What one node has done of an erasure."""

    node: str
    """Its host's name, and its server's socket."""
    problem: str = _UNFINISHED
    """Empty once nothing is left on it."""


class ReceiptBox:
    """The receipts for one erasure in one store. One thread at a time may call."""

    def __init__(self, erasure: Erasure) -> None:
        self._erasure = erasure
        self._own_place: int | None = None
        self._read: dict[Key, NodeReceipt] = {}

    def leave(self, receipt: NodeReceipt, records: RecordAccess) -> None:
        """Writes a node's receipt. Its first says that it has begun, and its second how it has ended."""
        place, has_ended = self._own_place, self._own_place is not None
        if place is None:
            first = int.from_bytes(hashlib.blake2s(receipt.node.encode(errors="replace")).digest())
            choices = [(first + step) % _PLACES for step in range(_CHOICES)]
            is_taken = records.store.exists([self._key(each, False) for each in choices])
            place = choices[max(is_taken.find(0), 0)]
        shown = NodeReceipt(_printable(receipt.node, 200), _printable(receipt.problem, 280))
        records.write(self._key(place, has_ended), msgspec.json.encode(shown).ljust(RECEIPT_BYTES))
        self._own_place = place

    def collect(self, records: RecordAccess) -> bool:
        """Reads the new receipts, and returns whether every node that has begun has ended."""
        keys = [self._key(place, has_ended) for has_ended in (False, True) for place in range(_PLACES)]
        for key, found in zip(keys, records.store.exists(keys), strict=True):
            if found and key not in self._read and (data := records.read(key)):
                try:
                    self._read[key] = msgspec.json.decode(data, type=NodeReceipt)
                except (ValueError, msgspec.DecodeError, RecursionError):
                    continue
        return all(each.problem != _UNFINISHED for each in self.receipts)

    def empty(self, records: RecordAccess) -> None:
        if self._read:
            records.store.remove(list(self._read))

    @property
    def receipts(self) -> list[NodeReceipt]:
        """Each node's latest receipt."""
        in_order = sorted(self._read.values(), key=lambda each: each.problem != _UNFINISHED)
        latest = {each.node: each for each in in_order}.values()
        return [NodeReceipt(_printable(each.node, 200), _printable(each.problem, 280)) for each in latest]

    def _key(self, place: int, has_ended: bool) -> Key:
        name = hashlib.blake2s(repr((*self._erasure, place, has_ended)).encode(), digest_size=18).digest()
        return make_chunk_key(TABLE, b"\x04\x00" + name) + make_shard_suffix(RECEIPT_BYTES)


def worst_of_each_node(receipts: Iterable[NodeReceipt]) -> list[NodeReceipt]:
    in_order = sorted(receipts, key=lambda each: (each.node, bool(each.problem)))
    return list({each.node: each for each in in_order}.values())


def _printable(text: str, most: int) -> str:
    """Any client can write a receipt, and a terminal will show it."""
    return "".join(each if " " <= each <= "~" else "?" for each in text[:most])
