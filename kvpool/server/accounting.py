"""The server's hit counts, and its log of removed chunks. Both are bounded."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvpool.eviction.probes import is_probe
from kvpool.keys import KEY_BYTES, NAMESPACE, Key
from kvpool.namespace.registry import TABLE
from kvpool.server.protocol import CURSOR

MAX_REMOVED_KEYS = 2**16
MAX_NAMESPACES = 4096


def count_without_probes(keys: Iterable[Key]) -> int:
    """Returns how many of these objects count. Those with which a command tries the store do not."""
    return sum(not is_probe(key) for key in keys)


class RemovalLog:
    """The latest keys that left the store. Each client reads the log from a cursor of its own."""

    def __init__(self) -> None:
        self.cursor = 0
        self._keys = bytearray()

    def add(self, keys: bytes) -> None:
        self.cursor += len(keys) // KEY_BYTES
        self._keys += keys
        del self._keys[: -MAX_REMOVED_KEYS * KEY_BYTES]

    def since(self, cursor: int) -> bytes:
        """Returns the new cursor, followed by the keys that were added after `cursor` and are still kept."""
        new = max(self.cursor - cursor, 0) * KEY_BYTES
        return CURSOR.pack(self.cursor) + self._keys[max(len(self._keys) - new, 0) :]


class HitCounts:
    """Counts looked-up keys by outcome: 0 for a miss, else 1 plus the index of the tier that hit."""

    def __init__(self, tiers: Sequence[str]) -> None:
        self._names = ["", *tiers]
        self._outcomes = range(len(self._names))
        self.total: Counter[int] = Counter()
        self.by_namespace: dict[bytes, Counter[int]] = {}

    def continue_from(self, earlier: "HitCounts") -> None:
        """Starts from the counts before a reload, but for those of tiers that are gone."""
        places = {name: outcome for outcome, name in enumerate(self._names)}

        def moved(counts: Counter[int]) -> Counter[int]:
            by_name = zip(earlier._names, earlier._outcomes, strict=True)
            return Counter({places[name]: counts[outcome] for name, outcome in by_name if name in places})

        self.total = moved(earlier.total)
        self.by_namespace = {name: moved(counts) for name, counts in earlier.by_namespace.items()}

    def add(self, keys: bytes, found: bytes) -> None:
        """Counts a lookup under the namespace of its first key, since all its keys are of one prompt."""
        records = 0
        while keys.startswith(TABLE, records * KEY_BYTES):  # A lookup may first ask for the pool's records.
            records += 1
        namespace = keys[records * KEY_BYTES :][NAMESPACE]
        if not (found := found[records:]) or is_probe(namespace):
            return
        # Reinserting keeps the dict in LRU order, so the namespace looked up longest ago is dropped.
        counts = self.by_namespace[namespace] = self.by_namespace.pop(namespace, Counter())
        if len(self.by_namespace) > MAX_NAMESPACES:
            del self.by_namespace[next(iter(self.by_namespace))]
        for outcome in self._outcomes:
            count = found.count(outcome)
            counts[outcome] += count
            self.total[outcome] += count
