"""A namespace: the digest of everything, other than the tokens, that decides an object's bytes."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from kvpool.keys import FORMAT_VERSION, NAMESPACE_BYTES


def digest(value: object) -> str:
    """Returns a short hash of JSON-like data, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True).encode()).hexdigest()[:32]


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    # The default text of an object holds its address, which differs in every process.
    text = str(value)
    return [type(value).__name__, _plain(getattr(value, "__dict__", {}))] if " at 0x" in text else text


@dataclass(frozen=True)
class Namespace:
    """The facts that decide which engines share objects. Their digest, `id`, starts every key."""

    facts: Mapping[str, str]
    """Short texts by name. Engines share objects exactly when these are equal. They hold no secret."""
    model: str = ""
    """The model's name in reports. It is not part of the identity."""

    @cached_property
    def id(self) -> bytes:
        return bytes.fromhex(digest([FORMAT_VERSION, self.facts]))[:NAMESPACE_BYTES]

    def with_facts(self, **facts: str) -> "Namespace":
        """Returns a namespace like this one, with these facts added or replaced."""
        return Namespace({**self.facts, **facts}, self.model)

    def private(self, reason: str) -> "Namespace":
        """Returns a namespace like this one that no other engine has or will have."""
        return self.with_facts(private=f"{reason} ({secrets.token_hex(16)})")

    @property
    def facts_without_nonce(self) -> dict[str, str]:
        """The facts, less the random text that `private` adds to its reason."""
        facts = dict(self.facts)
        if "private" in facts:
            facts["private"] = facts["private"].rpartition(" (")[0]
        return facts
