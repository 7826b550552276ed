"""What `kvpool record` does: turns the node server's log of requests into the lines of a trace."""

import hashlib
from typing import Any

import msgspec

from kvpool.errors import ConfigError
from kvpool.keys import NO_TENANT, TENANT_BYTES
from kvpool.server.traffic.request_log import LogCursor, LogExcerpt, LoggedRequest
from kvpool.store import Store
from kvpool.traffic.report import CHUNK_ID

_ID_BITS = 53
"""A reader of JSON that takes every number for a double keeps so many."""


def read_requests(store: Store, cursor: dict[str, Any] | None, secret: str) -> dict[str, Any]:
    """Returns the requests after a `cursor` as lines of a trace, and the next cursor. None starts from now.

    Ids are hashed with `secret`, which must be random and the same for one trace. Without it, nobody can
    test a guess of a prompt or a salt against them. `lost` counts the requests that are missing, and
    `waiting` those that the next call can read. `now` and each `timestamp` are ms since the server's start.
    """
    query = {"cursor": None if cursor is None else _checked_cursor(cursor)}
    excerpt = msgspec.convert(store.call("requests", query), LogExcerpt)
    key = hashlib.sha256(secret.encode()).digest()
    return {
        "requests": [_line(request, key) for request in excerpt.requests],
        "cursor": msgspec.to_builtins(excerpt.cursor),
        "lost": excerpt.lost,
        "waiting": excerpt.waiting,
        "now": excerpt.now,
    }


def _checked_cursor(cursor: dict[str, Any]) -> LogCursor:
    try:
        return msgspec.json.decode(msgspec.json.encode(cursor), type=LogCursor)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(f"The cursor must be that of an earlier answer, unchanged: {error}.") from None


def _line(request: LoggedRequest, key: bytes) -> dict[str, Any]:
    report, model, size = request.report, request.report.model, CHUNK_ID.itemsize
    ids = [_mask(report.chunks[at : at + size], key, _ID_BITS) for at in range(0, len(report.chunks), size)]
    prompt_chunks = report.prompt_tokens // model.chunk_tokens
    line = {
        "timestamp": request.milliseconds,
        "model": model.name,
        "block_tokens": model.chunk_tokens,
        "bytes_per_token": model.bytes_per_token,
        "input_length": report.prompt_tokens,
        "engine_hit_tokens": report.engine_hit_tokens,
        "pool_hit_tokens": sum(report.hit_tokens.values()),
    }
    if report.tenant != NO_TENANT:
        line["tenant"] = _mask(report.tenant, key, 8 * TENANT_BYTES)
    if report.max_hit_tokens is not None:
        line["max_hit_tokens"] = report.max_hit_tokens
    if report.saved_chunks is not None and report.saved_chunks < len(ids):
        line["saved_blocks"] = report.saved_chunks
    return line | {"hash_ids": ids[:prompt_chunks], "output_hash_ids": ids[prompt_chunks:]}


def _mask(name: bytes, key: bytes, bits: int) -> int:
    return int.from_bytes(hashlib.blake2s(name, key=key, digest_size=8).digest()) >> (64 - bits)
