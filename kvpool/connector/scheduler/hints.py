"""Honours vLLM's `kv_hints`, with which an orchestrator has a prompt kept in memory until it needs it again.

The scheduler's thread reads the hints, and the lookup threads pass them on to the node server in order.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Annotated, Any, TypeVar

import msgspec

from kvpool.connector import compat
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.scheduler.state import RequestState
from kvpool.errors import StoreError, UnsupportedError
from kvpool.keys import ChunkKey
from kvpool.store import Store
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool, completed

log = RateLimitedLogger(__name__)

T = TypeVar("T")

RETAIN, RELEASE = "cpu.retain", "cpu.release"
DEFAULT_SECONDS, MAX_SECONDS = 300.0, 3600.0
MAX_ACTIONS = 16
"""Of one request. Each is a call to the node server."""
MAX_RETAINED_KEYS = 2**17


class _Action(msgspec.Struct):
    action_id: str
    action_type: str
    action_version: str
    payload: dict[str, Any]


class _Envelope(msgspec.Struct):
    protocol_version: str
    actions: list[_Action]


class _Payload(msgspec.Struct):
    lease_id: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    ttl_s: Annotated[float, msgspec.Meta(gt=0)] | None = None


class RetentionHints:
    """As in vLLM's own CPU tier, a release acts when its request arrives, and a retain when that ends."""

    def __init__(self, store: Store, threads: PriorityThreadPool) -> None:
        self._store, self._threads = store, threads
        self._retains: dict[RequestState, dict[str, float]] = {}
        """By request, the seconds for each name."""
        self._last_call: Future[None] = completed(None)

    def on_new_request(self, state: RequestState, namespace: bytes) -> None:
        for kind, payload in _actions(state):
            # A tenant can name no lease but its own, and the server sees no salt.
            owner = namespace, state.request.cache_salt or "", payload.lease_id
            name = hashlib.sha256(ascii(owner).encode()).hexdigest()
            retains = self._retains.setdefault(state, {})
            if kind == RETAIN:
                retains[name] = max(min(payload.ttl_s or DEFAULT_SECONDS, MAX_SECONDS), retains.get(name, 0))
            else:
                retains.pop(name, None)
                self._call_in_order("release", {"name": name}.copy)
        # A full pool must not decline the saves of either kind of request.
        if state.options.is_warming:
            self._threads.submit(self._store.expect_handover)
        elif self._retains.get(state):
            self._threads.submit(self._expect_retain)

    def request_finished(self, state: RequestState) -> None:
        retains, lookup, request = self._retains.pop(state, None), state.admission.lookup, state.request
        if not (retains and lookup and lookup.keys and lookup.keys.builder):
            return
        size, limit = lookup.layout.stored.chunk_tokens, state.options.save_limit
        tokens = request.num_computed_tokens if limit is None else min(request.num_computed_tokens, limit)
        chunk_keys = lookup.keys.builder.chunk_keys(request)[: tokens // size]
        # An answer's state is taken before the step that is still in flight.
        settled = min(tokens, request.num_computed_tokens - request.num_in_flight_tokens)
        places = request.num_prompt_tokens - 1, request.num_prompt_tokens, settled
        ends = [*(place // size for place in places), len(chunk_keys)]
        unit = lookup.layout.tail_unit
        tail = lookup.keys.builder.prompt_tail_key(request, unit) if unit else None
        for name, seconds in retains.items() if chunk_keys or tail else ():
            arguments = {"name": name, "seconds": seconds}
            with_keys = partial(_with_keys, arguments, lookup.layout, chunk_keys, ends, tail)
            self._call_in_order("retain", with_keys)

    def _expect_retain(self) -> None:
        with suppress(UnsupportedError, StoreError):  # The retain itself logs that.
            self._store.call("expect_retain")

    def _call_in_order(self, name: str, arguments: Callable[[], dict[str, Any]]) -> None:
        def call(_: None) -> None:
            try:
                self._store.call(name, arguments())
            except UnsupportedError:
                log.warning_once("kv_hints are ignored: only a node server of this release can retain KV.")
            except StoreError as error:
                log.fault("A request's kv_hints have not reached the node server: %s", error)

        self._last_call = self._threads.submit_after(self._last_call, call)


def _actions(state: RequestState) -> Iterator[tuple[str, _Payload]]:
    """Yields the type and payload of each action that is meant for a memory tier, and is valid."""
    given = compat.kv_hints(state.request) or state.options.hints
    if not (given and (envelope := _convert(given, _Envelope)) and envelope.protocol_version == "0.1"):
        return
    ours: dict[str, _Action] = {}
    for action in envelope.actions:
        if action.action_type in (RETAIN, RELEASE) and action.action_version.split(".")[0] == "1":
            ours.setdefault(action.action_id, action)
    for action in list(ours.values())[:MAX_ACTIONS]:
        if payload := _convert(action.payload, _Payload):
            yield action.action_type, payload


def _convert(given: object, kind: type[T]) -> T | None:
    try:
        if isinstance(given, str):  # The values of `vllm_xargs` cannot be objects.
            return msgspec.json.decode(given, type=kind)
        return msgspec.convert(given, kind, from_attributes=True)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        log.fault("A request has kv_hints that are not valid, which are ignored.")
        return None


def _with_keys(
    arguments: dict[str, Any],
    layout: ChunkLayout,
    chunk_keys: Sequence[ChunkKey],
    ends: Sequence[int],
    tail: ChunkKey | None,
) -> dict[str, Any]:
    """Adds, in prompt order, the keys of a hit that ends at any of these chunk boundaries, or on the tail."""
    groups = [
        (each.suffixes, {chunk for end in ends for chunk in each.chunks(0, end)})
        for each in layout.requirements.values()
    ]
    keys = (
        chunk_key + suffix
        for chunk, chunk_key in enumerate(chunk_keys)
        for suffixes, needed in groups
        if chunk in needed
        for suffix in suffixes
    )
    of_tail = [tail + suffix for suffixes, _ in groups for suffix in suffixes] if tail else []
    return arguments | {"keys": b"".join(islice(chain(keys, of_tail), MAX_RETAINED_KEYS))}
