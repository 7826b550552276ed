"""Requests by name, for all that a client asks of the server outside the data path.

A part of the server lists its handlers in a table of `Call`. A client reaches one with `Store.call`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from kvpool import errors
from kvpool.errors import KVPoolError, StoreError
from kvpool.server.protocol import MAX_BODY_BYTES, CallMessage

_ERRORS = {kind.__name__: kind for kind in (errors.ConfigError, errors.UnsupportedError, StoreError)}


class NoArguments(msgspec.Struct):
    """The arguments of a call that needs none."""


@dataclass(frozen=True)
class Call:
    """A handler, and the type of its one argument.

    It runs on the event loop, and may be a coroutine, which is cancelled if its client goes. It returns
    anything that msgspec can encode. A `KVPoolError` that it raises is raised again in the client.
    """

    arguments: type
    handler: Callable[[Any], Any]
    owner_only: bool = False
    """Only the server's own user, and root, may ask for it."""


class _Outcome(msgspec.Struct):
    result: Any = None
    error: str = ""
    kind: str = ""


def encode_call(name: str, arguments: Any) -> bytes:
    packed = msgspec.Raw(msgspec.msgpack.encode({} if arguments is None else arguments))
    return _within_limit(msgspec.msgpack.encode(CallMessage(name, packed)))


async def answer_call(calls: Mapping[str, Call], body: bytes, is_owner: bool) -> bytes:
    """Runs the call in `body`, and returns its result or its error for `decode_answer`."""
    try:
        call, arguments = _parse(calls, body)
        if call.owner_only and not is_owner:
            raise StoreError("Only the node server's own user may do that.")
        result = call.handler(arguments)
        outcome = _Outcome(await result if inspect.isawaitable(result) else result)
        return _within_limit(msgspec.msgpack.encode(outcome))
    except KVPoolError as error:
        kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), KVPoolError.__name__)
        return msgspec.msgpack.encode(_Outcome(error=str(error), kind=kind))


def decode_answer(body: bytes | bytearray) -> Any:
    outcome = msgspec.msgpack.decode(body, type=_Outcome)
    if outcome.kind:
        raise _ERRORS.get(outcome.kind, KVPoolError)(outcome.error)
    return outcome.result


def _parse(calls: Mapping[str, Call], body: bytes) -> tuple[Call, Any]:
    try:
        message = msgspec.msgpack.decode(body, type=CallMessage)
        if (call := calls.get(message.name)) is None:
            raise errors.UnsupportedError(f"The node server has no call named {message.name[:64]!r}.")
        return call, msgspec.msgpack.decode(message.arguments, type=call.arguments)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StoreError(f"The node server cannot read that call: {error}.") from None


def _within_limit(body: bytes) -> bytes:
    if len(body) > MAX_BODY_BYTES:
        raise StoreError(f"A message of {len(body):,} bytes is over the limit of {MAX_BODY_BYTES:,}.")
    return body
