"""What a request asks of the pool, in its `kv_transfer_params` or its `vllm_xargs`.

A router that splits prefill from decode replaces `kv_transfer_params`, and passes `vllm_xargs` on. So every
key that a user may set is read from both. No value fails a request.
"""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, NamedTuple, Self

from pydantic import NonNegativeInt, Strict, TypeAdapter, ValidationError
from vllm.v1.request import Request

from kvpool.store import Medium
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

HANDOVER = "kvpool_tokens"
"""In `kv_transfer_params`: the tokens that a prefill instance is saving, for the decode one to wait for."""
HANDOVER_FORMAT_2 = "kvpool_format_2_tokens"
"""The same, in a pool that released engines use too. They would wait for those tokens in vain."""
HANDOVER_TAIL = "kvpool_tail_tokens"
"""In `kv_transfer_params`: the end of a further partial tail, which only an engine with tails can use."""
HANDOVER_REFUSED = "kvpool_refused"
"""In `kv_transfer_params`: the store refuses the prefill instance's saves, so nothing is on its way."""
HANDOVER_PLACE = "kvpool_only_at"
"""In `kv_transfer_params`: the saves stay in this node server's memory, since no last tier takes them."""
HANDOVER_NAMESPACE, HANDOVER_FAMILY = "kvpool_namespace", "kvpool_family"
"""In `kv_transfer_params`: the ids of the namespace that the saves go to, and of its family."""
HANDOVER_CACHED = "kvpool_cached_tokens"
"""In `kv_transfer_params`: the tokens that the prefill instance did not have to compute, if any."""
SKIP_SAVE, SKIP_LOAD, MAX_SAVE, MAX_LOAD = "skip_save", "skip_load", "max_offload_tokens", "max_load_tokens"
LOAD_TIERS, HINTS = "kv_load_tiers", "kv_hints"
WARMING = "kvpool_warming"

KEYS = (
    *(SKIP_SAVE, SKIP_LOAD, MAX_SAVE, MAX_LOAD, LOAD_TIERS, HINTS, WARMING),
    *(HANDOVER, HANDOVER_FORMAT_2, HANDOVER_TAIL, HANDOVER_REFUSED, HANDOVER_PLACE, HANDOVER_CACHED),
    *(HANDOVER_NAMESPACE, HANDOVER_FAMILY),
)
MAX_KEYS_EXAMINED = 256
"""How many different unknown keys a process compares with ours. Clients choose them."""
_MAX_KEY_LENGTH = 64
_PREFIX = re.compile(r"(kvpool|lmcache)[._-]?", re.IGNORECASE)
_NOT_SUPPORTED = {"ttl", "pin"}
_NO = (None, False, "", "0", "false", "no", "off", "none", "null")
_examined: set[str] = set()

_FLAG = TypeAdapter(bool)
_COUNT = TypeAdapter(int)
_TEXT = TypeAdapter(str)
_SAVE_LIMIT: TypeAdapter[int] = TypeAdapter(NonNegativeInt)
_LIMIT: TypeAdapter[int] = TypeAdapter(Annotated[NonNegativeInt, Strict()])


class TierKind(Enum):
    """A kind of tier in vLLM's words, which events and `kv_load_tiers` use: its medium and its locality."""

    MEMORY = "CPU", "LOCAL"
    DISK = "STORAGE", "LOCAL"
    NETWORK = "STORAGE", "REMOTE"

    @classmethod
    def of(cls, medium: Medium) -> Self:
        return cls[medium.name]


class _TierMatcher(NamedTuple):
    """One entry of `kv_load_tiers`. A part that it leaves out matches any tier."""

    medium: str | None
    locality: str | None

    def matches(self, kind: TierKind) -> bool:
        return all(wanted in (None, actual) for wanted, actual in zip(self, kind.value, strict=True))


