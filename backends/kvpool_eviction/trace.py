"""Reads a trace in Mooncake's format: one JSON object a line, with `input_length` and `hash_ids`."""

import codecs
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from kvpool.errors import ConfigError
from kvpool.keys import NAMESPACE_BYTES, Key, make_part, make_stem

MAX_LINE_BYTES = 2**24
MAX_BLOCKS = 50_000_000
"""Over all requests."""


class _Line(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=0, le=2**40)]
    hash_ids: list[int | str]


@dataclass
class Trace:
    """Each request is the keys of its complete blocks. An object's size is its number of tokens."""

    block_tokens: int
    requests: list[list[Key]] = field(default_factory=list)
    input_tokens: int = 0
    _keys: dict[int | str, Key] = field(default_factory=dict)

    @property
    def distinct_tokens(self) -> int:
        return len(self._keys) * self.block_tokens

    def add(self, input_length: int, hash_ids: list[int | str]) -> None:
        keys = []
        parent = bytes(8)
        for name in hash_ids[: input_length // self.block_tokens]:
            if name not in self._keys:
                stem = make_stem(bytes(NAMESPACE_BYTES), struct.pack("<Q", len(self._keys) + 1), parent)
                self._keys[name] = stem + make_part(self.block_tokens)
            keys.append(self._keys[name])
            parent = keys[-1][NAMESPACE_BYTES:]
        self.requests.append(keys)
        self.input_tokens += input_length


def read_trace(path: Path, block_tokens: int) -> Trace:
    trace, blocks, number = Trace(block_tokens), 0, 0
    decoder = msgspec.json.Decoder(_Line)
    try:
        with path.open("rb") as file:
            while text := file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(text) > MAX_LINE_BYTES:
                    raise ValueError("it is longer than the limit of 16 MiB")
                if not (text := text.removeprefix(codecs.BOM_UTF8).strip()):
                    continue
                line = decoder.decode(text)
                if len(line.hash_ids) > line.input_length // block_tokens + 1:
                    raise ValueError(
                        f"{len(line.hash_ids)} blocks of {block_tokens} tokens are too many for an input of "
                        f"{line.input_length}; give the trace's block size with --block-tokens"
                    )
                if (blocks := blocks + len(line.hash_ids) + 1) > MAX_BLOCKS:
                    raise ValueError(f"the trace is over the limit of {MAX_BLOCKS:,} blocks")
                trace.add(line.input_length, line.hash_ids)
    except OSError as error:
        raise ConfigError(f"Cannot read the trace {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path}, line {number}: {error}. Each line must be UTF-8 JSON with input_length and hash_ids."
        ) from None
    if not trace.input_tokens:
        raise ConfigError(f"The trace {path} has no requests with any input.")
    return trace
