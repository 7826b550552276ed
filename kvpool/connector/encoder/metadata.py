"""What the two sides of the encoder cache tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorMetadata, ECConnectorWorkerMetadata

from kvpool.connector.encoder.lifecycle import PrefetchEncodingJob
from kvpool.connector.encoder.storage import EncodingManifest
from kvpool.connector.metadata import AdapterUse, ModelCheck, ModelReport
from kvpool.keys import ChunkKey
from kvpool.namespace import Namespace
from kvpool.transfer import JobResult


@dataclass(frozen=True)
class SaveEncodingJob:
    """Store what the engine's encoder cache has under `identifier`, once this step's encoder has run."""

    id: int
    identifier: str
    chunk_key: ChunkKey
    rows: int
    adapter: AdapterUse | None = None
    """The adapter that took part in the encoding, if one did."""


@dataclass(frozen=True)
class FindEncodingJob:
    """Read an entry's manifest for a scheduler whose client cannot move objects."""

    id: int
    chunk_key: ChunkKey
    rows: int


@dataclass
class EncoderConnectorMetadata(ECConnectorMetadata):
    """The jobs that start with one step, the same for every rank."""

    step: int = 0
    loads: dict[str, int] = field(default_factory=dict)
    """By identifier, the hold to copy into the engine's encoder cache. Loads come before releases."""
    releases: list[int] = field(default_factory=list)
    prefetches: list[PrefetchEncodingJob] = field(default_factory=list)
    finds: list[FindEncodingJob] = field(default_factory=list)
    saves: list[SaveEncodingJob] = field(default_factory=list)
    savers: frozenset[int] = frozenset({0})
    """The first rank of each pool. Every rank has the same encodings, so only these store them."""
    model_check: ModelCheck | None = None
    record: Namespace | None = None
    """For the first rank to record in the pool, where the scheduler's client cannot."""


@dataclass
class EncoderWorkerMetadata(ECConnectorWorkerMetadata):
    """What the ranks report with a step's output: job results by rank, news of the model, and manifests."""

    results: list[tuple[int, JobResult]]
    models: list[ModelReport]
    manifests: dict[int, EncodingManifest] = field(default_factory=dict)
    """By job, what the first rank has found."""

    def aggregate(self, other: "EncoderWorkerMetadata") -> "EncoderWorkerMetadata":
        return EncoderWorkerMetadata(
            self.results + other.results, self.models + other.models, self.manifests | other.manifests
        )