@dataclass(frozen=True)
class RequestOptions:
    """One request's options."""

    skip_load: bool
    save_limit: int | None
    """Tokens past this are not saved."""
    handover_tokens: int
    handover_refused: bool
    load_limit: int | None = None
    """The most tokens to load, beyond those that vLLM's own cache has."""
    load_tiers: frozenset[TierKind] = frozenset(TierKind)
    prefill_cached_tokens: int | None = None
    """What the prefill instance reused of the prompt. None unless one has handed this request over."""
    hints: object = None
    """The `kv_hints` of a client that reaches vLLM over HTTP, which has no field for them."""
    handover_tail: int = 0
    is_warming: bool = False
    """It only fills the pool, and counts in no hit rate of `kvpool status`."""
    handover_place: str | None = None
    handover_namespace: str | None = None
    handover_family: str | None = None

    @property
    def loads_no_kv(self) -> bool:
        return self.skip_load or self.load_limit == 0 or not self.load_tiers

    @classmethod
    def of(cls, request: Request) -> Self:
        given = list(_entries(request))
        params = dict(given)
        limit = 0 if _is_set(given, SKIP_SAVE) else _read(params, MAX_SAVE, _SAVE_LIMIT)
        is_refused = bool(_read(params, HANDOVER_REFUSED, _FLAG))
        promised = _read(params, HANDOVER, _COUNT) or _read(params, HANDOVER_FORMAT_2, _COUNT) or 0
        return cls(
            _is_set(given, SKIP_LOAD),
            limit,
            0 if is_refused else promised,
            is_refused,
            _read(params, MAX_LOAD, _LIMIT),
            _allowed_tiers(params.get(LOAD_TIERS)),
            (_read(params, HANDOVER_CACHED, _LIMIT) or 0) if HANDOVER in params else None,
            params.get(HINTS),
            0 if is_refused else _read(params, HANDOVER_TAIL, _COUNT) or 0,
            _is_set(given, WARMING),
            _read(params, HANDOVER_PLACE, _TEXT),
            _read(params, HANDOVER_NAMESPACE, _TEXT),
            _read(params, HANDOVER_FAMILY, _TEXT),
        )


def _entries(request: Request) -> Iterator[tuple[str, Any]]:
    """Yields the request's values for our keys, by our name for each. `kv_transfer_params` comes last."""
    extra = request.sampling_params.extra_args if request.sampling_params else None
    for carrier in extra, request.kv_transfer_params:
        for key, value in carrier.items() if isinstance(carrier, dict) else ():
            if name := key if key in KEYS else _our_name(str(key)[:_MAX_KEY_LENGTH]):
                yield name, value


def _our_name(key: str) -> str | None:
    """Returns the key of ours that this one spells otherwise. One that only looks like ours is logged."""
    prefix = _PREFIX.match(key)
    bare = key[prefix.end() :] if prefix else key
    if name := _BY_LETTERS.get(_letters(bare)):
        if bare != name and _is_new(key):
            log.warning("A request has the key %r, which kvpool takes to mean %s.", key, name)
        return name
    if _is_new(key):
        like = difflib.get_close_matches(bare.lower(), KEYS, 1, cutoff=0.8)
        if like or prefix or bare.lower() in _NOT_SUPPORTED:
            advice = (
                f"Did you mean {like[0]}?" if like else "docs/guides/routers.md lists those that it knows."
            )
            log.warning("A request has the key %r, which kvpool does not know and ignores. %s", key, advice)
    return None


def _letters(key: str) -> str:
    return re.sub("[^a-z0-9]", "", key.lower())


_BY_LETTERS = {_letters(key): key for key in KEYS}


def _is_new(key: str) -> bool:
    if key in _examined or len(_examined) >= MAX_KEYS_EXAMINED:
        return False
    _examined.add(key)
    return True


def _is_set(given: Sequence[tuple[str, Any]], name: str) -> bool:
    """Reads an opt-out, which fails closed: it holds unless every value given for it plainly says no."""
    values = (value for key, value in given if key == name)
    return any((value.strip().lower() if isinstance(value, str) else value) not in _NO for value in values)


def _read(params: dict[str, Any], name: str, kind: TypeAdapter[Any]) -> Any:
    try:
        return kind.validate_python(params[name]) if params.get(name) is not None else None
    except ValidationError:
        return _ignore(name)


def _ignore(name: str) -> None:
    log.fault("A request has a bad value for %s, which is ignored.", name, subject=name)


def _allowed_tiers(entries: object) -> frozenset[TierKind]:
    """Reads `kv_load_tiers`. As in vLLM, an empty list allows nothing, and one of only bad entries all."""
    if entries is None or entries == []:
        return frozenset(TierKind if entries is None else ())
    matchers = [_matcher(entry) for entry in entries] if isinstance(entries, list) else [None]
    if not all(matchers):
        _ignore(LOAD_TIERS)
    valid = set(filter(None, matchers)) or {_TierMatcher(None, None)}
    return frozenset(kind for kind in TierKind if any(each.matches(kind) for each in valid))


def _matcher(entry: object) -> _TierMatcher | None:
    if not isinstance(entry, dict):
        return None
    parts = (entry.get(field) for field in _TierMatcher._fields)
    medium, locality = (part.upper() if isinstance(part, str) else part for part in parts)
    is_valid = medium in (None, "CPU", "STORAGE") and locality in (None, "LOCAL", "REMOTE")
    return _TierMatcher(medium, locality) if is_valid else None
