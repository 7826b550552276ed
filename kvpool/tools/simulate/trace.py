"""Reads a trace in Mooncake's format: one JSON object a line, with `input_length` and `hash_ids`."""

import gzip
import io
import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import msgspec

from kvpool.errors import ConfigError
from kvpool.keys import NAMESPACE_BYTES, Key, make_chunk_key, make_shard_suffix

MAX_LINE_CHARACTERS = 2**24
MAX_BLOCKS = 50_000_000
"""Over all requests."""

_GZIP = b"\x1f\x8b"
_ID = struct.Struct("<Q")
_HEAD, _SEVERAL = 0, -1


class TraceRequest(msgspec.Struct):
    """One request of a trace file."""

    input_length: Annotated[int, msgspec.Meta(ge=0, le=2**40)]
    hash_ids: Sequence[int | str]


class RequestTrace:
    """A trace, with each request as the keys of its complete blocks. An object's size is in tokens."""

    def __init__(self, requests: Iterable[TraceRequest], block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.input_tokens = 0
        short = 0
        numbers: dict[str, int] = {}
        parents: dict[int, int] = {}
        paths = []
        for request in requests:
            complete = request.input_length // block_tokens
            path = [numbers.setdefault(str(name), len(numbers) + 1) for name in request.hash_ids[:complete]]
            for parent, number in zip([_HEAD, *path], path, strict=False):
                if parents.setdefault(number, parent) != parent:
                    parents[number] = _SEVERAL
            paths.append(path)
            short += len(path) < complete
            self.input_tokens += request.input_length

        namespace, suffix = bytes(NAMESPACE_BYTES), make_shard_suffix(block_tokens)
        keys = {
            number: make_chunk_key(namespace, _ID.pack(number), _ID.pack(max(parent, _HEAD))) + suffix
            for number, parent in parents.items()
        }
        self.requests: list[list[Key]] = [[keys[number] for number in path] for path in paths]
        self.distinct_tokens = len(keys) * block_tokens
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


def read_trace(path: Path, block_tokens: int) -> RequestTrace:
    try:
        trace = RequestTrace(_requests(path, block_tokens), block_tokens)
    except (OSError, EOFError, zlib.error) as error:
        problem = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ConfigError(f"Cannot read the trace {path}: {problem}.") from None
    if not trace.input_tokens:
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
                if len(request.hash_ids) > request.input_length // block_tokens + 1:
                    raise ValueError(
                        f"{len(request.hash_ids)} blocks of {block_tokens} tokens are too many for an input "
                        f"of {request.input_length}; give the trace's block size with --block-tokens"
                    )
                if (blocks := blocks + len(request.hash_ids) + 1) > MAX_BLOCKS:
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
