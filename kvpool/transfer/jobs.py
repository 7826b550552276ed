"""What the scheduler asks of every rank, and what each rank answers.

A job has an id of its own, never a request's: a request that is preempted comes back under the same id.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import ChunkKey
from kvpool.utils.released_paths import keep_released_names


@dataclass(frozen=True, slots=True, eq=False)
class ChunkBlocks:
    """Distinct chunks of one cache group, and the blocks in which they lie."""

    chunk_keys: Sequence[ChunkKey]
    blocks: NDArray[np.int64]
    """`[chunks, blocks_per_object]` block ids. In a load, `SKIP` marks a block that must not be written."""


@dataclass(frozen=True, slots=True)
class SaveJob:
    """Asks a rank to store those of these chunks, by cache group, that the store lacks."""

    id: int
    chunks: Mapping[int, ChunkBlocks]


@dataclass(frozen=True, slots=True)
class PrefetchJob:
    """Asks a rank to keep these chunks' verified bytes in host memory, until a load or a release."""

    id: int
    chunk_keys: Mapping[int, Sequence[ChunkKey]]


@dataclass(frozen=True, slots=True)
class LoadJob:
    """Asks a rank to fill blocks from the store. A load of no chunks fails."""

    id: int
    chunks: Mapping[int, ChunkBlocks]
    prefetch: int | None = None
    """The prefetch job, of exactly these chunks, to take the bytes from. The load releases them."""


@dataclass(frozen=True, slots=True)
class JobResult:
    """Says that one rank has ended one job, and will not touch its blocks again."""

    job: int
    ok: bool
    seconds: float = 0.0
    reason: str = ""
    """Why the job was cancelled, where that is not the store's doing."""
    not_finite: frozenset[ChunkKey] = frozenset()
    """The chunks that a save left out, because they hold a NaN or an infinity."""


def chunk_keys_of(chunks: Mapping[int, ChunkBlocks]) -> dict[int, Sequence[ChunkKey]]:
    return {group: each.chunk_keys for group, each in chunks.items()}


keep_released_names(__name__)
