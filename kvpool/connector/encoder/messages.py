"""What the two sides of the encoder cache tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorMetadata, ECConnectorWorkerMetadata

from kvpool.connector.encoder.lifecycle import HoldEntry
from kvpool.keys import Stem
from kvpool.transfer import Report


@dataclass(frozen=True)
class SaveEntry:
    """Store what the engine's encoder cache has under `identifier`, once this step's encoder has run."""

    id: int
    identifier: str
    stem: Stem
    rows: int


@dataclass
class EncoderJobs(ECConnectorMetadata):
    """The jobs that start with one step, the same for every rank."""

    loads: dict[str, int] = field(default_factory=dict)
    """By identifier, the hold to copy into the engine's encoder cache. Loads come before releases."""
    releases: list[int] = field(default_factory=list)
    holds: list[HoldEntry] = field(default_factory=list)
    saves: list[SaveEntry] = field(default_factory=list)
    weights_check: int | None = None
    """A job that succeeds if the weights are still those that the engine started with."""


@dataclass
class EncoderReports(ECConnectorWorkerMetadata):
    by_rank: list[tuple[int, Report]]
    was_reset: bool
    """A rank's weights may have changed, and no check has been asked for."""

    def aggregate(self, other: "EncoderReports") -> "EncoderReports":
        return EncoderReports(self.by_rank + other.by_rank, self.was_reset or other.was_reset)
