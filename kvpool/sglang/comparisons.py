"""Compares the pages that SGLang saves with what the pool has for the same tokens, to earn trust or to audit.

SGLang saves only what it has computed, so its backup thread can compare just before each save. A rank sees
its own objects alone. A mismatch there is a verdict. A match is noted in the pool, and the last rank to note
one records the verdict.
"""

import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import ChunkKey
from kvpool.namespace.peers import PeerNamespace
from kvpool.namespace.verdicts import (
    ComparedPair,
    Verdict,
    log_failed_audit,
    log_verdict,
    read_verdicts,
    write_verdict,
)
from kvpool.sglang.prompts import TreePrompt
from kvpool.sglang.search import PageSearch, kind_of
from kvpool.sglang.transfers import GROUP, PageTransfers
from kvpool.store import Store
from kvpool.transfer import JobResult
from kvpool.transfer.peer_prefix import PooledPrefix

VERDICT_TOKENS = range(64, 513)
"""A verdict rests on so many tokens, spread over the hit. Fewer would hardly try the positions' encoding."""


@dataclass(eq=False)
class PageComparisons:
    """One writing rank's comparisons."""

    store: Store
    transfers: PageTransfers
    tolerance: float
    audit_fraction: float
    """Of this rank's hits. SGLang computes a hit if any rank withholds it."""
    own_part: str
    parts: Sequence[str]
    """The names of the ranks' parts that make up a chunk."""
    _audited: deque[ChunkKey] = field(default_factory=lambda: deque(maxlen=64))
    """The first chunk of each hit that has been withheld for an audit."""

    def withholds(self, first: ChunkKey) -> bool:
        """Returns whether a hit that starts with this chunk is to be computed anyway."""
        if first not in self._audited and random.random() < self.audit_fraction:
            self._audited.append(first)
        return first in self._audited

    def before_save(
        self, search: PageSearch, prompt: TreePrompt, pages: range, slots: NDArray[np.int64]
    ) -> None:
        """`slots` say where in the host pool each of these pages lies."""
        keys = prompt.own_keys
        if audited := set(self._audited.copy()).intersection(keys[pages.start : pages.stop]):
            for key in audited:
                self._audited.remove(key)
            self._audit(search.find(prompt, pages), keys, pages, slots)
        for peer in search.peers(prompt, None):
            prefix = search.find_in(peer, prompt, pages)
            found = prefix.found.longest(pages.start, pages.stop) - pages.start
            if found * prompt.page_tokens >= VERDICT_TOKENS.start:
                count = min(found, max(VERDICT_TOKENS[-1] // prompt.page_tokens, 1))
                rows = np.linspace(0, found - 1, count, dtype=int)
                if (result := self._compare(prefix, keys, pages.start + rows, slots[rows], math.inf)).ok:
                    distance, tokens = max(result.distances.values()), count * prompt.page_tokens
                    self._conclude(search, peer, Verdict(kind_of(prompt), distance, self.tolerance, tokens))

    def _compare(
        self,
        prefix: PooledPrefix,
        keys: Sequence[ChunkKey],
        pages: NDArray[np.int64],
        slots: NDArray[np.int64],
        removes_beyond: float,
    ) -> JobResult:
        origins = prefix.origins(keys, {GROUP: pages.tolist()})
        return self.transfers.compare([keys[page] for page in pages], slots, origins, removes_beyond)

    def _audit(
        self, prefix: PooledPrefix, keys: Sequence[ChunkKey], pages: range, slots: NDArray[np.int64]
    ) -> None:
        found = np.arange(pages.start, prefix.found.longest(pages.start, pages.stop))
        distances = self._compare(prefix, keys, found, slots, self.tolerance).distances
        if (distance := max(distances.values(), default=0)) > self.tolerance:
            log_failed_audit(distance, self.tolerance)

    def _conclude(self, search: PageSearch, peer: PeerNamespace, verdict: Verdict) -> None:
        pair = peer.pair
        assert pair is not None
        if verdict.is_match and len(self.parts) > 1:
            notes = {part: ComparedPair(pair.family, pair.codes | {part}) for part in self.parts}
            write_verdict(self.store, notes[self.own_part], verdict)
            found = [
                [v for v in read_verdicts(self.store, n) if v.kind == verdict.kind] for n in notes.values()
            ]
            if not all(found):
                return
            verdict = max((each[0] for each in found), key=lambda each: each.distance)
            self.store.remove([note.key(verdict.kind, True) for note in notes.values()])
        search.directory.note_verdict(pair, verdict.kind, verdict.is_match)
        write_verdict(self.store, pair, verdict)
        log_verdict(peer.id, verdict)
