"""Reads a trace in Mooncake's format: one JSON object a line, with `input_length` and `hash_ids`."""

import gzip
import io
import json
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from kvpool.errors import ConfigError
from kvpool.keys import (
    KEY_FORMAT,
    MAX_OBJECT_BYTES,
    NAMESPACE_BYTES,
    PREFIX_BYTES,
    Key,
    make_chunk_key,
    make_shard_suffix,
    tenant_id,
)

MAX_LINE_CHARACTERS = 2**24
MAX_BLOCKS = 50_000_000
"""Over all requests."""

_GZIP = b"\x1f\x8b"
_ID = struct.Struct("<Q")
_HEAD, _SEVERAL = 0, -1
_NAMESPACE = bytes(NAMESPACE_BYTES)
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class TraceRequest(msgspec.Struct):
    """One request of a trace file. `kvpool record` writes the optional fields."""

    input_length: _Count
    hash_ids: Sequence[int | str]
    timestamp: Any = 0
    """In milliseconds. Anything but a number is ignored."""
    block_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**24)] | None = None
    bytes_per_token: Annotated[int, msgspec.Meta(ge=1, le=2**40)] | None = None
    output_hash_ids: Sequence[int | str] = ()
    """The blocks after `hash_ids` that it saved."""
    engine_hit_tokens: _Count = 0
    max_hit_tokens: _Count = 2**40
    saved_blocks: _Count = 2**40
    tenant: int | str | None = None


class BlockUse(NamedTuple):
    """What a request may load and what it saves, in blocks, and when."""

    loadable: range
    saved: int
    seconds: float
    block_tokens: int
    engine_hit_tokens: int

    def hit_tokens(self, cached_blocks: int) -> int:
        return max(cached_blocks * self.block_tokens - self.engine_hit_tokens, 0)


