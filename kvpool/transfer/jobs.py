"""What the scheduler asks of every rank, and what each rank answers.

A job has an id of its own, never a request's: a request that is preempted comes back under the same id.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import ChunkKey
from kvpool.sharing.translation import ChunkOrigins
from kvpool.utils.released_paths import keep_released_names

STALLED = "stalled"
"""In `JobResult.reason`: the job has made no progress for its timeout."""
TOO_SLOW = "too slow"
"""In `JobResult.reason`: the rank stopped fetching, because computing the rest is quicker."""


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
class CompareJob:
    """Asks a rank how far the KV in these blocks is from what the store has for their chunks."""

    id: int
    chunks: Mapping[int, ChunkBlocks]
    origins: ChunkOrigins
    removes_beyond: float = math.inf
    """A stored chunk that is farther away than this is removed."""


@dataclass(frozen=True, slots=True)
class FetchPlan:
    """Where the chunks of a load or a prefetch lie, and when to stop fetching them."""

    tier: str | None = None
    """The farthest tier that has any of them. None for the store's nearest."""
    nearer_chunks: Mapping[int, int] = field(default_factory=dict)
    """By cache group, how many of the first chunks lie in nearer tiers."""
    compute_seconds: float = math.inf
    """How long the engine would take to compute the chunks after those."""
    keeps_part: bool = False
    """The engine can use the first chunks even if the rest never come."""
    origins: ChunkOrigins = field(default_factory=dict)
    bytes_before: int = 0
    """How much a rank had to fetch for the jobs that had ended when this one was planned."""


@dataclass(frozen=True, slots=True)
class PrefetchJob:
    """Asks a rank to keep these chunks' verified bytes in host memory, until a load or a release."""

    id: int
    chunk_keys: Mapping[int, Sequence[ChunkKey]]
    plan: FetchPlan = FetchPlan()
    is_probe: bool = False
    """The job only measures its tier's speed. It keeps no bytes, and needs no release."""


@dataclass(frozen=True, slots=True)
class LoadJob:
    """Asks a rank to fill blocks from the store. A load of no chunks fails."""

    id: int
    chunks: Mapping[int, ChunkBlocks]
    prefetch: int | None = None
    """The prefetch job to take the bytes from, whose first chunks these are. The load releases them all."""
    plan: FetchPlan = FetchPlan()


@dataclass(frozen=True, slots=True)
class JobResult:
    """Says that one rank has ended one job, and will not touch its blocks again."""

    job: int
    ok: bool
    seconds: float = 0.0
    reason: str = ""
    """Why the rank itself gave the job up. It is empty after an error or a cancellation."""
    not_finite: frozenset[ChunkKey] = frozenset()
    """The chunks that a save left out, because they hold a NaN or an infinity."""
    unfinished: frozenset[ChunkKey] = frozenset()
    """The chunks that a job which is not `ok` has not moved. It has moved all others."""
    lost: frozenset[ChunkKey] = frozenset()
    """Those of the unfinished chunks that the store was found to lack."""
    written: frozenset[ChunkKey] = frozenset()
    """The chunks of which a save has stored something that the store lacked."""
    link_seconds: float = 0.0
    """How long the whole job would take alone, at the speed that its link had meanwhile. 0 if unknown."""
    distances: Mapping[ChunkKey, float] = field(default_factory=dict)
    """For each chunk of which a comparison has seen any object, the largest distance."""


def chunks_before(excluded: frozenset[ChunkKey], chunk_keys: Sequence[ChunkKey]) -> int:
    """Returns how many chunks come before the first of the excluded ones, or 0 if there is no such one."""
    return next((row for row, key in enumerate(chunk_keys) if key in excluded), 0)


def chunk_keys_of(chunks: Mapping[int, ChunkBlocks]) -> dict[int, Sequence[ChunkKey]]:
    return {group: each.chunk_keys for group, each in chunks.items()}


keep_released_names(__name__)
