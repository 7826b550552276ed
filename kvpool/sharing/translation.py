"""Finds the bytes of our objects in those of a peer, whose chunk size or pipeline split may differ.

An object is a table with a row for each layer, and in each row its tokens in order. So each of our objects is
made of rectangles from the peer's. Where both cut alike, that is one whole object, and nothing is copied.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import MAX_OBJECT_BYTES, ChunkKey, Key, ShardSuffix, shard_of
from kvpool.sharing.stored_layout import StoredLayout, StoredSection
from kvpool.utils.rounding import cdiv


class _Rectangle(NamedTuple):
    row_bytes: int
    rows: slice
    columns: slice

    def of(self, stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return stored.reshape(-1, self.row_bytes)[self.rows, self.columns]


class ObjectPiece(NamedTuple):
    """The part of one of our objects that lies in the stored object `key`."""

    key: Key
    source: _Rectangle | None = None
    target: _Rectangle | None = None
    """Both are None if the stored object is ours as it is."""

    def copy(self, stored: NDArray[np.uint8], ours: NDArray[np.uint8]) -> None:
        if self.source and self.target:
            self.target.of(ours)[:] = self.source.of(stored)
        else:
            ours[:] = stored


class _LayerRun(NamedTuple):
    """Consecutive layers of one of our sections that are consecutive in one of the peer's."""

    theirs: StoredSection
    our_rows: slice
    their_rows: slice


class LayoutTranslation:
    """Maps our sections and chunks onto a peer's."""

    def __init__(
        self, ours: StoredLayout, theirs: StoredLayout, runs: Mapping[StoredSection, Sequence[_LayerRun]]
    ) -> None:
        self.ours, self.theirs = ours, theirs
        self._by_suffix = {
            suffix: (section, runs[section]) for section in runs for suffix in ours.suffixes(section)
        }
        self._same_objects = {
            suffix: theirs.suffix(own_runs[0].theirs, shard_of(suffix))
            for suffix, (section, own_runs) in self._by_suffix.items()
            if (ours.chunk_tokens, section.tokens, section.layers)
            == (theirs.chunk_tokens, own_runs[0].theirs.tokens, own_runs[0].theirs.layers)
        }

    @classmethod
    def between(cls, ours: StoredLayout, theirs: StoredLayout) -> Self | None:
        """Returns the translation, or None unless the peer has each of our layers in the same shape."""
        places = {layer: (each, row) for each in theirs.sections for row, layer in enumerate(each.layers)}
        runs: dict[StoredSection, list[_LayerRun]] = {section: [] for section in ours.sections}
        for section in ours.sections:
            if not all(layer in places and _are_alike(section, places[layer][0]) for layer in section.layers):
                return None
            shifts = [(places[layer][0], places[layer][1] - row) for row, layer in enumerate(section.layers)]
            start = 0
            for (other, shift), rows in groupby(shifts):
                end = start + len(list(rows))
                runs[section].append(_LayerRun(other, slice(start, end), slice(start + shift, end + shift)))
                start = end
        return cls(ours, theirs, runs)

    @property
    def copies(self) -> bool:
        """Whether any of our objects has to be put together from pieces."""
        return len(self._same_objects) < len(self._by_suffix)

    def their_suffixes(self, suffixes: Sequence[ShardSuffix]) -> list[ShardSuffix]:
        """Returns the key endings of the peer's objects that have any bytes of ours with these."""
        return sorted(
            {self.theirs.suffix(run.theirs, shard_of(s)) for s in suffixes for run in self._by_suffix[s][1]}
        )

    def their_chunks(self, suffix: ShardSuffix, chunk: int) -> range:
        """Returns the peer's chunks that make up one of our objects, or none if they leave tokens out."""
        if suffix in self._same_objects:
            return range(chunk, chunk + 1)
        (section, runs), size = self._by_suffix[suffix], self.theirs.chunk_tokens
        end = (chunk + 1) * self.ours.chunk_tokens
        chunks = range((start := end - section.tokens) // size, cdiv(end, size))
        left_out = size - min(run.theirs.tokens for run in runs)
        return range(0) if left_out and (len(chunks) > 1 or start % size < left_out) else chunks

    def pieces(self, suffix: ShardSuffix, chunk: int, their_keys: Sequence[ChunkKey]) -> list[ObjectPiece]:
        """Returns where one of our objects lies. `their_keys` are the prompt's in the peer's namespace."""
        if same := self._same_objects.get(suffix):
            return [ObjectPiece(their_keys[chunk] + same)]
        (section, runs), pieces = self._by_suffix[suffix], []
        our_end = (chunk + 1) * self.ours.chunk_tokens
        for their_chunk in self.their_chunks(suffix, chunk):
            their_end = (their_chunk + 1) * self.theirs.chunk_tokens
            for run in runs:
                start = max(our_end - section.tokens, their_end - run.theirs.tokens)
                tokens = range(start, min(our_end, their_end))
                pieces.append(
                    ObjectPiece(
                        their_keys[their_chunk] + self.theirs.suffix(run.theirs, shard_of(suffix)),
                        _rectangle(run.theirs, run.their_rows, their_end, tokens),
                        _rectangle(section, run.our_rows, our_end, tokens),
                    )
                )
        return pieces


@dataclass(frozen=True, eq=False)
class PeerPrompt:
    """One prompt as a peer stores it."""

    translation: LayoutTranslation
    chunk_keys: Sequence[ChunkKey]
    """In the peer's namespace and chunk size, from the prompt's head."""


class ChunkOrigin(NamedTuple):
    """Says that one of our chunks, by its number in the prompt, lies in a peer's namespace."""

    prompt: PeerPrompt
    chunk: int


ChunkOrigins = Mapping[int, Mapping[ChunkKey, ChunkOrigin]]
"""By cache group and our own chunk key. A chunk that is not listed lies in our own namespace."""


def pieces_of(chunk_key: ChunkKey, suffix: ShardSuffix, origin: ChunkOrigin | None) -> list[ObjectPiece]:
    """Returns where the bytes of one of our objects are stored."""
    if origin is None:
        return [ObjectPiece(chunk_key + suffix)]
    return origin.prompt.translation.pieces(suffix, origin.chunk, origin.prompt.chunk_keys)


def stored_keys(
    chunk_keys: Sequence[ChunkKey], suffixes: Sequence[ShardSuffix], origins: Mapping[ChunkKey, ChunkOrigin]
) -> list[Key]:
    """Returns the distinct keys under which these objects' bytes are stored, in prompt order."""
    if not origins:
        return [chunk_key + suffix for chunk_key in chunk_keys for suffix in suffixes]
    pieces = (pieces_of(key, suffix, origins.get(key)) for key in chunk_keys for suffix in suffixes)
    return list(dict.fromkeys(piece.key for each in pieces for piece in each))


def _are_alike(ours: StoredSection, theirs: StoredSection) -> bool:
    return (
        ours.shards == theirs.shards
        and ours.layer_bytes * theirs.tokens == theirs.layer_bytes * ours.tokens
        and len(theirs.layers) * theirs.layer_bytes <= MAX_OBJECT_BYTES
    )


def _rectangle(section: StoredSection, rows: slice, chunk_end: int, tokens: range) -> _Rectangle:
    first = chunk_end - section.tokens
    start, stop = (
        (token - first) * section.layer_bytes // section.tokens for token in (tokens.start, tokens.stop)
    )
    return _Rectangle(section.layer_bytes, rows, slice(start, stop))