class RequestTrace:
    """A trace, with each request as the keys of its complete blocks.

    An object's size is in bytes if the trace states `bytes_per_token`, and else in tokens.
    """

    def __init__(self, requests: Iterable[TraceRequest], block_tokens: int) -> None:
        """`block_tokens` is for the requests that state none."""
        self.block_tokens = block_tokens
        self.request_count = self.input_tokens = self.lookup_tokens = 0
        self.uses: list[BlockUse] = []
        short, seconds = 0, 0.0
        numbers: dict[str, int] = {}
        parents: dict[int, int] = {}
        kinds: dict[int, _BlockKind] = {}
        paths = []
        for request in requests:
            size = self.block_tokens = request.block_tokens or block_tokens
            complete = request.input_length // size
            names = [*request.hash_ids[:complete], *request.output_hash_ids]
            path = [numbers.setdefault(str(name), len(numbers) + 1) for name in names]
            kind = _BlockKind(size, request.bytes_per_token, tenant_id(str(request.tenant or "")))
            for parent, number in zip([_HEAD, *path], path, strict=False):
                if number not in parents:
                    parents[number], kinds[number] = parent, kind
                elif parents[number] != parent:
                    parents[number] = _SEVERAL
            paths.append(path)
            short += len(request.hash_ids) < complete
            self.request_count += bool(request.input_length or not request.output_hash_ids)
            self.input_tokens += request.input_length
            self.lookup_tokens += max(request.input_length - request.engine_hit_tokens, 0)
            if isinstance(request.timestamp, int | float) and 0 < request.timestamp < 2**53:
                seconds = max(seconds, request.timestamp / 1000)
            end = min(complete, len(request.hash_ids), request.max_hit_tokens // size)
            loadable, saved = (
                range(request.engine_hit_tokens // size, end),
                min(request.saved_blocks, len(path)),
            )
            self.uses.append(BlockUse(loadable, saved, seconds, size, request.engine_hit_tokens))

        counts = Counter(kinds.values())
        self.distinct_tokens = sum(kind.tokens * count for kind, count in counts.items())
        self.bytes_per_token = _mean_bytes_per_token(counts)
        """Over the distinct blocks that state it."""
        ends = {kind: kind.suffix(self.bytes_per_token or 1) for kind in counts}
        keys = {}
        for number, parent in parents.items():
            chunk = _ID.pack(number).ljust(PREFIX_BYTES, b"\0") + kinds[number].tenant
            keys[number] = (
                make_chunk_key(_NAMESPACE, chunk, _ID.pack(max(parent, _HEAD))) + ends[kinds[number]]
            )
        self.requests: list[list[Key]] = [[keys[number] for number in path] for path in paths]
        self.warnings = []
        if short:
            self.warnings.append(
                f"{short:,} requests have too few hash_ids for their input_length, and the rest counts as "
                f"a miss. If an id does not stand for {block_tokens} tokens, give --block-tokens."
            )
        if several := list(parents.values()).count(_SEVERAL):
            self.warnings.append(
                f"{several:,} hash_ids follow different ids in different requests. An id must stand for "
                "the whole prefix, so an engine would hit less than this."
            )

    def size_of_tokens(self, tokens: int) -> int:
        """Returns a capacity in the unit of the objects' sizes."""
        return min(tokens * (self.bytes_per_token or 1), 2**62)


class _BlockKind(NamedTuple):
    tokens: int
    bytes_per_token: int | None
    tenant: bytes

    def suffix(self, default_bytes_per_token: int) -> bytes:
        size = self.tokens * (self.bytes_per_token or default_bytes_per_token)
        return make_shard_suffix(min(size, MAX_OBJECT_BYTES), key_format=KEY_FORMAT)


def _mean_bytes_per_token(blocks: Counter[_BlockKind]) -> int | None:
    stated = [
        (kind.tokens * count, kind.bytes_per_token) for kind, count in blocks.items() if kind.bytes_per_token
    ]
    return (
        sum(tokens * size for tokens, size in stated) // sum(tokens for tokens, _ in stated)
        if stated
        else None
    )


def read_trace(path: Path, block_tokens: int) -> RequestTrace:
    try:
        trace = RequestTrace(_requests(path, block_tokens), block_tokens)
    except (OSError, EOFError, zlib.error) as error:
        problem = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ConfigError(f"Cannot read the trace {path}: {problem}.") from None
    if not trace.lookup_tokens:
        raise ConfigError(f"The trace {path} has no requests with any input.")
    return trace


def _requests(path: Path, block_tokens: int) -> Iterator[TraceRequest]:
    blocks = 0
    for number, line in enumerate(_lines(path), 1):
        try:
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
            # Files that were joined have a byte-order mark at each seam.
            line = line.strip("\ufeff\x1a \t\n")
            # Unlike msgspec's parser, the standard one takes the NaN that Python writes into other fields.
            found = json.loads(line or "[]")
            for fields in found if isinstance(found, list) else [found]:
                request = msgspec.convert(fields, TraceRequest, strict=False)
                size = request.block_tokens or block_tokens
                if len(request.hash_ids) > request.input_length // size + 1:
                    raise ValueError(
                        f"{len(request.hash_ids)} blocks of {size} tokens are too many for an input "
                        f"of {request.input_length}; give the trace's block size with --block-tokens"
                    )
                if (blocks := blocks + len(request.hash_ids) + len(request.output_hash_ids) + 1) > MAX_BLOCKS:
                    raise ValueError(f"the trace is over the limit of {MAX_BLOCKS:,} blocks")
                yield request
        except (json.JSONDecodeError, msgspec.ValidationError, RecursionError) as error:
            problem = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise ConfigError(
                f"{path}, line {number}: {problem}. Each line must be JSON with input_length and hash_ids."
            ) from None
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}.") from None


def _lines(path: Path) -> Iterator[str]:
    """Yields the lines of a file in UTF-8, 16 or 32, gzipped or not. Undecodable bytes are replaced."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        if file.peek(2).startswith(_GZIP):
            file = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file)))
        encoding = json.detect_encoding(file.peek(4)[:4])
        text = stack.enter_context(io.TextIOWrapper(file, encoding, "replace"))
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            # A JSON array may be spread over the rest of the file.
            yield line + text.read(MAX_LINE_CHARACTERS) if line.lstrip().startswith("[") else line
