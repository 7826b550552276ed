"""Lookups, off the scheduler's thread.

The scheduler's thread makes a `Lookup` and may cancel it. One lookup thread fills it in and sets `ended`
last, and nothing changes it after that.
"""

import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from kvpool.connector.adapters import Adapters
from kvpool.connector.geometry import Geometry
from kvpool.errors import StoreError
from kvpool.keys import NO_PARENT, Stem, make_stems
from kvpool.log import Log
from kvpool.prefix import Found, Need, look_up
from kvpool.stats import Stats
from kvpool.store import Store
from kvpool.transfer.lane import Lane

log = Log(__name__)

THREADS = 4


@dataclass(frozen=True)
class Keying:
    """How one request's block hashes become stems."""

    namespace: bytes
    hashes_per_chunk: int
    salt: bytes = b""

    def stems(self, hashes: Sequence[bytes], chunks: range) -> list[Stem]:
        # vLLM chains its hashes, so the last one in a chunk stands for the whole prefix.
        per = self.hashes_per_chunk
        ids = hashes[max(chunks.start, 1) * per - 1 : chunks.stop * per : per]
        if self.salt:
            ids = [hashlib.sha256(self.salt + each).digest() for each in ids]
        if chunks.start == 0:
            return make_stems(self.namespace, ids, NO_PARENT)
        return make_stems(self.namespace, ids[1:], ids[0]) if ids else []


@dataclass(eq=False)
class Lookup:
    first: int
    """The first chunk that the engine's own cache lacked."""
    keying: Keying | None
    """None while an adapter's identity is being read, and for good if it has none."""
    found: Found | None = None
    stems: Sequence[Stem] = ()
    """Of the chunks from `first` on."""
    ended: float | None = None
    cancelled: bool = False


class Lookups:
    def __init__(self, store: Store, geometry: Geometry, adapters: Adapters, stats: Stats) -> None:
        self._store, self._geometry, self._adapters, self._stats = store, geometry, adapters, stats
        self.lane = Lane("lookup", THREADS)

    def start(self, request: Request, first: int, namespace: bytes, needs: Mapping[int, Need]) -> Lookup:
        keying = Keying(namespace, self._geometry.hashes_per_chunk)
        lookup = Lookup(first, None if request.lora_request else keying)
        self.lane.submit(
            partial(self._run, lookup, keying, request.block_hashes[:], request.lora_request, needs)
        )
        return lookup

    def _run(
        self,
        lookup: Lookup,
        keying: Keying,
        hashes: list[bytes],
        lora: LoRARequest | None,
        needs: Mapping[int, Need],
    ) -> None:
        started = time.monotonic()
        try:
            salt = self._adapters.salt(lora) if lora else b""
            if salt is None or lookup.cancelled:
                return
            keying = lookup.keying = Keying(keying.namespace, keying.hashes_per_chunk, salt)
            first = lookup.first
            lookup.stems = keying.stems(hashes, range(first, len(hashes) // keying.hashes_per_chunk))
            # The store may lack what the engine has. Ours evict tails first and Mooncake heads, so two tell.
            ends = sorted({0, first - 1}) if first else []
            head = [stem for end in ends for stem in keying.stems(hashes, range(end, end + 1))]
            lookup.found = look_up(self._store, needs, first, lookup.stems, head)
            self._stats.observe("lookup_seconds", time.monotonic() - started)
        except StoreError as error:
            self._stats.count("failures", label="lookup")
            log.fault("A kvpool lookup failed, and counts as a miss: %s", error)
        finally:
            lookup.ended = time.monotonic()
