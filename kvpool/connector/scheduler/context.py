"""What the parts of the scheduler's side share. All of it belongs to the scheduler's thread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvpool.connector.config import ConnectorConfig
from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metadata import KVPoolConnectorMetadata
from kvpool.connector.model.content import ContentReader
from kvpool.namespace import Namespace
from kvpool.transfer.prefix import GroupRequirement
from kvpool.utils.stats import StatsRecorder


@dataclass(eq=False)
class Context:
    plan: ConnectorConfig
    stats: StatsRecorder
    ledger: JobTracker
    reader: ContentReader
    jobs: KVPoolConnectorMetadata = field(default_factory=KVPoolConnectorMetadata)
    """What the next step will carry to the workers."""
    namespace: Namespace | None = None
    """None until the workers' handshake."""
    needs: Mapping[int, GroupRequirement] = field(default_factory=dict)
    rank_bytes: Sequence[Mapping[int, int]] = ()
    """By rank and group: the bytes of one chunk."""

    def load_bytes(self, start: int, end: int) -> int:
        """The most that any rank moves for a hit from chunk `start` to `end`."""
        return max(
            sum(size * len(self.needs[group].chunks(start, end)) for group, size in sizes.items())
            for sizes in self.rank_bytes
        )
