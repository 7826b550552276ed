"""A namespace: the digest of everything, other than the tokens, that decides an object's bytes.

In format 2 its facts are of three sorts. Those of the code can be bridged by comparing KV, and those of the
layout by translating objects. All others make up its family. Outside that, it shares only with the other
engine, vLLM or SGLang, where both run one checkpoint just as its files say.
"""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple, Self

import msgspec

from kvpool.keys import FORMAT_VERSION, KEY_FORMAT, NAMESPACE_BYTES
from kvpool.sharing.stored_layout import StoredLayout

CODE_FACTS = ("vllm", "sglang", "device", "model_class", "drafter_class", "model_code", "kernels")
LAYOUT_FACTS = ("chunk_tokens", "pipeline_stages", "sections")

Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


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


def family_facts(facts: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in facts.items() if name not in CODE_FACTS + LAYOUT_FACTS}


def code_facts(facts: Mapping[str, str]) -> dict[str, str]:
    return {name: facts[name] for name in CODE_FACTS if name in facts}


def layout_facts(layout: StoredLayout) -> dict[str, str]:
    return {
        "chunk_tokens": str(layout.chunk_tokens),
        "pipeline_stages": str(len({section.stage for section in layout.sections})),
        "sections": digest(msgspec.to_builtins(layout)),
    }


class SharingTerms(msgspec.Struct, frozen=True):
    """All that identifies a namespace of format 2, and that others need in order to read it."""

    family: Digest
    code: Digest
    layout: StoredLayout

    @classmethod
    def of(cls, facts: Mapping[str, str], layout: StoredLayout) -> Self:
        return cls(digest(family_facts(facts)), digest(code_facts(facts)), layout)

    @property
    def namespace_id(self) -> bytes:
        return bytes.fromhex(digest([KEY_FORMAT, msgspec.to_builtins(self)]))[:NAMESPACE_BYTES]


class Predecessor(NamedTuple):
    """Where and how the same engine stored its KV in format 1."""

    namespace: "Namespace"
    layout: StoredLayout


@dataclass(frozen=True)
class Namespace:
    """The facts that decide which engines write the same objects. Their digest, `id`, starts every key."""

    facts: Mapping[str, str]
    """Short texts by name. They hold no secret."""
    model: str = ""
    """The model's name in reports. It is not part of the identity."""
    sharing: SharingTerms | None = None
    """None in format 1."""
    previous: Predecessor | None = None
    plain_model: str | None = None
    """What it has in common with its peers of another engine. It is not part of the identity."""

    @cached_property
    def id(self) -> bytes:
        if self.sharing:
            return self.sharing.namespace_id
        return bytes.fromhex(digest([FORMAT_VERSION, self.facts]))[:NAMESPACE_BYTES]

    def with_facts(self, **facts: str) -> "Namespace":
        """Returns a namespace like this one, with these facts added or replaced."""
        return self.with_only({**self.facts, **facts})

    def with_only(self, facts: Mapping[str, str]) -> "Namespace":
        """Returns a namespace with this one's format and layout, and these facts."""
        return Namespace(facts, self.model, self.sharing and SharingTerms.of(facts, self.sharing.layout))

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
