"""What the scheduler's side and the workers' side of the connector tell each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvpool.keys import ShardSuffix
from kvpool.namespace import Namespace
from kvpool.namespace.peers import PoolView
from kvpool.namespace.verdicts import ComparedPair, Verdict
from kvpool.transfer import CompareJob, JobResult, LoadJob, PrefetchJob, SaveJob
from kvpool.transfer.shared_fetch import ReplicaOffer


@dataclass(frozen=True)
class WeightSource:
    """A place that a model's own code tells vLLM to load from, beside the top of the model's directory."""

    model: str | None
    """A path or a hub id. None for the engine's model."""
    revision: str | None
    subfolder: str | None
    patterns: tuple[str, ...]
    """The files to read there. Empty for the usual ones."""


class ByteFormat(NamedTuple):
    """What the bytes of a layer's cache mean, in texts that are equal between engines where that is."""

    pages: str
    """What must be equal for any sharing."""
    kernels: str
    """What may change the bytes of opaque pages, as a comparison then shows. Empty for canonical ones."""
    in_format_1: str


@dataclass(frozen=True)
class SectionFacts:
    """What the scheduler must know of one section of a rank's cache."""

    group: int
    stage: int
    number: int
    byte_format: ByteFormat
    layers: tuple[str, ...]
    scales: tuple[tuple[object, ...], ...]
    """By layer, those of a quantised cache."""
    shards: int
    """Over all ranks of the stage."""
    own_shards: int
    block_bytes: int
    """What one block of one layer takes in an object."""
    is_comparable: bool


@dataclass
class KVPoolHandshakeMetadata(KVConnectorHandshakeMetadata):
    """What one rank tells the scheduler at start-up."""

    rank: int
    sections: list[SectionFacts]
    pool_id: str | None
    """See `StoreInfo.place`."""
    weight_sources: list[WeightSource] | None
    """None if the rank has not found its model."""
    device: str = ""
    model_code: frozenset[str] = frozenset()
    """See `attention_code`."""
    suffixes: tuple[ShardSuffix, ...] = ()
    """The key endings of the rank's objects."""
    capacity: int | None = None
    """That of its pool."""
    offers: tuple[ReplicaOffer, ...] = ()


@dataclass(frozen=True, repr=False)
class HostInvitation:
    """What a rank needs in order to connect to its scheduler."""

    address: str
    key: bytes
    name: bytes

    def anon_repr(self) -> str:
        """vLLM logs this in place of the fields when a step fails."""
        return f"HostInvitation({self.address})"


@dataclass(frozen=True)
class RankDirectory:
    """What the ranks learn of one another, with the first step after a handshake."""

    ranks: Sequence[KVPoolHandshakeMetadata]
    spans_pools: bool
    """Not all of them may reach the same pool, so each pool needs its own copy of what replicas have."""
    invitations: Mapping[int, HostInvitation]
    """By the rank that answers for each pool other than the scheduler's."""


@dataclass(frozen=True)
class ModelCheck:
    """Asks every rank which adapters it holds and, with `weights`, for the fingerprint of its weights."""

    step: int
    weights: bool


@dataclass(frozen=True)
class ModelReport:
    """What one rank has loaded. It is sent in answer to a check, and after a new adapter or a failed step."""

    rank: int
    adapters: dict[int, str | None]
    """The identity of each adapter that the rank holds, by id. None where it cannot tell."""
    check: ModelCheck | None = None
    fingerprint: str | None = None
    unchanged: bool = False
    """The weights are those that the rank started with."""
    step_failed: bool = False


@dataclass(frozen=True)
class AdapterUse:
    """The adapter that a save's keys name. It must have been the one under its id since that step."""

    id: int
    identity: str
    since_step: int


@dataclass
class KVPoolConnectorMetadata(KVConnectorMetadata):
    """The jobs that start with one step, the same for every rank."""

    step: int = 0
    """Counts from 1, so that a rank can tell when one never reached it."""
    computes: bool = True
    """The step has a forward pass."""
    directory: RankDirectory | None = None
    prefetches: list[PrefetchJob] = field(default_factory=list)
    releases: list[int] = field(default_factory=list)
    """The prefetch jobs whose bytes no load will use."""
    loads: list[tuple[str, LoadJob]] = field(default_factory=list)
    """Asynchronous loads, each with the request that waits for it."""
    layerwise_loads: list[LoadJob] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    """The loads and saves to stop."""
    save: SaveJob | None = None
    comparisons: list[CompareJob] = field(default_factory=list)
    save_since_step: int = 0
    """The first step that may have computed any of the KV to save or to compare."""
    save_adapters: set[AdapterUse] = field(default_factory=set)
    model_check: ModelCheck | None = None
    record: Namespace | None = None
    verdicts: list[tuple[ComparedPair, Verdict]] = field(default_factory=list)
    """Both are for one rank to record in each pool where the scheduler's client cannot."""


@dataclass
class KVPoolWorkerMetadata(KVConnectorWorkerMetadata):
    """What the ranks report with a step's output: job results by rank, and news of the model."""

    results: list[tuple[int, JobResult]]
    models: list[ModelReport]
    pool_view: PoolView | None = None
    """What the first rank has read of the pool's records, for a scheduler that cannot."""

    def aggregate(self, other: "KVPoolWorkerMetadata") -> "KVPoolWorkerMetadata":
        return KVPoolWorkerMetadata(
            self.results + other.results, self.models + other.models, self.pool_view or other.pool_view
        )
