"""What an erasure has reached, as the node server answers and the command shows it."""

import msgspec

from kvpool.erasure.receipts import NodeReceipt

CANNOT_LIST_REMEDY = (
    "It cannot list its keys, so what it holds can still be served. Empty it with its own tools, or restart "
    "its servers, and then run this command again."
)


class TierOutcome(msgspec.Struct):
    """What an erasure did on one tier."""

    name: str
    removed: int = 0
    problem: str = ""
    """Empty if the tier is erased, and its other clients have been told."""


class ErasureReport(msgspec.Struct):
    """What an erasure did on the tiers of one node or engine, and on the other nodes that have answered."""

    tiers: list[TierOutcome]
    nodes: list[NodeReceipt] = []
