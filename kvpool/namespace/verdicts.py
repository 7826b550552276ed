"""The pool's record of comparisons: whether two programs have computed the same KV for the same prompt.

A verdict's key says all that an engine needs, so a lookup finds it. Its bytes have the details, for people.
"""

from collections.abc import Container
from contextlib import suppress
from enum import Flag, auto
from typing import NamedTuple

import msgspec

from kvpool.errors import StoreError
from kvpool.keys import Key, make_chunk_key, make_shard_suffix
from kvpool.namespace.namespace import digest
from kvpool.namespace.registry import TABLE
from kvpool.store import Store, get_bytes, put_bytes
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

VERDICT_BYTES = 256


class PromptKind(Flag):
    """What a prompt has beside text. Each takes code of its own, which a verdict on text has not tried."""

    TEXT = 0
    ADAPTER = auto()
    MEDIA = auto()

    @property
    def words(self) -> str:
        return " and ".join(str(part.name).lower() for part in self) or "plain text"


_KINDS = [PromptKind(value) for value in range(2 ** len(PromptKind))]


class ComparedPair(NamedTuple):
    """Two programs that store the same model in the same byte format."""

    family: str
    codes: frozenset[str]

    def key(self, kind: PromptKind, is_match: bool) -> Key:
        name = bytes.fromhex(digest([self.family, self.codes, kind.value, is_match]))
        return make_chunk_key(TABLE, name) + make_shard_suffix(VERDICT_BYTES)

    def keys(self) -> list[Key]:
        return [self.key(kind, is_match) for kind in _KINDS for is_match in (True, False)]

    def is_match(self, kind: PromptKind, recorded: Container[Key]) -> bool | None:
        """Returns what the `recorded` verdicts say of such prompts, if anything. A mismatch prevails."""
        if any(self.key(other, False) in recorded for other in _KINDS if other in kind):
            return False
        return any(self.key(other, True) in recorded for other in _KINDS if kind in other) or None


class Verdict(msgspec.Struct, frozen=True):
    """The outcome of one comparison."""

    kind: PromptKind
    distance: float
    tolerance: float
    tokens: int

    @property
    def is_match(self) -> bool:
        return self.distance <= self.tolerance

    @property
    def words(self) -> str:
        return (
            f"Over {self.tokens} tokens with {self.kind.words} they differ by {self.distance:.2g}, "
            f"where rounding explains up to {self.tolerance:g}"
        )


def write_verdict(store: Store, pair: ComparedPair, verdict: Verdict) -> None:
    """Records a verdict if the store takes it. Without it, other engines compare for themselves."""
    with suppress(StoreError):
        put_bytes(
            store, pair.key(verdict.kind, verdict.is_match), msgspec.json.encode(verdict).ljust(VERDICT_BYTES)
        )


def read_verdicts(store: Store, pair: ComparedPair) -> list[Verdict]:
    """Returns the verdicts on a pair, less any whose bytes are malformed."""
    verdicts = []
    for data in get_bytes(store, pair.keys()).values():
        try:
            verdicts.append(msgspec.json.decode(data, type=Verdict))
        except (ValueError, msgspec.DecodeError):
            continue
    return verdicts


def log_verdict(peer: bytes, verdict: Verdict) -> None:
    """Logs the outcome of this engine's comparison with the namespace whose id is `peer`."""
    report = log.info if verdict.is_match else log.warning
    outcome = "so the two share from now on" if verdict.is_match else "so the two stay apart"
    message = "kvpool has compared its KV with that of namespace %s, which other code computed. %s, %s."
    report(message, peer.hex(), verdict.words, outcome)


def log_failed_audit(distance: float, tolerance: float) -> None:
    log.fault(
        "An audit has found KV in the pool that differs from this engine's by %.2g, where rounding "
        "explains %.2g. It has been removed.",
        distance,
        tolerance,
    )
