"""What the scheduler's side and the workers' side of the connector tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvpool.keys import Part
from kvpool.transfer import Hold, Load, Report, Save


@dataclass(frozen=True)
class SectionFacts:
    group: int
    form: str
    layers: tuple[str, ...]
    parts: tuple[Part, ...]
    """The objects of one chunk, over all ranks of the stage."""
    rank_bytes: int
    """What one rank loads of one chunk."""


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    rank: int
    sections: list[SectionFacts]
    place: str | None
    """See `StoreInfo.place`."""


@dataclass
class StepJobs(KVConnectorMetadata):
    """The jobs that start with one step, the same for every rank."""

    holds: list[Hold] = field(default_factory=list)
    releases: list[int] = field(default_factory=list)
    loads: list[tuple[str, Load]] = field(default_factory=list)
    """Asynchronous loads, each with the request that waits for it."""
    layerwise_loads: list[Load] = field(default_factory=list)
    save: Save | None = None
    weights_check: int | None = None
    """A job that succeeds if the weights are still those that the engine started with."""


@dataclass
class Reports(KVConnectorWorkerMetadata):
    by_rank: list[tuple[int, Report]]

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.by_rank + other.by_rank)
