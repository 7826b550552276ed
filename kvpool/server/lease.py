"""The server's side of a lease, which may grow while its objects arrive from the tiers."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from kvpool.keys import Key
from kvpool.store import MISSING
from kvpool_native._index import Index


@dataclass
class LeaseHandle:
    """One lease on the server, of a connection or of a hint."""

    ticket: bytes = b""
    has_ended: bool = False

    def extend(
        self, index: Index, keys: list[Key], is_use: bool, offsets: dict[Key, int] | None = None
    ) -> list[Key]:
        """Adds the objects that memory has and notes them in `offsets`. Returns those it still wants."""
        if self.has_ended:  # A batch may arrive before the cancelled fetch has left its queue.
            return []
        leased, ticket = index.acquire(b"".join(keys), is_use)
        self.ticket += ticket
        if not ticket:
            return keys
        starts = np.frombuffer(leased, np.int64)
        if offsets is not None:
            offsets.update(zip(keys, starts.tolist(), strict=True))
        return list(compress(keys, (starts == MISSING).tolist()))

    def end(self) -> bytes:
        """Returns the ticket, for the index to release or commit."""
        ticket, self.ticket, self.has_ended = self.ticket, b"", True
        return ticket
